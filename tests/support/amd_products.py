"""A loop of products with exact results, in many forms, and the main loop of its assembly for an AMD chip."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import terrazzo
import terrazzo.language as tl

F16, F32, I8, BF8 = np.float16, np.float32, np.int8, ml_dtypes.float8_e5m2
_READER = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu" / "machine_code.py"))


def main_loop(kernel):
    """The instructions of the innermost loop with the most matrix products, one on each line."""
    _, loop = _READER["kernel_and_main_loop"](kernel.asm["amdgcn"])
    return "\n".join(loop)


def whole_numbers(shape, dtype=F16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


@terrazzo.jit
def product(
    a, b, out, rows_of_a, first, M, N, K, a_row, a_step, b_step, b_column,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    rows, columns, depth = tl.arange(0, TILE_M), tl.arange(0, TILE_N), tl.arange(0, TILE_K)
    picked_rows, picked_columns = rows, columns
    if FORM == "gathered":
        picked_rows = tl.load(rows_of_a + rows, rows < M, 0)
    if FORM == "wrapped":
        picked_columns = (first + columns) % N
    total = tl.zeros((TILE_M, TILE_N), out.dtype.element_ty)
    for done in range(0, K, TILE_K):
        k = done + depth
        left = a + picked_rows[:, None] * a_row + k[None, :] * a_step
        right = b + k[:, None] * b_step + picked_columns[None, :] * b_column
        x = tl.load(left, (rows < M)[:, None] & (k < K)[None, :], 0.0)
        y = tl.load(right, (k < K)[:, None] & (columns < N)[None, :], 0.0)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.store(out + rows[:, None] * TILE_N + columns[None, :], total)


def multiply(shape, tile, dtype=F16, orders="CC", form="", first=0, **options):
    """Checks the whole tile, so that what is masked must have been zero. Returns the kernel."""
    m, n, k = shape
    a, b = whole_numbers((m, k), dtype).copy(orders[0]), whole_numbers((k, n), dtype).copy(orders[1])
    rows = np.random.default_rng(m).permutation(m).astype(np.int32)
    out = np.full(tile[:2], 7, np.int32 if dtype is I8 else F32)
    strides = [stride // a.itemsize for stride in (*a.strides, *b.strides)]
    kernel = product[(1,)](a, b, out, rows, first, m, n, k, *strides, *tile, form, **options)
    columns = np.fmod(first + np.arange(n), n) if form == "wrapped" else np.arange(n)
    expected = np.zeros_like(out)
    expected[:m, :n] = (a[rows] if form == "gathered" else a).astype(F32) @ b[:, columns].astype(F32)
    np.testing.assert_array_equal(out, expected)
    return kernel
