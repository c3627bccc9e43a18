"""Quotients, powers and `tanh` of f32, from a chip's estimates of a reciprocal and of `exp2`.

Those instructions flush denormals. A general quotient or power scales its operands and its result to make
up for that, which takes most of its instructions. This pass scales only where a value may need it.
"""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.math.floats import (
    LN2,
    bits_of,
    flip_sign,
    fma,
    polynomial,
    power_of_two,
    sign_bit,
    smallest_normal,
)
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.ir import Builder, Expr, Function, Op, Value, constant_of, ops, unbroadcast
from terrazzo.ir.numerics import to_array
from terrazzo.ir.types import f16, f32
from terrazzo.passes import find_users
from terrazzo.passes.rewrite import Copier, copy_function

_LOG2_E = float(1 / LN2)
_LOG2_E_TAIL = _LOG2_E - to_array(_LOG2_E, f32).item()
_TINY, _HUGE = smallest_normal(f32), 1 / smallest_normal(f32)
#: A denormal that is added to a number of this size is lost in the rounding.
_ABSORBING = 2.0**-100
#: (tanh(x) - x) / x^3 as a function of x^2, for x in [0, 0.75].
_TANH = (-0.3333307, 0.13326521, -0.053390257, 0.019664908, -0.004769486)
_SHIFTER = 1.5 * 2.0**23
_POWERS = (ops.exp, ops.exp2)


def use_estimates(function: Function, hardware: Hardware) -> Function:
    if not (hardware.has_estimates and any(map(_is_estimated, function.body.walk()))):
        return function
    users = find_users(function.body)
    return copy_function(function, lambda b: _Estimator(b, users))


def _is_estimated(op: Op) -> bool:
    is_listed = op.attrs["approximate"] if op.kind is ops.div else op.kind in (*_POWERS, ops.tanh)
    return is_listed and op.result.dtype is f32


class _Estimator(Copier):
    def __init__(self, b: Builder, users: dict[Value, list[Op | None]]) -> None:
        super().__init__(b)
        self._users = users

    def copy_op(self, op: Op) -> Sequence[Value]:
        if _is_estimated(op) and (result := self._estimate(op)) is not None:
            return [result.value]
        return super().copy_op(op)

    def _estimate(self, op: Op) -> Expr | None:
        x, *others = (Expr(self.b, value) for value in self.lookup(op.operands))
        if op.kind is ops.div:
            return _quotient(x, others[0], op.operands[1])
        if op.kind is ops.tanh:
            return _tanh(x)
        if op.kind is ops.exp and not op.attrs["approximate"]:
            return _exp(x)
        if all(map(_loses_denormals, self._users[op.result])):
            return (x * _LOG2_E if op.kind is ops.exp else x).apply(simt.exp2_ftz)
        return None


def _loses_denormals(user: Op | None) -> bool:
    if user is not None and user.kind in (ops.add, ops.sub):
        return any(abs(constant_of(x) or 0) >= _ABSORBING for x in user.operands)
    return user is not None and user.kind is ops.cast and user.result.dtype is f16


def _exp(x: Expr) -> Expr:
    """`2^f 2^n`, for the n from -126 to 126 that is nearest to `x log2(e)`. The product makes denormals."""
    # A chip limits a result to [0, 1] for free.
    share = (x * (_LOG2_E / 252) + 0.5).maximum(0.0).minimum(1.0)
    # The last place of this sum is worth one, so its low bits hold n + 127.
    shifted = share * 252.0 + (_SHIFTER + 1)
    f = fma(x, _LOG2_E_TAIL, fma(x, _LOG2_E, _SHIFTER + 127 - shifted))
    return f.apply(simt.exp2_ftz) * power_of_two(bits_of(shifted), f32)


def _tanh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    small = size * square * polynomial(square, _TANH) + size
    large = ((size * (2 * _LOG2_E)).apply(simt.exp2_ftz) + 1.0).apply(simt.rcp_ftz) * -2.0 + 1.0
    return flip_sign((size < 0.75).where(small, large), sign_bit(x))


def _quotient(dividend: Expr, divisor: Expr, source: Value) -> Expr | None:
    """`source` is the divisor in the old function. None leaves the division to the writer."""
    if constant_of(source) is not None:
        return None
    if _is_moderate(source):
        return dividend * divisor.apply(simt.rcp_ftz)
    if _is_logistic(source):
        return _logistic(dividend, divisor)
    if unbroadcast(source) is source:
        return None
    # All that a repeated divisor decides is worked out once, which leaves two products for each element.
    size = abs(divisor)
    scale = (size > _HUGE).where(0.25, (size < _TINY).where(2.0**24, size.like(1.0)))
    return dividend * scale * (divisor * scale).apply(simt.rcp_ftz)


def _logistic(dividend: Expr, divisor: Expr) -> Expr:
    """For a divisor of at least one. Only beyond 2^126 is its reciprocal a denormal."""
    if abs(constant_of(dividend.value) or 0) >= _ABSORBING:
        return (divisor * 0.25).apply(simt.rcp_ftz) * (dividend * 0.25)
    dividend, divisor = [(divisor > _HUGE).where(x * 0.25, x) for x in (dividend, divisor)]
    return dividend * divisor.apply(simt.rcp_ftz)


def _producer(value: Value) -> Op | None:
    while value.op is not None and value.op.kind in (ops.broadcast, ops.reshape):
        value = value.op.operands[0]
    return value.op


def _is_moderate(value: Value) -> bool:
    """Whether neither it nor its reciprocal can be a denormal."""
    op = _producer(value)
    if op is not None and op.kind is ops.cast:
        return op.operands[0].dtype.is_integer or op.operands[0].dtype is f16
    return op is not None and op.kind is ops.sqrt


def _is_logistic(value: Value) -> bool:
    """Whether it is the divisor of a sigmoid: a power plus a constant of at least one."""
    if (op := _producer(value)) is None or op.kind is not ops.add:
        return False
    power, addend = op.operands[0].op, constant_of(op.operands[1]) or 0
    return power is not None and power.kind in _POWERS and addend >= 1
