"""Dividing a row by one number, with no wait for the divider.

A product by the reciprocal and one correction give the correctly rounded quotient, unless something overflows
or underflows (Brisebarre, Muller and Raina, 2004). A vector in which that may happen is divided as usual.
"""

from __future__ import annotations

import math

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import OpKind, ops, unbroadcast
from terrazzo.ir.types import f32, u32

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.emit.vectors import VectorWriter
from terrazzo_cpu.schedule.steps import Nest, lane_axis

#: Within these, the quotient and the remainder are normal numbers.
_DIVISORS = 2.0**-40, 2.0**40
_LEAST_DIVIDEND_BITS = 127 - 70 << 23
#: The divider takes as long as this many other ops, which it works beside.
_HIDING_OPS = 12


def waits_for_divider(nest: Nest, chip: Chip) -> bool:
    divisors = [unbroadcast(op.operands[1]) for x in nest.computed if (op := x.defined_by(ops.div))]
    uniform = [x for x in divisors if x.dtype is f32 and (not x.shape or x.shape[lane_axis(nest.shape)] == 1)]
    return chip.divides_slowly and len(nest.computed) <= _HIDING_OPS * len(uniform)


def divide_by_scalar(w: VectorWriter, dividend: Reg, divisor: Reg) -> Reg:
    reciprocal = w.op(ops.div, 1.0, divisor)
    estimate = w.op(ops.fma, dividend, reciprocal, -0.0)
    # With its sign this way round, the correction keeps the sign of a zero.
    excess = w.op(ops.fma, estimate, divisor, w.op(ops.neg, dividend))
    quotient = w.op(ops.fma, excess, w.op(ops.neg, reciprocal), estimate)

    # The shift drops the sign, and a zero then wraps round to the top.
    magnitude = w.op(ops.sub, w.op(ops.shl, w.op(ops.bitcast, dividend, dtype=u32), 1), 1)
    least, total = _in_one_register(w, ops.minimum, magnitude), _in_one_register(w, ops.add, excess)
    is_finite = w.op(ops.lt, w.op(ops.abs_, total), math.inf)
    are_usual = w.both(w.op(ops.le, 2 * _LEAST_DIVIDEND_BITS, least), is_finite)
    is_moderate = w.both(w.op(ops.le, _DIVISORS[0], divisor), w.op(ops.le, divisor, _DIVISORS[1]))
    result = w.variable(f32, dividend.lanes, quotient)
    with w.when(w.op(ops.xor, w.both(is_moderate, w.all_of(are_usual)), True), likely=False):
        result.set(w.op(ops.div, dividend, divisor))
    return result.get()


def _in_one_register(w: VectorWriter, kind: OpKind, vector: Reg) -> Reg:
    while vector.lanes > w.native_lanes(vector.dtype):
        vector = w.op(kind, *w.halves(vector))
    return vector
