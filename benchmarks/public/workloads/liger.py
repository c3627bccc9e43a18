"""Liger-Kernel's functions, beside what Hugging Face's models do without them."""

import torch
import torch.nn.functional as F

from workloads import BF16, F16, F32, Workload, public


def liger(name, **keywords):
    return public(f"liger_kernel.transformers.functional:liger_{name}", **keywords)


def rms_norm(x, gain, eps):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def add_rms_norm(x, residual, gain, eps):
    return rms_norm(total := x + residual, gain, eps), total


def rope(q, k, cos, sin):
    def rotate(x):
        left, right = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-right, left], -1) * sin[:, None]

    return rotate(q), rotate(k)


def rope_inputs(random, tokens):
    q, k = (random(2, tokens, heads, 128).transpose(1, 2) for heads in (16, 4))
    angles = random(1, tokens, 64, learnt=False).repeat(1, 1, 2)
    return q, k, angles.cos(), angles.sin()


def by_rows(rows, width, dtype, **more):
    def each(title, inputs, eager, overwrites=False, **keywords):
        ours, overwrites = liger(title, **keywords), overwrites and more.get("trains", False)
        return Workload(f"{title} {rows}x{width}", dtype, inputs, ours, eager, overwrites=overwrites, **more)

    def pair(random):
        return random(rows, width), random(rows, width)

    return {
        "rms_norm": each("rms_norm", lambda r: (r(rows, width), r(width), 1e-6), rms_norm, in_place=False),
        "add_rms_norm": each(
            "fused_add_rms_norm", lambda r: (*pair(r), r(width), 1e-6), add_rms_norm, in_place=False
        ),
        "layer_norm": each(
            "layer_norm",
            lambda r: (r(rows, width), r(width), r(width), 1e-6),
            lambda x, gain, bias, eps: F.layer_norm(x, gain.shape, gain, bias, eps),
        ),
        "swiglu": each("swiglu", pair, lambda a, b: F.silu(a) * b, overwrites=True),
        "geglu": each("geglu", pair, lambda a, b: F.gelu(a, approximate="tanh") * b, overwrites=True),
        "softmax": each("softmax", lambda r: (r(rows, width),), lambda x: x.softmax(-1)),
        "relu_squared": each("relu_squared", lambda r: (r(rows, width),), lambda x: x.relu().square()),
        "cross_entropy": each(
            "cross_entropy",
            lambda r: (r(rows, width), torch.randint(width, (rows,))),
            lambda x, target: F.cross_entropy(x, target),
            overwrites=True,
        ),
        "kl_div": each(
            "kl_div",
            lambda r: (r(rows, width, shift=-9), r(rows, width, learnt=False).softmax(-1)),
            lambda x, target: F.kl_div(x, target, reduction="batchmean"),
            reduction="batchmean",
        ),
    }


def rotary(tokens, dtype, **more):
    title = f"rope 2x{tokens}x20x128"
    return Workload(
        title, dtype, lambda r: rope_inputs(r, tokens), liger("rope"), rope, overwrites=True, **more
    )


ALL = [
    by_rows(1024, 2048, F32, trains=True)["rms_norm"],
    by_rows(2048, 4096, BF16, trains=True)["rms_norm"],
    by_rows(16, 2048, F16)["rms_norm"],
    by_rows(2048, 768, F32, trains=True)["layer_norm"],
    by_rows(1024, 4096, BF16, trains=True)["layer_norm"],
    by_rows(512, 5632, F32, trains=True)["swiglu"],
    by_rows(512, 11008, BF16, trains=True)["swiglu"],
    by_rows(8, 5632, BF16)["swiglu"],
    by_rows(512, 8192, F16, trains=True)["geglu"],
    by_rows(2048, 1000, F32, trains=True)["softmax"],
    by_rows(128, 32000, F32, trains=True)["cross_entropy"],
    by_rows(128, 50257, BF16, trains=True)["cross_entropy"],
    rotary(512, F32),
    rotary(1024, BF16),
    by_rows(1024, 3072, BF16, trains=True)["add_rms_norm"],
    by_rows(1024, 1536, F32, trains=True)["relu_squared"],
    by_rows(128, 32000, F32, trains=True)["kl_div"],
    by_rows(512, 3072, F32, trains=True)["geglu"],
    by_rows(4096, 896, F16, trains=True, aside=True)["rms_norm"],
    by_rows(512, 5120, F32, trains=True, aside=True)["layer_norm"],
    by_rows(640, 4100, BF16, aside=True)["softmax"],
    by_rows(256, 12345, F16, trains=True, aside=True)["cross_entropy"],
]
