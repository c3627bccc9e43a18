"""Writes a sample bundle: `python make_sample.py samples/NAME.tzb`, in this folder.

Add a sample whenever the format or a plugin's ABI gets a new version. Never change or remove an old one.
"""

import sys

import numpy as np
import terrazzo
import terrazzo.language as tl
from terrazzo.tools.tensor_descriptor import TensorDescriptor

ARCHITECTURES = ("x86-64-v2", "armv8-a", "sm80", "sm90", "gfx942")


@terrazzo.jit
def negate(value):
    return -value


@terrazzo.jit
def arguments(
    out,
    flag,
    one,
    pair,
    small: tl.int8,
    half: tl.float16,
    brain: tl.bfloat16,
    wide: tl.float64,
    FN: tl.constexpr,
    KIND: tl.constexpr,
    LOW: tl.constexpr = -1e999,
):
    values = flag, tl.to_tensor(one), pair[0], pair[1], small, half, brain, wide
    for k in tl.static_range(8):
        tl.store(out + k, FN(values[k].to(KIND)))
    tl.store(out + 8, LOW)


@terrazzo.jit
def square(matrices, SIZE: tl.constexpr):
    tile = matrices.load([tl.program_id(0) * SIZE, 0])
    matrices.store([tl.program_id(0) * SIZE, 0], tl.dot(tile, tile).to(tile.dtype))


@terrazzo.jit(debug=True)
def report(x):
    value = tl.load(x + tl.program_id(0))
    tl.device_assert(value < 10, "too large")
    tl.device_print("value", value)


def compiled(arch):
    at = {"grid": (1,), "arch": arch}
    yield arguments.warmup(np.float64, True, 1, (2**40, 0.5), 2, 0.0, 0.0, 0.0, negate, tl.float64, **at)
    yield square.warmup(TensorDescriptor.from_tensor(np.zeros((32, 32), np.float16), [32, 32]), 32, **at)
    yield report.warmup(np.int32, **at)


if __name__ == "__main__":
    terrazzo.aot.save(sys.argv[1], [kernel for arch in ARCHITECTURES for kernel in compiled(arch)])
