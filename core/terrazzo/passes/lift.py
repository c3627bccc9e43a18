"""Turn a region over scalars into ops on tiles, with a mask in place of each lane's control flow."""

from __future__ import annotations

import math
from collections.abc import Sequence

from terrazzo.ir import Block, Builder, Expr, Op, Shape, Type, Value, constant_of, is_pure, ops, types
from terrazzo.ir.nodes import used_values
from terrazzo.passes.access import ACCESSES
from terrazzo.passes.dce import must_run
from terrazzo.passes.idioms import index_along, reduce_all, take, trip_count
from terrazzo.passes.rewrite import Copier

_FOREIGN = {ops.extern, ops.inline_asm}


def lift(b: Builder, region: Block, tiles: Sequence[Value], mask: Value | None = None) -> list[Value]:
    """Build ops that run `region` for each element of `tiles`, and return the tiles of what it yields.

    The lanes advance together, op by op. An op with no form on masked tiles, such as `print_`, goes in a
    loop over the lanes. Where `mask` is false the region does not run, and the results mean nothing.
    """
    if tiles[0].shape:
        lifter = _Lifter(b, tiles[0].shape)
        return lifter.under(Expr(b, mask) if mask else lifter.mask, region, tiles)
    if mask is None:
        return Copier(b).inline(region, tiles)
    run = b.region((), lambda: Copier(b).inline(region, tiles))
    skip = b.region((), lambda: [b.const(0, value.dtype) for value in region.results])
    return list(b.create(ops.if_, [mask], [run, skip]))


