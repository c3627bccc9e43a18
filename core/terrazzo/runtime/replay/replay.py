"""Generate the native function that replays recipes. It is one function for all kernels.

To Python it is a builtin, called as `launch(grid, *args, **kwargs)`. Its `self` is a tuple that starts
with the recipes' code, the Python path, and `complete_grid`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from terrazzo.codegen.llvm import ArithmeticWriter, Reg, Variable, constant
from terrazzo.host import cpython
from terrazzo.ir import DType, ops
from terrazzo.ir.types import f32, f64, i1, i32, i64, pointer_to, u32
from terrazzo.runtime.arguments.readers import ALIGNMENT
from terrazzo.runtime.replay.recipe import INSTRUCTION, MAX_VALUES, Code, Fact, Launch

SYMBOL = "terrazzo_replay"

#: Objects are addresses, which is how a recipe holds them and how 64-bit calling conventions pass them.
_SELF, _ARGS, _COUNT, _KEYWORDS = (Reg(i64, 1, name) for name in ("%self", "%args", "%count", "%keywords"))
_NULL = constant(0, i64)
_CODE, _PYTHON_PATH, _COMPLETE_GRID = range(3)
_PY_EQ = constant(2, i32)
#: The words of a `NativeEntry`'s record.
_SETTING, _DETAIL, _VALUES = 3, 4, 5


def replay_module() -> str:
    return _Replay().write()


class _Replay(ArithmeticWriter):
    def __init__(self) -> None:
        super().__init__(contract=False)
        self._record = self._address_of(self.variable(i64, _VALUES + MAX_VALUES))
        self._overflow = self.variable(i32)
        self._at, self._next_recipe, self._argument, self._number, self._pushed = (
            self.variable(i64, initial=_NULL) for _ in range(5)
        )

    def write(self) -> str:
        self._at.set(self._python("PyBytes_AsString", self._item(_SELF, _CODE)))
        with self.repeat(lambda: constant(True, i1)), contextlib.ExitStack() as cases:
            at = self._at.get()
            code, *operands = (self._word(at, word) for word in range(4))
            self._at.set(self.op(ops.add, at, INSTRUCTION.size))
            for case in Code:
                otherwise = cases.enter_context(self.when(self.op(ops.eq, code, int(case))))
                run: Callable[..., None] = getattr(self, f"_do_{case.name.lower()}")
                run(*operands)
                otherwise()
        self.do("unreachable")
        return self.module(f"define i64 @{SYMBOL}({_SELF}, {_ARGS}, {_COUNT}, {_KEYWORDS})")

    def _python(self, name: str, *args: Reg, result: DType = i64) -> Reg:
        return self.call(name, result, 1, *args)

    def _release(self, value: Reg) -> None:
        self.call_void("Py_DecRef", value)

    def _address_of(self, variable: Variable) -> Reg:
        return self.op(ops.bitcast, variable.address, dtype=i64)

    def _pointer(self, address: Reg, word: Reg | int) -> Reg:
        index = constant(word, i64) if isinstance(word, int) else word
        return self.op(ops.addptr, self.op(ops.bitcast, address, dtype=pointer_to(i64)), index)

    def _word(self, address: Reg, word: Reg | int) -> Reg:
        return self.emit(i64, 1, f"load i64, {self._pointer(address, word)}")

    def _set_word(self, address: Reg, word: Reg | int, value: Reg) -> None:
        self.do(f"store {value}, {self._pointer(address, word)}")

    def _item(self, items: Reg, index: Reg | int) -> Reg:
        return self._python(
            "PyTuple_GetItem", items, constant(index, i64) if isinstance(index, int) else index
        )

    def _class_of(self, value: Reg) -> Reg:
        return self._word(value, cpython.OBJECT_CLASS_OFFSET // 8)

    def _or_argument(self, value: Reg) -> Reg:
        return self.op(ops.select, self.op(ops.eq, value, 0), self._argument.get(), value)

    def _require(self, condition: Reg) -> None:
        """An error in a test is for the Python path to meet again and to report."""
        with self.when(condition, likely=True) as otherwise:
            otherwise()
            self.call_void("PyErr_Clear")
            self._at.set(self._next_recipe.get())

    def _propagate(self, result: Reg) -> Reg:
        with self.when(self.op(ops.eq, result, 0), likely=False):
            self.leave(_NULL)
        return result

    def _as_integer(self, value: Reg) -> tuple[Reg, Reg]:
        """The value of an int, and whether it fits in 64 bits."""
        number = self._python("PyLong_AsLongLongAndOverflow", value, self._overflow.address)
        return number, self.op(ops.eq, self._overflow.get(), 0)

    def _require_equal(self, actual: Reg, expected: Reg, may_compare: Reg) -> None:
        with self.when(self.op(ops.ne, actual, expected)), self.when(may_compare) as otherwise:
            same = self._python("PyObject_RichCompareBool", actual, expected, _PY_EQ, result=i32)
            self._require(self.op(ops.eq, same, 1))
            otherwise()
            self._at.set(self._next_recipe.get())

    def _do_recipe(self, length: Reg, positional: Reg, keywords: Reg) -> None:
        self._next_recipe.set(self.op(ops.add, self._at.get(), self.op(ops.sub, length, INSTRUCTION.size)))
        self._pushed.set(constant(_VALUES, i64))
        self._require(self.op(ops.eq, self.op(ops.sub, _COUNT, 1), positional))
        neither_null = self.op(ops.and_, self.op(ops.ne, keywords, 0), self.op(ops.ne, _KEYWORDS, 0))
        self._require_equal(_KEYWORDS, keywords, neither_null)

    def _do_argument(self, position: Reg, kind: Reg, _: Reg) -> None:
        self._argument.set(argument := self._word(_ARGS, self.op(ops.add, position, 1)))
        self._require(self.op(ops.eq, self._class_of(argument), kind))

    def _do_equal(self, expected: Reg, may_compare: Reg, _: Reg) -> None:
        self._require_equal(self._argument.get(), expected, self.op(ops.ne, may_compare, 0))

    def _do_attribute(self, owner: Reg, name: Reg, expected: Reg) -> None:
        self._release(found := self._python("PyObject_GetAttr", self._or_argument(owner), name))
        self._require(self.op(ops.eq, found, expected))

    def _do_item(self, table: Reg, key: Reg, expected: Reg) -> None:
        self._require(self.op(ops.eq, self._python("PyDict_GetItemWithError", table, key), expected))

    def _do_result(self, function: Reg, expected: Reg, _: Reg) -> None:
        self._release(found := self._python("PyObject_CallNoArgs", function))
        self._require(self.op(ops.eq, found, expected))

    def _do_index(self, items: Reg, index: Reg, expected: Reg) -> None:
        self._require(self.op(ops.eq, self._python("PyList_GetItem", items, index), expected))

    def _do_assign(self, table: Reg, key: Reg, value: Reg) -> None:
        self._require(self.op(ops.eq, self._python("PyDict_SetItem", table, key, value, result=i32), 0))

    def _do_field(self, owner: Reg, offset: Reg, mask: Reg) -> None:
        self._number.set(
            self.op(ops.and_, self._word(self.op(ops.add, self._or_argument(owner), offset), 0), mask)
        )

    def _do_follow(self, offset: Reg, *_: Reg) -> None:
        self._number.set(self._word(self.op(ops.add, self._number.get(), offset), 0))

    def _do_integer(self, *_: Reg) -> None:
        number, fits = self._as_integer(self._argument.get())
        self._number.set(number)
        self._require(fits)

    def _do_address(self, name: Reg, *_: Reg) -> None:
        receiver = self._address_of(self.variable(i64, initial=self._argument.get()))
        address = self._python("PyObject_VectorcallMethod", name, receiver, constant(1, i64), _NULL)
        with self.when(called := self.op(ops.ne, address, 0), likely=True):
            number, fits = self._as_integer(address)
            self._release(address)
            self._number.set(number)
            self._require(self.op(ops.and_, fits, self.op(ops.ne, number, -1)))
        self._require(called)

    def _do_float(self, *_: Reg) -> None:
        narrow = self.cast(self._python("PyFloat_AsDouble", self._argument.get(), result=f64), f32)
        self._number.set(self.cast(self.op(ops.bitcast, narrow, dtype=u32), i64))

    def _do_set(self, number: Reg, *_: Reg) -> None:
        self._number.set(number)

    def _do_is(self, number: Reg, *_: Reg) -> None:
        self._require(self.op(ops.eq, self._number.get(), number))

    def _do_facts(self, mask: Reg, expected: Reg, _: Reg) -> None:
        number, facts = self._number.get(), _NULL
        for fact, holds in {
            Fact.FITS_I32: self.op(ops.eq, self.cast(self.cast(number, i32), i64), number),
            Fact.IS_ONE: self.op(ops.eq, number, 1),
            Fact.IS_ALIGNED: self.op(ops.eq, self.op(ops.and_, number, ALIGNMENT - 1), 0),
            Fact.IS_ZERO: self.op(ops.eq, number, 0),
        }.items():
            facts = self.op(ops.add, facts, self.op(ops.mul, self.cast(holds, i64), int(fact)))
        self._require(self.op(ops.eq, self.op(ops.and_, facts, mask), expected))

    def _do_push(self, *_: Reg) -> None:
        self._set_word(self._record, self._pushed.get(), self._number.get())
        self._pushed.set(self.op(ops.add, self._pushed.get(), 1))

    def _do_end(self, *_: Reg) -> None:
        """`PyObject_Vectorcall` spelt out, since Python 3.10 does not export it."""
        function = self._item(_SELF, _PYTHON_PATH)
        offset = self._word(self._class_of(function), cpython.CLASS_VECTORCALL_OFFSET // 8)
        entry = self._pointer(self._word(self.op(ops.add, function, offset), 0), 0)
        self.leave(self.emit(i64, 1, f"call i64 {entry.ref}({function}, {_ARGS}, {_COUNT}, {_KEYWORDS})"))

    def _do_launch(self, launch: Reg, function: Reg, context: Reg) -> None:
        grid = self.variable(i64, initial=self._word(_ARGS, 0))
        with self.when(
            self.op(ops.ne, self._python("PyCallable_Check", grid.get(), result=i32), 0)
        ) as otherwise:
            grid.set(self._call_grid_function(grid.get(), launch))
            otherwise()
            self.call_void("Py_IncRef", grid.get())
        with self.repeat(lambda: self.op(ops.xor, self._read_grid(grid.get()), True)):
            grid.set(self._call_and_release(self._item(_SELF, _COMPLETE_GRID), grid.get()))
        self._release(grid.get())
        x, y, z = (self._word(self._record, axis) for axis in range(3))
        with self.when(self.op(ops.ne, self.op(ops.minimum, x, self.op(ops.minimum, y, z)), 0), likely=True):
            self._run(launch, function, context)
        self.call_void("Py_IncRef", kernel := self._item(launch, Launch.KERNEL))
        self.leave(kernel)

    def _call_and_release(self, function: Reg, argument: Reg) -> Reg:
        arguments = self._address_of(self.variable(i64, initial=argument))
        result = self._python("PyObject_VectorcallDict", function, arguments, constant(1, i64), _NULL)
        self._release(argument)
        return self._propagate(result)

    def _call_grid_function(self, function: Reg, launch: Reg) -> Reg:
        named = self._propagate(self._python("PyDict_Copy", self._item(launch, Launch.DEFAULTS)))
        names = self._item(launch, Launch.NAMES)
        with self.count(0, self._python("PyTuple_Size", names)) as position:
            name = self._item(names, position)
            with self.when(self.op(ops.eq, self._python("PyDict_Contains", named, name, result=i32), 1)):
                self._python(
                    "PyDict_SetItem",
                    named,
                    name,
                    self._word(_ARGS, self.op(ops.add, position, 1)),
                    result=i32,
                )
        return self._call_and_release(function, named)

    def _read_grid(self, grid: Reg) -> Reg:
        """Put a plain tuple of one to three valid ints in the record, and tell whether it was one."""
        tuple_class, int_class = (self.global_address(name) for name in ("PyTuple_Type", "PyLong_Type"))
        plain = self.variable(i1, initial=constant(False, i1))
        with self.when(self.op(ops.eq, self._class_of(grid), tuple_class), likely=True):
            size = self._python("PyTuple_Size", grid)
            plain.set(self.op(ops.and_, self.op(ops.le, 1, size), self.op(ops.le, size, 3)))
            with self.count(0, 3) as axis:
                extent = self.variable(i64, initial=constant(1, i64))
                with self.when(self.op(ops.lt, axis, size)):
                    extent.set(constant(-1, i64))
                    with self.when(
                        self.op(ops.eq, self._class_of(item := self._item(grid, axis)), int_class)
                    ):
                        extent.set(self._as_integer(item)[0])
                self._set_word(self._record, axis, extent.get())
                valid = self.op(ops.eq, self.op(ops.shr, extent.get(), 31), 0)
                plain.set(self.op(ops.and_, plain.get(), valid))
        return plain.get()

    def _run(self, launch: Reg, function: Reg, context: Reg) -> None:
        setting = self._propagate(self._python("PyObject_CallNoArgs", self._item(launch, Launch.SETTING)))
        self._set_word(self._record, _SETTING, self._python("PyLong_AsUnsignedLongLongMask", setting))
        self._release(setting)
        thread = self._python("PyEval_SaveThread")
        entry = self.op(ops.bitcast, function, dtype=pointer_to(i64))
        status = self.emit(i32, 1, f"call i32 {entry.ref}({context}, {self._record})")
        self.call_void("PyEval_RestoreThread", thread)
        with self.when(self.op(ops.ne, status, 0), likely=False):
            words = [self.cast(status, i64), *(self._word(self._record, word) for word in (_DETAIL, 0, 1, 2))]
            call = self.declare("PyObject_CallFunction", "i64", ["i64", "ptr", "..."])
            arguments = [self._item(launch, Launch.FAIL), self.string("LL(LLL)"), *words]
            self.leave(
                self.emit(i64, 1, f"call i64 (i64, ptr, ...) {call}({', '.join(map(str, arguments))})")
            )
