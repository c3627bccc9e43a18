"""LLVM's arithmetic, comparisons and casts. Each function takes types and returns a function of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from terrazzo.simulator import addresses, floats, values
from terrazzo.simulator.values import Array, Type

Operation = Callable[..., Array]


def sign_extender(type: Type) -> Operation:
    """Reads integers of any width as signed."""
    if type.fills_dtype:
        return values.signed
    top = 1 << type.bits - 1
    wide = object if type.dtype == object else np.int64
    return lambda x: (x.astype(wide) ^ top) - top


def truncator(type: Type) -> Operation:
    """Wraps any integers into the type."""
    dtype, mask = type.dtype, (1 << type.bits) - 1
    if type.bits > 64:
        return lambda x: (x.astype(np.uint8) if x.dtype == bool else x).astype(object) & mask

    def truncate(x: Array) -> Array:
        if x.dtype == object:
            x = x & mask
        return (x if type.fills_dtype else x.astype(np.uint64) & np.uint64(mask)).astype(dtype)

    return truncate


def _nonzero(divisor: Array) -> Array:
    return np.where(divisor == 0, 1, divisor) if divisor.dtype == object else divisor


def _remainder(a: Array, b: Array) -> Array:
    return np.sign(a) * (np.abs(a) % _nonzero(np.abs(b))) if a.dtype == object else np.fmod(a, b)


def _shift(direction: Operation) -> Operation:
    return lambda a, b: direction(a, np.clip(b, 0, 4096) if b.dtype == object else b)


_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_FLOAT = {"fadd": np.add, "fsub": np.subtract, "fmul": np.multiply, "fdiv": np.divide, "frem": np.fmod}
_UNSIGNED: dict[str, Operation] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "udiv": lambda a, b: a // _nonzero(b),
    "urem": lambda a, b: a % _nonzero(b),
    "shl": _shift(np.left_shift),
    "lshr": _shift(np.right_shift),
}
_SIGNED: dict[str, Operation] = {
    "sdiv": lambda a, b: (a - _remainder(a, b)) // _nonzero(b),
    "srem": _remainder,
    "ashr": _shift(np.right_shift),
}
BINARY = {*_BITWISE, *_FLOAT, *_UNSIGNED, *_SIGNED}


@functools.cache
def binary(opcode: str, type: Type) -> Operation:
    if direct := _BITWISE.get(opcode) or _FLOAT.get(opcode):
        return direct
    wrap = truncator(type)
    if opcode in _SIGNED:
        extend, operation = sign_extender(type), _SIGNED[opcode]
        return lambda a, b: wrap(operation(extend(a), extend(b)))
    operation = _UNSIGNED[opcode]
    if type.bits == 1:
        return lambda a, b: wrap(operation(a.view(np.uint8), b.view(np.uint8)))
    return operation if type.fills_dtype else lambda a, b: wrap(operation(a, b))


RELATIONS: dict[str, Operation] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


@functools.cache
def compare_integers(predicate: str, type: Type) -> Operation:
    relation = RELATIONS[predicate[-2:]]
    if type.kind == "pointer":
        return lambda a, b: relation(addresses.untagged(a), addresses.untagged(b))
    if predicate[0] != "s":
        return relation
    extend = sign_extender(type)
    return lambda a, b: relation(extend(a), extend(b))


def compare_floats(predicate: str) -> Operation:
    special: dict[str, Operation] = {
        "false": lambda a, b: np.zeros(a.shape, bool),
        "true": lambda a, b: np.ones(a.shape, bool),
        "ord": lambda a, b: (a == a) & (b == b),
        "uno": lambda a, b: (a != a) | (b != b),
        "one": lambda a, b: (a < b) | (a > b),
    }
    if predicate in special:
        return special[predicate]
    if predicate[0] == "o":
        return RELATIONS[predicate[1:]]
    ordered_opposite = compare_floats("o" + _OPPOSITES[predicate[1:]])
    return lambda a, b: ~ordered_opposite(a, b)


CASTS = {
    *("trunc", "zext", "sext", "fptrunc", "fpext", "fptosi", "fptoui", "sitofp", "uitofp"),
    *("bitcast", "ptrtoint", "ptrtoaddr", "inttoptr", "addrspacecast"),
}


@functools.cache
def cast(opcode: str, source: Type, target: Type) -> Operation:
    dtype = target.dtype
    if opcode == "bitcast":
        if source.count == target.count and source.fills_dtype:
            return lambda x: x.view(dtype)
        return lambda x: values.from_bytes(values.to_bytes(x, source), target)
    if opcode == "addrspacecast":
        return lambda x: addresses.convert_pointers(x, source.space, target.space).astype(dtype)
    if opcode in ("fpext", "fptrunc"):
        return (lambda x: floats.round_to(x, dtype)) if source.bits == 64 else lambda x: x.astype(dtype)
    if opcode == "uitofp":
        return lambda x: floats.from_integer(x, dtype)
    wrap, extend = truncator(target), sign_extender(source)
    if opcode == "sitofp":
        return lambda x: floats.from_integer(extend(x), dtype)
    if opcode in ("fptosi", "fptoui"):
        # GPUs convert to 32 bits or more, and then drop the bits that do not fit.
        return lambda x: wrap(floats.to_integer(x, max(target.bits, 32), opcode == "fptosi"))
    if opcode in ("ptrtoint", "ptrtoaddr"):
        return lambda x: wrap(addresses.untagged(x))
    return (lambda x: wrap(extend(x))) if opcode == "sext" else wrap


def atomic_update(operation: str) -> Operation:
    """The value that `atomicrmw` leaves in memory, from the old one and the operand."""
    return _ATOMIC_UPDATES[operation]


_ATOMIC_UPDATES: dict[str, Operation] = {
    **_BITWISE,
    **{name: _FLOAT[name] for name in ("fadd", "fsub")},
    "xchg": lambda old, x: x,
    "add": np.add,
    "sub": np.subtract,
    "nand": lambda old, x: ~(old & x),
    "umax": np.maximum,
    "umin": np.minimum,
    "max": lambda old, x: np.where(values.signed(old) > values.signed(x), old, x),
    "min": lambda old, x: np.where(values.signed(old) < values.signed(x), old, x),
    "fmax": floats.maximum,
    "fmin": floats.minimum,
    "fmaximum": lambda old, x: floats.maximum(old, x, True),
    "fminimum": lambda old, x: floats.minimum(old, x, True),
    "uinc_wrap": lambda old, x: (old + 1) * (old < x),
    "udec_wrap": lambda old, x: np.where((old == 0) | (old > x), x, old - 1),
    "cmpxchg": lambda old, expected, new: values.choose(old == expected, new, old),
}
