"""Unrolling: of a loop that has one trip, and by `loop_unroll_factor`."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.ir import Builder, Expr, Op, Value, constant_of, ops, types
from terrazzo.passes.rewrite import Copier


def runs_once(loop: Op) -> bool:
    """Whether `loop` is a `for` of exactly one trip, whose hints say nothing of the loops within it."""
    if loop.kind is not ops.for_ or dict(loop.attrs["hints"]).get("warp_specialize"):
        return False
    start, stop, step = map(constant_of, loop.operands[:3])
    return (
        start is not None and stop is not None and step is not None and 0 < (stop - start) * step <= step**2
    )


def unroll(b: Builder, loop: Op) -> Sequence[Value] | None:
    """A loop whose body has `loop_unroll_factor` trips, and a plain one for those that are left.

    Distances are compared unsigned, so that nothing overflows near the limits of the index.
    """
    if runs_once(loop):
        return Copier(b).inline(loop.regions[0], [loop.operands[0], *loop.operands[3:]])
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
