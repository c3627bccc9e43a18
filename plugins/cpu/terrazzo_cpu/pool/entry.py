"""The pool's entry: check a launch, choose its threads, and run it to its end."""

from ctypes import POINTER, c_int32, c_int64
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, Bool, Value
from terrazzo.codegen.llvm.systems.calls import OS
from terrazzo.ir import ops
from terrazzo.plugin.launch_record import LaunchRecord

from terrazzo_cpu.chips import CACHE_LINE
from terrazzo_cpu.pool.abi import (
    MOST_HELPERS,
    NO_MEMORY,
    TOO_FEW_THREADS,
    TOO_MANY_PROGRAMS,
    Kernel,
    Turn,
)
from terrazzo_cpu.pool.helpers import start_surplus
from terrazzo_cpu.pool.programs import (
    Counter,
    Launch,
    LaunchPointer,
    now,
    record_cost,
    run,
    settings,
    thread_scratch,
    work,
)
from terrazzo_cpu.pool.sharing import share, wait_until_equal, work_in_openmp

#: Less work than this, in nanoseconds, is done sooner than it is shared out.
_WORTH_SHARING = 6000
_MOST_PARTS = 64


def _is_small(cost: Value, programs: Value) -> Value:
    return c.minimum(cost, 10**6) * c.minimum(programs, 10**6) < _WORTH_SHARING


@c.function
def launch_grid(
    kernel: Annotated[Value, POINTER(Kernel)], record: Annotated[Value, POINTER(LaunchRecord)]
) -> I32:
    """A `NativeEntry`. It returns 0, the number of an assertion that failed, or a status that `abi` names."""
    x, y, z = extents = [record.grid[axis] for axis in range(3)]
    programs, threads, cooperative = x * y * z, record.setting, kernel.cooperative != 0
    c.return_if((c.apply(ops.mulhi, x * y, z) != 0) | (programs >= 2**62), TOO_MANY_PROGRAMS)
    c.return_if(cooperative & (programs > MOST_HELPERS), TOO_FEW_THREADS)
    slices = kernel.scratch_bytes * threads
    with c.if_((scratch := thread_scratch(size := slices + kernel.meeting_bytes)) == 0):
        record.detail = size
        c.return_(NO_MEMORY)
    launch = c.local(
        Launch, align=CACHE_LINE, kernel=kernel, record=record, scratch=scratch, programs=programs
    )
    for axis, extent in enumerate(extents):
        launch.grid.extents[axis] = extent
    with c.if_((programs == 1) & (kernel.meeting_bytes != 0)):
        launch.grid.meeting_place = scratch + slices
        c.return_(run_in_turns(launch))

    def finish_on_this_thread() -> None:
        with c.if_((launch.probed < programs) & (launch.status == 0)):
            run(launch, scratch, launch.probed, programs)
        c.return_(launch.status)

    waits = kernel.waits != 0
    with c.if_(((threads == 1) & ~waits) | (programs == 1)):
        finish_on_this_thread()
    was_small = ~cooperative & _is_small(kernel.at.cost.load("monotonic"), programs)
    with c.if_(was_small & ~waits):  # time an eighth of the grid, in case the programs have grown
        launch.probed = probed = programs // 8 + 1
        started = now()
        run(launch, scratch, 0, probed)
        with c.if_(_is_small(record_cost(launch, started, probed), programs)):
            finish_on_this_thread()
    run_in_parts(launch, (threads == 1) | (was_small & waits))
    return launch.status


@c.unoptimized
@c.function
def run_in_turns(launch: LaunchPointer) -> I32:
    """The grid has one program, so the number of a turn is its z."""
    chunks = launch.grid.meeting_place.cast(POINTER(c_int64))
    chunks.value = 0
    run(launch, launch.scratch, Turn.SCOUT, Turn.FIRST_CHUNK)
    with c.if_((chunks.value != 0) & (launch.status == 0)):
        launch.probed, launch.programs = Turn.FIRST_CHUNK, (last := chunks.value + Turn.FIRST_CHUNK)
        run_in_parts(launch, launch.record.setting == 1)
        with c.if_(launch.status == 0):
            run(launch, launch.scratch, last, last + 1)
    launch.record.detail = 0  # the program that failed, if it did
    return launch.status


@c.unoptimized
@c.function
def run_in_parts(launch: LaunchPointer, alone: Bool) -> None:
    threads = launch.record.setting
    launch.parts = c.select(launch.kernel.ordered == 0, c.minimum(threads, _MOST_PARTS), 1)
    launch.taken = c.local(Counter * _MOST_PARTS, align=CACHE_LINE)
    c.clear(launch.taken, launch.parts * CACHE_LINE)
    with c.if_((launch.kernel.cooperative != 0) & (launch.programs > threads)):
        start_surplus(launch)
    with c.if_(alone) as else_:
        work(launch, 0)
        else_()
        OS.get_environment(launch.environment)
        with c.if_(settings.openmp[0]) as without_openmp:
            OS.run_in_openmp(settings.openmp, work_in_openmp, launch, threads.cast(c_int32))
            without_openmp()
            share(launch, threads)
    wait_until_equal(launch, launch.at.helpers, c.local(c_int32, 0))
