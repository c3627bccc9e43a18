"""A descriptor's `gather` and `scatter` by TMA, simulated against NumPy."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import simulator
from terrazzo.tools.tensor_descriptor import TensorDescriptor
from terrazzo_nvidia.tma import mbarrier
from terrazzo_nvidia.tma import ops as tma

from .test_hopper_rules import TRY_WAIT, with_no_barrier, with_no_fence, without
from .test_tma import whole_numbers


@pytest.fixture(autouse=True)
def blackwell(simulate, monkeypatch):
    simulate("sm100")
    monkeypatch.setenv("TERRAZZO_VERIFY_IR", "1")


def gathered(x, rows, column, width, fill=0.0):
    out = np.full((len(rows), width), fill)
    for k, row in enumerate(rows.tolist()):
        inside = [j for j in range(width) if 0 <= row < len(x) and 0 <= column + j < x.shape[1]]
        out[k, inside] = [x[row, column + j] for j in inside]
    return out


def scatter(x, rows, column, tile):
    for (k, j), value in np.ndenumerate(tile):
        if 0 <= int(rows[k]) < len(x) and 0 <= column + j < x.shape[1]:
            x[rows[k], column + j] = value


def some_rows(count, height, dtype=np.int32, seed=0):
    """All differ. Some lie before the tensor or after it, and some are as far out as their type allows."""
    rows, limits = np.random.default_rng(seed).permutation(height + 8)[:count] - 4, np.iinfo(dtype)
    rows = rows.astype(dtype)
    rows[[1, 6]] = limits.max, limits.min or limits.max // 2 + 1
    return rows


@terrazzo.jit
def move_rows(source, target, flat, rows, panel, COUNT: tl.constexpr, STEP: tl.constexpr):
    taken, put = tl.load(rows + tl.arange(0, COUNT)), tl.load(rows + COUNT + tl.arange(0, COUNT))
    tile = source.gather(taken, panel * STEP)
    tl.store(flat + tl.arange(0, tile.numel).reshape(tile.shape), tile)
    target.scatter(tile, put, panel * STEP)


def check_move(dtype, tile, panel, step=None, padding="zero", index=np.int32, **options):
    """Returns whether TMA gathers, and whether it scatters."""
    (count, width), step = tile, step or tile[1]
    x, y = (
        whole_numbers((count + 5, 2 * width - 16 // np.dtype(dtype).itemsize), dtype, k, 99) for k in (0, 1)
    )
    rows, flat = np.stack([some_rows(count, len(x), index, k) for k in (0, 1)]), np.ones(tile, dtype)
    expected, stored = (
        gathered(x, rows[0], panel * step, width, np.nan if padding == "nan" else 0.0),
        y.copy(),
    )
    scatter(stored, rows[1], panel * step, expected)
    descriptors = (
        TensorDescriptor.from_tensor(x, [1, width], padding),
        TensorDescriptor.from_tensor(y, [1, width]),
    )
    ptx = move_rows[(1,)](*descriptors, flat, rows, panel, count, step, **options).asm["ptx"]
    np.testing.assert_array_equal(flat, expected)
    np.testing.assert_array_equal(y, stored)
    return "gather4" in ptx, "scatter4" in ptx


@pytest.mark.parametrize(
    ("dtype", "tile", "options"),
    [
        (np.float16, (8, 16), {"padding": "nan"}),
        (np.float16, (64, 128), {"index": np.int64}),
        (np.int8, (16, 64), {"index": np.uint32, "num_warps": 8}),
        (np.float32, (32, 128), {"index": np.int16, "num_warps": 1}),
        (np.float64, (512, 4), {"num_warps": 8}),
        (np.float16, (64, 32), {"num_ctas": 2}),
        (np.float16, (16, 256), {"num_ctas": 2}),
    ],
)
def test_rows_and_columns_inside_and_outside(dtype, tile, options):
    for panel in (-1, 0, 3):
        assert check_move(dtype, tile, panel, **options) == (True, True)


@pytest.mark.parametrize(
    ("chip", "tile", "step", "used"),
    [
        ("sm100", (16, 32), 3, (False, False)),
        ("sm100", (16, 32), 8, (True, False)),
        ("sm100", (16, 8), 8, (False, False)),
        ("sm100", (12, 32), 32, (False, False)),
        ("sm120", (16, 32), 32, (True, False)),
        ("sm90", (16, 32), 32, (False, False)),
    ],
)
def test_what_tma_might_not_do_is_left_to_threads(simulate, chip, tile, step, used):
    simulate(chip)
    for panel in (-1, 2):
        assert check_move(np.float16, tile, panel, step) == used


@pytest.mark.parametrize(
    ("stages", "options"),
    [(1, {}), (2, {"num_warps": 8}), (4, {"schedule": "producer"}), (3, {"schedule": "tma+persistent"})],
)
def test_a_product_of_gathered_rows(example, stages, options):
    a, b, out = whole_numbers((150, 200)), whole_numbers((72, 200)), np.ones((150, 72), np.float16)
    taken, put, expected = some_rows(128, 150), some_rows(128, 150, seed=1), out.copy()
    taken[8:40] = 7
    scatter(expected, put, 0, gathered(a, taken, 0, 200) @ b.T)
    launch = example("../benchmarks/gpu/products").routed_matmul
    ptx = launch(a, b, out, taken, put, (64, 64, 64), 2, num_stages=stages, **options).asm["ptx"]
    np.testing.assert_array_equal(out, expected)
    assert "gather4" in ptx and "scatter4" in ptx and "cp.async.c" not in ptx


def shuffle(x, y, height, trips):
    """Each trip makes its own descriptors, and gathers what the last one has scattered."""
    for trip in range(trips):
        source = tl.make_tensor_descriptor(x, [height - trip, 32], [32, 1], [1, 32])
        target = tl.make_tensor_descriptor(y, [height - trip, 32], [32, 1], [1, 32])
        for turn in tl.range(2, num_stages=3):
            tile = source.gather(tl.arange(0, 32) * 5 % 37 - turn, 0) + 1
            target.scatter(tile, tl.arange(0, 32) * 7 % 37 - 1, 0)
            target.scatter(tile, tl.arange(0, 32) * 8 % 37 - 1, 0)


def check_shuffle(overlaps, height=36):
    x = whole_numbers((36, 32), most=99)
    y = x if overlaps else np.zeros_like(x)
    source = x.copy()
    target = source if overlaps else y.copy()
    for trip, turn in np.ndindex(2, 2):
        size = max(height - trip, 0)
        tile = gathered(source[:size], np.arange(32) * 5 % 37 - turn, 0, 32)
        for step in (7, 8):
            scatter(target[:size], np.arange(32) * step % 37 - 1, 0, tile + 1)
    assert "scatter4" in terrazzo.jit(shuffle)[(1,)](x, y, height, 2).asm["ptx"]
    np.testing.assert_array_equal(y, target)


@pytest.mark.parametrize(("overlaps", "height"), [(True, 36), (False, 36), (False, 0)])
def test_copies_keep_the_order_of_the_program(overlaps, height):
    check_shuffle(overlaps, height)


@pytest.mark.parametrize(
    "switch_off",
    [
        without(TRY_WAIT, mbarrier.wait),
        without("expect_tx"),
        without("bulk.commit_group"),
        without("bulk.wait_group", tma.store),
        without("bulk.wait_group", tma.order),
        without("barrier.cta", tma.order),
        with_no_barrier(tma.store, ends="read"),
        with_no_fence(tma.store),
    ],
)
def test_each_wait_is_needed(switch_off, monkeypatch, tmp_path):
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    switch_off(monkeypatch)
    with pytest.raises(simulator.SimulationError):
        check_shuffle(overlaps=False)


def test_rows_that_repeat_take_one_of_their_values():
    x, y, flat = (
        whole_numbers((32, 16), most=99),
        np.zeros((4, 16), np.float16),
        np.ones((32, 16), np.float16),
    )
    rows = np.int32([np.arange(32), np.arange(32) % 4])
    move_rows[(1,)](*(TensorDescriptor.from_tensor(each, [1, 16]) for each in (x, y)), flat, rows, 0, 32, 16)
    assert (x.reshape(8, 4, 16) == y).any(0).all()
