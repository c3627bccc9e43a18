"""Operands of instructions: registers by their names, and constants, which are evaluated once."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, Any

import numpy as np

from terrazzo.simulator import addresses, values
from terrazzo.simulator.arithmetic import BINARY, CASTS
from terrazzo.simulator.faults import UnsupportedError
from terrazzo.simulator.syntax import Cursor, Module, unquote
from terrazzo.simulator.values import Type, Value

if TYPE_CHECKING:
    from collections.abc import Callable

#: A register's name, or a constant's index in `Constants.values`.
Key = Any

_EXPRESSIONS = {"getelementptr", *CASTS, *BINARY}
_FILLS = {"undef": values.UNDEFINED_BYTE, "poison": values.UNDEFINED_BYTE, "zeroinitializer": 0, "null": 0}
_WORDS = {"true", "false", "splat", "inf", "nan", "qnan", "snan", *_FILLS, *_EXPRESSIONS}
_CLOSERS = {"<": ">", "[": "]", "{": "}"}


class Constants:
    """A module's constants, each with a row for every thread, and its global variables."""

    def __init__(
        self,
        module: Module,
        block_threads: int,
        blocks: int,
        expression: Callable[[str, Operands], tuple[Any, list[Key]]],
    ) -> None:
        self.module = module
        self.threads = block_threads * blocks
        #: For each thread, the address at which its block's shared memory starts.
        self._shared_base = np.arange(blocks).repeat(block_threads) << addresses.RANK_SHIFT
        self.values: list[Value] = []
        #: Shared variables with a size come first. The one without a size starts here.
        self.static_shared_bytes = 0
        self._expression = expression
        self._keys: dict[tuple[Type, str], int] = {}
        self._addresses: dict[str, int] = {}
        self._storage: list[Any] = []
        self._place_shared_variables()
        self._shared_variables = set(self._addresses)

    def _place_shared_variables(self) -> None:
        declared = [
            (name, *self._declaration(name)) for name, text in self.module.globals.items() if "(3)" in text
        ]
        for name, space, type, cursor in sorted(declared, key=lambda entry: not entry[2].size):
            if space == addresses.SHARED:
                alignment = cursor.number_after("align", type.alignment)
                self._addresses[name] = values.round_up(self.static_shared_bytes, alignment)
                self.static_shared_bytes = self._addresses[name] + type.size

    def _declaration(self, name: str) -> tuple[int, Type, Cursor]:
        cursor = Cursor(self.module, self.module.globals[name])
        space = cursor.number_after("addrspace", addresses.GENERIC)
        space = space if "addrspace" in cursor.words() else addresses.GENERIC
        return space, cursor.type(), cursor

    def _address(self, name: str) -> int:
        if name not in self._addresses:
            if "external" in self.module.globals.get(name, "external").split()[:1]:
                raise UnsupportedError(f"the module does not define the variable {name}")
            _, type, cursor = self._declaration(name)
            alignment = max(cursor.number_after("align", 1), type.alignment)
            storage = np.zeros(type.size + alignment, np.uint8)
            self._storage.append(storage)
            skip = -storage.ctypes.data % alignment
            self._addresses[name] = storage.ctypes.data + skip
            if cursor.peek().startswith('c"'):
                content = np.frombuffer(unquote(cursor.next()), np.uint8)
            else:
                content = values.to_bytes(self.values[self.read(cursor, type)], type)[0]
            storage[skip : skip + len(content)] = content
        return self._addresses[name]

    def read(self, cursor: Cursor, type: Type) -> int:
        token = cursor.next()
        key = self._keys.get((type, token))
        if key is None:
            after = cursor.at
            self.values.append(self._evaluate(token, cursor, type))
            key = len(self.values) - 1
            if cursor.at == after:
                self._keys[type, token] = key
        return key

    def _typed(self, cursor: Cursor) -> Value:
        return self.values[self.read(cursor, cursor.type())]

    def _evaluate(self, token: str, cursor: Cursor, type: Type) -> Value:
        if token in _FILLS:
            return values.filled(type, self.threads, _FILLS[token])
        if token in _CLOSERS:
            packed = token == "<" and type.kind == "aggregate" and cursor.accept("{")
            parts = []
            while not cursor.accept("}" if packed else _CLOSERS[token]):
                parts.append(self._typed(cursor))
                cursor.accept(",")
            cursor.at += packed
            return tuple(parts) if type.kind == "aggregate" else np.stack(parts, axis=1)
        if token == "splat":
            cursor.expect("(")
            element = self._typed(cursor)
            cursor.expect(")")
            return np.repeat(element[:, None], type.count, axis=1)
        if token in _EXPRESSIONS:
            while not cursor.accept("("):
                cursor.next()
            operation, keys = self._expression(token, Operands(cursor, self, ""))
            cursor.expect(")")
            return operation(*[self.values[key] for key in keys])
        if token.startswith('c"'):
            return tuple(np.full(self.threads, byte, np.uint8) for byte in unquote(token))
        if type.kind == "float":
            if cursor.peek() == "(":  # a NaN's payload
                cursor.skip_brackets()
            return np.full(self.threads, _float(token, type), type.dtype)
        number = (
            self._address(token) if token[0] == "@" else int({"true": "1", "false": "0"}.get(token, token))
        )
        rows = np.full(self.threads, number % (1 << type.bits), type.dtype)
        return rows + self._shared_base.astype(type.dtype) if token in self._shared_variables else rows


def _float(token: str, type: Type) -> Any:
    if token.startswith(("0xH", "0xR", "f0x")):
        return np.array(int(token[3:], 16), f"u{type.bits // 8}").view(type.dtype)
    if "nan" in token:
        return -math.nan if token[0] == "-" else math.nan
    if token.startswith("0x") and "p" not in token:
        return struct.unpack(">d", int(token, 16).to_bytes(8, "big"))[0]
    return float.fromhex(token) if "0x" in token else float(token)


def _is_attribute(token: str) -> bool:
    return token[0] == '"' or (token[0].isalpha() and token not in _WORDS and token[:2] not in ('c"', "f0"))


class Operands:
    """Reads the operands of one instruction. Registers get a suffix for the call that they belong to."""

    def __init__(self, cursor: Cursor, constants: Constants, suffix: str) -> None:
        self.cursor = cursor
        self.constants = constants
        self.suffix = suffix

    def value(self, type: Type) -> Key:
        """The next operand, and the comma after it."""
        cursor = self.cursor
        while _is_attribute(token := cursor.peek()):
            cursor.skip_attribute()
        key = cursor.next() + self.suffix if token[0] == "%" else self.constants.read(cursor, type)
        cursor.accept(",")
        return key

    def typed(self) -> tuple[Type, Key]:
        type = self.cursor.type()
        return type, self.value(type)

    def known(self, key: Key) -> Any:
        """One thread's value of an operand that is a constant, else None."""
        if type(key) is not int or type(value := self.constants.values[key]) is tuple:
            return None
        return value[:1].tolist()[0]
