"""Writing LLVM IR as text, which is many times faster than building it as objects.

Variables are stack slots, and LLVM turns them into registers, so that nothing here deals with phi nodes.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from terrazzo.ir import DType, numerics, types
from terrazzo.ir.numerics import Number


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    """Floats narrower than f32 are carried as their bits."""
    element = (
        "ptr" if dtype.is_pointer else {types.f32: "float", types.f64: "double"}.get(dtype, f"i{dtype.bits}")
    )
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_suffix(dtype: DType, lanes: int = 1) -> str:
    """How an overloaded intrinsic's name spells the type."""
    element = (
        "p0" if dtype.is_pointer else dtype.name if dtype in (types.f32, types.f64) else f"i{dtype.bits}"
    )
    return element if lanes == 1 else f"v{lanes}{element}"


@functools.lru_cache(maxsize=256)
def quoted(text: str | bytes) -> str:
    """Any text as an LLVM string or name."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return '"' + "".join(chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in data) + '"'


class Reg(NamedTuple):
    """An LLVM scalar or vector. `known` is the number in every lane, if that is a constant."""

    dtype: DType
    lanes: int
    ref: str
    known: Number | None = None

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"


@functools.lru_cache(maxsize=1024)
def _integer(number: int, dtype: DType) -> tuple[int, str]:
    """The number wrapped to its type, and as LLVM spells it, which is always signed."""
    return numerics.wrap(number, dtype), str(numerics.wrap(number, types.integer(dtype.bits)))


def constant(number: Number, dtype: DType, lanes: int = 1) -> Reg:
    if dtype in (types.f32, types.f64):
        number = float(number) if dtype is types.f64 else numerics.to_array(number, dtype).item()
        literal = f"0x{struct.pack('>d', number).hex()}"
    elif dtype.is_float:
        literal = str(numerics.to_array(number, dtype).view(f"i{dtype.bytes}").item())
    elif dtype.is_pointer:
        literal = f"inttoptr (i64 {number} to ptr)"
    elif dtype is types.i1:
        number = bool(number)
        literal = str(number).lower()
    else:
        number, literal = _integer(int(number), dtype)
    return Reg(dtype, lanes, literal if lanes == 1 else f"splat ({type_name(dtype)} {literal})", number)


def constants(numbers: Sequence[Number], dtype: DType) -> Reg:
    """A vector with its own number in each lane."""
    if len(numbers) == 1:
        return constant(numbers[0], dtype)
    return Reg(dtype, len(numbers), f"<{', '.join(str(constant(number, dtype)) for number in numbers)}>")


class Variable(NamedTuple):
    """A stack slot."""

    writer: FunctionWriter
    dtype: DType
    lanes: int
    address: Reg

    def get(self) -> Reg:
        return self.writer.emit(
            self.dtype, self.lanes, f"load {type_name(self.dtype, self.lanes)}, {self.address}"
        )

    def set(self, value: Reg) -> None:
        self.writer.do(f"store {self.writer.splat(value, self.lanes)}, {self.address}")


class FunctionWriter:
    """The body of one function, and the declarations and strings that it needs."""

    def __init__(self) -> None:
        self._globals: dict[str, str] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def module(self, header: str) -> str:
        """The whole module. `header` is the function's `define` line without its brace."""
        return "\n".join([*self._globals.values(), "", f"{header} {{", *self._slots, *self._lines, "}", ""])

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def emit(self, dtype: DType, lanes: int, instruction: str) -> Reg:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"  {name} = {instruction}")
        return Reg(dtype, lanes, name)

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> str:
        """Declare a function, and return how to refer to it."""
        symbol = f"@{quoted(name)}"
        self._globals.setdefault(symbol, f"declare {result} {symbol}({', '.join(parameters)})")
        return symbol

    def call(self, name: str, dtype: DType, lanes: int, *args: Reg) -> Reg:
        result = type_name(dtype, lanes)
        symbol = self.declare(name, result, [arg.type for arg in args])
        return self.emit(dtype, lanes, f"call {result} {symbol}({', '.join(map(str, args))})")

    def call_void(self, name: str, *args: Reg) -> None:
        self.do(
            f"call void {self.declare(name, 'void', [arg.type for arg in args])}({', '.join(map(str, args))})"
        )

    def string(self, text: str) -> Reg:
        """The address of a C string."""
        data, name = text.encode(errors="replace") + b"\0", f"@.text{next(self._numbers)}"
        self._globals[name] = f"{name} = private unnamed_addr constant [{len(data)} x i8] c{quoted(data)}"
        return Reg(types.pointer_to(types.u8), 1, name)

    def stack_bytes(self, size: int, alignment: int = 8) -> Reg:
        """The address of `size` bytes on the stack."""
        name = f"%slot{next(self._numbers)}"
        self._slots.append(f"  {name} = alloca [{size} x i8], align {alignment}")
        return Reg(types.pointer_to(types.u8), 1, name)

    def byte_address(self, start: Reg, offset: int) -> Reg:
        return self.emit(start.dtype, 1, f"getelementptr i8, {start}, i64 {offset}")

    def variable(self, dtype: DType, lanes: int = 1, initial: Reg | None = None) -> Variable:
        name = f"%slot{next(self._numbers)}"
        self._slots.append(f"  {name} = alloca {type_name(dtype, lanes)}")
        variable = Variable(self, dtype, lanes, Reg(types.pointer_to(dtype), 1, name))
        if initial is not None:
            variable.set(initial)
        return variable

    def splat(self, value: Reg, lanes: int) -> Reg:
        if value.lanes == lanes:
            return value
        if value.known is not None:
            return constant(value.known, value.dtype, lanes)
        type = type_name(value.dtype, lanes)
        first = self.emit(value.dtype, lanes, f"insertelement {type} poison, {value}, i32 0")
        return self.emit(
            value.dtype, lanes, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer"
        )

    def lane(self, vector: Reg, index: Reg | int) -> Reg:
        if vector.known is not None:
            return constant(vector.known, vector.dtype)
        position = f"i32 {index}" if isinstance(index, int) else index
        return (
            vector
            if vector.lanes == 1
            else self.emit(vector.dtype, 1, f"extractelement {vector}, {position}")
        )

    def shuffle(self, first: Reg, picks: Sequence[int], second: Reg | None = None) -> Reg:
        """The lanes numbered `picks`, counting on from `first` into `second`."""
        if len(picks) == 1 and second is None:
            return self.lane(first, picks[0])
        order = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.emit(
            first.dtype, len(picks), f"shufflevector {first}, {second or f'{first.type} poison'}, {order}"
        )

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _jump(self, target: str, then_start: str) -> None:
        self._lines += [f"  br label %{target}", f"{then_start}:"]

    def _branch(self, condition: Reg, if_true: str, if_false: str, likely: bool | None) -> None:
        weights = {None: "", True: "i32 200, i32 1", False: "i32 1, i32 200"}[likely]
        profile = f', !prof !{{!"branch_weights", {weights}}}' if weights else ""
        self._lines += [f"  br {condition}, label %{if_true}, label %{if_false}{profile}", f"{if_true}:"]

    def leave(self, value: Reg) -> None:
        """Return from the function. What is written next is unreachable."""
        self._lines += [f"  ret {value}", f"{self._label()}:"]

    @contextlib.contextmanager
    def when(self, condition: Reg, likely: bool | None = None) -> Iterator[Callable[[], None]]:
        """Write code that runs only if `condition` holds. Calling what this yields starts the `else`."""
        otherwise, end = self._label(), self._label()
        self._branch(condition, self._label(), otherwise, likely)
        pending = [otherwise]
        yield lambda: self._jump(end, pending.pop())
        if pending:
            self._jump(end, otherwise)
        self._jump(end, end)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Reg]) -> Iterator[None]:
        """Write a `while` loop."""
        head, end = self._label(), self._label()
        self._jump(head, head)
        self._branch(condition(), self._label(), end, None)
        yield
        self._jump(head, end)

    @contextlib.contextmanager
    def repeat_rotated(self, condition: Callable[[], Reg]) -> Iterator[None]:
        """`repeat`, with the condition written twice: before the loop, and at the end of each trip.

        LLVM gives a loop this form anyway, but in time that grows with all the code after it.
        """
        body, end = self._label(), self._label()
        self._branch(condition(), body, end, None)
        yield
        self._lines += [f"  br {condition()}, label %{body}, label %{end}", f"{end}:"]

    @contextlib.contextmanager
    def count(self, start: Reg | int, stop: Reg | int, step: int = 1) -> Iterator[Reg]:
        """Write a loop over an i64 `range` with a positive step, and yield its index."""
        first, end = (constant(x, types.i64) if isinstance(x, int) else x for x in (start, stop))
        if first.known is not None and end.known is not None and 0 < end.known - first.known <= step:
            yield first
            return
        index = self.variable(types.i64, initial=first)
        with self.repeat_rotated(lambda: self.emit(types.i1, 1, f"icmp slt {index.get()}, {end.ref}")):
            current = index.get()
            yield current
            index.set(self.emit(types.i64, 1, f"add nsw {current}, {step}"))
