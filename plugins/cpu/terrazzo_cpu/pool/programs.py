"""One thread's work in a launch: taking programs, and running them."""

from ctypes import POINTER, Structure, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, I64, U64, Pointer, Value
from terrazzo.codegen.llvm.systems.calls import OS, Opaque
from terrazzo.plugin.launch_record import LaunchRecord

from terrazzo_cpu.chips import CACHE_LINE
from terrazzo_cpu.pool.abi import Grid, Kernel, Settings

#: A count in its first word, with a cache line to itself.
Counter = c_int64 * (CACHE_LINE // 8)

_PROGRAMS_PER_POLL = 128


class Launch(Structure):
    """What the threads of one launch share."""

    _fields_ = (
        ("kernel", POINTER(Kernel)),
        # Its `setting` is the number of threads. After a failure, its `detail` is the program whose
        # assertion failed, or the bytes that were lacking.
        ("record", POINTER(LaunchRecord)),
        ("scratch", c_void_p),  # a slice for each thread
        ("grid", Grid),
        ("programs", c_int64),
        ("probed", c_int64),  # programs that ran before the launch was shared
        ("joined", c_int32),  # threads that have taken a slice of scratch
        ("status", c_int32),
        ("parts", c_uint64),
        ("taken", POINTER(Counter)),  # of each part's programs
        ("signals_due", c_int64),  # when Python's signal handlers are next to run
        ("crash_report", c_uint32),  # see `signals`
        ("finished", c_int32),  # how many of OpenMP's threads have
        ("helpers", c_int32),  # that are running; `helpers` describes this and the next two
        ("epoch", c_uint64),
        ("stuck", c_int32),
        ("environment", Opaque),  # the caller's, of floating point
    )


LaunchPointer = Annotated[Value, POINTER(Launch)]

settings = c.Global("settings", Settings)
#: Keys of thread-local pointers: to a thread's scratch memory, and to the launch that it is running.
scratch_key, launch_key = c.Global("scratch_key", c_uint64), c.Global("launch_key", c_uint64)


def current_launch() -> Value:
    return OS.get_local(launch_key.value).cast(POINTER(Launch))


def bounds_of_part(launch: Value, part: Value) -> tuple[Value, Value]:
    size = ((launch.programs + launch.parts - 1) // launch.parts).cast(c_int64)
    return c.maximum(size * part, launch.probed), c.minimum(size * part + size, launch.programs)


def fail(launch: Value, status: Value | int, detail: Value) -> None:
    """The first failure is the one that is reported."""
    with c.if_(launch.at.status.compare_exchange(0, status, "monotonic")):
        launch.record.detail = detail


@c.function
def now() -> I64:
    """In nanoseconds."""
    return OS.now()


@c.function
def poll_launch(launch: LaunchPointer) -> I32:
    """The status with which a launch must end, or 0 if it may go on."""
    with c.if_(hook := settings.on_poll):
        hook(launch, returns=None)
    return launch.at.status.load("monotonic")


@c.function
def poll() -> I32:
    """What a kernel's long loops call: see `emit/polling.py`."""
    return poll_launch(current_launch())


@c.function
def thread_scratch(size: U64) -> Pointer:
    """This thread's scratch memory, grown to `size`, or null. The cache line before it holds its size."""
    key = scratch_key.value
    with c.if_(old := OS.get_local(key).cast(POINTER(c_uint64))):
        c.return_if(old.value >= size, old.cast(c_void_p) + CACHE_LINE)
    OS.free(old)
    new = OS.allocate(size + 4096, CACHE_LINE).cast(POINTER(c_uint64))
    OS.set_local(key, new)
    c.return_if(new == 0, None)
    new.value = size
    return new.cast(c_void_p) + CACHE_LINE


@c.function
def run(launch: LaunchPointer, scratch: Pointer, first: U64, end: I64) -> None:
    """Run the programs from `first` up to `end`, which is greater."""
    kernel, arguments, grid = launch.kernel.function, launch.record.arguments, launch.grid
    width, height = grid.extents[0], grid.extents[1]
    number, row = c.local(c_int64, first), first // width
    x, y, z = (c.local(c_uint32, start) for start in (first % width, row % height, row // height))
    OS.set_local(key := launch_key.value, launch)
    with c.loop():
        next_poll = (number.value | (_PROGRAMS_PER_POLL - 1)) + 1
        stop = c.minimum(next_poll, end)
        with c.loop():
            with c.if_(status := kernel(arguments, scratch, grid, x.value, y.value, z.value)):
                fail(launch, status, number.value)
                c.break_()
            x.value += 1
            for index, extent, outer in ((x, width, y), (y, height, z)):
                outer.value += (carry := index.value == extent)
                index.value = c.select(carry, 0, index.value)
            number.value += 1
            c.break_if(number.value >= stop)
        c.break_if(number.value != next_poll)
        c.break_if((poll_launch(launch) != 0) | (number.value >= end))
    OS.set_local(key, None)


@c.unoptimized
@c.function
def drain(launch: LaunchPointer, scratch: Pointer, part: I64, shares: U64) -> I64:
    """Run a part's programs until none is left, and return how many this thread ran.

    It takes one of `shares` equal shares of what is left each time. So batches get shorter toward the end,
    and threads finish together.
    """
    start, stop = bounds_of_part(launch, part)
    taken, count = launch.taken[part], c.local(c_int64, 0)
    with c.loop():
        left = stop - start - taken.load("monotonic")
        c.break_if((left <= 0) | (launch.at.status.load("monotonic") != 0))
        length = c.maximum((left // shares).cast(c_int64), 1)
        first = start + taken.atomic("add", length, "monotonic")
        c.break_if(first >= stop)
        run(launch, scratch, first, end := c.minimum(first + length, stop))
        count.value += end - first
    return count.value


@c.function
def record_cost(launch: LaunchPointer, started: I64, programs: U64) -> U64:
    cost = (now() - started) // programs + 1
    launch.kernel.at.cost.store(cost, "monotonic")
    return cost


@c.unoptimized
@c.function
def work(launch: LaunchPointer, thread: U64) -> None:
    """Drain every part, starting from the thread's own. The first thread to join measures the cost."""
    kernel, parts, threads = launch.kernel, launch.parts, launch.record.setting
    rank = launch.at.joined.atomic("add", 1, "monotonic")
    scratch = launch.scratch + rank * kernel.scratch_bytes
    shares = c.select(kernel.waits != 0, -1, threads // parts * 3)  # 2^64 - 1 shares are one program each
    started, count = now(), c.local(c_int64, 0)
    with c.for_(0, parts) as visited:
        count.value += drain(launch, scratch, (thread + visited) % parts, shares)
    with c.if_((rank == 0) & (count.value > 0)):
        record_cost(launch, started, count.value)
