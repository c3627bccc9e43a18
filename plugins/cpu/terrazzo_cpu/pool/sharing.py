"""Sharing a launch with other threads: the pool's own workers, or OpenMP's.

A launch offers seats, and a worker joins by taking one. When the programs run out, the caller withdraws the
seats that are left, so it never waits for a worker that was slow to wake.
"""

from ctypes import POINTER, Structure, c_int32, c_int64, c_uint32
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, U64, Bool, Pointer, Value
from terrazzo.codegen.llvm.systems.calls import OS, Opaque, locked

from terrazzo_cpu.chips import CACHE_LINE
from terrazzo_cpu.pool.programs import (
    Launch,
    LaunchPointer,
    launch_key,
    now,
    poll_launch,
    scratch_key,
    settings,
    work,
)

#: Nanoseconds for which an idle worker watches for the next launch before it sleeps.
_PATIENCE = 100_000
#: After how many looks a thread that waits for others starts to yield, and to nap.
_YIELD_AFTER, _NAP_AFTER = 4000, 20_000

Count = Annotated[Value, POINTER(c_int32)]


class _Offer(Structure):
    _fields_ = (("launch", POINTER(Launch)), ("seats", c_int32))


hired = c.Global("hired", c_int32)
offer = c.Global("offer", _Offer, align=CACHE_LINE)
#: Whether a launch has the workers; how many of them have finished it; and how many are asleep.
busy, finished, sleepers = (
    c.Global(name, c_int32, align=CACHE_LINE) for name in ("busy", "finished", "sleepers")
)
mutex, wakeup = (c.Global(name, Opaque, align=CACHE_LINE) for name in ("mutex", "wakeup"))


@c.unoptimized
@c.function
def reset() -> None:
    """The child of a fork has neither the pool's workers nor OpenMP's."""
    settings.openmp[0] = None
    busy.value = hired.value = offer.seats = sleepers.value = 0
    OS.initialize(mutex, wakeup)


@c.unoptimized
@c.function
def start() -> None:
    OS.make_key(scratch_key, owns_memory=True)
    OS.make_key(launch_key, owns_memory=False)
    reset()


@c.unoptimized
@c.function
def spawn(body: Pointer, argument: Pointer) -> Bool:
    """Whether the system let a new thread call `body`."""
    return OS.spawn(body, argument)


@c.unoptimized
@c.function
def wait_until_equal(launch: LaunchPointer, count: Count, goal: Count) -> None:
    looks = c.local(c_uint32, 0)
    with c.loop():
        c.break_if(count.load("acquire") == goal.load("monotonic"))
        with c.if_(looks.value >= _YIELD_AFTER):
            OS.yield_core()
            poll_launch(launch)
            with c.if_(looks.value > _NAP_AFTER):
                OS.nap(50)
        looks.value = c.minimum(looks.value, _NAP_AFTER) + 1


@c.unoptimized
@c.function
def work_as_caller(launch: LaunchPointer, thread: U64) -> None:
    """`work` on another thread than the caller's, in the caller's floating-point mode."""
    OS.get_environment(own := c.local(Opaque, align=16))
    OS.set_environment(launch.environment)
    work(launch, thread)
    OS.set_environment(own)


@c.unoptimized
@c.function
def work_in_openmp(launch: LaunchPointer) -> None:
    """The caller waits for the others here, where it can poll, and not in OpenMP's barrier.

    A thread that has not joined by then will find no program left.
    """
    with c.if_(thread := settings.openmp[1](returns=c_uint32)) as else_:
        work_as_caller(launch, thread)
        launch.at.finished.atomic("add", 1, "release")
        else_()
        work(launch, 0)
        launch.at.finished.atomic("add", 1, "release")
        wait_until_equal(launch, launch.at.finished, launch.at.joined)


def _sleep() -> None:
    """`share` sets the seats and then reads `sleepers`. This does the reverse, so one sees the other."""
    with locked(mutex):
        sleepers.atomic("add", 1, "seq_cst")
        with c.if_(offer.at.seats.load("seq_cst") == 0):
            OS.wait(wakeup, mutex)
        sleepers.atomic("sub", 1, "seq_cst")


@c.unoptimized
@c.function
def worker(thread: Pointer) -> None:
    with c.loop():
        idle_since = now()
        with c.loop(), c.if_((seats := offer.at.seats.load("acquire")) > 0) as else_:
            with c.if_(offer.at.seats.compare_exchange(seats, seats - 1, "acq_rel")):
                work_as_caller(offer.launch, thread)
                finished.atomic("add", 1, "release")
                c.break_()
            else_()
            with c.if_(now() - idle_since > _PATIENCE):
                _sleep()
                c.break_()


def _hire(wanted: Value) -> None:
    """Start workers until there are `wanted`, or the system refuses. They are numbered from 1."""
    with c.loop():
        c.break_if((count := hired.value) >= wanted)
        c.break_if(~spawn(worker, (count + 1).cast(c_int64)))
        hired.value = count + 1


@c.unoptimized
@c.function
def share(launch: LaunchPointer, threads: I32) -> None:
    """Run a launch with the pool's workers. If another has them, work alone, or queue if that will not do."""
    with c.loop():
        c.break_if(busy.atomic("xchg", 1, "acquire") == 0)
        with c.if_(launch.kernel.cooperative == 0):
            work(launch, 0)
            c.return_()
        OS.nap(20)
        c.return_if(poll_launch(launch))
    _hire(seats := threads - 1)
    offer.launch = launch
    finished.store(0, "monotonic")
    offer.at.seats.store(seats, "seq_cst")
    with c.if_(sleepers.load("seq_cst")):
        with locked(mutex):
            pass  # a worker that saw no seat holds the mutex until it is waiting for the broadcast
        OS.wake_all(wakeup)
    work(launch, 0)
    joined = seats - offer.at.seats.atomic("xchg", 0, "acq_rel")
    wait_until_equal(launch, finished, c.local(c_int32, joined))
    busy.store(0, "release")
