"""What kernels and Python call. A program describes each access before it makes it, and gets a `Reply`."""

import contextlib
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_int64, c_uint8, c_uint32, c_uint64, c_void_p, sizeof
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, I64, U64, Bool, C, Pointer, Value
from terrazzo.runtime.checks.layout import Actor, Reply, Start, Stop
from terrazzo.runtime.checks.native import journal
from terrazzo.runtime.checks.native.arena import MonitorPointer, allocate, reserve, resize_table
from terrazzo.runtime.checks.native.clocks import end_epoch, synchronize
from terrazzo.runtime.checks.native.histories import History
from terrazzo.runtime.checks.native.shadow import CHUNK, Cursor

#: A null address stands for a lane that is masked.
Addresses = Annotated[Value, POINTER(c_uint64)]

#: A program is taken to be waiting after 256 polls of one address, or after a million of any.
_PATIENCE, _REPEATED_POLL = 1 << 20, 1 << 12
#: Runs are taken together if they are at most this many bytes apart, or this many times their length.
_WIDEST_SPACING, _SPARSEST = 64, 4


@c.function
def prepare(m: MonitorPointer, slots: U64) -> Bool:
    """Start a run, with the buffers of the last one and a table of this size."""
    m.started = m.checkpoint = m.stop = m.journal.used = m.arena.used = m.slots = m.filled = m.table = 0
    m.race.lanes[0] = m.race.lanes[1] = 0
    reserve(m, m.arena, sizeof(History), False)
    allocate(m, sizeof(History))
    c.clear(m.arena.data, sizeof(History))  # the handle 0, as a history and as a clock
    return resize_table(m, slots)


@c.function
def release(m: MonitorPointer) -> None:
    for buffer in (m.arena, m.journal):
        C.free(buffer.data, returns=None)
        buffer.data, buffer.capacity = None, 0


@c.function
def begin(m: MonitorPointer, number: I64) -> I32:
    """A `Start`. A thread that takes over from one that waits goes through the grid from its beginning."""
    settings = m.settings
    c.return_if(settings.is_parallel, Start.AS_ITSELF)
    c.return_if(number < m.started, Start.SKIP)
    m.started = number + 1
    with c.if_(settings.is_trial):
        rest = number
        for size, margin in ((settings.grid[axis], settings.margins[axis]) for axis in range(3)):
            index, rest = rest % size, rest // size
            c.return_if((index >= margin) & (index < size - margin), Start.SKIP)
    with c.if_(~settings.keeps_journal):
        m.checkpoint, m.journal.used = number, 0
    c.clear(m.actor, sizeof(Actor))
    m.actor.program, m.actor.epoch = c.select(settings.is_trial, settings.programs - 1 - number, number), 1
    return c.select(settings.is_trial, Start.MIRRORED, Start.AS_ITSELF)


def _enter(m: Value, site: Value) -> Value:
    m.site, m.duties = site, m.settings.duties + site
    return m.duties


class _Runs:
    """Writes the code that does a site's duties for each run of consecutive bytes."""

    def __init__(self, m: Value) -> None:
        self._m, self._cursor = m, Cursor(m)
        self._journaled, self._shadowed = m.duties.journaled, m.duties.shadowed

    def touch(self, start: Value, end: Value, values: Value | None = None) -> None:
        with c.if_(self._journaled):
            journal.save(self._m, start, end)
        with c.if_(self._shadowed):
            self._cursor.touch(start, end, values)

    def touch_spaced(self, start: Value, end: Value, width: Value, step: Value) -> None:
        with c.if_(self._journaled):
            journal.save(self._m, start, end, width, step)
        with c.if_(self._shadowed):
            self._cursor.touch_spaced(start, end, width, step)


@c.function
def touch_box(
    m: MonitorPointer,
    site: I64,
    base: U64,
    count0: I64,
    step0: I64,
    count1: I64,
    step1: I64,
    count2: I64,
    step2: I64,
) -> I32:
    """The elements at `base + i * step0 + j * step1 + k * step2`, with steps in bytes and no count of 0."""
    duties = _enter(m, site)
    c.return_if(duties.acquires | duties.releases | duties.polls | duties.yields, Reply.SHOW_LANES)
    counts, steps = (
        [c.local(c_int64, x) for x in xs] for xs in ((count0, count1, count2), (step0, step1, step2))
    )
    start, length = c.local(c_uint64, base), c.local(c_int64, duties.width)
    for axis in (2, 1, 0, 2, 1):  # an axis that steps by the run's length joins the run, in either order
        count, step = counts[axis].value, steps[axis].value
        with c.if_((step == length.value) | (step == 0 - length.value)):
            start.value += c.minimum(step, 0) * (count - 1)
            length.value *= count
            counts[axis].value = 1
    with c.if_(counts[2].value == 1):  # the innermost axis that is left goes last
        counts[2].value, steps[2].value, counts[1].value = counts[1].value, steps[1].value, 1
    runs, width, last = _Runs(m), length.value.cast(c_uint64), counts[2].value - 1
    step, is_near = steps[2].value.cast(c_uint64), (last > 0) & (steps[2].value > length.value)
    is_near &= step <= c.minimum(c.maximum(width * _SPARSEST, _WIDEST_SPACING), CHUNK)
    with c.for_(0, counts[0].value) as i, c.for_(0, counts[1].value) as j:
        row = start.value + (i * step0 + j * step1)
        with c.if_(is_near) as else_:
            runs.touch_spaced(row, row + last * step + width, width, step)
            else_()
            with c.for_(0, last + 1) as k:
                runs.touch(row + k * step, row + k * step + width)
    return c.as_value(Reply.GO)


