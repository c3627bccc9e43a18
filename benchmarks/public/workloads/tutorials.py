"""Triton's tutorials, with their own configs."""

import sys
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F

from workloads import BF16, F16, F32, Workload

sys.path.append(str(Path(__file__).parents[2] / "gpu" / "public"))
from callers import tutorials

definitions = cache(tutorials.definitions)


def matmul(m, n, k, dtype, transposed=False, **more):
    def inputs(random):
        return random(m, k), random(n, k).T if transposed else random(k, n)

    title = f"matmul {m}x{n}x{k}{' by a transpose' * transposed}"
    return Workload(
        title, dtype, inputs, lambda: definitions("03", "matmul").matmul, torch.matmul, compiles=False, **more
    )


def attention(heads, tokens, width, causal, **more):
    def ours():
        function = definitions("06", "_attention")._attention.apply
        return lambda q, k, v: function(q, k, v, causal, width**-0.5, False)

    return Workload(
        f"{'causal ' * causal}attention {heads}x{tokens}x{width}",
        F16,
        lambda random: [random(1, heads, tokens, width) for _ in "qkv"],
        ours,
        partial(F.scaled_dot_product_attention, is_causal=causal),
        compiles=False,
        **more,
    )


ALL = [
    *(matmul(size, size, size, F32) for size in (256, 1024, 2048)),
    *(matmul(rows, 4096, 4096, F32) for rows in (1, 4, 16)),
    *(matmul(rows, 1024, 1024, F32) for rows in (1, 8)),
    matmul(4, 4096, 4096, F32, transposed=True),
    matmul(512, 3072, 768, F32, transposed=True),
    matmul(1000, 1500, 700, F32),
    matmul(1024, 1024, 1024, BF16),
    matmul(1, 4096, 4096, BF16, transposed=True),
    matmul(512, 512, 512, F16),
    attention(8, 1024, 64, True),
    attention(4, 2048, 128, False),
    attention(8, 512, 64, True, trains=True),
    Workload(
        "layer norm 2048x1024",
        F16,
        lambda random: (random(2048, 1024), (1024,), random(1024), random(1024), 1e-5),
        lambda: definitions("05", "LayerNorm").LayerNorm.apply,
        lambda *args: F.layer_norm(*args),
        trains=True,
    ),
    matmul(900, 1300, 1100, F32),
    matmul(2, 11008, 2048, F32),
    matmul(12, 3072, 768, F32),
    attention(16, 256, 128, True, trains=True),
    matmul(1536, 2304, 768, F32, aside=True),
    matmul(6, 5120, 2560, F32, transposed=True, aside=True),
    attention(12, 768, 32, False, aside=True),
]
