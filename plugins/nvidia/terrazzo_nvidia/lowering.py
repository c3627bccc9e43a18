"""What a chip has instructions for, and the rules that reduce everything else to those."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from terrazzo import passes
from terrazzo.codegen.math import MATH_RULES, NARROW_FLOAT_RULES, conversion_rules
from terrazzo.codegen.simt import Hardware
from terrazzo.ir import Builder, DType, Expr, Function, Op, OpKind, Value, ops, types
from terrazzo.ir.types import bf16, f8e4nv, f8e5, f16, f32
from terrazzo.passes import DECOMPOSITIONS, Rule

from terrazzo_nvidia.chips import WARP_SIZE, Chip
from terrazzo_nvidia.matrix import matrix_instructions

HALF_ARITHMETIC = (ops.add, ops.sub, ops.mul, ops.fma)


def hardware(chip: Chip, num_warps: int) -> Hardware:
    return Hardware(WARP_SIZE, num_warps, matrix_instructions(chip), loads_matrices=True)


def legalize(function: Function, chip: Chip) -> Function:
    return passes.remove_dead_code(passes.decompose(function, _rules(chip)))


@functools.cache
def _rules(chip: Chip) -> dict[OpKind, Rule]:
    casts = {(f16, f32, "rtne")} | {(f32, half, mode) for half in (f16, bf16) for mode in ("rtne", "rtz")}
    if chip.has_fp8:
        casts |= {(f32, f8e5, "rtne"), (f32, f8e4nv, "rtne"), (f8e4nv, f16, "rtne")}
    own: dict[OpKind, Rule] = {ops.exp: _fast_exp, ops.atomic_rmw: functools.partial(_atomic, chip)}
    if chip.has_fp8:
        own[ops.cast] = _widen_e4m3
    rules = passes.chain_rules(own, NARROW_FLOAT_RULES, MATH_RULES, conversion_rules(casts))
    halves = (f16, bf16) if chip.capability >= 90 else (f16,)
    native = dict.fromkeys(HALF_ARITHMETIC, halves) | dict.fromkeys((ops.exp2, ops.rsqrt), (f32,))
    return rules | {kind: _except_for(dtypes, rules[kind]) for kind, dtypes in native.items()}


def _except_for(dtypes: Sequence[DType], rule: Rule) -> Callable[..., Value | Sequence[Value] | None]:
    return lambda b, op: None if op.result.dtype in dtypes else rule(b, op)


def _fast_exp(b: Builder, op: Op) -> Value | None:
    if op.result.dtype is not f32 or not op.attrs["approximate"]:
        return None
    return b.emit(ops.exp2, (Expr(b, op.operands[0]) * math.log2(math.e)).value)


def _widen_e4m3(b: Builder, op: Op) -> Value | None:
    """The instruction makes f16, which holds every value."""
    value = Expr(b, op.operands[0])
    if value.dtype is not f8e4nv or op.result.dtype is f16:
        return None
    return value.cast(f16).apply(ops.cast, **op.attrs).value


def _atomic(chip: Chip, b: Builder, op: Op) -> Value | Sequence[Value] | None:
    dtype, update = op.result.dtype, op.attrs["update"]
    if not dtype.is_float or update == "xchg":
        return None
    if update == "add":
        return DECOMPOSITIONS[ops.atomic_rmw](b, op) if dtype is bf16 and chip.capability < 90 else None
    return DECOMPOSITIONS[ops.atomic_rmw](b, op) if dtype.bits < 32 else _atomic_extremum(b, op)


def _atomic_extremum(b: Builder, op: Op) -> Value:
    """Floats are ordered as their bits are, but backwards where the sign is set."""
    pointer, value, mask = (Expr(b, operand) for operand in op.operands)
    dtype, is_max = value.dtype, op.attrs["update"] == "max"
    value = value.ne(value).where(-math.inf if is_max else math.inf, value)
    signed, unsigned = types.integer(dtype.bits), types.integer(dtype.bits, signed=False)
    negative = value.bitcast(signed) < 0

    def update(bits: DType, live: Expr, name: str) -> Expr:
        operands = pointer.bitcast(types.pointer_to(bits)), value.bitcast(bits), live
        old = b.emit(ops.atomic_rmw, *(each.value for each in operands), **op.attrs | {"update": name})
        return Expr(b, old).bitcast(dtype)

    if_positive = update(signed, mask & ~negative, "max" if is_max else "min")
    return negative.where(update(unsigned, mask & negative, "min" if is_max else "max"), if_positive).value
