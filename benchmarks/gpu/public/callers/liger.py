"""Liger-Kernel's functions, forward and backward, at the sizes of Llama 3 8B."""

from functools import partial

import torch
from liger_kernel.transformers import functional

from callers import leaf, tensor, train

WIDTH, INNER, WORDS, TOKENS = 4096, 14336, 128256, 512


def calls():
    rows, vector = partial(leaf, TOKENS, WIDTH), partial(leaf, WIDTH)
    logits, heads = partial(leaf, 64, WORDS), lambda count: leaf(1, TOKENS, count, 128).transpose(1, 2)
    angles, image = tensor(1, TOKENS, 128), leaf(4, 512, 1024)
    arguments = {
        "rms_norm": (rows(), vector(), 1e-6),
        "fused_add_rms_norm": (rows(), rows(), vector(), 1e-6),
        "layer_norm": (rows(), vector(), vector(), 1e-6),
        "group_norm": (image, leaf(512), leaf(512), 512, 32, 1e-6),
        "poly_norm": (rows(), leaf(3), leaf(1)),
        "dyt": (rows(), leaf(1), vector(), vector()),
        "swiglu": (leaf(TOKENS, INNER), leaf(TOKENS, INNER)),
        "geglu": (leaf(TOKENS, INNER), leaf(TOKENS, INNER)),
        "relu_squared": (leaf(TOKENS, INNER),),
        "rope": (heads(32), heads(8), angles, angles),
        "qwen2vl_mrope": (heads(32), heads(8), *tensor(2, 3, 1, TOKENS, 128), [16, 24, 24]),
        "softmax": (rows(),),
        "sparsemax": (rows(),),
        "cross_entropy": (logits(), tensor(64, dtype=torch.long)),
        "kl_div": (logits(), logits()),
        "jsd": (logits(), logits()),
        "tvd": (logits(), logits()),
        "attn_res": (leaf(8, 1, TOKENS, WIDTH), vector(), vector()),
        "fused_neighborhood_attention": (*(leaf(1, 8, TOKENS, 64) for _ in "qkv"),),
    }
    for name, args in arguments.items():
        yield name, partial(train, getattr(functional, f"liger_{name}"), *args)
    yield "short rows", partial(train, functional.liger_rms_norm, leaf(65536, 128), leaf(128), 1e-6)
