"""Arithmetic on f16 and bf16 for targets that only store them."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.math.floats import bits_of, sum_to_odd, to_odd
from terrazzo.ir import Builder, Expr, Op, OpKind, Value, ops
from terrazzo.ir.types import bf16, f16, f32, f64, i1
from terrazzo.passes import Rule

NARROW_FLOATS = (f16, bf16)


def compute_in_f32(b: Builder, op: Op) -> Value | None:
    """f32 has over twice the digits, so `+ - * /` and `sqrt` are still correctly rounded."""
    dtype = op.operands[0].dtype
    if dtype not in NARROW_FLOATS:
        return None
    wide = b.emit(op.kind, *(b.cast(value, f32) for value in op.operands), **op.attrs)
    return wide if wide.dtype is i1 else b.cast(wide, dtype)


def fma_in_f64(b: Builder, op: Op) -> Value:
    """For f32 and narrower, whose products are exact in f64."""
    lhs, rhs, addend = (Expr(b, value).cast(f64) for value in op.operands)
    return sum_to_odd(lhs * rhs, addend).cast(op.result.dtype).value


def bf16_fma_in_f32(b: Builder, op: Op) -> Value | None:
    """For a target with an `fma` of f32. Rounding twice goes wrong only where the first lands on a tie.

    A product of two bf16 has 16 bits, so an inexact sum can do that only if the product is its larger term.
    Then `lhs * rhs - total` is exact, and gives the error. Away from a tie, a wrong error does no harm.
    """
    if op.result.dtype is not bf16:
        return None
    lhs, rhs, addend = (Expr(b, value).cast(f32) for value in op.operands)
    total = lhs.apply(ops.fma, rhs, addend)
    return to_odd(total, lhs.apply(ops.fma, rhs, -total) + addend).cast(bf16).value


def _fma(b: Builder, op: Op) -> Value | None:
    return fma_in_f64(b, op) if op.result.dtype in NARROW_FLOATS else None


def _change_sign(b: Builder, op: Op) -> Value | None:
    if op.result.dtype not in NARROW_FLOATS:
        return None
    word = bits_of(Expr(b, op.operands[0]))
    return (word ^ 0x8000 if op.kind is ops.neg else word & 0x7FFF).bitcast(op.result.dtype).value


def print_in_f32(b: Builder, op: Op) -> Sequence[Value] | None:
    """For 8-bit floats too. Bits that are printed in hex keep their width."""
    narrow = [value.dtype.is_float and value.dtype.bits < 32 for value in op.operands]
    if op.attrs["hex"] or not any(narrow):
        return None
    widened = [b.cast(x, f32) if is_narrow else x for x, is_narrow in zip(op.operands, narrow, strict=True)]
    return b.create(ops.print_, widened, **op.attrs)


_COMPUTED = (
    *(ops.add, ops.sub, ops.mul, ops.div, ops.rem, ops.minimum, ops.maximum),
    *(ops.eq, ops.ne, ops.lt, ops.le),
    *(ops.floor, ops.ceil, ops.trunc, ops.rint, ops.sqrt, ops.rsqrt, ops.pow_),
    *(ops.exp, ops.exp2, ops.expm1, ops.log, ops.log2, ops.log10, ops.log1p),
    *(ops.sin, ops.cos, ops.tan, ops.tanh, ops.erf),
)

NARROW_FLOAT_RULES: dict[OpKind, Rule] = {
    **dict.fromkeys(_COMPUTED, compute_in_f32),
    ops.fma: _fma,
    ops.neg: _change_sign,
    ops.abs_: _change_sign,
    ops.print_: print_in_f32,
}
