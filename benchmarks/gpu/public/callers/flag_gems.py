"""FlagGems' operators, on the shapes of a transformer and of a convolutional net."""

from functools import partial

import flag_gems
import torch

from callers import tensor


def each(names, *args):
    return dict.fromkeys(names.split(), args)


def calls():
    x, row, flat = tensor(1024, 4096), tensor(4096), tensor(1 << 22, dtype=torch.float32)
    weight, batch = tensor(4096, 4096), tensor(16, 512, 512)
    image, channels, heads = tensor(8, 64, 56, 56), tensor(64), tensor(2, 16, 1024, 128)
    tokens, statistics = tensor(1024, dtype=torch.long), tensor(1024, dtype=torch.float32)
    arguments = {
        **each("gelu silu sigmoid tanh exp erf rsqrt sin isnan", x),
        **each("sum mean max argmax all count_nonzero triu rand_like randn_like", x),
        **each("true_divide pow_tensor_tensor gelu_backward silu_and_mul", x, x),
        **each("softmax log_softmax cumsum cummax max_dim argmin prod_dim", x, 1),
        **each("sum_dim mean_dim amax var_mean flip", x, [1]),
        **each("softmax_backward log_softmax_backward", x, x, 1, x.dtype),
        "add": (x, row),
        "mul": (weight, weight.T),
        "where_self": (x > 0, x, x),
        "vector_norm": (x, 2, [1]),
        "dot": (flat, flat),
        "mm": (x, weight),
        "addmm": (row, x, weight.T),
        "bmm": (batch, batch),
        "baddbmm": (batch, batch, batch),
        "mv": (weight, row),
        "layer_norm": (x, [4096], row, row),
        "layer_norm_backward": (x, x, [4096], statistics, statistics, row, row, [True] * 3),
        "rms_norm": (x, [4096], row),
        "group_norm": (image, channels, channels, 8, 64, 56 * 56, 8),
        "batch_norm": (image, channels, channels, channels, channels, True),
        "conv2d": (image, tensor(64, 64, 3, 3), channels, 1, 1),
        "max_pool2d_with_indices": (image, 3, 2, 1),
        "avg_pool2d": (image, 2),
        "upsample_nearest2d": (image, [112, 112]),
        "dropout": (x, 0.1, True),
        "embedding": (weight, tokens),
        "embedding_backward": (x, tokens, 4096),
        "index_select": (weight, 0, tokens),
        "gather": (x, 1, tensor(1024, 64, dtype=torch.long)),
        "nll_loss_forward": (x, tokens),
        "cat": ([x, x], 1),
        "topk": (x, 8),
        "sort": (x,),
        "scaled_dot_product_attention": (heads, heads, heads),
    }
    for name, args in arguments.items():
        yield name, partial(lambda name, args: getattr(flag_gems, name)(*args), name, args)
