"""The native function that replays recipes. It is one function for all kernels.

To Python it is a builtin, called as `launch(grid, *args, **kwargs)`. Its `self` is a tuple that starts
with the recipes' code, the Python path, and `complete_grid`.
"""

from __future__ import annotations

import contextlib
from ctypes import POINTER, c_char, c_double, c_float, c_int32, c_int64, c_void_p, sizeof
from typing import Annotated, Any

from terrazzo.codegen.llvm.clike import (
    I64,
    C,
    External,
    Value,
    as_value,
    break_if,
    for_,
    function,
    if_,
    local,
    loop,
    minimum,
    prefixed,
    return_,
    return_if,
    select,
    write_module,
)
from terrazzo.host import cpython
from terrazzo.plugin.launch_record import LaunchRecord
from terrazzo.runtime.arguments.readers import ALIGNMENT
from terrazzo.runtime.replay.recipe import INSTRUCTION, MAX_VALUES, Code, Fact, Launch

_CODE, _PYTHON_PATH, _COMPLETE_GRID = range(3)
_PY_EQ = 2


def module_text() -> str:
    return write_module(prefixed("terrazzo_", replay))


@function
def replay(state: I64, args: Annotated[Value, POINTER(c_int64)], count: I64, keywords: I64) -> I64:
    """Objects are integers here, as in a recipe. 64-bit calling conventions pass them like pointers."""
    machine = _Machine(state, args, count, keywords)
    with loop(), contextlib.ExitStack() as cases:
        at = machine.at.value
        code, *operands = (_word(at, 8 * position) for position in range(4))
        machine.at.value = at + INSTRUCTION.size
        for case in Code:
            else_ = cases.enter_context(if_(code == int(case)))
            getattr(machine, f"do_{case.name.lower()}")(*operands)
            else_()
    return as_value(0, c_int64)


def _python(name: str, *args: Any, returns: Any = c_int64) -> Value:
    """Call a function of CPython's. An int among `args` is a whole word."""
    return getattr(C, name)(*(c_int64(x) if isinstance(x, int) else x for x in args), returns=returns)


def _release(reference: Value) -> Value:
    """The result may only be compared."""
    _python("Py_DecRef", reference, returns=None)
    return reference


def _word(address: Value, offset: Value | int) -> Value:
    return (address + offset).cast(POINTER(c_int64)).value


def _item(items: Value, index: Value | int) -> Value:
    return _python("PyTuple_GetItem", items, index)


def _class_of(value: Value) -> Value:
    return _word(value, cpython.OBJECT_CLASS_OFFSET)


def _has_class(value: Value, name: str) -> Value:
    return _class_of(value) == External(name, c_char).cast(c_int64)


def _or_raise(result: Value) -> Value:
    return_if(result == 0, 0)
    return result


def _call_and_release(callee: Value, argument: Value) -> Value:
    result = _python("PyObject_VectorcallDict", callee, local(c_int64, argument), 1, 0)
    _release(argument)
    return _or_raise(result)


def _as_integer(value: Value) -> tuple[Value, Value]:
    """The value of an int, and whether it fits in 64 bits."""
    number = _python("PyLong_AsLongLongAndOverflow", value, overflow := local(c_int32))
    return number, overflow.value == 0


