"""Shadow memory: the history of every byte that has been touched.

Memory is cut into chunks, and only one that is touched gets a slot in the hash table. A chunk has
`2 ** fineness` cells of equal size, each with the handle of a history, and has no more than the accesses to
it need. The slot's content is the only cell, or else the handle of them all. So a long run of addresses costs
one cell for each chunk, and neighbouring bytes are still told apart where a kernel does so. Chunks that were
accessed in one pattern share their cells, until one of them is accessed in another.
"""

from ctypes import POINTER, c_uint8, c_uint32, c_uint64, c_void_p, sizeof

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import U64, Bool, C, Pointer, Value
from terrazzo.runtime.checks.layout import Reply
from terrazzo.runtime.checks.native.arena import (
    Handle,
    MonitorPointer,
    SlotPointer,
    allocate,
    at,
    quickly_find_slot,
    shifted_right,
    state_of,
)
from terrazzo.runtime.checks.native.histories import History, advance, report

_CHUNK_BITS = 9
CHUNK = 1 << _CHUNK_BITS
#: What one access can allocate for one chunk: a history for each byte, and cells of every fineness.
_ROOM = CHUNK * (sizeof(History) + 3 * sizeof(c_uint32))


def _cells(m: Value, slot: Value) -> Value:
    return c.select(slot.fineness == 0, slot.at.content, at(m, slot.content, c_uint32))


def _chunk_end(address: Value) -> Value:
    return (address | (CHUNK - 1)) + 1


def _splits_a_cell(slot: Value, edges: Value) -> Value:
    return (edges & shifted_right(c.as_value(CHUNK - 1, c_uint64), slot.fineness)) != 0


@c.function
def refine(m: MonitorPointer, slot: SlotPointer, edges: U64) -> None:
    """Give the slot cells of its own, so fine that each address or-ed into `edges` starts one."""
    coarse, before = _cells(m, slot), slot.fineness
    with c.loop():
        c.break_if(~_splits_a_cell(slot, edges))
        slot.fineness += 1
    count, splits = c.as_value(1, c_uint64) << slot.fineness, slot.fineness - before
    fine = at(m, handle := allocate(m, size := count * sizeof(c_uint32)), c_uint32)
    with c.if_((before == 0) & (coarse[0] == 0)) as else_:
        c.clear(fine, size)
        else_()
        with c.for_(0, count) as k:
            fine[k] = coarse[shifted_right(k, splits)]
    slot.content, slot.is_shared = handle, False


@c.function
def stores_the_same(m: MonitorPointer, rival: Handle, address: U64, length: U64, new: Pointer) -> Bool:
    """Memory holds what the rival stored, since any other value would have been a race."""
    held, stored = address.cast(POINTER(c_uint8)), new.cast(POINTER(c_uint8))
    c.return_if(C.memcmp(held, stored, length) == 0, True)
    with c.for_(0, length) as k, c.if_(held[k] != stored[k]):
        report(m, rival)
        m.race.address = address + k
        c.return_(False)
    return c.as_value(True)


