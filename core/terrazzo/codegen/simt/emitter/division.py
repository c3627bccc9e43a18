"""Integer division as a product with the divisor's reciprocal, which all of its dividends share.

For numbers of `n` bits the reciprocal is `z = (2^n - 1) // d`. The upper half of `x z` is then the quotient
of any unsigned `x`, or one less, and the remainder tells which.
"""

from __future__ import annotations

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.text import KernelText
from terrazzo.ir import ops, types
from terrazzo.ir.types import f32, u32


def divide(w: KernelText, dividend: Reg, divisor: Reg) -> tuple[Reg, Reg]:
    """What `ops.div` and `ops.rem` give, for 32 or 64 bits. The writer must have `simt.rcp_ftz`."""
    dtype, x = dividend.dtype, _magnitude(w, dividend)
    d = w.remember(("magnitude", divisor), lambda: w.op(ops.maximum, _magnitude(w, divisor), 1))
    guess = w.op(ops.mulhi, x, w.remember(("reciprocal", divisor), lambda: _reciprocal(w, d)))
    rest = w.op(ops.sub, x, w.op(ops.mul, guess, d))
    is_short = w.op(ops.le, d, rest)
    quotient = w.cast(w.op(ops.select, is_short, w.op(ops.add, guess, 1), guess), dtype)
    remainder = w.cast(w.op(ops.select, is_short, w.op(ops.sub, rest, d), rest), dtype)
    if not dtype.is_signed:
        return quotient, remainder
    return _with_sign(w, quotient, w.op(ops.xor, dividend, divisor)), _with_sign(w, remainder, dividend)


def _magnitude(w: KernelText, x: Reg) -> Reg:
    return w.cast(w.op(ops.abs_, x), types.integer(x.dtype.bits, signed=False))


def _with_sign(w: KernelText, magnitude: Reg, like: Reg) -> Reg:
    return w.op(ops.select, w.op(ops.lt, like, 0), w.op(ops.neg, magnitude), magnitude)


def _reciprocal(w: KernelText, d: Reg) -> Reg:
    if d.dtype is not u32:
        return w.divide_integers("div", constant(d.dtype.highest, d.dtype), d)
    # The factor keeps the estimate below 2^32 / d, whatever the roundings. A step of Newton's method stays
    # below too, and comes within 1.51 of it.
    z = w.cast(w.op(ops.mul, w.op(simt.rcp_ftz, w.cast(d, f32)), 2.0**32 - 2.0**12), u32)
    z = w.op(ops.add, z, w.op(ops.mulhi, z, w.op(ops.mul, z, w.op(ops.neg, d))))
    is_short = w.op(ops.le, d, w.op(ops.xor, w.op(ops.mul, z, d), -1))
    return w.op(ops.select, is_short, w.op(ops.add, z, 1), z)
