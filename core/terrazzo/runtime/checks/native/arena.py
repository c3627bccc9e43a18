"""The monitor's memory: an arena that only grows during a run, and a hash table in it.

The arena moves when it grows. So its objects refer to each other by *handles*, their offsets in units of 16
bytes, and an address in it is good only until the next `reserve`.
"""

from ctypes import POINTER, Structure, c_int64, c_uint16, c_uint32, c_uint64, c_void_p, sizeof
from typing import Annotated, Any

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I64, U64, Bool, C, Value
from terrazzo.ir import ops
from terrazzo.runtime.checks.layout import Buffer, Monitor, Stop

MonitorPointer = Annotated[Value, POINTER(Monitor)]
Handle = Annotated[Value, c_uint32]

_UNIT = 16
_MOST_BYTES = _UNIT << 32
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
#: This many consecutive keys take the same steps through the table, and so share their cache lines.
_NEIGHBOURS = 8


class Slot(Structure):
    """A free slot is all zeros. The shadow and the clocks each give the content a meaning."""

    _fields_ = (("key", c_uint64), ("content", c_uint32), ("fineness", c_uint16), ("is_shared", c_uint16))


SlotPointer = Annotated[Value, POINTER(Slot)]


def state_of(slot: Value) -> Value:
    """A pointer to all of a slot but its key, as one number."""
    return slot.at.content.cast(POINTER(c_uint64))


def shifted_right(value: Value, count: Any) -> Value:
    return c.apply(ops.shr, value, count)


@c.function
def grow(m: MonitorPointer, buffer: Annotated[Value, POINTER(Buffer)], size: I64) -> Bool:
    needed = buffer.used + size
    capacity = c.minimum(needed * 2, _MOST_BYTES)
    with c.if_(needed <= capacity), c.if_(data := C.realloc(buffer.data, capacity, returns=c_void_p)):
        buffer.data, buffer.capacity = data, capacity
        c.return_(True)
    m.stop = Stop.NO_MEMORY
    return c.as_value(False)


def reserve(m: Value, buffer: Value, size: Any, failure: Any) -> None:
    """Make room for `size` more bytes, or return `failure` from the function that is being written."""
    with c.if_(buffer.used + size > buffer.capacity, likely=False):
        c.return_if(~grow(m, buffer, size), failure)


def allocate(m: Value, size: Any) -> Value:
    """The handle of `size` bytes that have been reserved."""
    start = m.arena.used
    m.arena.used = (start + size + (_UNIT - 1)) & -_UNIT
    return shifted_right(start, 4).cast(c_uint32)


def at(m: Value, handle: Value, ctype: Any) -> Value:
    return (m.arena.data + handle.cast(c_int64) * _UNIT).cast(POINTER(ctype))


def _home_slot(m: Value, key: Value) -> Value:
    """Where `key` is, unless another came first. One tensor's keys are consecutive, and do not collide."""
    return at(m, m.table, Slot) + (key & (m.slots - 1))


def _probe(m: Value, key: Value) -> Value:
    """The slot that has `key`, or else the free one where it belongs, by double hashing."""
    step = shifted_right(key // _NEIGHBOURS * _GOLDEN_RATIO, 32) | 1  # odd, so that it comes to every slot
    index = c.local(c_uint64, key)
    with c.loop():
        slot = _home_slot(m, index.value)
        c.break_if((slot.key == key) | (slot.key == 0))
        index.value += step
    return slot


@c.function
def resize_table(m: MonitorPointer, slots: U64) -> Bool:
    reserve(m, m.arena, size := (slots * sizeof(Slot)).cast(c_int64), False)
    old_table, old_slots = at(m, m.table, Slot), m.slots
    m.table, m.slots = allocate(m, size), slots
    c.clear(at(m, m.table, Slot), size)
    with c.for_(0, old_slots) as index, c.if_((old := old_table[index]).key):
        new = _probe(m, old.key)
        new.key, state_of(new).value = old.key, state_of(old).value
    return c.as_value(True)


@c.function
def find_slot(m: MonitorPointer, key: U64, room: I64) -> SlotPointer:
    """The slot of `key`, with `room` bytes reserved in the arena. Null if memory has run out."""
    with c.if_(m.filled * 2 >= m.slots, likely=False):
        c.return_if(~resize_table(m, m.slots * 4), None)
    reserve(m, m.arena, room, None)
    with c.if_((slot := _probe(m, key)).key == 0):
        slot.key = key
        m.filled += 1
    return slot


def quickly_find_slot(m: Value, key: Value, room: int, failure: Any) -> Value:
    """`find_slot`, with no call if the key's home is its own or free. See `reserve` for `failure`."""
    slot = c.local(POINTER(Slot), home := _home_slot(m, key))
    with c.if_((home.key == 0) & (m.filled * 2 < m.slots)):
        home.key = key
        m.filled += 1
    with c.if_((home.key != key) | (m.arena.used + room > m.arena.capacity), likely=False):
        slot.value = find_slot(m, key, room)
        c.return_if(slot.value == 0, failure)
    return slot.value
