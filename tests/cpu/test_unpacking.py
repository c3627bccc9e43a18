"""What unpacks quantised weights: joins, small tables and 8-bit floats."""

import mmap

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from pages import protect

DTYPES = [np.uint8, np.float16, ml_dtypes.bfloat16, np.float32, np.int64]


def random(seed, shape, dtype):
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


@terrazzo.jit
def weave(x, out, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Twice over: by joins, and by interleaving."""
    size: tl.constexpr = ROWS * COLUMNS
    columns = tl.arange(0, COLUMNS)[None, :]
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + columns
    a, b, c, d = [tl.load(x + k * size + at, columns < n, 7) for k in (0, 1, 2, 3)]
    flat = tl.arange(0, 4 * size)
    tl.store(out + flat, tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), 4 * size))
    woven = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    tl.store(out + 4 * size + tl.reshape(flat, ROWS, 4 * COLUMNS), woven)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (8, 2), (3, 37), (2, 128)])
def test_joins(level, dtype, shape):
    x, out, n = random(0, (4, *shape), dtype), np.zeros((2, *shape, 4), dtype), shape[1] // 2 + 1
    weave[(1,)](x, out, n, *shape)
    x[..., n:] = 7
    assert (out == np.stack(x, -1)).all()


@terrazzo.jit
def decode(codes, table, out, n, MASK: tl.constexpr, WIDTH: tl.constexpr):
    """Each row has its own table, which is read from memory and then from a tile."""
    rows, columns = tl.arange(0, 2)[:, None], tl.arange(0, 128)[None, :]
    at, start = rows * 128 + columns, table + rows * WIDTH
    code = tl.load(codes + at).to(tl.int32)
    tl.store(out + at, tl.load(start + (code & MASK), columns < n, 5))
    tl.store(out + 256 + at, tl.gather(tl.load(start + tl.arange(0, WIDTH)[None, :]), code - 1, 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("mask", "width"), [(3, 4), (15, 11), (31, 32), (63, 50)])
def test_a_table_at_the_end_of_memory(level, dtype, mask, width):
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    protect(memory.ctypes.data + mmap.PAGESIZE)
    codes, out = random(1, (2, 128), np.uint8) % width, np.zeros((2, 2, 128), dtype)
    for gap in (0, 200):
        table = memory[: mmap.PAGESIZE].view(dtype)[-2 * width - gap :][: 2 * width].reshape(2, width)
        table[:] = random(2, table.shape, dtype)
        decode[(1,)](codes, table, out, 100, mask, width)
        assert (out[0] == np.where(np.arange(128) < 100, np.take_along_axis(table, codes, 1), 5)).all()
        assert (out[1] == np.take_along_axis(np.pad(table, [(0, 0), (1, 0)]), codes, 1)).all()


@terrazzo.jit
def take_near(x, out, first, n, WHICH: tl.constexpr):
    at = tl.arange(0, 256)
    near = at // 2, at ^ 1, tl.abs(at - 37), (at * 7 // 4).to(tl.int64), (at // 3 + 30).to(tl.uint32)
    tl.store(out + at, tl.load(x + first + near[WHICH], at < n, 5))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("which", range(5))
def test_neighbours_between_pages_that_cannot_be_read(level, which, dtype):
    memory = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8)
    for page in (0, 2):
        protect(memory.ctypes.data + page * mmap.PAGESIZE)
    x, at = memory[mmap.PAGESIZE : -mmap.PAGESIZE].view(dtype), np.arange(250)
    indices = [at // 2, at ^ 1, abs(at - 37), at * 7 // 4, at // 3 + 30][which]
    x[:] = random(0, x.shape, dtype)
    for first in (-int(indices.min()), 21, len(x) - 1 - int(indices.max())):
        take_near[(1,)](x, out := np.zeros(256, dtype), first, 250, which)
        assert (out[:250] == x[first + indices]).all() and (out[250:] == 5).all()


def test_a_table_that_no_lane_wants_is_not_read(level):
    @terrazzo.jit
    def unwanted(codes, address, out, n):
        at = tl.arange(0, 64)
        table = address.to(tl.pointer_type(tl.float32))
        tl.store(out + at, tl.load(table + (tl.load(codes + at) >> 4), at % 7 < n, 3.0))

    unwanted[(1,)](random(0, 64, np.uint8), 1 << 40, out := np.zeros(64, np.float32), 0)
    assert (out == 3).all()


def test_a_shifted_code_may_be_negative(level):
    @terrazzo.jit
    def centred(codes, table, out):
        at = tl.arange(0, 256)
        tl.store(out + at, tl.load(table + 8 + (tl.load(codes + at) >> 4).to(tl.int32)))

    codes, table = np.arange(256).astype(np.int8), random(0, 16, np.float32)
    centred[(1,)](codes, table, out := np.zeros(256, np.float32))
    assert (out == table[8 + (codes >> 4)]).all()


def test_every_e4m3_is_widened_exactly(level):
    @terrazzo.jit
    def widen(x, out):
        tl.store(out + tl.arange(0, 256), tl.load(x + tl.arange(0, 256)).to(tl.float32))

    x = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    widen[(1,)](x, out := np.zeros(256, np.float32))
    np.testing.assert_array_equal(out, x.astype(np.float32))
    assert (np.signbit(out) == (np.arange(256) >= 128)).all()
