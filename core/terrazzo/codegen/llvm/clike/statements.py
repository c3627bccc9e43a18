"""Control flow and local variables. A condition is true if it is not zero or null."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from ctypes import POINTER, c_bool, c_int8, c_int64
from typing import Any

from terrazzo.codegen.llvm.clike.values import (
    ADDRESS,
    CType,
    Operand,
    Value,
    address_type,
    as_value,
    is_aggregate,
    llvm_type,
    truth,
)
from terrazzo.codegen.llvm.clike.writer import current


def if_(condition: Operand, likely: bool | None = None) -> AbstractContextManager[Callable[[], None]]:
    """Calling what this yields starts the `else`."""
    return current.get().when(truth(condition), likely)


def loop() -> AbstractContextManager[None]:
    """`while (true)`."""
    return current.get().loop()


def break_if(condition: Operand) -> None:
    current.get().break_if(truth(condition))


def break_() -> None:
    break_if(True)


@contextlib.contextmanager
def for_(start: Operand, stop: Operand) -> Iterator[Value]:
    """`for (int64_t index = start; index < stop; index++)`."""
    counter = local(c_int64, start)
    with loop():
        break_if((index := counter.value) >= stop)
        yield index
        counter.value = index + 1


def return_(value: Operand = None) -> None:
    w = current.get()
    w.end_block(f"ret {as_value(value, w.result)._reg if w.result else 'void'}")


def return_if(condition: Operand, value: Operand = None) -> None:
    with if_(condition):
        return_(value)


def local(ctype: CType, initial: Operand = None, /, *, align: Any = 0, **fields: Operand) -> Value:
    """The address of a new variable. An array or struct starts as zeros if given `fields` or 0."""
    slot = current.get().stack_bytes(ctypes.sizeof(ctype), align or ctypes.alignment(ctype))
    address = Value(address_type(ctype), slot)
    if is_aggregate(ctype) and (fields or initial is not None):
        clear(address, ctypes.sizeof(ctype))
    elif initial is not None:
        address.store(initial)
    for name, value in fields.items():
        setattr(address, name, value)
    return address


def stack_array(ctype: CType, length: Operand) -> Value:
    """C's `alloca`."""
    instruction = f"alloca {llvm_type(ctype)}, {as_value(length)._reg}, align {ctypes.alignment(ctype)}"
    return Value(POINTER(ctype), current.get().emit(ADDRESS, 1, instruction))


def clear(address: Value, size: Operand) -> None:
    operands = address, c_int8(0), as_value(size, c_int64), c_bool(False)
    current.get().call_void("llvm.memset.p0.i64", *(as_value(each)._reg for each in operands))
