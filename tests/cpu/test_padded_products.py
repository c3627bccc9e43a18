"""Tiles that were chosen for a GPU, of which only a few rows are wanted."""

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def matmul(a, b, c, m, n, k, down, across, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    i, j = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        at = start + tl.arange(0, DEPTH)
        left = tl.load(a + (i % m)[:, None] * k + at[None, :], at[None, :] < k)
        right = tl.load(b + at[:, None] * down + (j % n)[None, :] * across, at[:, None] < k)
        total = tl.dot(left, right, total)
    tl.store(c + i[:, None] * n + j[None, :], total, (i < m)[:, None] & (j < n)[None, :])


def multiply(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = np.full((m + 1, n), 7, np.float32)
    matmul[(terrazzo.cdiv(n, 128),)](
        a, b, c, m, n, k, *(step // b.itemsize for step in b.strides), 64, 128, 32
    )
    assert (c[m] == 7).all()
    return c[:m]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_row_is_the_same_among_any_number_of_others(level, dtype, order):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(63, 75)).astype(dtype), rng.normal(size=(75, 170)).astype(dtype, order)
    whole = multiply(a, b)
    np.testing.assert_allclose(whole, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)
    for rows in (2, 5, 15, 17, 40):
        np.testing.assert_array_equal(multiply(a[:rows], b), whole[:rows])


@pytest.mark.parametrize("order", "CF")
def test_what_an_earlier_launch_left_in_scratch_changes_no_bit(level, order):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(ml_dtypes.bfloat16) for shape in [(15, 75), (75, 42)])
    b, results = np.asarray(b, order=order), []
    for leftover in (1, 1e-39):
        multiply(a, np.full((75, 122), leftover, b.dtype, order))
        results.append(multiply(a, b))
    np.testing.assert_array_equal(*results)


def test_addresses_are_computed_for_rows_that_are_not_stored(level):
    """Their loads still happen, and would fault at an address made of rubbish."""

    @terrazzo.jit
    def kernel(x, table, out, m):
        i = tl.arange(0, 32)
        at = i[:, None] * 32 + i[None, :]
        chosen = tl.dot(tl.load(x + at), tl.load(x + at)).to(tl.int64)
        tl.store(out + at, tl.trans(tl.load(table + chosen)), (i < m)[None, :])
        tl.store(out + 1024, tl.sum(tl.load(table + chosen)))

    x, table = (
        np.random.default_rng(0).integers(0, 3, (32, 32)).astype(np.float32),
        np.arange(200, dtype=np.int32),
    )
    kernel[(1,)](x, table, out := np.zeros(1025, np.int32), 3)
    np.testing.assert_array_equal(out, [*np.where(np.arange(32) < 3, (x @ x).T, 0).flat, (x @ x).sum()])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_threads_add_rows_atomically_at_any_alignment(level, dtype):
    @terrazzo.jit
    def kernel(total, n):
        i = tl.arange(0, 64)
        for _ in range(4):
            tl.atomic_add(total + tl.program_id(0) % 9 + i, 1.0, i < n)

    kernel[(63,)](total := np.zeros(80, dtype), 61)
    np.testing.assert_array_equal(total.astype(np.float64), 28 * np.convolve(np.ones(9), np.arange(72) < 61))
