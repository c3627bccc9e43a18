"""The schedule `longest_first`: which kernels take it, and the order in which their programs then start."""

import itertools
import runpy

import numpy as np
import pytest
from terrazzo_nvidia import lowering

#: The simulator runs one program after another, so plain accesses can keep a log of their order.
KERNEL = """\
import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def kernel(data, log, count, n):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    trips = tl.zeros((64,), tl.int32)
    for i in range({bounds}):
        trips += tl.load(data + (i & 1) + tl.arange(0, 64))
    {extra}
    place = tl.load(count)
    tl.store(count, place + 1)
    tl.store(log + place * 2, {name})
    tl.store(log + place * 2 + 1, tl.max(trips))
"""
TRIP_BYTES = 256


@pytest.fixture
def load(simulate, monkeypatch, tmp_path):
    """Gives a function of a grid: the schedules that applied, and the names and trips in starting order."""
    simulate("sm90")
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TERRAZZO_VERIFY_IR", "1")

    def load(bounds, extra="pass", name="z * 100 + y * 10 + x", **options):
        (path := tmp_path / "kernel.py").write_text(KERNEL.format(**locals()), encoding="utf-8")
        kernel = runpy.run_path(str(path))["kernel"]

        def launch(*grid, schedule="longest_first"):
            log, count = np.zeros((np.prod(grid), 2), np.int32), np.zeros(2, np.int32)
            compiled = kernel[grid](np.ones(65, np.int32), log, count, 3, schedule=schedule, **options)
            return compiled.metadata.applied_schedule, *log.T.tolist()

        return launch

    return load


@pytest.mark.parametrize(
    "bounds",
    [
        "x",
        "0, min((x + 1) * 32, n * 40), 16",
        "x.to(tl.int64) << 2, 0, -1",
        "x * 8, n * 8, 4",
        "tl.cdiv(tl.multiple_of(x * 64, 64) + n, 48)",
        "-x * n, tl.where(n > 0, 2, 4)",
        "x % (n + 1)",
    ],
)
def test_the_longest_programs_start_first(bounds, load):
    launch = load(bounds)
    (applied, names, trips), (_, *plain) = launch(4, 2), launch(4, 2, schedule="")
    assert applied == "longest_first" and trips == sorted(trips, reverse=True) != plain[1]
    assert sorted(zip(names, trips, strict=True)) == sorted(zip(*plain, strict=True))


@pytest.mark.parametrize(
    ("bounds", "name", "grid", "order"),
    [
        ("x", "y * 10 + x", (3, 3), [2, 12, 1, 11, 0, 10, 22, 21, 20]),
        ("x", "y * 10 + x", (2, 4), [1, 11, 0, 10, 21, 31, 20, 30]),
        ("x", "y * 10 + x", (7, 2), [*range(6, -1, -1), *range(16, 9, -1)]),
        ("x", "z * 10 + x", (2, 1, 2), [1, 11, 0, 10]),
        ("y", "z * 100 + y * 10 + x", (2, 2, 2), [10, 11, 110, 111, 0, 1, 100, 101]),
        ("z", "z * 10 + x", (2, 1, 2), [10, 11, 0, 1]),
    ],
)
def test_heads_go_in_even_groups_that_fit_the_cache(bounds, name, grid, order, load, monkeypatch):
    monkeypatch.setattr(lowering, "_CACHED_BYTES", 6 * TRIP_BYTES)
    assert load(bounds, name=name)(*grid)[1] == order


@pytest.mark.parametrize("options", [{}, {"num_ctas": 2}], ids=str)
def test_each_program_of_any_grid_runs_once(options, load, monkeypatch):
    monkeypatch.setattr(lowering, "_CACHED_BYTES", 6 * TRIP_BYTES)
    launch = load("x", num_warps=1, **options)
    for grid in [(1, 1, 1), (1, 7, 1), (2, 5, 2), (3, 5, 1), (5, 2, 1)]:
        expected = [z * 100 + y * 10 + x for z, y, x in itertools.product(*map(range, grid[::-1]))]
        applied, names, _ = launch(*grid)
        assert applied == "longest_first" and sorted(names) == expected


@pytest.mark.parametrize(
    "kernel",
    [
        {"bounds": "n"},
        {"bounds": "x * n, (x + 1) * n"},
        {"bounds": "x, 9, tl.num_programs(0)"},
        {"bounds": "x, n", "name": "x"},
        {"extra": "for j in range(x, n):\n        trips += tl.load(data + j)"},
        {"extra": "while tl.load(count + 1) < 0:\n        pass"},
        {"extra": "trips += tl.atomic_add(count + 1, 1)"},
        {"extra": "trips += tl.load(count + 1, volatile=True)"},
        {"extra": "trips += tl.inline_asm_elementwise('mov.u32 $0, %ctaid.x;', '=r', [], tl.int32, True, 1)"},
        {"extra": "tl.device_print('here')"},
    ],
    ids=str,
)
def test_other_kernels_keep_their_order(kernel, load):
    assert load(**{"bounds": "x"} | kernel)(3)[:2] == ("", [0, 1, 2])


def test_an_atomic_whose_result_is_unused_is_no_obstacle(load):
    assert load("x", "tl.atomic_add(count + 1, 1)")(3)[:2] == ("longest_first", [2, 1, 0])
