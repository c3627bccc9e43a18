"""Shadow memory: the history of every byte that has been touched.

Memory is cut into chunks, and only one that is touched gets a slot in the hash table. A chunk has
`2 ** fineness` cells of equal size, each with the handle of a history, and has no more than the accesses to
it need. The slot's content is the only cell, or else the handle of them all. So a long run of addresses costs
one cell for each chunk, and neighbouring bytes are still told apart where a kernel does so.
"""

from ctypes import POINTER, c_uint8, c_uint32, c_uint64, c_void_p, sizeof

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import U64, Bool, C, Pointer, Value
from terrazzo.runtime.checks.layout import Reply
from terrazzo.runtime.checks.native.arena import (
    Handle,
    MonitorPointer,
    Slot,
    SlotPointer,
    allocate,
    at,
    find_slot,
    home_slot,
    shifted_right,
)
from terrazzo.runtime.checks.native.histories import History, advance, report

_CHUNK_BITS = 9
_CHUNK = 1 << _CHUNK_BITS
#: What one access can allocate for one chunk: a history for each byte, and cells of every fineness.
_ROOM = _CHUNK * (sizeof(History) + 3 * sizeof(c_uint32))


def _cells(m: Value, slot: Value) -> Value:
    return c.select(slot.fineness == 0, slot.at.content, at(m, slot.content, c_uint32))


def _chunk_end(address: Value) -> Value:
    return (address | (_CHUNK - 1)) + 1


def _splits_a_cell(slot: Value, edges: Value) -> Value:
    return (edges & shifted_right(c.as_value(_CHUNK - 1, c_uint64), slot.fineness)) != 0


@c.function
def refine(m: MonitorPointer, slot: SlotPointer, edges: U64) -> None:
    """Split the cells, until each address that has been or-ed into `edges` starts one."""
    coarse, before = _cells(m, slot), slot.fineness
    with c.loop():
        slot.fineness += 1
        c.break_if(~_splits_a_cell(slot, edges))
    count, splits = c.as_value(1, c_uint64) << slot.fineness, slot.fineness - before
    fine = at(m, handle := allocate(m, size := count * sizeof(c_uint32)), c_uint32)
    with c.if_((before == 0) & (coarse[0] == 0)) as else_:
        c.clear(fine, size)
        else_()
        with c.for_(0, count) as k:
            fine[k] = coarse[shifted_right(k, splits)]
    slot.content = handle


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
            cell, size = self._cell_at(position.value, edges=position.value | stop)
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
        """Like `touch`, for elements that start every `step` bytes. Each must be aligned to its `width`."""
        position = c.local(c_uint64, start)
        with c.loop():
            stop = c.minimum(_chunk_end(position.value), end)
            cell, size = self._cell_at(position.value, edges=width)
            cells_apart = step // size
            with c.loop():
                self._update(cell.value, position.value, size, None)
                with c.if_(size != width, likely=False), c.for_(1, width // size) as k:
                    self._update(cell.value + k, position.value + size * k, size, None)
                cell.value += cells_apart
                position.value += step
                c.break_if(position.value >= stop)
            c.break_if(position.value >= end)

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

    def _cell_at(self, address: Value, edges: Value) -> tuple[Value, Value]:
        """A variable that points to the cell of `address`, and a cell's size. See `refine` for `edges`."""
        m, slot = self._m, self._slot_of(address)
        with c.if_(_splits_a_cell(slot, edges), likely=False):
            refine(m, slot, edges)
        bits = (_CHUNK_BITS - slot.fineness).cast(c_uint64)
        cell = _cells(m, slot) + shifted_right(address % _CHUNK, bits)
        return c.local(POINTER(c_uint32), cell), c.as_value(1, c_uint64) << bits

    def _slot_of(self, address: Value) -> Value:
        m, key = self._m, address // _CHUNK + 1
        slot = c.local(POINTER(Slot), home_slot(m, key))
        with c.if_((slot.value.key != key) | (m.arena.used + _ROOM > m.arena.capacity), likely=False):
            slot.value = find_slot(m, key, _ROOM)
            c.return_if(slot.value == 0, Reply.STOP)
        return slot.value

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
