"""The instructions of a recipe, and the writer that @jit functions and ufuncs record theirs with."""

from __future__ import annotations

import ctypes
import enum
import functools
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.dependencies import Guards
from terrazzo.host import cpython
from terrazzo.language.function import MISSING
from terrazzo.plugin import NativeEntry
from terrazzo.plugin.launch_record import LaunchRecord
from terrazzo.runtime.arguments.readers import ALIGNMENT
from terrazzo.runtime.arguments.tensors import is_array_type
from terrazzo.runtime.mode import Mode, guarded_mode

if TYPE_CHECKING:
    from terrazzo.runtime.arguments.placement import Placement
    from terrazzo.runtime.kernel import CompiledKernel

MAX_VALUES = 128
#: An instruction is its code and three operands, which are numbers or addresses of objects.
INSTRUCTION = struct.Struct("=4q")


class Code(enum.IntEnum):
    """A test that fails goes on to the next recipe. A null object stands for the current argument."""

    RECIPE = 0  # (length in bytes, positional count, keyword names): the call has this form
    ARGUMENT = enum.auto()  # (position, class): make it the current argument, and test its class
    MEMBER = enum.auto()  # (position, name, class): likewise for an attribute that its `__dict__` holds
    EQUAL = enum.auto()  # (object, whether an equal one will do)
    ATTRIBUTE = enum.auto()  # (object, name, expected): the attribute is that very object
    ITEM = enum.auto()  # (dict, key, expected): likewise, or absent if `expected` is null
    RESULT = enum.auto()  # (function, expected): calling it gives that very object
    FIELD = enum.auto()  # (object, offset, mask): the number is these bits of a word of the object
    FOLLOW = enum.auto()  # (offset): the number is the word at this offset from the address that it was
    INTEGER = enum.auto()  # (): the number is the argument
    ELEMENT = (
        enum.auto()
    )  # (index, length): the number is this int of the argument, a sequence of that length
    ADDRESS = enum.auto()  # (name): the number is what this method of the argument returns
    FLOAT = enum.auto()  # (): the number is the argument's bits as an f32
    SET = enum.auto()  # (number)
    IS = enum.auto()  # (number)
    BELOW = enum.auto()  # (limit): the number is from zero up to it
    FACTS = enum.auto()  # (mask, expected): the number's `Fact`s
    PUSH = enum.auto()  # (): pass the number to the kernel
    INDEX = enum.auto()  # (list, index, expected): the element is that very object
    ASSIGN = enum.auto()  # (dict, key, value)
    LAUNCH = enum.auto()  # (a `Launch` tuple, function, context)
    END = enum.auto()  # (): no recipe fits


class Fact(enum.IntEnum):
    """Bits that say what a kernel may have assumed of a number."""

    FITS_I32 = 1
    IS_ONE = 2
    IS_ALIGNED = 4
    IS_ZERO = 8

    @staticmethod
    def of(number: int) -> int:
        tests = -(2**31) <= number < 2**31, number == 1, number % ALIGNMENT == 0, number == 0
        return sum(holds << bit for bit, holds in enumerate(tests))


class Launch(enum.IntEnum):
    """The items of the tuple that `Code.LAUNCH` is given."""

    KERNEL = 0
    SETTING = enum.auto()
    FAIL = enum.auto()  # raises, given the bytes of a `LaunchRecord` whose `setting` is the status
    DEFAULTS = enum.auto()  # the dict that a grid function is given, before the arguments are put in
    NAMES = enum.auto()  # the parameter's name for each argument of the call, or None


class Unsupported(Exception):
    """The launch has something that only the Python path handles."""


