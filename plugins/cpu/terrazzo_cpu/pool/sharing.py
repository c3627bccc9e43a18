"""Sharing a launch with other threads: the pool's own workers, or OpenMP's.

A launch offers seats, and a worker joins by taking one. When the programs run out, the caller withdraws the
seats that are left, so it never waits for a worker that was slow to wake.
"""

from ctypes import POINTER, Structure, c_int32, c_int64, c_uint32, c_uint64
from typing import Annotated

from terrazzo.codegen.llvm.clike import (
    I32,
    U64,
    Bool,
    C,
    Global,
    Pointer,
    Value,
    break_,
    break_if,
    function,
    if_,
    local,
    loop,
    minimum,
    return_,
    return_if,
    unoptimized,
)
from terrazzo.codegen.llvm.clike.pthreads import Opaque, locked

from terrazzo_cpu.chips import CACHE_LINE
from terrazzo_cpu.pool.programs import (
    FloatingPointEnvironment,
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


hired = Global("hired", c_int32)
offer = Global("offer", _Offer, align=CACHE_LINE)
#: Whether a launch has the workers; how many of them have finished it; and how many are asleep.
busy, finished, sleepers = (
    Global(name, c_int32, align=CACHE_LINE) for name in ("busy", "finished", "sleepers")
)
mutex, wakeup = (Global(name, Opaque, align=CACHE_LINE) for name in ("mutex", "wakeup"))


@unoptimized
@function
def reset() -> None:
    """The child of a fork has neither the pool's workers nor OpenMP's."""
    settings.openmp_parallel = None
    busy.value = hired.value = offer.seats = sleepers.value = 0
    C.pthread_mutex_init(mutex, None)
    C.pthread_cond_init(wakeup, None)


@unoptimized
@function
def start() -> None:
    C.pthread_key_create(scratch_key, C.free)
    C.pthread_key_create(launch_key, None)
    reset()


@unoptimized
@function
def spawn(body: Pointer, argument: Pointer) -> Bool:
    """Whether the system let a new thread call `body`."""
    with if_(started := C.pthread_create(handle := local(c_uint64), None, body, argument) == 0):
        C.pthread_detach(handle.value)
    return started


@function
def wait_until_equal(launch: LaunchPointer, count: Count, goal: Count) -> None:
    looks = local(c_uint32, 0)
    with loop():
        break_if(count.load("acquire") == goal.load("monotonic"))
        with if_(looks.value >= _YIELD_AFTER):
            C.sched_yield()
            poll_launch(launch)
            with if_(looks.value > _NAP_AFTER):
                C.usleep(50)
        looks.value = minimum(looks.value, _NAP_AFTER) + 1


@unoptimized
@function
def work_as_caller(launch: LaunchPointer, thread: U64) -> None:
    """`work` on another thread than the caller's, in the caller's floating-point mode."""
    C.fegetenv(own := local(FloatingPointEnvironment, align=16))
    C.fesetenv(launch.environment)
    work(launch, thread)
    C.fesetenv(own)


@unoptimized
@function
def work_in_openmp(launch: LaunchPointer) -> None:
    """The caller waits for the others here, where it can poll, and not in OpenMP's barrier.

    A thread that has not joined by then will find no program left.
    """
    with if_(thread := settings.openmp_thread_number(returns=c_uint32)) as else_:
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
        with if_(offer.at.seats.load("seq_cst") == 0):
            C.pthread_cond_wait(wakeup, mutex)
        sleepers.atomic("sub", 1, "seq_cst")


@unoptimized
@function
def worker(thread: Pointer) -> None:
    with loop():
        idle_since = now()
        with loop(), if_((seats := offer.at.seats.load("acquire")) > 0) as else_:
            with if_(offer.at.seats.compare_exchange(seats, seats - 1, "acq_rel")):
                work_as_caller(offer.launch, thread)
                finished.atomic("add", 1, "release")
                break_()
            else_()
            with if_(now() - idle_since > _PATIENCE):
                _sleep()
                break_()


def _hire(wanted: Value) -> None:
    """Start workers until there are `wanted`, or the system refuses. They are numbered from 1."""
    with loop():
        break_if((count := hired.value) >= wanted)
        break_if(~spawn(worker, (count + 1).cast(c_int64)))
        hired.value = count + 1


@unoptimized
@function
def share(launch: LaunchPointer, threads: I32) -> None:
    """Run a launch with the pool's workers. If another has them, work alone, or queue if that will not do."""
    with loop():
        break_if(busy.atomic("xchg", 1, "acquire") == 0)
        with if_(launch.kernel.cooperative == 0):
            work(launch, 0)
            return_()
        C.usleep(20)
        return_if(poll_launch(launch))
    _hire(seats := threads - 1)
    offer.launch = launch
    finished.store(0, "monotonic")
    offer.at.seats.store(seats, "seq_cst")
    with if_(sleepers.load("seq_cst")):
        with locked(mutex):
            pass  # a worker that saw no seat holds the mutex until it is waiting for the broadcast
        C.pthread_cond_broadcast(wakeup)
    work(launch, 0)
    joined = seats - offer.at.seats.atomic("xchg", 0, "acq_rel")
    wait_until_equal(launch, finished, local(c_int32, joined))
    busy.store(0, "release")
