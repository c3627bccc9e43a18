"""A program whose kernel depends on its argument, for runs with the alias that share PyTorch's caches."""

import sys

import torch
import triton
import triton.language as tl
from torch._dynamo.utils import counters

FACTOR = tl.constexpr(int(sys.argv[1]))


@triton.jit
def scale(x, y):
    tl.store(y, tl.load(x) * FACTOR)


KERNELS = {"scale": scale}


@torch.library.triton_op("tests::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    torch.library.wrap_triton(KERNELS["scale"])[(1,)](x, y)
    return y


def launched(x):
    y = torch.empty_like(x)
    scale[(1,)](x, y)
    return y


results = [
    torch.compile(each, fullgraph=True)(torch.ones(1)).item() for each in (lambda x: scaled(x), launched)
]
print(*results, counters["inductor"]["fxgraph_cache_hit"])
