"""The index of a maximum or a minimum is that of the value, whatever NaNs stand around it."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl

NAN, INF = np.nan, np.inf
ROWS = 16


@terrazzo.jit
def extremes(x, values, indices, ROWS: tl.constexpr, N: tl.constexpr, LEFT: tl.constexpr):
    rows = tl.arange(0, ROWS)
    tile = tl.load(x + rows[:, None] * N + tl.arange(0, N)[None, :])
    most, at = tl.max(tile, 1, return_indices=True, return_indices_tie_break_left=LEFT)
    tl.store(values + rows, most)
    tl.store(indices + rows, at)
    tl.store(indices + ROWS + rows, tl.argmin(tl.trans(tile), 0, tie_break_left=LEFT))
    tl.store(indices + 2 * ROWS, tl.argmax(tl.load(x + tl.arange(0, N)), None, tie_break_left=LEFT))


def first_extreme(row, choose):
    numbers = [number for number in row if number == number]
    return list(row).index(choose(numbers)) if numbers else 0


def check(size, dtype, left):
    rng = np.random.default_rng(size)
    pools = [[NAN], [NAN, -INF], [NAN, INF], [NAN, NAN, NAN, 1], [NAN, -INF, INF, 0, 2], [-INF], [INF]]
    x = np.array([rng.choice(pools[row % len(pools)], size) for row in range(ROWS)], dtype)
    x[7, -1] = -INF
    values, indices = np.zeros(ROWS, dtype), np.full(2 * ROWS + 1, -1, np.int32)
    extremes[(1,)](x, values, indices, ROWS, size, left)
    assert indices.tolist() == [first_extreme(row, choose) for choose in (max, min) for row in x] + [0]
    np.testing.assert_array_equal(values, x[np.arange(ROWS), indices[:ROWS]])


@pytest.mark.parametrize(
    ("size", "dtype", "left"), [(1, np.float32, True), (8, np.float64, False), (37, np.float16, True)]
)
def test_nans_are_skipped_and_tie_with_each_other(mode, size, dtype, left):
    check(size, dtype, left)


@pytest.mark.parametrize(("plugin", "arch"), [("terrazzo_nvidia", "sm80"), ("terrazzo_amd", "gfx942")])
def test_the_padding_of_a_gpu_is_never_the_extreme(simulate, plugin, arch):
    pytest.importorskip(plugin)
    simulate(arch)
    check(37, np.float32, True)
