"""Comparison and selection."""

from __future__ import annotations

import operator
from collections.abc import Callable

from terrazzo.ir import Expr
from terrazzo.ir.types import i1
from terrazzo.ptx.instruction import BITS, FLOATS, INTEGERS, Instruction, define, pairs
from terrazzo.ptx.instructions.bits import LOGIC
from terrazzo.ptx.instructions.floats import exponent_field, flushed
from terrazzo.ptx.syntax import elements
from terrazzo.ptx.words import ELEMENTS, packed, register_type, unpacked, unsigned

_SCALARS = f"{BITS} {INTEGERS} f32 f64"

#: Those that end in `u` also hold if an operand is NaN.
_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "eq": Expr.eq,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.is_float else a.ne(b),
    **dict.fromkeys(("lt", "lo"), operator.lt),
    **dict.fromkeys(("le", "ls"), operator.le),
    **dict.fromkeys(("gt", "hi"), operator.gt),
    **dict.fromkeys(("ge", "hs"), operator.ge),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": Expr.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: a.eq(a) & b.eq(b),
    "nan": lambda a, b: a.ne(a) | b.ne(b),
}


def _predicates(instruction: Instruction) -> list[Expr]:
    """The outcome for each half of a pair, or for a single number the outcome and its opposite."""
    compare, logic = _COMPARISONS[instruction.pick(_COMPARISONS)], instruction.pick(LOGIC, "")
    whole, dtype = register_type(instruction.type), instruction.dtype
    a, b, *other = instruction.sources(whole, whole, *[i1] * bool(logic))
    left, right = unpacked(a, dtype), unpacked(b, dtype)
    if dtype.is_float and instruction.has("ftz"):
        left, right = list(map(flushed, left)), list(map(flushed, right))
    outcomes = list(map(compare, left, right))
    outcomes += [~outcomes[0]] * (len(outcomes) == 1)
    return [outcome.apply(LOGIC[logic], *other) for outcome in outcomes] if logic else outcomes


@define("setp", f"{BITS} {INTEGERS} {FLOATS}")
def _set_predicate(instruction: Instruction) -> None:
    outcomes = _predicates(instruction)
    instruction.write_results(outcomes[: len(elements(instruction.operands[0]))])


@define("set", pairs("u16 s16 u32 s32 f16 bf16 f32", f"{_SCALARS} f16 bf16"))
@define("set", f"f16x2.f16x2 bf16x2.bf16x2 {pairs('u32 s32', 'f16x2 bf16x2')}")
def _set(instruction: Instruction) -> Expr:
    """True is 1.0 in a float, and all ones in an integer."""
    dtype, count = ELEMENTS[instruction.types[0]], 2 if instruction.type.endswith("x2") else 1
    true = (1, dtype) if dtype.is_float else (-1, unsigned(dtype.bits // count))
    return packed([x.where(instruction.thread.constant(*true), 0) for x in _predicates(instruction)[:count]])


@define("selp", _SCALARS)
def _select(instruction: Instruction) -> Expr:
    a, b, condition = instruction.sources(instruction.dtype, instruction.dtype, i1)
    return condition.where(a, b)


@define("slct", pairs(_SCALARS, "s32 f32"))
def _select_by_sign(instruction: Instruction) -> Expr:
    dtype = ELEMENTS[instruction.types[0]]
    a, b, c = instruction.sources(dtype, dtype, instruction.dtype)
    return ((flushed(c) if c.dtype.is_float and instruction.has("ftz") else c) >= 0).where(a, b)


def _is_subnormal(x: Expr) -> Expr:
    return exponent_field(x).eq(0) & x.ne(0)


#: PTX counts zero as normal.
_CLASSES: dict[str, Callable[[Expr], Expr]] = {
    "finite": lambda x: abs(x) < float("inf"),
    "infinite": lambda x: abs(x).eq(float("inf")),
    "number": lambda x: x.eq(x),
    "notanumber": lambda x: x.ne(x),
    "normal": lambda x: (abs(x) < float("inf")) & ~_is_subnormal(x),
    "subnormal": _is_subnormal,
}


@define("testp", "f32 f64")
def _classify(instruction: Instruction) -> Expr:
    return _CLASSES[instruction.pick(_CLASSES)](*instruction.sources(instruction.dtype))