class _Machine:
    """The registers, and a method for each `Code`."""

    def __init__(self, state: Value, args: Value, count: Value, keywords: Value) -> None:
        self.state, self.args, self.count, self.keywords = state, args, count, keywords
        self.record = local(c_int64 * (sizeof(LaunchRecord) // 8 + MAX_VALUES)).cast(POINTER(LaunchRecord))
        self.next_recipe, self.argument, self.number, self.pushed = (local(c_int64, 0) for _ in range(4))
        self.at = local(c_int64, _python("PyBytes_AsString", _item(state, _CODE)))

    def _or_argument(self, owner: Value) -> Value:
        return select(owner == 0, self.argument.value, owner)

    def _require(self, condition: Value) -> None:
        """An error in a test is for the Python path to meet again and to report."""
        with if_(~condition, likely=False):
            _python("PyErr_Clear", returns=None)
            self.at.value = self.next_recipe.value

    def _require_equal(self, actual: Value, expected: Value, may_compare: Value) -> None:
        with if_(actual != expected), if_(may_compare) as else_:
            self._require(C.PyObject_RichCompareBool(actual, expected, _PY_EQ) == 1)
            else_()
            self.at.value = self.next_recipe.value

    def do_recipe(self, length: Value, positional: Value, keywords: Value) -> None:
        self.next_recipe.value = self.at.value + length - INSTRUCTION.size
        self.pushed.value = 0
        self._require(self.count - 1 == positional)
        self._require_equal(self.keywords, keywords, (keywords != 0) & (self.keywords != 0))

    def do_argument(self, position: Value, kind: Value, _: Value) -> None:
        self.argument.value = argument = self.args[position + 1]
        self._require(_class_of(argument) == kind)

    def do_member(self, position: Value, name: Value, kind: Value) -> None:
        self.argument.value = member = _python("PyObject_GetAttr", self.args[position + 1], name)
        with if_(member, likely=True):
            self._require(_class_of(member) == kind)
            _release(member)  # its owner keeps it alive
        self._require(member != 0)

    def do_equal(self, expected: Value, may_compare: Value, _: Value) -> None:
        self._require_equal(self.argument.value, expected, may_compare)

    def do_attribute(self, owner: Value, name: Value, expected: Value) -> None:
        self._require(_release(_python("PyObject_GetAttr", self._or_argument(owner), name)) == expected)

    def do_item(self, table: Value, key: Value, expected: Value) -> None:
        self._require(_python("PyDict_GetItemWithError", table, key) == expected)

    def do_result(self, callee: Value, expected: Value, _: Value) -> None:
        self._require(_release(_python("PyObject_CallNoArgs", callee)) == expected)

    def do_index(self, items: Value, index: Value, expected: Value) -> None:
        self._require(_python("PyList_GetItem", items, index) == expected)

    def do_assign(self, table: Value, key: Value, value: Value) -> None:
        self._require(C.PyDict_SetItem(table, key, value) == 0)

    def do_field(self, owner: Value, offset: Value, mask: Value) -> None:
        self.number.value = _word(self._or_argument(owner), offset) & mask

    def do_follow(self, offset: Value, *_: Value) -> None:
        self.number.value = _word(self.number.value, offset)

    def do_integer(self, *_: Value) -> None:
        self.number.value, fits = _as_integer(self.argument.value)
        self._require(fits)

    def do_element(self, index: Value, length: Value, _: Value) -> None:
        is_int = local(c_int32, 0)
        with if_(_python("PySequence_Size", self.argument.value) == length, likely=True):
            item = _python("PySequence_GetItem", self.argument.value, index)
            with if_(_has_class(item, "PyLong_Type"), likely=True):
                self.number.value, is_int.value = _as_integer(item)
            _release(item)
        self._require(is_int.value != 0)

    def do_address(self, name: Value, *_: Value) -> None:
        address = _python("PyObject_VectorcallMethod", name, local(c_int64, self.argument.value), 1, 0)
        with if_(address, likely=True):
            self.number.value, fits = _as_integer(address)
            _release(address)
            self._require(fits & (self.number.value != -1))
        self._require(address != 0)

    def do_float(self, *_: Value) -> None:
        narrow = local(c_float, _python("PyFloat_AsDouble", self.argument.value, returns=c_double))
        self.number.value = narrow.cast(POINTER(c_int32)).value.cast(c_int64) & 0xFFFF_FFFF

    def do_set(self, number: Value, *_: Value) -> None:
        self.number.value = number

    def do_is(self, number: Value, *_: Value) -> None:
        self._require(self.number.value == number)

    def do_below(self, limit: Value, *_: Value) -> None:
        self._require((self.number.value >= 0) & (self.number.value < limit))

    def do_facts(self, mask: Value, expected: Value, _: Value) -> None:
        number, facts = self.number.value, as_value(0, c_int64)
        for fact, holds in {
            Fact.FITS_I32: number.cast(c_int32) == number,
            Fact.IS_ONE: number == 1,
            Fact.IS_ALIGNED: number & ALIGNMENT - 1 == 0,
            Fact.IS_ZERO: number == 0,
        }.items():
            facts |= holds.cast(c_int64) * int(fact)
        self._require(facts & mask == expected)

    def do_push(self, *_: Value) -> None:
        self.record.arguments[self.pushed.value] = self.number.value
        self.pushed.value += 1

    def do_end(self, *_: Value) -> None:
        """`PyObject_Vectorcall` spelt out, since Python 3.10 does not export it."""
        callee = _item(self.state, _PYTHON_PATH)
        entry = _word(callee, _word(_class_of(callee), cpython.CLASS_VECTORCALL_OFFSET)).cast(c_void_p)
        return_(entry(callee, self.args, self.count, self.keywords, returns=c_int64))

    def do_launch(self, launch: Value, entry: Value, context: Value) -> None:
        grid = local(c_int64, self.args[0])
        with if_(C.PyCallable_Check(grid.value)) as else_:
            grid.value = _call_and_release(grid.value, self._named_arguments(launch))
            else_()
            _python("Py_IncRef", grid.value, returns=None)
        with loop():
            break_if(self._read_grid(grid.value))
            grid.value = _call_and_release(_item(self.state, _COMPLETE_GRID), grid.value)
        _release(grid.value)
        x, y, z = (self.record.grid[axis] for axis in range(3))
        with if_(minimum(x, minimum(y, z)), likely=True):
            self._run(launch, entry.cast(c_void_p), context)
        _python("Py_IncRef", kernel := _item(launch, Launch.KERNEL), returns=None)
        return_(kernel)

    def _named_arguments(self, launch: Value) -> Value:
        named = _or_raise(_python("PyDict_Copy", _item(launch, Launch.DEFAULTS)))
        names = _item(launch, Launch.NAMES)
        with for_(0, _python("PyTuple_Size", names)) as position:
            name = _item(names, position)
            with if_(C.PyDict_Contains(named, name) == 1):
                C.PyDict_SetItem(named, name, self.args[position + 1])
        return named

    def _read_grid(self, grid: Value) -> Value:
        """Put a plain tuple of one to three valid ints in the record, and tell whether it was one."""
        is_plain = local(c_int32, 0)
        with if_(_has_class(grid, "PyTuple_Type"), likely=True):
            size = _python("PyTuple_Size", grid)
            is_plain.value = (size >= 1) & (size <= 3)
            with for_(0, 3) as axis:
                extent = local(c_int64, 1)
                with if_(axis < size):
                    extent.value = -1
                    with if_(_has_class(item := _item(grid, axis), "PyLong_Type")):
                        extent.value, _ = _as_integer(item)  # -1 if it overflows
                self.record.grid[axis] = extent.value
                is_plain.value &= (extent.value >= 0) & (extent.value < 2**31)
        return is_plain.value

    def _run(self, launch: Value, entry: Value, context: Value) -> None:
        setting = _or_raise(_python("PyObject_CallNoArgs", _item(launch, Launch.SETTING)))
        self.record.setting = _python("PyLong_AsUnsignedLongLongMask", setting)
        _release(setting)
        thread = _python("PyEval_SaveThread")
        status = entry(context, self.record)
        _python("PyEval_RestoreThread", thread, returns=None)
        with if_(status, likely=False):
            self.record.setting = status.cast(c_int64)
            header = _or_raise(_python("PyBytes_FromStringAndSize", self.record, sizeof(LaunchRecord)))
            return_(_call_and_release(_item(launch, Launch.FAIL), header))