class Recipe:
    """Holds every object that its instructions point at. Each method may raise `Unsupported`."""

    def __init__(self, kernel: CompiledKernel, at: Placement, mode: Mode) -> None:
        """For a launch of `kernel` like one that has just been made in `mode`."""
        self._objects: list[object] = []
        self._instructions: list[bytes] = []
        current, guards = guarded_mode()
        #: These are tested last, since it is mostly the arguments that tell recipes apart.
        self._guards = Guards()
        self._guards.update(guards)
        entry = kernel.native_entry(at, self._guards)
        if entry is None or current is not mode or len(kernel.metadata.parameters) > MAX_VALUES:
            raise Unsupported
        self._kernel, self._entry = kernel, entry

    def keep(self, value: object) -> int:
        self._objects.append(value)
        return id(value)

    def add(self, code: Code, a: int = 0, b: int = 0, c: int = 0) -> None:
        self._instructions.append(INSTRUCTION.pack(code, a, b, c))

    def argument(self, position: int, value: object) -> None:
        """Go on to the argument at `position`, which must have the class of `value`."""
        self.add(Code.ARGUMENT, position, self.keep(type(value)))

    def member(self, position: int, argument: object, name: str) -> Any:
        """Go on to an attribute of the argument at `position`, and return that of `argument`."""
        value = vars(argument)[name]
        self.add(Code.MEMBER, position, self.keep(sys.intern(name)), self.keep(type(value)))
        return value

    def attribute(self, argument: object, name: str) -> None:
        self.add(Code.ATTRIBUTE, 0, self.keep(sys.intern(name)), self.keep(getattr(argument, name)))

    def push_constant(self, number: int) -> None:
        self.add(Code.SET, number)
        self.add(Code.PUSH)

    def push_number(self, number: Any, type_name: str, facts: int) -> None:
        """Pass the argument as a signature's `type_name`. An integer must share `facts` with `number`."""
        kind, bits = type(number), {"i32": 32, "i64": 64}.get(type_name)
        if kind is float and type_name == "fp64":
            self.add(Code.FIELD, 0, cpython.FLOAT_VALUE_OFFSET, -1)
        elif kind in (int, float) and type_name == "fp32":
            if kind is int:
                self.add(Code.INTEGER)  # so that it is small enough to convert
            self.add(Code.FLOAT)
        elif kind is bool and type_name == "u1":
            self.add(Code.INTEGER)
        elif kind in (int, bool) and bits and -(1 << bits - 1) <= number < 1 << bits - 1:
            self.add(Code.INTEGER)
            self._share(number, facts | Fact.FITS_I32 if bits == 32 else facts)
        else:
            raise Unsupported
        self.add(Code.PUSH)

    def push_address(self, tensor: Any, facts: int, array_flags: int) -> None:
        """The argument's address must share `facts` with `tensor`'s, and an array its `array_flags` too."""
        if not is_array_type(type(tensor)):
            address = tensor.data_ptr()
            self.add(Code.ADDRESS, self.keep("data_ptr"))
        elif type(tensor) is sys.modules["numpy"].ndarray:
            address = cpython.array_address(tensor)
            self.add(Code.FIELD, 0, cpython.ARRAY_FLAGS_OFFSET, array_flags)
            self.add(Code.IS, tensor.flags.num & array_flags)
            self.add(Code.FIELD, 0, cpython.ARRAY_DATA_OFFSET, -1)
        else:
            raise Unsupported
        if not address:
            raise Unsupported
        self._share(address, facts | Fact.IS_ZERO)
        self.add(Code.PUSH)

    def _share(self, number: int, facts: int) -> None:
        self.add(Code.FACTS, facts, Fact.of(number) & facts)

    def require(self, guards: Guards) -> None:
        """Test what `guards.hold` tests."""
        keep = self.keep
        for table, key, value in guards.entries.values():
            key = sys.intern(key) if type(key) is str else key
            self.add(Code.ITEM, keep(table), keep(key), 0 if value is MISSING else keep(value))
        for owner, name, value in guards.attributes.values():
            self.add(Code.ATTRIBUTE, keep(owner), keep(sys.intern(name)), keep(value))
        for container, length in guards.lengths.values():
            self.add(Code.FIELD, keep(container), cpython.LENGTH_OFFSET, -1)
            self.add(Code.IS, length)
        for items, index, item in guards.elements.values():
            self.add(Code.INDEX, keep(items), index, keep(item))
        for function, value in guards.probes.values():
            self.add(Code.RESULT, keep(function), keep(value))

    def finish(
        self,
        positional: int,
        keywords: tuple[str, ...],
        defaults: Mapping[str, Any],
        names: Sequence[str | None],
    ) -> Recipe:
        """For calls with this form. `defaults` and `names` are those of `Launch`."""
        self.require(self._guards)
        entry = self._entry
        launch = self._kernel, entry.setting, functools.partial(_fail, entry), defaults, tuple(names)
        self.add(Code.LAUNCH, self.keep(launch), entry.function, entry.context)
        length = INSTRUCTION.size * (len(self._instructions) + 1)
        header = INSTRUCTION.pack(Code.RECIPE, length, positional, self.keep(keywords) if keywords else 0)
        self.code = b"".join([header, *self._instructions])
        return self


def _fail(entry: NativeEntry, header: bytes) -> None:
    record = LaunchRecord.from_buffer_copy(header)
    entry.fail(ctypes.c_int64(record.setting).value, record.detail, tuple(record.grid))
