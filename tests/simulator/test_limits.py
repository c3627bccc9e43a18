"""The simulator refuses the launches that its chip refuses, as the driver does."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import CompilationError, OutOfResources, TargetError
from terrazzo.simulator import kernel as engine


@terrazzo.jit
def count(out):
    tl.atomic_add(out, 1)


@pytest.mark.parametrize(
    ("arch", "grid", "message"),
    [
        ("sm80", (1, 65536), "65535 programs along axis 1; put the long dimension on axis 0"),
        ("sm90", (1, 1, 65536), "65535 programs along axis 2"),
        ("gfx942", (2**24,), "16777215 programs along axis 0"),
        ("gfx1100", (2**25,), "33554431 programs along axis 0"),
        ("gfx1201", (1, 65537), "65536 programs along axis 1"),
    ],
)
def test_a_grid_that_is_too_long(simulate, arch, grid, message):
    simulate(arch)
    out = np.zeros(1, np.int32)
    compiled = count[(1,)](out)
    for kernel in (count, compiled):
        with pytest.raises(ValueError, match=f"of count is too large.* at most {message}"):
            kernel[grid](out)
    assert out[0] == 1


@pytest.mark.parametrize(
    ("arch", "num_warps", "limit"),
    [("sm86", 1, 84 * 16), ("sm90", 32, 144 * 2), ("gfx942", 16, 320 * 2), ("gfx1100", 32, 96)],
)
def test_a_cooperative_grid_must_fit_on_the_largest_device(simulate, arch, num_warps, limit):
    simulate(arch)
    out, options = np.zeros(1, np.int32), {"num_warps": num_warps, "launch_cooperative_grid": True}
    with pytest.raises(TargetError, match=f"more than {limit} of its programs.*make it smaller"):
        count[1, limit + 1](out, **options)
    count[(limit,)](out, **options)
    assert out[0] == limit


def test_all_the_programs_of_a_cooperative_grid_can_wait_for_each_other(simulate, monkeypatch):
    @terrazzo.jit
    def meet(arrived, seen):
        tl.atomic_add(arrived, 1)
        attempts = 0
        while (tl.atomic_add(arrived, 0) < tl.num_programs(0)) & (attempts < 1000):
            attempts += 1
        tl.store(seen + tl.program_id(0), tl.atomic_add(arrived, 0))

    simulate("sm80")
    monkeypatch.setattr(engine, "_MAX_RESIDENT", 2)
    seen = np.zeros(3, np.int32)
    meet[(3,)](np.zeros(1, np.int32), seen, num_warps=1, launch_cooperative_grid=True)
    assert seen.tolist() == [3, 3, 3]


@pytest.mark.needs("ptxas")
def test_more_registers_than_a_block_has(simulate):
    @terrazzo.jit
    def center(x):
        row = x + tl.arange(0, 65536)
        values = tl.load(row)
        tl.store(row, values - tl.max(values))

    simulate("sm90")
    with pytest.raises(OutOfResources, match=r"threads.*1024"):
        center[(1,)](np.zeros(65536, np.float32), num_warps=32, maxnreg=255)


def test_more_threads_than_a_workgroup_has(simulate):
    simulate("gfx942")
    with pytest.raises(OutOfResources, match=r"threads.*2048.*1024"):
        count[(1,)](np.zeros(1, np.int32), num_warps=32)


@pytest.mark.needs("ptxas")
def test_more_parameters_than_a_kernel_has(simulate):
    @terrazzo.jit
    def first(out, numbers):
        tl.store(out, numbers[0])

    simulate("sm80")
    with pytest.raises(CompilationError, match="too much parameter space"):
        first[(1,)](np.zeros(1, np.int64), (2**40,) * 4096)
