"""The whole way from a kernel to `passes.PRIMITIVES`, for a back end that implements little else."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from terrazzo import passes
from terrazzo.codegen import math
from terrazzo.codegen.math.elementary import ELEMENTARY_RULES
from terrazzo.errors import CompilationError
from terrazzo.ir import Builder, Expr, Function, Op, OpKind, Value, constant_of, ops, types
from terrazzo.passes import Rule

__all__ = ["lower_to_primitives"]


def lower_to_primitives(
    function: Function, keep: Collection[OpKind] = (), rules: Mapping[OpKind, Rule] | None = None
) -> Function:
    """Rewrite `function` in the primitives and the ops of `keep`. `rules` are tried before the core's.

    Floats narrower than f32 are only moved, but in a kept `dot` or atomic. No integer is divided by zero or
    overflows in a division, no shift is as long as its type, and every float that is cast to an integer fits.
    """
    optional = passes.chain_rules(
        math.MATH_RULES, math.SOFT_FMA_RULES, ELEMENTARY_RULES, passes.DECOMPOSITIONS
    )
    wanted = {kind: rule for kind, rule in optional.items() if kind not in keep}
    every = passes.chain_rules(rules or {}, math.NARROW_FLOAT_RULES, math.CONVERSION_RULES, wanted)
    function = passes.decompose(passes.flatten_combiners(function), every)
    function = passes.remove_dead_code(passes.rewrite(function, _EDGE_CASES))
    for op in function.body.walk():
        if op.kind not in passes.PRIMITIVES and op.kind not in keep:
            raise CompilationError(
                f"this target has no code for `{op.kind.name}`; choose another path with tl.target_info",
                op.span,
            )
    return function


def _divide(b: Builder, op: Op) -> Value | None:
    """Dividing by one instead also gives the wrapped answer for the least integer over -1."""
    lhs, rhs = (Expr(b, value) for value in op.operands)
    if lhs.dtype.is_float or constant_of(rhs.value) not in (None, 0, -1):
        return None
    traps = rhs.eq(0) | lhs.eq(lhs.dtype.lowest) & rhs.eq(-1) if lhs.dtype.is_signed else rhs.eq(0)
    return lhs.apply(op.kind, traps.where(1, rhs), **op.attrs).value


def _shift(b: Builder, op: Op) -> Value | None:
    value, count = (Expr(b, operand) for operand in op.operands)
    bits = value.dtype.bits
    if constant_of(count.value) in range(bits):
        return None
    short = count.bitcast(types.integer(bits, signed=False)) < bits
    shifted = value.apply(op.kind, short.where(count, bits - 1))
    keeps_sign = op.kind is ops.shr and value.dtype.is_signed
    return (shifted if keeps_sign else short.where(shifted, 0)).value


def _saturate(b: Builder, op: Op) -> Value | None:
    x, dtype = Expr(b, op.operands[0]), op.result.dtype
    if not (x.dtype.is_float and dtype.is_integer):
        return None
    below, not_above = x < dtype.lowest, x < dtype.highest + 1
    whole = (not_above & ~below).where(x, 0.0).cast(dtype)
    return below.where(dtype.lowest, (x.eq(x) & ~not_above).where(dtype.highest, whole)).value


_EDGE_CASES: dict[OpKind, Rule] = {
    ops.div: _divide,
    ops.rem: _divide,
    ops.shl: _shift,
    ops.shr: _shift,
    ops.cast: _saturate,
}