@contextlib.contextmanager
def _each_run(m: Value, addresses: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the live lanes, a run at a time. Gives its first lane, and its start and end in memory."""
    width, lane, end = m.duties.width.cast(c_uint64), c.local(c_int64, 0), c.local(c_uint64)

    def extend(lanes: int) -> None:
        with c.loop():
            c.break_if(lane.value + lanes > count)
            for k in range(lanes):
                c.break_if(addresses[lane.value + k] != end.value + width * k)
            lane.value += lanes
            end.value += width * lanes

    with c.loop():
        c.break_if((first := lane.value) >= count)
        lane.value += 1
        with c.if_(start := addresses[first]):
            end.value = start + width
            with c.if_(addresses[c.minimum(lane.value, count - 1)] == end.value):
                extend(8)
                extend(1)
            yield first, start, end.value


@c.function
def touch_addresses(m: MonitorPointer, addresses: Addresses, count: I64) -> I32:
    runs = _Runs(m)
    with _each_run(m, addresses, count) as (_, start, end):
        runs.touch(start, end)
    return c.as_value(Reply.GO)


@c.function
def touch_values(m: MonitorPointer, addresses: Addresses, values: Pointer, count: I64) -> I32:
    """Makes the store as it goes, so that a lane is compared with earlier lanes as with earlier programs."""
    runs = _Runs(m)
    with _each_run(m, addresses, count) as (lane, start, end):
        m.race.lanes[1] = lane
        runs.touch(start, end, new := values + lane * m.duties.width)
        journal.copy(start, new, end - start)
    return c.as_value(Reply.GO)


@c.function
def find_rival_lanes(m: MonitorPointer, addresses: Addresses) -> None:
    """From the first lane of the run that has the race, find the two lanes that store to its address."""
    lanes = m.race.lanes

    def search(lane: Value, step: int) -> None:
        with c.loop():
            c.break_if(m.race.address - addresses[lane.value] < m.duties.width)
            lane.value += step

    lanes[0] = lanes[1] - 1
    search(lanes + 0, -1)
    search(lanes + 1, 1)


@c.function
def must_give_way(m: MonitorPointer, address: U64) -> Bool:
    """Whether the program seems to be waiting, or has come to a second site where it yields."""
    actor, duties, settings, is_due = m.actor, m.duties, m.settings, c.local(c_bool, False)
    with c.if_(duties.polls):
        actor.impatience += c.select(address == duties.last_polled, _REPEATED_POLL, 1)
        duties.last_polled, is_due.value = address, actor.impatience > _PATIENCE
    with c.if_(duties.yields):
        actor.chances += 1
        with c.if_((actor.chances == 2) & (settings.spare_turns > 0)):
            settings.spare_turns -= 1
            is_due.value = True
    return is_due.value


@c.function
def synchronize_lanes(m: MonitorPointer, addresses: Addresses, expected: Pointer, count: I64) -> I32:
    duties, clock = m.duties, c.local(c_uint32, 0)
    with c.if_(duties.releases):
        clock.value = end_epoch(m)
        c.return_if(clock.value == 0, Reply.STOP)
    with c.for_(0, count) as lane, c.if_(address := addresses[lane]):
        released = c.local(c_uint32, clock.value)
        with c.if_(duties.compares), c.for_(0, duties.width) as k:  # one that fails releases nothing
            wanted = expected.cast(POINTER(c_uint8))[lane * duties.width + k]
            released.value = c.select(address.cast(POINTER(c_uint8))[k] == wanted, released.value, 0)
        c.return_if(~synchronize(m, address, duties.acquires, released.value), Reply.STOP)
    return c.as_value(Reply.GO)


@c.function
def touch_lanes(m: MonitorPointer, site: I64, addresses: Addresses, count: I64) -> I32:
    """After the addresses come the values that a store stores, or that a compare-and-swap expects."""
    duties, values = _enter(m, site), (addresses + count).cast(c_void_p)
    with c.if_(duties.polls | duties.yields), c.if_(must_give_way(m, addresses[0])):
        m.actor.impatience = m.actor.chances = 0
        c.return_(Reply.GIVE_WAY)
    reply = c.local(c_uint32, touch_addresses(m, addresses, count))
    with c.if_(reply.value == Reply.SHOW_LANES):
        reply.value = touch_values(m, addresses, values, count)
        with c.if_((m.stop == Stop.RACE) & (m.race.rival_program == m.race.program)):
            find_rival_lanes(m, addresses)
    with c.if_((reply.value == Reply.GO) & (duties.acquires | duties.releases)):
        reply.value = synchronize_lanes(m, addresses, values, count)
    return reply.value


def module_text() -> str:
    exports = prepare, release, begin, touch_box, touch_lanes, journal.roll_back
    return c.write_module(c.prefixed("terrazzo_", *exports))
