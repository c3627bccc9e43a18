"""Turn tiles so that vectors run along the axis that is contiguous in memory.

Each access is made in its own best order. The arithmetic between accesses falls into groups that share tiles,
and a group is turned as a whole if that saves transpositions: a sum over the columns of a column-major tile
becomes a sum over the rows of its transpose, with nothing transposed. Index arithmetic belongs to no group,
since it is as cheap to write again in another order.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from terrazzo.ir import Block, Builder, Function, Op, Shape, Type, Value, flows, ops
from terrazzo.passes import ACCESSES, Copier, copy_function, remove_dead_code

from terrazzo_cpu.passes.contiguity import contiguous_axis, index_arithmetic, is_matrix
from terrazzo_cpu.products import TRANSPOSE_BLOCK
from terrazzo_cpu.schedule.steps import lane_axis

#: For each axis of a turned tile, which of the original's it is.
Order = tuple[int, ...]

#: A group is not turned to rows shorter than both this and those that it has.
_FULL_ROW = 16
#: How many times more a transposition counts for each loop around it.
_TRIPS = 8


def orient(function: Function) -> Function:
    if not any(op.kind in ACCESSES and is_matrix(op.operands[0]) for op in function.body.walk()):
        return function
    indices = index_arithmetic(function)
    accesses = (op for op in function.body.walk() if op.kind in ACCESSES)
    contiguous = {
        op: axis
        for op in accesses
        if (axis := contiguous_axis(op.operands[0], indices, TRANSPOSE_BLOCK)) is not None
    }
    if all(axis == lane_axis(op.operands[0].shape) for op, axis in contiguous.items()):
        return function
    groups = _Groups(function, indices, contiguous)
    return remove_dead_code(copy_function(function, lambda b: _Turner(b, groups)))


def _takes_any_order(op: Op) -> bool:
    return op.kind.elementwise or op.kind in (*ACCESSES, ops.reduce, ops.scan, ops.assert_)


class _Groups:
    """The sets of tiles that are turned together, and the axis along which each wants its vectors."""

    def __init__(self, function: Function, indices: dict[Value, int], contiguous: dict[Op, int]) -> None:
        self.indices, self._contiguous = indices, contiguous
        self._parents: dict[Value, Value] = {}
        for op in function.body.walk():
            if op.kind in ops.CONTROL:
                for tile, sources in flows(op):
                    self._unite([tile, *sources])
            elif _takes_any_order(op):
                self._unite(self._members(op))
        self._votes: dict[Value, Counter[int]] = defaultdict(Counter)
        self._vote(function.body, 1)

    def order_of(self, op: Op) -> Order | None:
        """For an op that takes its tiles in any order. None if it has no reason to turn them."""
        if op in self._contiguous:
            return _with_last(self._contiguous[op], op.operands[0].shape)
        return next(map(self.order_in, self._members(op)), None)

    def order_in(self, tile: Value) -> Order:
        shape, votes = tile.shape, self._votes[self._root(tile)]
        own = lane_axis(shape)
        long_enough = [axis for axis in votes if shape[axis] >= min(_FULL_ROW, shape[own])]
        return _with_last(max([own, *long_enough], key=votes.__getitem__), shape)

    def _members(self, op: Op) -> list[Value]:
        return self._data([*op.operands, *(op.results if op.kind is not ops.reduce else ())])

    def _data(self, values: Iterable[Value]) -> list[Value]:
        return [value for value in values if is_matrix(value) and value not in self.indices]

    def _root(self, tile: Value) -> Value:
        while (parent := self._parents.get(tile, tile)) is not tile:
            self._parents[tile] = self._parents.get(parent, parent)
            tile = parent
        return tile

    def _unite(self, values: Iterable[Value]) -> None:
        roots = [self._root(tile) for tile in self._data(values)]
        self._parents.update((root, roots[0]) for root in roots[1:])

    def _vote(self, block: Block, weight: int) -> None:
        for op in block.ops:
            if op.kind in ops.CONTROL:
                for region in op.regions:
                    self._vote(region, weight * (1 if op.kind is ops.if_ else _TRIPS))
            elif op in self._contiguous:
                for tile in self._members(op)[:1]:
                    self._votes[self._root(tile)][self._contiguous[op]] += weight
            elif not _takes_any_order(op):
                for tile in self._data([*op.operands, *op.results]):
                    self._votes[self._root(tile)][lane_axis(tile.shape)] += weight


def _with_last(axis: int, shape: Shape) -> Order:
    axes = range(len(shape))
    return tuple(axes) if axis == lane_axis(shape) else (*(other for other in axes if other != axis), axis)


def _turned(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


class _Turner(Copier):
    def __init__(self, builder: Builder, groups: _Groups) -> None:
        super().__init__(builder)
        self._groups = groups
        #: The order of each copy that is turned.
        self._orders: dict[Value, Order] = {}
        self._rewritten = functools.cache(lambda value, order, block: self._rewrite(value, order))

    def lookup(self, values: Iterable[Value]) -> list[Value]:
        return [self._get(value, tuple(range(len(value.shape)))) for value in values]

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op.kind in ops.CONTROL:
            return self._copy_control(op)
        is_index = any(result in self._groups.indices for result in op.results)
        order = self._groups.order_of(op) if _takes_any_order(op) and not is_index else None
        if order is None:
            return super().copy_op(op)
        operands, attrs = [self._get(operand, order) for operand in op.operands], dict(op.attrs)
        if op.kind in (ops.reduce, ops.scan):
            attrs["axis"] = order.index(gone := op.attrs["axis"])
            if op.kind is ops.reduce:
                order = tuple(axis - (axis > gone) for axis in order if axis != gone)
        self._orders.update(dict.fromkeys(op.results, order))
        return self.b.create(op.kind, operands, [*map(self.copy_region, op.regions)], **attrs)

    def _copy_control(self, op: Op) -> Sequence[Value]:
        orders = [self._groups.order_in(result) for result in op.results]

        def carried(values: Sequence[Value]) -> list[tuple[Value, Order]]:
            return list(zip(values, [()] * (len(values) - len(orders)) + orders, strict=True))

        def copy(region: Block) -> Block:
            def fill(*copies: Value) -> list[Value]:
                self.copies.update(zip(region.args, copies, strict=True))
                for inner in region.ops:
                    self.b.span = inner.span or op.span
                    self.copies.update(zip(inner.results, self.copy_op(inner), strict=True))
                if op.kind is ops.while_ and region is op.regions[0]:
                    return self.lookup(region.results)
                return [self._get(*each) for each in carried(region.results)]

            args = carried(region.args) if region.args else []
            self._orders.update(args)
            return self.b.region([Type(arg.dtype, _turned(arg.shape, order)) for arg, order in args], fill)

        regions = [*map(copy, op.regions)]
        self.b.span = op.span
        operands = (
            self.lookup(op.operands) if op.kind is ops.if_ else [self._get(*x) for x in carried(op.operands)]
        )
        self._orders.update(carried(op.results))
        return self.b.create(op.kind, operands, regions, **op.attrs)

    def _get(self, value: Value, order: Order) -> Value:
        """The copy of `value`, with its axes in this order."""
        copy, own = self.copies.get(value, value), self._orders.get(value, tuple(range(len(value.shape))))
        if order == own or not value.shape:
            return copy
        if not is_matrix(value):
            return self.b.reshape(copy, _turned(value.shape, order))
        if value in self._groups.indices and (rewritten := self._rewritten(value, order, self.b.block)):
            return rewritten
        return self.b.emit(ops.permute, copy, order=tuple(map(own.index, order)))

    def _rewrite(self, index: Value, order: Order) -> Value | None:
        op, shape = index.op, _turned(index.shape, order)
        assert op is not None
        if op.kind is ops.reshape:
            return None
        if op.kind is ops.permute:
            return self._get(op.operands[0], _turned(op.attrs["order"], order))
        operands = [self._get(operand, order) for operand in op.operands]
        if op.kind is ops.strided:
            operands[1:] = (operands[1 + axis] for axis in order)
        return self.b.emit(op.kind, *operands, **op.attrs | ({"shape": shape} if "shape" in op.attrs else {}))
