"""The rule for each function of floats that a back end does not supply."""

from __future__ import annotations

from collections.abc import Callable

from terrazzo.codegen.math import erf, exponential, logarithm, power, remainder, trigonometric
from terrazzo.codegen.math.narrow import NARROW_FLOATS, compute_in_f32
from terrazzo.ir import Builder, Expr, Op, OpKind, Value, ops
from terrazzo.passes import Rule


def _rule(formula: Callable[..., Expr]) -> Rule:
    def rule(b: Builder, op: Op) -> Value | None:
        if op.result.dtype in NARROW_FLOATS:
            return compute_in_f32(b, op)
        return formula(*(Expr(b, value) for value in op.operands)).value if op.result.dtype.is_float else None

    return rule


MATH_RULES: dict[OpKind, Rule] = {
    ops.exp: _rule(exponential.exp),
    ops.exp2: _rule(exponential.exp2),
    ops.expm1: _rule(exponential.expm1),
    ops.tanh: _rule(exponential.tanh),
    ops.log: _rule(logarithm.log),
    ops.log2: _rule(logarithm.log2),
    ops.log10: _rule(logarithm.log10),
    ops.log1p: _rule(logarithm.log1p),
    ops.pow_: _rule(power.pow_),
    ops.sin: _rule(trigonometric.sin),
    ops.cos: _rule(trigonometric.cos),
    ops.tan: _rule(trigonometric.tan),
    ops.erf: _rule(erf.erf),
    ops.rem: _rule(remainder.fmod),
    ops.rsqrt: _rule(lambda x: 1.0 / x.apply(ops.sqrt)),
}
