"""The part of a tile that its mask can leave live, for tests that look at that part first."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from terrazzo.ir import Builder, Expr, Value, ops
from terrazzo.ir.types import i1, i64
from terrazzo.passes import MaskBounds


class Box(NamedTuple):
    """No lane is live outside these indices along each axis, nor anywhere if the box is `empty`."""

    starts: list[Expr]
    stops: list[Expr]
    empty: Expr
    #: Whether every lane inside is live.
    full: Expr

    @staticmethod
    def of(b: Builder, mask: Value) -> Box:
        terms = MaskBounds.of(mask)
        starts = [Expr(b, b.const(0, i64)) for _ in mask.shape]
        stops = [Expr(b, b.const(size, i64)) for size in mask.shape]
        empty, full = Expr(b, b.const(False, i1)), Expr(b, b.const(terms.complete, i1))
        for bound in terms.bounds:
            axis, holds = bound.axis, Expr(b, bound.guard or b.const(True, i1))
            starts[axis] = holds.where(starts[axis].maximum(b.cast(bound.start, i64)), starts[axis])
            stops[axis] = holds.where(stops[axis].minimum(b.cast(bound.stop, i64)), stops[axis])
            full &= holds
        for condition in terms.conditions:
            empty |= ~Expr(b, condition)
        for start, stop in zip(starts, stops, strict=True):
            empty |= stop <= start
        return Box(starts, stops, empty, full)


def or_else(b: Builder, proved: Expr | None, attempt: Callable[[], Expr]) -> Expr:
    """`proved or attempt()`, which runs the second only if it must."""
    if proved is None:
        return attempt()
    regions = b.region((), lambda: [b.const(True, i1)]), b.region((), lambda: [attempt().value])
    return Expr(b, *b.create(ops.if_, [proved.value], regions))
