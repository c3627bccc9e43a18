"""Arithmetic, comparison and selection. An approximate instruction gives the nearest number."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from terrazzo.simulator import Array, Block, floats, reinterpret, unsigned

from terrazzo_nvidia.models.instruction import DTYPES, Instruction, Meaning, define, is_float, pure

Function = Callable[..., Array]
ROUNDINGS = ("rn", "rz", "rm", "rp")


def saturate(x: Array) -> Array:
    """Into [0, 1], with NaN as 0."""
    return np.where(x > 0, np.minimum(x, x.dtype.type(1)), x.dtype.type(0))


def rectify(x: Array) -> Array:
    return np.where(x <= 0, x.dtype.type(0), x)


def _with_float_modifiers(instruction: Instruction, function: Function, arity: int) -> Meaning:
    flushes = instruction.has("ftz")
    finish = (
        [floats.flush] * flushes + [saturate] * instruction.has("sat") + [rectify] * instruction.has("relu")
    )

    def run(*operands: Array) -> Array:
        result = function(*map(floats.flush, operands) if flushes else operands)
        return functools.reduce(lambda value, step: step(value), finish, result)

    return pure(run, *[instruction.type] * arity)


def _approximate_division(a: Array, b: Array) -> Array:
    return np.where(np.abs(b) > 2.0**126, a * (np.float32(0) * np.sign(b)), a / b)


_ROUNDED: dict[str, tuple[Function, int]] = {
    "add": (floats.add, 2),
    "sub": (lambda a, b, mode: floats.add(a, -b, mode), 2),
    "mul": (floats.multiply, 2),
    "fma": (floats.fma, 3),
    "mad": (floats.fma, 3),
    "div": (floats.divide, 2),
    "rcp": (lambda x, mode: floats.divide(np.ones_like(x), x, mode), 1),
    "sqrt": (floats.sqrt, 1),
}


@define("add sub mul fma mad div rem rcp sqrt")
def _basic(instruction: Instruction) -> Meaning:
    if not is_float(instruction.type):
        return _with_carry(instruction) if "cc" in instruction.unread else _integer(instruction)
    function, arity = _ROUNDED[instruction.opcode]
    if instruction.pick(("approx", "full")) == "approx" and instruction.opcode == "div":
        return _with_float_modifiers(instruction, _approximate_division, 2)
    rounded = functools.partial(function, mode=instruction.pick(ROUNDINGS, "rn"))
    return _with_float_modifiers(instruction, rounded, arity)


_APPROXIMATED: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@define(" ".join(_APPROXIMATED))
def _approximation(instruction: Instruction) -> Meaning:
    instruction.ignore("approx")
    function = _APPROXIMATED[instruction.opcode]
    return _with_float_modifiers(
        instruction, lambda x: floats.round_to(function(x.astype(np.float64)), x.dtype), 1
    )


def _exact(x: Array) -> Array:
    """Integers in a type in which a product or a sum of two does not overflow."""
    return x.astype(object if x.itemsize == 8 else np.uint64 if x.dtype.kind == "u" else np.int64)


def _wrapped(x: Array, dtype: np.dtype) -> Array:
    return (x % 2**64).astype(np.uint64).astype(dtype) if x.dtype == object else x.astype(dtype)


def _saturating_sum(a: Array, b: Array) -> Array:
    return np.clip(_exact(a) + b, -(2**31), 2**31 - 1).astype(np.int32)


def _integer(instruction: Instruction) -> Meaning:
    opcode, type = instruction.opcode, instruction.type
    dtype = DTYPES[type]
    if opcode in ("mul", "mad"):
        part, bits = instruction.pick(("lo", "hi", "wide")), 8 * dtype.itemsize
        result = f"{type[0]}{2 * bits}" if part == "wide" else type
        shift = {"lo": 0, "wide": 0, "hi": bits}[part]
        add = _saturating_sum if instruction.has("sat") else np.add
        return pure(
            lambda a, b, c=0: add(_wrapped(_exact(a) * _exact(b) >> shift, DTYPES[result]), c),
            type,
            type,
            result,
        )
    operations: dict[str, Function] = {
        "add": np.add,
        "sub": np.subtract,
        "div": lambda a, b: (a - np.fmod(a, b)) // b,
        "rem": np.fmod,
    }
    if instruction.has("sat"):
        return pure(lambda a, b: _saturating_sum(a, -_exact(b) if opcode == "sub" else b), type, type)
    return pure(operations[opcode], type, type)


@define("addc subc madc")
def _with_carry(instruction: Instruction) -> Meaning:
    """Each thread has one flag, which `.cc` sets, and the opcodes that end in `c` add or subtract."""
    opcode, takes, sets = instruction.opcode[:3], instruction.opcode.endswith("c"), instruction.has("cc")
    bits = 8 * DTYPES[instruction.type].itemsize
    shift, sign = bits * (instruction.pick(("lo", "hi")) == "hi"), -1 if opcode == "sub" else 1

    def run(block: Block, *operands: Array) -> Array:
        *factors, last = operands
        first = math.prod(factor.astype(object) for factor in factors) >> shift
        flag: Array = block.state.get("carry", block.uniform(False, bool))
        total = first % 2**bits + sign * (unsigned(last).astype(object) + (flag & takes).astype(object))
        if sets:
            block.state["carry"] = np.where(block.active, total >> bits != 0, flag)
        return _wrapped(total, last.dtype)

    return Meaning(run, [instruction.type] * 3)


@define("mul24 mad24")
def _product_of_24_bits(instruction: Instruction) -> Meaning:
    shift = {"lo": 0, "hi": 16}[instruction.pick(("lo", "hi"))]
    add = _saturating_sum if instruction.has("sat") else np.add

    def multiply(a: Array, b: Array, c: Array = 0) -> Array:
        return add((_exact(a << 8 >> 8) * _exact(b << 8 >> 8) >> shift).astype(a.dtype), c)

    return pure(multiply, *[instruction.type] * 3)


@define("sad")
def _absolute_difference(instruction: Instruction) -> Meaning:
    return pure(lambda a, b, c: np.where(a < b, b - a, a - b) + c, *[instruction.type] * 3)


@define("dp4a dp2a")
def _dot_product(instruction: Instruction) -> Meaning:
    size = 1 if instruction.opcode == "dp4a" else 2
    a_kind, b_kind = (DTYPES[type].kind for type in instruction.types)
    used = {"": slice(4), "lo": slice(2), "hi": slice(2, 4)}[instruction.pick(("lo", "hi"))]

    def multiply(a: Array, b: Array, c: Array) -> Array:
        products = reinterpret(a, f"{a_kind}{size}").astype(np.int64) * reinterpret(b, f"{b_kind}1")[:, used]
        return products.sum(axis=1).astype(np.uint32) + c

    return pure(multiply, "b32", "b32", "b32")


@define("abs neg")
def _sign(instruction: Instruction) -> Meaning:
    return _with_float_modifiers(instruction, np.abs if instruction.opcode == "abs" else np.negative, 1)


@define("copysign")
def _copy_sign(instruction: Instruction) -> Meaning:
    return pure(lambda sign, size: np.copysign(size, sign), instruction.type, instruction.type)


@define("min max")
def _extreme(instruction: Instruction) -> Meaning:
    least = instruction.opcode == "min"
    if not is_float(instruction.type):
        return _with_float_modifiers(instruction, np.minimum if least else np.maximum, 2)
    pick = functools.partial(
        floats.minimum if least else floats.maximum, propagate_nan=instruction.has("NaN")
    )
    xor_sign, absolute = instruction.has("xorsign"), instruction.has("abs")

    def choose(*operands: Array) -> Array:
        result = functools.reduce(pick, map(np.abs, operands) if absolute else operands)
        return (
            np.where(np.signbit(operands[0]) != np.signbit(operands[1]), -result, result)
            if xor_sign
            else result
        )

    return _with_float_modifiers(instruction, choose, 3)


@define("testp")
def _classify(instruction: Instruction) -> Meaning:
    def is_subnormal(x: Array) -> Array:
        return (x != 0) & (floats.flush(x) == 0)

    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: x == x,
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ~is_subnormal(x),
        "subnormal": is_subnormal,
    }
    return pure(tests[instruction.pick(tests)], instruction.type)


_COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@define("setp set")
def _compare(instruction: Instruction) -> Meaning:
    compare, logic = _COMPARISONS[instruction.pick(_COMPARISONS)], LOGIC.get(instruction.pick(LOGIC))
    prepare = floats.flush if instruction.has("ftz") else np.asarray

    def predicates(a: Array, b: Array, c: Array = None) -> list[Array]:
        holds = compare(prepare(a), prepare(b))
        pair = list(holds.T) if holds.ndim > 1 else [holds, ~holds]
        return [logic(each, c) for each in pair] if logic else pair

    def number(a: Array, *rest: Array) -> Array:
        pair, result = predicates(a, *rest), instruction.types[0]
        holds = np.stack(pair, axis=1) if a.ndim > 1 else pair[0]
        if is_float(result):
            return holds.astype(DTYPES[result])
        return unsigned(-holds.astype(f"i{DTYPES[result].itemsize // a.ndim}"))

    return pure(
        predicates if instruction.opcode == "setp" else number, instruction.type, instruction.type, "pred"
    )


@define("selp")
def _select(instruction: Instruction) -> Meaning:
    return pure(lambda a, b, c: np.where(c, a, b), instruction.type, instruction.type, "pred")


@define("slct")
def _select_by_sign(instruction: Instruction) -> Meaning:
    type, condition = instruction.types
    prepare = floats.flush if instruction.has("ftz") else np.asarray
    return pure(lambda a, b, c: np.where(prepare(c) >= 0, a, b), type, type, condition)
