"""Buffer loads and stores are right for any tensor, and are used only where that is proven."""

import mmap

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl


@pytest.fixture(autouse=True)
def _on_gfx942(simulate):
    simulate("gfx942")


@pytest.fixture
def large():
    """Over 4 GiB, of which only the pages that are touched take memory."""
    return np.frombuffer(mmap.mmap(-1, 2**32 + 8192), np.uint8)


@terrazzo.jit
def move(x, y, first, n, ROW: tl.constexpr, COLUMN: tl.constexpr):
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 128)[None, :]
    at, inside = first + rows.to(tl.int64) * ROW + columns.to(tl.int64) * COLUMN, columns < n
    tl.store(y + at, tl.load(x + at, inside & (rows != 3), 9) + 1, inside)


@pytest.mark.parametrize(
    ("row", "column", "first", "is_buffer"),
    [
        (128, 1, 2**32, True),
        (-256, -1, 2**31 + 16, True),
        (-(2**20), 1, 2**32, True),
        (2**20, 2**25, 0, False),
    ],
)
def test_far_offsets_and_negative_steps(large, row, column, first, is_buffer):
    at = first + np.arange(16)[:, None] * row + np.arange(128) * column
    large[at] = expected = np.random.default_rng(0).integers(0, 200, at.shape, np.uint8)
    kernel = move[(1,)](large, large, first, 77, row, column)
    expected[3, :77] = 9
    expected[:, :77] += 1
    np.testing.assert_array_equal(large[at], expected)
    assert ("buffer_load" in kernel.asm["amdgcn"]) == ("buffer_store" in kernel.asm["amdgcn"]) == is_buffer


@terrazzo.jit
def gather_run(x, out, first, n, UNIT: tl.constexpr):
    i = tl.arange(0, 256)
    tl.store(out + i, tl.load(x + 2**31 + (first * UNIT + i), i < n))


@pytest.mark.parametrize(("first", "unit"), [(2**31 - 100, 1), (-(2**23), 256)], ids=["wraps", "negative"])
def test_offsets_of_32_bits(large, first, unit):
    at, out = (
        2**31 + (first * unit + np.arange(256)).astype(np.int32).astype(np.int64),
        np.zeros(256, np.uint8),
    )
    large[at] = np.arange(256)
    kernel = gather_run[(1,)](large, out, first, 256, unit)
    assert ("buffer_load" in kernel.asm["amdgcn"]) == (unit == 256)
    np.testing.assert_array_equal(out, np.arange(256))
