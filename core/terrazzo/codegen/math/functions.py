"""The rule for each function of floats that a back end does not supply."""

from __future__ import annotations

from collections.abc import Callable

from terrazzo.codegen.math import erf, exponential, logarithm, power, remainder, trigonometric
from terrazzo.codegen.math.narrow import NARROW_FLOATS, compute_in_f32
from terrazzo.ir import Builder, Expr, Op, OpKind, Value, ops
from terrazzo.ir.types import f32
from terrazzo.passes import Rule


def formula_rule(formula: Callable[..., Expr]) -> Rule:
    """`formula` is written for f32 and f64. Narrower floats go through f32, and integers are left alone."""

    def rule(b: Builder, op: Op) -> Value | None:
        if op.result.dtype in NARROW_FLOATS:
            return compute_in_f32(b, op)
        return formula(*(Expr(b, value) for value in op.operands)).value if op.result.dtype.is_float else None

    return rule


MATH_RULES: dict[OpKind, Rule] = {
    ops.exp: formula_rule(exponential.exp),
    ops.exp2: formula_rule(exponential.exp2),
    ops.expm1: formula_rule(exponential.expm1),
    ops.tanh: formula_rule(exponential.tanh),
    ops.log: formula_rule(logarithm.log),
    ops.log2: formula_rule(logarithm.log2),
    ops.log10: formula_rule(logarithm.log10),
    ops.log1p: formula_rule(logarithm.log1p),
    ops.pow_: formula_rule(power.pow_),
    ops.sin: formula_rule(trigonometric.sin),
    ops.cos: formula_rule(trigonometric.cos),
    ops.tan: formula_rule(trigonometric.tan),
    ops.erf: formula_rule(erf.erf),
    ops.rem: formula_rule(remainder.fmod),
    ops.rsqrt: formula_rule(lambda x: 1.0 / x.apply(ops.sqrt)),
}


def exponential_rules(ldexp: OpKind) -> dict[OpKind, Rule]:
    """For a target with an op that gives `x * 2**n` for two f32. They leave other types alone."""
    formulas = {ops.exp: exponential.exp_by_ldexp, ops.exp2: exponential.exp2_by_ldexp}

    def rule(b: Builder, op: Op) -> Value | None:
        return formulas[op.kind](ldexp, Expr(b, op.operands[0])).value if op.result.dtype is f32 else None

    return dict.fromkeys(formulas, rule)
