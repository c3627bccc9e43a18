"""The undo journal: the bytes that stores have overwritten, each stretch followed by where it was."""

from ctypes import POINTER, Structure, c_int64, c_uint32, c_uint64, c_void_p, sizeof
from typing import Any

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import C, Value
from terrazzo.runtime.checks.layout import Reply
from terrazzo.runtime.checks.native.arena import MonitorPointer, reserve


class Stretch(Structure):
    """If it has a `step`, only elements of `width` bytes that are so far apart were overwritten."""

    _fields_ = (("address", c_uint64), ("length", c_int64), ("width", c_uint32), ("step", c_uint32))


def copy(target: Value, source: Value, length: Any) -> None:
    C.memcpy(target.cast(c_void_p), source.cast(c_void_p), c.as_value(length, c_int64), returns=c_void_p)


def _padded(length: Value) -> Value:
    return (length + 7) & -8


def save(m: Value, start: Value, end: Value, width: Any = 0, step: Any = 0) -> None:
    """The function that is being written returns `STOP` if memory has run out."""
    journal, length = m.journal, (end - start).cast(c_int64)
    reserve(m, journal, size := _padded(length) + sizeof(Stretch), Reply.STOP)
    copy(saved := journal.data + journal.used, start, length)
    stretch = (saved + _padded(length)).cast(POINTER(Stretch))
    stretch.address, stretch.length, stretch.width, stretch.step = start, length, width, step
    journal.used += size


@c.function
def roll_back(m: MonitorPointer) -> None:
    journal = m.journal
    with c.loop():
        c.break_if(journal.used == 0)
        stretch = (journal.data + (journal.used - sizeof(Stretch))).cast(POINTER(Stretch))
        journal.used -= _padded(stretch.length) + sizeof(Stretch)
        width, step = (c.select(stretch.step != 0, x, stretch.length) for x in (stretch.width, stretch.step))
        with c.for_(0, (stretch.length - width) // step + 1) as k:
            copy(stretch.address + k * step, journal.data + (journal.used + k * step), width)
