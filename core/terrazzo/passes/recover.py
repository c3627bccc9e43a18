"""Access recovery: find the structure in pointer tiles and masks, once, for every back end.

The pointer of an access becomes `strided`, and a comparison of an index with a limit becomes `interval`.
Where that holds only if nothing wraps, the new form stands beside the old one in a `guarded`.
What does not fit is left alone, and stays a gather. `terrazzo.passes.access` reads the result.
"""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.ir import Builder, Expr, Function, Op, Value, constant_of, ops
from terrazzo.ir.types import i32
from terrazzo.passes.access import ACCESSES, MaskBounds
from terrazzo.passes.affine import Affine, combine, derive, uniform
from terrazzo.passes.rewrite import Copier, copy_function


def recover_accesses(function: Function) -> Function:
    """This pass leaves unused scalar arithmetic behind, so remove dead code afterwards."""
    return copy_function(function, _Recovery)


class _Recovery(Copier):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._forms: dict[Value, Affine | None] = {}

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op.kind in ACCESSES and op.operands[0].shape and (form := self._form(op.operands[0])):
            pointer, *rest = self.lookup(op.operands)
            strides = (stride.value for stride in form.strides)
            strided = self.b.emit(ops.strided, form.base.value, *strides, shape=form.shape)
            return self.b.create(op.kind, [self._guarded(form, strided, pointer), *rest], **op.attrs)
        results = super().copy_op(op)
        if op.regions or len(results) != 1 or not results[0].shape:
            return results
        if op.kind in (ops.lt, ops.le) and op.operands[0].dtype.is_integer:
            return [self._as_interval(op, results[0])]
        if op.result.dtype.is_integer or op.result.dtype.is_pointer:
            self._forms[op.result] = self._derive(op)
        return results

    def _form(self, value: Value) -> Affine | None:
        if value.shape:
            return self._forms.get(value)
        (scalar,) = self.lookup([value])
        return uniform(self.b, scalar) if value.dtype.is_integer or value.dtype.is_pointer else None

    def _derive(self, op: Op) -> Affine | None:
        if op.kind is ops.select:
            return self._unselected(op)
        forms = [form for operand in op.operands if (form := self._form(operand))]
        return derive(self.b, op, forms) if len(forms) == len(op.operands) else None

    def _unselected(self, op: Op) -> Affine | None:
        """`where(offsets < n, offsets, 0)` is `offsets` in every tile but those at the edge."""
        form, mask = self._form(op.operands[1]), MaskBounds.of(*self.lookup(op.operands[:1]))
        if form is None or not mask.complete:
            return None
        for condition in mask.conditions:
            form = form.requiring(Expr(self.b, condition))
        for bound in mask.bounds:
            whole = Expr(self.b, bound.start).eq(0) & Expr(self.b, bound.stop).eq(form.shape[bound.axis])
            form = form.requiring(whole & bound.guard if bound.guard else whole)
        return form

    def _as_interval(self, op: Op, comparison: Value) -> Value:
        lhs, rhs = map(self._form, op.operands)
        if lhs is None or rhs is None or len({*lhs.varying_axes, *rhs.varying_axes}) != 1:
            return comparison
        difference = combine(ops.sub, lhs.exact(), rhs.exact())
        (axis,) = {*lhs.varying_axes, *rhs.varying_axes}
        slope, size = constant_of(difference.strides[axis].value), difference.shape[axis]
        if not slope or abs(slope) > i32.highest:
            return comparison
        # Element i is true when first + slope * i < 0.
        first = difference.base - (op.kind is ops.le)
        edge = (slope - 1 - first) / slope if slope > 0 else (first - slope) / -slope
        edge = edge.maximum(0).minimum(size).cast(i32)
        start, stop = (edge.like(0), edge) if slope > 0 else (edge, edge.like(size))
        row = self.b.emit(ops.interval, start.value, stop.value, size=size)
        return self._guarded(difference, self.b.spread(row, axis, difference.shape), comparison)

    def _guarded(self, form: Affine, structured: Value, general: Value) -> Value:
        return self.b.emit(ops.guarded, form.guard.value, structured, general)
