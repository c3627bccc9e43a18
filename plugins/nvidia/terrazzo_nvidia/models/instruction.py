"""A PTX instruction's name, the types that it may have, and the form in which its meaning is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from terrazzo.ptx.syntax import Address, Operand, Vector
from terrazzo.simulator import GENERIC, GLOBAL, LOCAL, SHARED, Array, reinterpret, unsigned

_SCALARS = {
    "pred": bool,
    **{f"{kind}{8 * size}": f"{code}{size}" for kind, code in ("bu", "uu", "si") for size in (1, 2, 4, 8)},
    **{"f16": "f2", "bf16": ml_dtypes.bfloat16, "tf32": "f4", "f32": "f4", "f64": "f8"},
}
#: The types of less than two bytes, which only conversions and matrix products know.
NARROW = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "ue4m3": ml_dtypes.float8_e4m3fn,
}
#: How NumPy holds an element of each type. A type that ends in `x2` is a row of two.
DTYPES = {name: np.dtype(code) for name, code in _SCALARS.items()}
DTYPES |= {f"{name}x2": DTYPES[name] for name in ("f16", "bf16", "f32", "u16", "s16")}
_TYPES = {*DTYPES, *NARROW, *(f"{name}x2" for name in NARROW), "s4", "u4"}
_SPACES = {"global": GLOBAL, "const": GLOBAL, "local": LOCAL}
_SPACES |= dict.fromkeys(("shared", "shared::cta", "shared::cluster"), SHARED)  # an address names its block

#: Stands for a type in a `Meaning`, where an operand is to be passed as its register holds it.
RAW = "raw"


class Instruction:
    def __init__(self, name: str, operands: Sequence[Operand]) -> None:
        words = name.split(".")
        length = next((n for n in range(len(words), 1, -1) if ".".join(words[:n]) in DEFINITIONS), 1)
        #: The longest start of the name that has a definition.
        self.opcode, words = ".".join(words[:length]), words[length:]
        self.types = [word for word in words if word in _TYPES]
        #: For each operand: its length if it is a vector, and whether it is in brackets.
        self.shapes = [len(x.elements) if isinstance(x, Vector) else None for x in operands]
        self.addresses = [isinstance(x, Address) for x in operands]
        #: The modifiers that the meaning has not asked about. It does not hold if any remain.
        self.unread = [word for word in words if word not in _TYPES]

    @property
    def type(self) -> str:
        return self.types[-1]

    def pick(self, choices: Collection[str], default: str = "") -> str:
        """The first modifier that is one of `choices`."""
        found = next((word for word in self.unread if word in choices), None)
        if found is None:
            return default
        self.unread.remove(found)
        return found

    def has(self, modifier: str) -> bool:
        return bool(self.pick((modifier,)))

    def ignore(self, *prefixes: str) -> None:
        self.unread = [word for word in self.unread if not word.startswith(prefixes)]

    def space(self) -> int:
        return _SPACES.get(self.pick(_SPACES), GENERIC)


class Meaning(NamedTuple):
    """`run(block, *sources)` returns the first operand's value: a list if that is a vector, or is `a|b`."""

    run: Callable[..., Any]
    #: The type to read each source as. An instruction may leave out the last ones.
    sources: Sequence[str]
    has_result: bool = True
    #: `run` is first given what the result's registers hold, with None for those that hold nothing yet.
    updates_result: bool = False


def pure(function: Callable[..., Any], *sources: str) -> Meaning:
    return Meaning(lambda block, *operands: function(*operands), sources)


Definition = Callable[[Instruction], Meaning]
DEFINITIONS: dict[str, Definition] = {}


def define(opcodes: str) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        DEFINITIONS.update(dict.fromkeys(opcodes.split(), definition))
        return definition

    return register


def is_float(type: str) -> bool:
    return type.startswith(("f", "bf", "tf"))


def size_of(type: str) -> int:
    return DTYPES[type].itemsize * (2 if type.endswith("x2") else 1)


def as_size(value: Array, size: int) -> Array:
    """A register's bits as an unsigned integer of `size` bytes. A narrower signed value is extended."""
    if value.ndim > 1:
        value = reinterpret(value, f"u{value[0].nbytes}")[:, 0]
    if value.itemsize == size:
        return unsigned(value)
    return (value if value.dtype.kind == "i" else unsigned(value)).astype(f"u{size}")


def as_type(value: Array, type: str) -> Array:
    if type == RAW:
        return value
    dtype = DTYPES[type]
    if type.endswith("x2"):
        return reinterpret(as_size(value, 2 * dtype.itemsize), dtype)
    if value.dtype == dtype and value.ndim == 1:
        return value
    return value != 0 if type == "pred" else as_size(value, dtype.itemsize).view(dtype)
