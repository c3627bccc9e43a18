"""Turn each `check` into tests, from the cheapest to the one that is never in doubt.

1. If the pointer is strided, the corners of the box that its mask allows: a few scalar operations.
   If it is a sum of smaller tiles, the sum of their ranges.
2. All live lanes, in vectors.
3. One lane at a time, in `slow_path`, which also reports the first that is wrong.

A later test runs only if the earlier ones could not prove the access safe.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from terrazzo import passes
from terrazzo.errors import Span
from terrazzo.ir import Builder, Expr, Function, Op, Value, constant_of, ops, unbroadcast
from terrazzo.ir.types import i1, i32, i64
from terrazzo.passes import Strided

from terrazzo_cpu.checked.instrument import check
from terrazzo_cpu.checked.ranges import fold
from terrazzo_cpu.checked.table import Table
from terrazzo_cpu.passes.boxes import Box, or_else

#: With strides below this, the corners of a box cannot wrap past each other.
_MAX_STRIDE = 1 << 36


class Site(NamedTuple):
    """An access in the kernel, whose elements are `width` bytes wide."""

    access: str
    width: int
    shape: tuple[int, ...]
    span: Span | None


class Expansion(NamedTuple):
    function: Function
    sites: list[Site]
    #: Whether some pointer may come from no argument.
    has_unknown_origins: bool


def expand(function: Function) -> Expansion:
    sites: list[Site] = []
    expanded = passes.copy_function(function, lambda b: _Expander(b, sites))
    return Expansion(
        passes.remove_dead_code(expanded), sites, any(map(_has_unknown_origin, function.body.walk()))
    )


def _has_unknown_origin(op: Op) -> bool:
    if not any(value.dtype.is_pointer for value in op.results):
        return False
    from_pointers = any(value.dtype.is_pointer for value in op.operands)
    return op.kind.reads or op.kind in (ops.reduce, ops.scan) or not (from_pointers or op.regions)


class _Expander(passes.Copier):
    def __init__(self, builder: Builder, sites: list[Site]) -> None:
        super().__init__(builder)
        self._table, self._sites = builder.block.args[-1], sites

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op.kind is not check:
            return super().copy_op(op)
        _Tests(self.b, self._table, self.lookup(op.operands), op.attrs["access"], op.span).emit(self._sites)
        return ()


class _Tests:
    def __init__(
        self, b: Builder, table: Value, operands: list[Value], access: str, span: Span | None
    ) -> None:
        self.b, self._table = b, Expr(b, table)
        self._pointer, self._exact, origin, mask, *aids = operands
        self._probes, self._range = aids[:2], [Expr(b, value) for value in aids[2:]]
        self._origin = Expr(b, origin if unbroadcast(origin).shape else unbroadcast(origin))
        self._mask = Expr(b, mask)
        pointee = self._pointer.dtype.pointee
        assert pointee is not None
        self._site = Site(access, pointee.bytes, self._pointer.shape, span)

    def emit(self, sites: list[Site]) -> None:
        sites.append(self._site)
        number = len(sites)

        def test_closely() -> Expr:
            return or_else(self.b, self._test_lanes(), lambda: self._report(number))

        or_else(self.b, self._test_box(), test_closely)

    def _number(self, number: int) -> Expr:
        return Expr(self.b, self.b.const(number, i64))

    def _call(self, symbol: str, *args: Expr) -> Expr:
        """Whether a function of `slow_path` says yes."""
        access = self._number(self._site.width), self._number(self._site.access != "load")
        values = [self._table.value, *(arg.cast(i64).value for arg in (self._origin, *access, *args))]
        shape = max(value.shape for value in values)
        spread = [self.b.broadcast(value, shape) for value in values]
        return Expr(self.b, self.b.emit(ops.extern, *spread, symbol=symbol, dtypes=(i32,), pure=False)).ne(0)

    def _in_argument(self, lowest: Expr, highest: Expr) -> Expr:
        b, bounds = self.b, []
        for word in range(2):  # of the origin's `Extent`
            at = self._table.apply(ops.addptr, self._origin * 2 + (Table.extents.offset // 8 + word)).value
            bounds.append(
                Expr(b, b.emit(ops.load, at, b.const(0, i64, at.shape), b.const(True, i1, at.shape)))
            )
        return (lowest >= bounds[0]) & (highest <= bounds[1] - self._site.width)

    def _is_reachable(self, lowest: Expr, highest: Expr) -> Expr:
        return or_else(
            self.b,
            self._in_argument(lowest, highest),
            lambda: self._call("terrazzo.reaches", lowest, highest),
        )

    def _test_box(self) -> Expr | None:
        b, loads = self.b, [probe.defined_by(ops.load) for probe in self._probes]
        actual, exact = (load and Strided.of(load.operands[0]) for load in loads)
        if self._origin.value.shape:
            return None
        if not actual or not exact:
            return self._range[2] & self._is_reachable(*self._range[:2]) if self._range else None
        sound = Expr(b, actual.base).bitcast(i64).eq(Expr(b, exact.base).bitcast(i64))
        for guard in filter(None, (actual.guard, exact.guard)):
            sound &= guard
        starts, stops, empty, _ = Box.of(b, self._mask.value)
        lowest = highest = Expr(b, actual.base).bitcast(i64)
        for stride, exact_stride, start, stop in zip(
            actual.strides, exact.strides, starts, stops, strict=True
        ):
            step = Expr(b, stride)
            sound &= step.eq(exact_stride) & (step < _MAX_STRIDE) & (step > -_MAX_STRIDE)
            first, last = (index * step * self._site.width for index in (start, stop - 1))
            lowest, highest = lowest + first.minimum(last), highest + first.maximum(last)
        sound &= lowest <= highest
        return or_else(self.b, empty, lambda: sound & self._is_reachable(lowest, highest))

    def _addresses(self) -> tuple[Expr, Expr]:
        return Expr(self.b, self._pointer).bitcast(i64), Expr(self.b, self._exact).bitcast(i64)

    def _test_lanes(self) -> Expr:
        address, exact = self._addresses()
        unwrapped = (
            address.eq(exact) if self._exact is not self._pointer else Expr(self.b, self.b.const(True, i1))
        )
        if constant_of(self._origin.value) or self._origin.value.shape or not self._site.shape:
            wrong = self._mask & ~(self._in_argument(address, address) & unwrapped)
            return fold(ops.or_, wrong.cast(i32)).eq(0)
        # The pointers may come from no argument, and then only a search can tell what they may reach.
        lowest = fold(ops.minimum, self._mask.where(address, i64.highest))
        highest = fold(ops.maximum, self._mask.where(unwrapped.where(address, i64.highest), i64.lowest))
        return self._is_reachable(lowest, highest)

    def _report(self, number: int) -> Expr:
        b, shape = self.b, self._site.shape
        lane = self._number(0)
        for axis in range(len(shape)):
            lane += passes.index_along(b, axis, shape).cast(i64) * math.prod(shape[axis + 1 :])
        program = [Expr(b, b.emit(ops.program_id, axis=axis)) for axis in range(3)]
        passed = self._call(
            "terrazzo.admits", self._mask, *self._addresses(), self._number(number), lane, *program
        )
        b.create(ops.assert_, [passed.value], message="an access is out of bounds")
        return Expr(b, b.const(True, i1))