class _Lifter(Copier):
    """A copy that is the same in every lane keeps its shape. Any other gains the lanes as leading axes."""

    def __init__(self, builder: Builder, lanes: Shape) -> None:
        super().__init__(builder)
        self.lanes = lanes
        self.mask = Expr(builder, builder.const(True, types.i1, lanes))

    def under(self, mask: Expr, region: Block, args: Sequence[Value]) -> list[Value]:
        """Inline `region` for the lanes of `mask`."""
        outer, self.mask = self.mask, mask
        self.inline(region, args)
        self.mask = outer
        return self._per_lane(region.results)

    def copy_op(self, op: Op) -> Sequence[Value]:
        kind, b = op.kind, self.b
        if kind is ops.if_:
            return self._if(op)
        if kind is ops.for_:
            return self._for(op)
        if kind is ops.while_:
            return self._while(op)
        if kind is ops.hint:
            return self.lookup(op.operands)
        if kind in (ops.barrier, ops.fence) or (
            not op.regions and is_pure(op) and self._uniform(op.operands)
        ):
            return super().copy_op(op)
        operands = self._per_lane(op.operands)
        if kind in ACCESSES:
            operands[-1] = b.emit(ops.and_, operands[-1], self._stretch(self.mask, operands[-1]))
        elif kind is ops.assert_ or kind is ops.assume:
            operands[0] = b.emit(ops.or_, operands[0], self._stretch(~self.mask, operands[0]))
        elif kind is ops.broadcast:
            return [self._expand(operands[0], self.lanes + op.result.shape, leading=len(self.lanes))]
        elif kind is ops.reshape:
            return [b.reshape(operands[0], self.lanes + op.result.shape)]
        elif kind in (ops.slice_, ops.concat, ops.gather):
            return b.create(kind, operands, **op.attrs | {"axis": len(self.lanes) + op.attrs["axis"]})
        elif kind is ops.patch:
            operands[1] = b.emit(ops.and_, operands[1], self._stretch(self.mask, operands[1]))
            copier = Copier(b)
            copier.copies = self.copies
            return b.create(kind, operands, [copier.copy_region(op.regions[0])])
        elif not _widens(op):
            return self._lane_by_lane(op)
        return b.create(kind, operands, **op.attrs)

    def _if(self, op: Op) -> Sequence[Value]:
        if self._uniform(op.operands):
            regions = [self.b.region((), lambda r=r: self.under(self.mask, r, ())) for r in op.regions]
            return self.b.create(ops.if_, self.lookup(op.operands), regions)
        condition = Expr(self.b, *self.lookup(op.operands))
        taken = self.under(self.mask & condition, op.regions[0], ())
        return self._choose(condition, taken, self.under(self.mask & ~condition, op.regions[1], ()))

    def _for(self, op: Op) -> Sequence[Value]:
        b, (body,), initial = self.b, op.regions, self._per_lane(op.operands[3:])

        def together(index: Value, *carried: Value) -> list[Value]:
            return self.under(self.mask, body, [index, *carried])

        def apart(index: Value, *carried: Value) -> list[Value]:
            live, own_index = trips > index, Expr(b, index).bitcast(start.dtype) * step + start
            return self._choose(live, self.under(live, body, [own_index.value, *carried]), carried)

        if self._uniform(op.operands[:3]):
            start, stop, step = self.lookup(op.operands[:3])
            if not constant_of(self.mask.value):
                stop = b.emit(ops.select, reduce_all(b, ops.or_, self.mask.value), stop, start)
            bounds, fill = [start, stop, step], together
        else:
            start, stop, step = self._per_lane(op.operands[:3])
            trips = self.mask.where(trip_count(b, [start, stop, step]), 0)
            most = reduce_all(b, ops.maximum, trips.value)
            bounds, fill = [b.const(0, most.dtype), most, b.const(1, most.dtype)], apart
        region = b.region([value.type for value in (bounds[0], *initial)], fill)
        return b.create(ops.for_, [*bounds, *initial], [region], **op.attrs)

    def _while(self, op: Op) -> Sequence[Value]:
        b, (condition, body) = self.b, op.regions

        def iterate(running: Value, *carried: Value) -> list[Value]:
            live = Expr(b, running) & self.under(Expr(b, running), condition, carried)[0]
            return [live.value, *self._choose(live, self.under(live, body, carried), carried)]

        initial = [self.mask.value, *self._per_lane(op.operands)]
        carried_types = [value.type for value in initial]
        any_running = b.region(carried_types, lambda running, *_: [reduce_all(b, ops.or_, running)])
        return b.create(ops.while_, initial, [any_running, b.region(carried_types, iterate)])[1:]

    def _lane_by_lane(self, op: Op) -> Sequence[Value]:
        b, count = self.b, math.prod(self.lanes)
        inputs = {value: self.copies[value] for value in used_values(op) if value in self.copies}

        def in_lane(copy: Value, shape: Shape, lane: Value) -> Value:
            if copy.shape == shape:
                return copy
            return b.reshape(take(b, b.reshape(copy, (count, *shape)), 0, lane), shape)

        def run(lane: Value, gathered: Sequence[Value]) -> list[Value]:
            copier = Copier(b)
            copier.copies = {value: in_lane(copy, value.shape, lane) for value, copy in inputs.items()}
            here = Expr(b, b.reshape(index_along(b, 0, (count,)).eq(lane).value, self.lanes))
            results = [self._expand(value, self.lanes + value.shape) for value in copier.copy_op(op)]
            return self._choose(here, results, gathered)

        def visit(lane: Value, *gathered: Value) -> Sequence[Value]:
            branches = b.region((), lambda: run(lane, gathered)), b.region((), lambda: gathered)
            return b.create(ops.if_, [in_lane(self.mask.value, (), lane)], branches)

        initial = [b.const(0, value.dtype, self.lanes + value.shape) for value in op.results]
        body = b.region([Type(types.i32), *(value.type for value in initial)], visit)
        return b.create(ops.for_, [*(b.const(n, types.i32) for n in (0, count, 1)), *initial], [body])

    def _uniform(self, values: Sequence[Value]) -> bool:
        return all(copy.shape == value.shape for copy, value in zip(self.lookup(values), values, strict=True))

    def _per_lane(self, values: Sequence[Value]) -> list[Value]:
        pairs = zip(self.lookup(values), values, strict=True)
        return [self._expand(copy, self.lanes + value.shape) for copy, value in pairs]

    def _expand(self, value: Value, shape: Shape, leading: int = 0) -> Value:
        """Broadcast, adding the missing axes after the first `leading`."""
        if value.shape:
            ones = (1,) * (len(shape) - len(value.shape))
            value = self.b.reshape(value, value.shape[:leading] + ones + value.shape[leading:])
        return self.b.broadcast(value, shape)

    def _stretch(self, mask: Expr, like: Value) -> Value:
        return self._expand(mask.value, like.shape, leading=len(self.lanes))

    def _choose(self, mask: Expr, if_true: Sequence[Value], if_false: Sequence[Value]) -> list[Value]:
        pairs = zip(if_true, if_false, strict=True)
        return [self.b.emit(ops.select, self._stretch(mask, first), first, second) for first, second in pairs]


def _widens(op: Op) -> bool:
    """Whether `op` does its work for every lane if it is given tiles, and does no harm in masked ones."""
    each = op.kind.elementwise or op.kind in _FOREIGN
    return each and bool(op.operands) and not (op.regions or op.kind.reads or must_run(op))
