"""Index and pointer tiles as `base + sum(strides[k] * index[k])`, with scalars for base and strides.

A form is computed in its tile's own type, so it wraps exactly as the tile does and needs no proof. Only
where the true magnitude matters (widening, comparing, dividing) must the tile not wrap. What cannot be
proved of that goes into the form's `guard`, a scalar that is tested at run time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from terrazzo.ir import Builder, DType, Expr, Op, OpKind, Shape, Value, constant_of, ops
from terrazzo.ir.types import i1, i64
from terrazzo.passes.rewrite import RuleTable

#: 64-bit forms are kept within this, so that sums and differences of their extremes cannot wrap.
_ROOM = 1 << 60


@dataclass(frozen=True)
class Affine:
    """Equal to its tile whenever `guard` holds. The strides of a pointer are i64 and count elements."""

    base: Expr
    strides: tuple[Expr, ...]
    shape: Shape
    guard: Expr

    @property
    def varying_axes(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.strides) if constant_of(stride.value) != 0]

    def requiring(self, condition: Expr) -> Affine:
        return dataclasses.replace(self, guard=self.guard & condition)

    def mapped(self, function: Callable[[Expr], Expr]) -> Affine:
        return Affine(function(self.base), tuple(map(function, self.strides)), self.shape, self.guard)

    def extremes(self) -> tuple[Expr, Expr]:
        """The least and the greatest element of a form that is `exact`."""
        least = greatest = self.base
        for axis in self.varying_axes:
            reach = self.strides[axis] * (self.shape[axis] - 1)
            least, greatest = least + reach.minimum(0), greatest + reach.maximum(0)
        return least, greatest

    def exact(self) -> Affine:
        """The same integers as an i64 form that does not wrap."""
        dtype = self.base.dtype
        wide = self.mapped(lambda term: term.cast(i64))
        if dtype.bits < 64:
            if self._fills_aligned_block():
                return wide
            least, greatest = wide.extremes()
            return wide.requiring((least >= dtype.lowest) & (greatest <= dtype.highest))
        reach = _ROOM // (math.prod(self.shape) * max(len(self.shape), 1))
        for term, limit in [(wide.base, _ROOM), *((stride, reach) for stride in wide.strides)]:
            wide = wide.requiring((term >= (-limit if dtype.is_signed else 0)) & (term <= limit))
        return wide

    def _fills_aligned_block(self) -> bool:
        """Whether the tile lies within one aligned block, and so cannot wrap.

        Integers wrap at a power of two. `pid * 128 + arange(0, 128)` starts at a multiple of 128 and reaches
        127 further, so no larger power of two falls inside it.
        """
        strides = [constant_of(stride.value) for stride in self.strides]
        reach = 0
        for stride, size in zip(strides, self.shape, strict=True):
            if stride is None or stride < 0:
                return False
            reach += int(stride) * (size - 1)
        return reach < min(_alignment(self.base.value), 1 << self.base.dtype.bits - 1)


def _alignment(value: Value, depth: int = 4) -> int:
    """A power of two that divides `value`."""
    if (number := constant_of(value)) is not None:
        return int(number) & -int(number) or 1 << 64
    op = value.op
    if op is None or not depth or op.kind not in (ops.mul, ops.add, ops.sub):
        return 1
    lhs, rhs = (_alignment(operand, depth - 1) for operand in op.operands)
    return lhs * rhs if op.kind is ops.mul else min(lhs, rhs)


def _stride_dtype(dtype: DType) -> DType:
    return i64 if dtype.is_pointer else dtype


def uniform(b: Builder, scalar: Value, shape: Shape = ()) -> Affine:
    zero = Expr(b, b.const(0, _stride_dtype(scalar.dtype)))
    return Affine(Expr(b, scalar), (zero,) * len(shape), shape, Expr(b, b.const(True, i1)))


def derive(b: Builder, op: Op, operands: Sequence[Affine]) -> Affine | None:
    """The form of the integer or pointer tile that `op` makes, given the forms of its operands."""
    rule = _RULES.get(op.kind)
    form = rule(b, op, *operands) if rule else None
    if form is None or constant_of(form.guard.value) is False:
        return None
    zero = Expr(b, b.const(0, _stride_dtype(form.base.dtype)))
    strides = tuple(
        zero if size == 1 else stride for size, stride in zip(form.shape, form.strides, strict=True)
    )
    return dataclasses.replace(form, strides=strides)


_RULES = RuleTable[Callable[..., Affine | None]]()


@_RULES.rule(ops.iota)
def _iota(b: Builder, op: Op) -> Affine:
    start = uniform(b, b.const(0, op.result.dtype), op.result.shape)
    return dataclasses.replace(start, strides=(start.base.like(1),))


@_RULES.rule(ops.strided)
def _strided(b: Builder, op: Op, base: Affine, *strides: Affine) -> Affine:
    return Affine(base.base, tuple(stride.base for stride in strides), op.result.shape, base.guard)


@_RULES.rule(ops.hint)
def _hint(b: Builder, op: Op, form: Affine) -> Affine:
    return form


@_RULES.rule(ops.broadcast)
def _broadcast(b: Builder, op: Op, form: Affine) -> Affine:
    shape = op.result.shape
    return dataclasses.replace(form, shape=shape) if form.shape else uniform(b, form.base.value, shape)


@_RULES.rule(ops.reshape)
def _reshape(b: Builder, op: Op, form: Affine) -> Affine | None:
    """An axis may be split into several, but two are never merged."""
    sources = [(size, stride) for size, stride in zip(form.shape, form.strides, strict=True) if size > 1]
    strides, left, stride = [], 1, Expr(b, b.const(0, _stride_dtype(form.base.dtype)))
    for size in reversed(op.result.shape):
        if left == 1 and size > 1:
            left, stride = sources.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return Affine(form.base, tuple(reversed(strides)), op.result.shape, form.guard)


@_RULES.rule(ops.permute)
def _permute(b: Builder, op: Op, form: Affine) -> Affine:
    return Affine(
        form.base, tuple(form.strides[axis] for axis in op.attrs["order"]), op.result.shape, form.guard
    )


@_RULES.rule(ops.slice_)
def _slice(b: Builder, op: Op, form: Affine) -> Affine:
    strides, axis = list(form.strides), op.attrs["axis"]
    base = form.base.apply(
        ops.addptr if form.base.dtype.is_pointer else ops.add, strides[axis] * op.attrs["start"]
    )
    strides[axis] *= op.attrs["step"]
    return Affine(base, tuple(strides), op.result.shape, form.guard)


def combine(kind: OpKind, lhs: Affine, rhs: Affine) -> Affine:
    """The sum or difference of two forms."""
    on_strides = ops.add if kind is ops.addptr else kind
    strides = tuple(
        left.apply(on_strides, right) for left, right in zip(lhs.strides, rhs.strides, strict=True)
    )
    return Affine(lhs.base.apply(kind, rhs.base), strides, lhs.shape, lhs.guard & rhs.guard)


@_RULES.rule(ops.add, ops.sub)
def _sum(b: Builder, op: Op, lhs: Affine, rhs: Affine) -> Affine:
    return combine(op.kind, lhs, rhs)


@_RULES.rule(ops.addptr)
def _addptr(b: Builder, op: Op, pointer: Affine, offset: Affine) -> Affine:
    return combine(ops.addptr, pointer, _converted(offset, i64))


@_RULES.rule(ops.neg)
def _neg(b: Builder, op: Op, form: Affine) -> Affine:
    return form.mapped(lambda term: -term)


@_RULES.rule(ops.mul, ops.shl)
def _scale(b: Builder, op: Op, lhs: Affine, rhs: Affine) -> Affine | None:
    if rhs.varying_axes and op.kind is ops.mul:
        lhs, rhs = rhs, lhs
    if rhs.varying_axes:
        return None
    factor = rhs.base if op.kind is ops.mul else 1 << rhs.base
    return lhs.mapped(lambda term: term * factor).requiring(rhs.guard)


def _converted(form: Affine, dtype: DType) -> Affine:
    widens = dtype.bits > form.base.dtype.bits and form.varying_axes
    return (form.exact() if widens else form).mapped(lambda term: term.cast(dtype))


@_RULES.rule(ops.cast)
def _cast(b: Builder, op: Op, form: Affine) -> Affine:
    return _converted(form, op.result.dtype)


@_RULES.rule(ops.bitcast)
def _bitcast(b: Builder, op: Op, form: Affine) -> Affine | None:
    source, target = form.base.dtype, op.result.dtype
    if source.is_integer and target.is_integer:
        return _converted(form, target)
    if source.pointee and target.pointee and source.pointee.bytes == target.pointee.bytes:
        return dataclasses.replace(form, base=form.base.bitcast(target))
    return None


@_RULES.rule(ops.div, ops.rem)
def _within_one_period(b: Builder, op: Op, lhs: Affine, rhs: Affine) -> Affine | None:
    """`offsets % M` and `offsets // M` are affine for as long as the tile crosses no multiple of M."""
    if rhs.varying_axes:
        return None
    dividend, divisor = lhs.exact(), rhs.exact()
    least, greatest = dividend.extremes()
    reach = constant_of(dataclasses.replace(dividend, base=least.like(0)).extremes()[1].value)
    period = constant_of(divisor.base.value)
    if reach is not None and period is not None and reach >= period:
        return None
    quotient = least / divisor.base
    passed = quotient * divisor.base
    guard = dividend.guard & divisor.guard & (least >= 0) & (greatest - passed < divisor.base)
    if op.kind is ops.div:
        return uniform(b, quotient.cast(op.result.dtype).value, lhs.shape).requiring(guard)
    return Affine(lhs.base - passed.cast(op.result.dtype), lhs.strides, lhs.shape, guard)


@_RULES.rule(ops.minimum, ops.maximum)
def _unclamped(b: Builder, op: Op, lhs: Affine, rhs: Affine) -> Affine | None:
    """A clamp of indices does nothing in every tile but those at the edge."""
    form, limit = (rhs, lhs) if rhs.varying_axes else (lhs, rhs)
    if limit.varying_axes:
        return None
    excess = combine(ops.sub, form.exact(), limit.exact())
    least, greatest = excess.extremes()
    return form.requiring(excess.guard & (greatest <= 0 if op.kind is ops.minimum else least >= 0))