class Cursor:
    """Writes the code that enters one access in the shadow. It remembers the last history's successor."""

    def __init__(self, m: Value) -> None:
        m.serial += 1
        self._m, self._serial = m, m.serial
        self._old, self._new = c.local(c_uint32, -1), c.local(c_uint32, 0)

    def touch(self, start: Value, end: Value, values: Value | None = None) -> None:
        """The bytes from `start` up to `end`. The function returns a `Reply` unless the program may go on.

        `values` has the bytes that are to be stored. Without it, a store that has a rival must show them.
        """
        position = c.local(c_uint64, start)
        with c.loop():
            stop = c.minimum(_chunk_end(position.value), end)
            cell, size = self._cell_at(self._slot_of(position.value), position.value, position.value | stop)
            with c.loop():
                address = position.value
                new_bytes = None if values is None else values.cast(c_void_p) + (address - start)
                self._update(cell.value, address, size, new_bytes)
                cell.value += 1
                position.value = address + size
                c.break_if(position.value >= stop)
                self._repeat(cell, position, size, stop)
                c.break_if(position.value >= stop)
            c.break_if(stop >= end)

    def touch_spaced(self, start: Value, end: Value, width: Value, step: Value) -> None:
        """Like `touch`, for runs of `width` bytes that start every `step`, which is at most a chunk."""
        is_periodic = c.as_value(CHUNK, c_uint64) % step == 0
        run, first = c.local(c_uint64, start), c.local(c_uint64, start)
        before, after = c.local(c_uint64, -1), c.local(c_uint64, 0)
        with c.loop():
            slot, stop = self._slot_of(first.value), c.minimum(_chunk_end(first.value), end)
            is_alike, old = is_periodic & (stop - first.value == CHUNK), state_of(slot).value
            with c.if_(is_alike & (old == before.value)) as else_:
                state_of(slot).value = after.value
                run.value += CHUNK
                else_()
                self._touch_runs(slot, first.value, stop, run, width, step)
                with c.if_(is_alike):
                    slot.is_shared = slot.fineness != 0
                    before.value, after.value = old, state_of(slot).value
            first.value = stop
            c.break_if(stop >= end)

    def _touch_runs(
        self, slot: Value, first: Value, stop: Value, run: Value, width: Value, step: Value
    ) -> None:
        """Their bytes from `first` up to `stop`. It moves `run` on to the first that is not done with."""
        cell, size = self._cell_at(slot, first, edges=run.value | width | step)
        bits = (_CHUNK_BITS - slot.fineness).cast(c_uint64)
        with c.loop():
            address, end = c.local(c_uint64, c.maximum(run.value, first)), run.value + width
            with c.loop():
                c.break_if(address.value >= c.minimum(end, stop))
                self._update(
                    cell.value + shifted_right(address.value - first, bits), address.value, size, None
                )
                address.value += size
            c.break_if(end > stop)
            run.value += step

    def _repeat(self, cell: Value, position: Value, size: Value, stop: Value) -> None:
        """Move on four cells at a time, for as long as they have the last history."""
        old, new = (each.value.cast(c_uint64) * 0x1_0000_0001 for each in (self._old, self._new))
        with c.loop():
            c.break_if(position.value + size * 4 > stop)
            pairs = cell.value.cast(POINTER(c_uint64))
            c.break_if((pairs[0] != old) | (pairs[1] != old))
            pairs[0] = pairs[1] = new
            cell.value += 4
            position.value += size * 4

    def _cell_at(self, slot: Value, address: Value, edges: Value) -> tuple[Value, Value]:
        """A variable that points to the cell of `address`, and a cell's size. See `refine` for `edges`."""
        m = self._m
        with c.if_(_splits_a_cell(slot, edges) | (slot.is_shared != 0), likely=False):
            refine(m, slot, edges)
        bits = (_CHUNK_BITS - slot.fineness).cast(c_uint64)
        cell = _cells(m, slot) + shifted_right(address % CHUNK, bits)
        return c.local(POINTER(c_uint32), cell), c.as_value(1, c_uint64) << bits

    def _slot_of(self, address: Value) -> Value:
        return quickly_find_slot(self._m, address // CHUNK + 1, _ROOM, Reply.STOP)

    def _update(self, cell: Value, address: Value, size: Value, new_bytes: Value | None) -> None:
        m, handle = self._m, cell.value
        with c.if_(handle != self._old.value, likely=False):
            old = at(m, handle, History)
            with c.if_(old.serial != self._serial), c.if_(~advance(m, handle)):
                m.race.address = address
                c.return_(Reply.STOP)
            self._old.value, self._new.value = handle, old.successor
            with c.if_(old.rival):
                if new_bytes is None:
                    c.return_(Reply.SHOW_LANES)
                else:
                    c.return_if(~stores_the_same(m, old.rival, address, size, new_bytes), Reply.STOP)
                    self._old.value = -1  # each cell's bytes must be compared
        cell.value = self._new.value
