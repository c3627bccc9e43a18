"""`loop_unroll_factor`: a loop whose body has that many trips, and a plain one for those that are left."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.ir import Builder, Expr, Op, Value, ops, types
from terrazzo.passes.rewrite import Copier


def unroll(b: Builder, loop: Op) -> Sequence[Value] | None:
    """Distances are compared unsigned, so that nothing overflows near the limits of the index."""
    hints, body = dict(loop.attrs["hints"]), loop.regions[0]
    factor, dtype = hints.pop("loop_unroll_factor", 1), loop.operands[0].dtype
    if not 1 < factor <= dtype.highest:
        return None
    start, stop, step = (Expr(b, value) for value in loop.operands[:3])
    up, unsigned = step > 0, types.integer(dtype.bits, signed=False)

    def distance(first: Expr, last: Expr) -> Expr:
        return up.where(last - first, first - last).cast(unsigned)

    stride = distance(step.like(0), step)
    enters = up.where(start < stop, stop < start) & (stride <= dtype.highest // factor)
    fills = enters & (distance(start, stop) > stride * (factor - 1))

    def trips(first: Value, _index: Value, _more: Value, *carried: Value) -> list[Value]:
        index = Expr(b, first)
        for k in range(factor):
            carried = tuple(Copier(b).inline(body, [(index + step * k).value, *carried]))
        return [(index + step * factor).value, (distance(index, stop) > stride * factor).value, *carried]

    bounds = start, fills.where(stop - step * (factor - 1), start), step * factor
    initial = [start.value, b.const(True, types.i1), *loop.operands[3:]]
    region = b.region([value.type for value in (start.value, *initial)], trips)
    index, more, *carried = b.create(
        ops.for_, [*(bound.value for bound in bounds), *initial], [region], hints=tuple(hints.items())
    )
    end = Expr(b, more).where(stop, index).value
    rest = Copier(b).copy_region(body)
    return b.create(ops.for_, [index, end, step.value, *carried], [rest], hints=(("num_stages", 1),))
