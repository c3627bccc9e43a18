"""Programs that wait for programs that have not started.

A loop that may be waiting calls `wait` now and then. Once every running program is stuck in one, as many
again are started, each on a helper thread that ends with it.

A program could free another only before it began to wait, or ended. Either starts a new epoch, and a program
counts as stuck when it has gone on waiting from one call to the next within the present epoch.
"""

from ctypes import POINTER, c_int64, c_uint64
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, Value
from terrazzo.codegen.llvm.systems.calls import OS, locked

from terrazzo_cpu.pool.abi import MOST_HELPERS, NO_MEMORY
from terrazzo_cpu.pool.programs import (
    LaunchPointer,
    bounds_of_part,
    current_launch,
    fail,
    poll_launch,
    run,
    thread_scratch,
)
from terrazzo_cpu.pool.sharing import mutex, spawn


def _next_epoch(launch: Value) -> None:
    """With the mutex held. Epochs are even."""
    launch.epoch += 2
    launch.stuck = 0


@c.unoptimized
@c.function
def helper(launch: LaunchPointer) -> None:
    """Run the first program that has not started, if there still is one."""
    with c.if_(scratch := thread_scratch(size := launch.kernel.scratch_bytes)) as else_:
        with c.for_(0, launch.parts.cast(c_int64)) as part:
            start, stop = bounds_of_part(launch, part)
            with c.if_((program := start + launch.taken[part].atomic("add", 1, "monotonic")) < stop):
                run(launch, scratch, program, program + 1)
                c.break_()
        else_()
        fail(launch, NO_MEMORY, size)
    with locked(mutex):
        _next_epoch(launch)
        launch.at.helpers.atomic("sub", 1, "release")  # after which the launch may be gone


def _start_helpers(launch: Value, wanted: Value) -> None:
    """With the mutex held. Fewer start if programs or threads run out."""
    left = c.local(c_int64, 0)
    with c.for_(0, launch.parts.cast(c_int64)) as part:
        start, stop = bounds_of_part(launch, part)
        left.value += c.maximum(stop - start - launch.taken[part].load("monotonic"), 0)
    room = MOST_HELPERS - launch.at.helpers.load("monotonic")
    with c.for_(0, c.minimum(c.minimum(wanted, room), left.value)):
        c.break_if(~spawn(helper, launch))
        launch.at.helpers.atomic("add", 1, "monotonic")


@c.unoptimized
@c.function
def start_surplus(launch: LaunchPointer) -> None:
    """Start the programs of a cooperative launch that its own threads are too few for."""
    with locked(mutex):
        _start_helpers(launch, launch.programs - launch.record.setting)


@c.unoptimized
@c.function
def wait(mark: Annotated[Value, POINTER(c_uint64)]) -> I32:
    """The result is that of a poll.

    `mark` belongs to the loop, which starts it at 0. It holds the epoch of the loop's last call, plus 1 if
    the program was counted as stuck in that.
    """
    launch = current_launch()
    with locked(mutex):
        with c.if_((seen := mark.value) == 0):
            _next_epoch(launch)
        mark.value = c.maximum(seen, epoch := launch.epoch)
        with c.if_(seen == epoch):
            mark.value = epoch + 1
            launch.stuck += 1
            # No thread joins a grid of one program, so nothing is started for it.
            running = launch.at.joined.load("monotonic") + launch.at.helpers.load("monotonic")
            with c.if_(launch.stuck == running):
                _start_helpers(launch, running)
                _next_epoch(launch)
    OS.yield_core()
    return poll_launch(launch)
