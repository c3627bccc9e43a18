"""What fusing, trimming and updating in place must not change."""

import fractions
import mmap

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from pages import protect


@terrazzo.jit
def copy_plus_one(source, target, n, source_step, target_step, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(target + i * target_step, tl.load(source + i * source_step, i < n) + 1, i < n)


@pytest.mark.parametrize("shift", [-150, -33, -1, 0, 1, 8, 149, 150])
def test_a_load_does_not_see_the_store_that_it_is_fused_with(level, shift):
    memory = np.arange(500, dtype=np.float32)
    expected = memory.copy()
    expected[200 + shift : 350 + shift] = memory[200:350] + 1
    copy_plus_one[(1,)](memory[200:], memory[200 + shift :], 150, 1, 1, 256)
    np.testing.assert_array_equal(memory, expected)


@pytest.mark.parametrize("step", [-1, 0, 2])
def test_overlap_is_found_for_any_stride(level, step):
    memory = np.arange(500, dtype=np.int16)
    expected = memory.copy()
    expected[150:250] = memory[200 + step * np.arange(100)] + 1
    copy_plus_one[(1,)](memory[200:], memory[150:], 100, step, 1, 128)
    np.testing.assert_array_equal(memory, expected)


def test_rows_that_overlap_each_other_are_updated_once(level):
    @terrazzo.jit
    def kernel(x, stride):
        at = x + tl.arange(0, 4)[:, None] * stride + tl.arange(0, 64)[None, :]
        tl.store(at, tl.load(at) + 1)

    for stride in (0, 16, 64):
        x = np.zeros(256, np.int32)
        kernel[(1,)](x, stride)
        np.testing.assert_array_equal(x, np.arange(256) < 3 * stride + 64)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_a_masked_tail_does_not_touch_the_next_page(level, dtype):
    pages = mmap.mmap(-1, 3 * mmap.PAGESIZE)
    whole = np.frombuffer(pages, dtype)
    for page in (0, 2):
        protect(whole.ctypes.data + page * mmap.PAGESIZE)
    page = whole.reshape(3, -1)[1]
    for n in (1, 5, 37):
        page[:] = 3
        copy_plus_one[(1,)](page[-n:], page[-n:], n, 1, 1, 128)
        copy_plus_one[(1,)](page[n - 1 :], page[n - 1 :], n, -1, -1, 128)
        assert (page[-n:] == 4).all() and (page[:n] == 4).all() and (page[n:-n] == 3).all()


@pytest.mark.parametrize("n", [0, 1, 8, 31, 32, 99, 199, 200, 300])
def test_elements_beyond_a_mask_still_count(level, n):
    @terrazzo.jit
    def kernel(x, out, n, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        y = tl.load(x + i, i < n, other=2) * 3 + 1
        tl.store(out, tl.sum(y))
        tl.store(out + 1, tl.min(y))
        tl.store(out + 2, tl.sum(y * i))
        tl.store(out + 3 + i, y)

    x, out = np.arange(10, 310, dtype=np.int32), np.zeros(203, np.int32)
    kernel[(1,)](x, out, n, 200)
    y = np.where(np.arange(200) < n, x[:200], 2) * 3 + 1
    np.testing.assert_array_equal(out, [y.sum(), y.min(), y @ np.arange(200), *y])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_long_sum_of_narrow_floats_does_not_stall(level, dtype):
    @terrazzo.jit
    def kernel(x, out):
        ones = tl.load(x + tl.arange(0, 32768))
        tl.store(out, tl.sum(ones))
        tl.store(out + 1, tl.max(tl.cumsum(ones)))
        tl.store(out + 2, tl.max(tl.sum(ones.reshape(8192, 4), 0)))

    out = np.zeros(3)
    kernel[(1,)](np.ones(32768, dtype), out)
    np.testing.assert_array_equal(out, [32768, 32768, 8192])


def test_a_mask_whose_index_wraps(level):
    @terrazzo.jit
    def kernel(out, start, limit):
        i = tl.arange(0, 64)
        tl.store(out + i, 1, start + i < limit)

    for start, limit in ((2**31 - 20, 2**31 - 10), (-(2**31), -(2**31) + 9), (2**31 - 64, 5)):
        out = np.zeros(64, np.int32)
        kernel[(1,)](out, start, limit)
        np.testing.assert_array_equal(out, (start + np.arange(64)).astype(np.int32) < limit)


def test_a_carried_tile_that_is_read_out_of_order(level):
    @terrazzo.jit
    def kernel(x, steps):
        at = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tile = tl.load(at)
        for _ in range(steps):
            tile = tl.dot(tile, tl.trans(tile), tile) % 7 + tl.flip(tile, 1)
        tl.store(at, tile)

    x = np.random.default_rng(0).integers(0, 5, (16, 16)).astype(np.float32)
    expected = x.copy()
    for _ in range(3):
        expected = (expected @ expected.T + expected) % 7 + expected[:, ::-1]
    kernel[(1,)](x, 3)
    np.testing.assert_array_equal(x, expected)


def test_a_gather_and_a_scatter_whose_mask_is_never_true(level):
    @terrazzo.jit
    def kernel(x, out):
        i = tl.arange(0, 16)
        never, picks = (tl.arange(0, 1) > 3).broadcast_to(16), tl.load(x + i)
        tl.store(x + picks, 5, never)
        tl.store(out + i, tl.load(x + picks, never, other=7))

    kernel[(1,)](x := np.zeros(16, np.int32), out := np.zeros(16, np.int32))
    assert (x == 0).all() and (out == 7).all()


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("gap", [0, 1, 39, 40, 41, 60, 61, -40, 700])
def test_two_stores_in_one_loop_keep_their_order(level, step, gap):
    @terrazzo.jit
    def kernel(x, gap, STEP: tl.constexpr):
        i, j = tl.arange(0, 4)[:, None], tl.arange(0, 64)[None, :]
        at = x + i * 100 + j * STEP
        first, second = tl.load(at, j < 40), tl.load(at + gap, j < 40)
        tl.store(at, first - second, j < 40)
        tl.store(at + gap, first * second, j < 40)

    x = np.arange(1200, dtype=np.int32)
    at, expected = 50 + np.arange(4)[:, None] * 100 + np.arange(40) * step, x.copy()
    expected[at] = x[at] - x[at + gap]
    expected[at + gap] = x[at] * x[at + gap]
    kernel[(1,)](x[50:], gap, step)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("target", [0, 130, 2000])
@pytest.mark.parametrize("scatter", [False, True])
def test_rows_that_are_looked_up_may_overlap_the_store(level, target, scatter):
    @terrazzo.jit
    def kernel(source, target, ids, count, width, SCATTER: tl.constexpr):
        i, j = tl.arange(0, 8), tl.arange(0, 128)[None, :]
        picked, plain = tl.load(ids + i, i < count)[:, None] * width + j, i[:, None] * width + j
        inside = (i < count)[:, None] & (j < width)
        rows = tl.load(source + (plain if SCATTER else picked), inside)
        tl.store(target + (picked if SCATTER else plain), rows, inside)

    x, ids = np.arange(3000, dtype=np.float32), np.array([5, 0, 7, 2, 1, 3], np.int32)
    picked, plain = (rows[:, None] * 101 + np.arange(101) for rows in (ids, np.arange(6)))
    expected = x.copy()
    expected[target + (picked if scatter else plain)] = x[plain if scatter else picked]
    kernel[(1,)](x, x[target:], ids, 6, 101, scatter)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("start", [0, 77, -300, 2**31 - 200])
@pytest.mark.parametrize("period", [1, 3, 32, 100, 4000, -100])
def test_indices_that_come_round_within_a_row(level, start, period):
    @terrazzo.jit
    def kernel(x, out, start, period):
        i = start + tl.arange(0, 500)
        tl.store(out + tl.arange(0, 500), tl.load(x + i % period) * 100 + tl.load(x + i // period % 7))

    x, out = np.arange(8001, dtype=np.int32), np.zeros(500, np.int32)
    kernel[(1,)](x[4000:], out, start, period)
    i = (start + np.arange(500)).astype(np.int32).astype(np.int64)
    remainder = np.fmod(i, period)
    np.testing.assert_array_equal(
        out, (4000 + remainder) * 100 + 4000 + np.fmod((i - remainder) // period, 7)
    )


@pytest.mark.parametrize("lengths", [(), (0,), (5, 5), (200, 3), (3, 70, 9), (8, 16, 199, 300)])
def test_a_carried_tile_whose_tail_moves(level, lengths):
    @terrazzo.jit
    def kernel(x, lengths, count, out):
        i, total = tl.arange(0, 200), tl.full((200,), 1, tl.int32)
        for k in range(count):
            total = total * 2 + tl.load(x + i, i < tl.load(lengths + k), other=3)
        tl.store(out, tl.sum(total))
        tl.store(out + 1 + i, total)

    x, out, total = np.arange(200, dtype=np.int32), np.zeros(201, np.int32), np.ones(200, np.int32)
    for length in lengths:
        total = total * 2 + np.where(np.arange(200) < length, x, 3)
    kernel[(1,)](x, np.array([*lengths, 0], np.int32), len(lengths), out)
    np.testing.assert_array_equal(out, [total.sum(), *total])


@pytest.mark.parametrize(("rows", "width"), [(16, 256), (13, 199), (3, 31), (0, 0)])
def test_distant_rows_are_reduced_side_by_side(level, rows, width):
    @terrazzo.jit
    def kernel(x, out, pitch, rows, width):
        i, j = tl.arange(0, 16), tl.arange(0, 256)
        tile = tl.load(x + i[:, None] * pitch + j[None, :], (i < rows)[:, None] & (j < width)[None, :], 5)
        tl.store(out + i, tl.sum(tile, 1))
        tile = tl.load(x + i[:, None] * pitch + j[None, :], (i < rows)[:, None] & (j < width)[None, :], 7)
        tl.store(out + 16 + j, tl.max(tl.cumsum(tile, 0), 0))

    x, out = np.random.default_rng(0).integers(-99, 99, (16, 600), np.int32), np.zeros(272, np.int32)
    kernel[(1,)](x, out, 600, rows, width)
    inside = (np.arange(16) < rows)[:, None] & (np.arange(256) < width)
    sums, peaks = np.where(inside, x[:, :256], 5).sum(1), np.where(inside, x[:, :256], 7).cumsum(0).max(0)
    np.testing.assert_array_equal(out, [*sums, *peaks])


@pytest.mark.parametrize("n", [0, 100, 128, 700])
def test_an_accumulator_that_is_only_reduced(level, n):
    @terrazzo.jit
    def kernel(x, out, n):
        i, j = tl.arange(0, 4), tl.arange(0, 128)
        rows, columns, peaks = tl.full((4, 128), 2, tl.int32), i[:, None] * j, j - 200
        for start in range(0, n, 128):
            tile = tl.load(x + i[:, None] * 768 + start + j, start + j < n, other=1)
            rows, columns, peaks = rows + tile, tile + columns, tl.maximum(peaks, tl.min(tile, 0))
        tl.store(out + i, tl.sum(rows, 1))
        tl.store(out + 4 + j, tl.sum(columns, 0))
        tl.store(out + 132, tl.max(peaks))

    x, out = np.random.default_rng(0).integers(-99, 99, (4, 768), np.int32), np.zeros(133, np.int32)
    kernel[(1,)](x, out, n)
    tiles = np.where(np.arange(768) < n, x, 1).reshape(4, 6, 128)[:, : -(-n // 128)]
    columns, peak = tiles.sum((0, 1)) + 6 * np.arange(128), tiles.min(0).max(initial=-73)
    np.testing.assert_array_equal(out, [*(tiles.sum((1, 2)) + 256), *columns, peak])


def test_a_long_chain_of_ops(level):
    @terrazzo.jit
    def kernel(x):
        i = tl.arange(0, 24)
        value = tl.load(x + i)
        for step in tl.static_range(400):
            value = value * 3 ^ step
        tl.store(x + i, value)

    x = np.arange(24, dtype=np.int32)
    expected = x.copy()
    for step in range(400):
        expected = expected * 3 ^ step
    kernel[(1,)](x)
    np.testing.assert_array_equal(x, expected)


def test_code_does_not_grow_with_the_block():
    x = np.zeros(1, np.float32)
    small, large = (copy_plus_one.warmup(x, x, 5, 1, 1, block, grid=(1,)) for block in (1024, 1 << 20))
    assert small.asm["llir"].count("\n") == large.asm["llir"].count("\n")
    assert " x float>" in large.asm["llir"]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_vectors_of_integers_are_divided_exactly(level, dtype):
    """Dividends lie at and beside multiples of the divisor, where a rounded reciprocal would go wrong."""

    @terrazzo.jit
    def kernel(x, y, out):
        i = tl.program_id(0) * 16 + tl.arange(0, 16)
        dividend, divisor = tl.load(x + i), tl.load(y + i)
        tl.store(out + i, dividend // divisor)
        tl.store(out + 4096 + i, dividend % divisor)
        tl.store(out + 8192 + i, dividend // 49)

    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    tops = [min(top, limits.max) for top in (2**12, 2**31 - 1, 2**32 - 1, 2**63 - 1) for _ in range(1024)]
    y = [int(rng.integers(1, 1 << int(rng.integers(1, top.bit_length())), endpoint=True)) for top in tops]
    x = [
        min(max(int(rng.integers(top)) // d * d + int(rng.integers(-1, 2)), 0), top)
        for top, d in zip(tops, y, strict=True)
    ]
    signs = rng.choice([1, -1] if limits.min else [1], (2, 256)).repeat(16, 1).tolist()
    x, y = (
        [sign * each for sign, each in zip(*pair, strict=True)] for pair in zip(signs, (x, y), strict=True)
    )
    kernel[(256,)](np.array(x, dtype), np.array(y, dtype), out := np.zeros((3, 4096), dtype))
    quotients = [int(fractions.Fraction(n, d)) for n, d in zip(x, y, strict=True)]
    remainders = [n - q * d for n, q, d in zip(x, quotients, y, strict=True)]
    assert out.tolist() == [quotients, remainders, [int(fractions.Fraction(n, 49)) for n in x]]


@pytest.mark.parametrize("step", [2, 3, 4])
@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
def test_spaced_elements_under_any_mask(level, dtype, step):
    @terrazzo.jit
    def kernel(x, live, out, STEP: tl.constexpr):
        i = tl.arange(0, 50)
        tl.store(out + i, tl.load(x + i * STEP, tl.load(live + i), other=-1))

    rng = np.random.default_rng(0)
    x, live = rng.integers(0, 99, 50 * step).astype(dtype), rng.random(50) < 0.7
    kernel[(1,)](x, live, out := np.zeros(50, dtype), step)
    np.testing.assert_array_equal(out, np.where(live, x[::step], -1))


@pytest.mark.parametrize("width", [2, 4, 16, 64])
@pytest.mark.parametrize("dtypes", [(np.int32, np.int8), (np.int64, np.int16), (np.int64, np.int32)])
def test_a_narrowed_column_is_stored_without_its_neighbours(level, dtypes, width):
    @terrazzo.jit
    def kernel(x, out, sums, rows, WIDTH: tl.constexpr):
        r, c = tl.arange(0, 32)[:, None], tl.arange(0, WIDTH)[None, :]
        value = tl.load(x + r * WIDTH + c) * 3
        tl.store(out + r * WIDTH + c, value, (c < 1) & (r < rows))
        tl.store(sums + r, tl.sum(value, 1)[:, None])

    x, out = np.full((32, width), -1, dtypes[0]), np.zeros((32, width), dtypes[1])
    kernel[(1,)](x, out, np.zeros(32, np.int64), 32, width)
    assert out.tolist() == [[-3] + [0] * (width - 1)] * 32
