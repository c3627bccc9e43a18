"""Models through `torch.compile`, with Inductor writing Triton kernels and not C++."""

import torch
import torch.nn.functional as F

from workloads import BF16, F16, F32, Workload


def transformer(x, gain, bias, qkv, out, up, down):
    """A layer of GPT-2, with the attention written out."""
    q, k, v = (
        (F.layer_norm(x, gain.shape, gain, bias) @ qkv).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
    )
    later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    weights = (q @ k.mT / 8).masked_fill(later, -torch.inf).softmax(-1)
    x = x + (weights @ v).transpose(1, 2).flatten(2) @ out + bias
    return x + F.gelu(F.layer_norm(x, gain.shape, gain, bias) @ up, approximate="tanh") @ down + bias


def transformer_inputs(batch, tokens, width):
    shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    return lambda r: (
        r(batch, tokens, width),
        r(width, scale=0.1, shift=1),
        r(width),
        *(r(*shape, scale=shape[0] ** -0.5) for shape in shapes),
    )


def convolutional(x, first, second, gain, bias):
    """A residual block between two kinds of pooling."""

    def normed(x):
        return F.batch_norm(x, None, None, gain, bias, training=True)

    x = F.max_pool2d(x, 3, 2, 1)
    y = F.silu(normed(F.conv2d(x, first, padding=1)))
    return F.silu(x + normed(F.conv2d(y, second))).mean((2, 3))


def convolutional_inputs(batch, channels, side):
    return lambda r: (
        r(batch, channels, side, side, learnt=False),
        r(channels, channels, 3, 3, scale=0.05),
        r(channels, channels, 1, 1, scale=0.1),
        r(channels),
        r(channels),
    )


def between_products(x, residual, gain, bias):
    """What a transformer does outside its matrix products."""
    return F.gelu(F.layer_norm(x + bias + residual, gain.shape, gain, bias))


def loss(table, tokens, logits):
    return F.embedding(tokens, table).square().mean() + F.cross_entropy(logits.float(), tokens)


def adam(weight, gradient, mean, square):
    mean, square = mean.lerp(gradient, 0.1), square.abs().lerp(gradient * gradient, 0.001)
    return weight - 1e-3 * mean / (square.sqrt() + 1e-8), mean, square


def decoder(x, gain):
    x = F.silu(F.group_norm(x, 8, gain, gain))
    return F.avg_pool2d(F.interpolate(x, scale_factor=2.0, mode="nearest") * gain[:, None, None], 2)


def gated(x, gain, cos):
    gate, value = F.rms_norm(x, gain.shape, gain).chunk(2, -1)
    return (F.silu(gate) * value).unflatten(-1, (-1, 64)).transpose(1, 2) * cos


def excitation(x, weight):
    """Squeeze and excitation, as in MobileNet."""
    return x + F.hardswish(x) * (x.mean((2, 3)) @ weight).sigmoid()[..., None, None]


def compiled(title, dtype, inputs, function, dynamic=False, **more):
    def ours():
        return torch.compile(function, dynamic=dynamic, options={"cpu_backend": "triton"})

    return Workload(title + " dynamic" * dynamic, dtype, inputs, ours, function, dynamic=dynamic, **more)


def rows(*shape):
    return lambda r: (r(*shape), r(*shape), r(shape[-1]), r(shape[-1]))


ALL = [
    compiled("transformer 4x256x256", F32, transformer_inputs(4, 256, 256), transformer, trains=True),
    compiled("transformer 1x16x256", F32, transformer_inputs(1, 16, 256), transformer),
    compiled("transformer 2x200x384", BF16, transformer_inputs(2, 200, 384), transformer, dynamic=True),
    compiled("convolutional 8x32x112x112", F32, convolutional_inputs(8, 32, 112), convolutional, trains=True),
    compiled("convolutional 4x64x56x56", F32, convolutional_inputs(4, 64, 56), convolutional, dynamic=True),
    compiled("norm and gelu 2048x768", F32, rows(2048, 768), between_products, trains=True),
    compiled("norm and gelu 8x300x1000", F16, rows(8, 300, 1000), between_products, dynamic=True),
    compiled(
        "embedding and loss 512x8000",
        F32,
        lambda r: (r(8000, 256), torch.randint(8000, (512,)), r(512, 8000)),
        loss,
        trains=True,
    ),
    compiled("adam 1024x1024", F32, lambda r: [r(1024, 1024) for _ in range(4)], adam),
    compiled("decoder 4x64x48x48", F32, lambda r: (r(4, 64, 48, 48), r(64)), decoder, trains=True),
    compiled("gated 4x256x2048", BF16, lambda r: (r(4, 256, 2048), r(2048), r(256, 64)), gated),
    compiled("transformer 8x100x192", F32, transformer_inputs(8, 100, 192), transformer, True),
    compiled(
        "excitation 16x96x28x28",
        F32,
        lambda r: (r(16, 96, 28, 28), r(96, 96, scale=0.1)),
        excitation,
        trains=True,
        aside=True,
    ),
    compiled(
        "transformer 3x77x512", F32, transformer_inputs(3, 77, 512), transformer, trains=True, aside=True
    ),
    compiled("norm and gelu 9000x200", BF16, rows(9000, 200), between_products, True, aside=True),
]
