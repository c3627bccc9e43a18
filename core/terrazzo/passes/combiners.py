"""Reductions and scans: their regions made simple, or the whole op replaced by a tree of tile ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

from terrazzo.ir import Block, Builder, Function, Op, Value, is_pure, ops
from terrazzo.ir.numerics import Number
from terrazzo.passes.decompose import decompose
from terrazzo.passes.lift import lift
from terrazzo.passes.rewrite import Copier


def single_combiner(op: Op) -> Op | None:
    """The commutative op that a `reduce` or `scan` combines with, if that is all its region does."""
    (region,) = op.regions
    if len(region.ops) != 1 or region.results != list(region.ops[0].results):
        return None
    (combiner,) = region.ops
    return combiner if combiner.kind.commutative and set(combiner.operands) == set(region.args) else None


def identity_of(combiner: Op) -> Number | None:
    """The element that combining with changes nothing, for the ops that have an obvious one."""
    kind, dtype = combiner.kind, combiner.result.dtype
    if dtype.is_float:
        lowest, highest = (-math.inf, math.inf) if combiner.attrs.get("propagate_nan") else (math.nan,) * 2
        return {ops.add: -0.0, ops.mul: 1.0, ops.maximum: lowest, ops.minimum: highest}.get(kind)
    neutral = {ops.add: 0, ops.or_: 0, ops.xor: 0, ops.mul: 1, ops.and_: -1}
    return (neutral | {ops.maximum: dtype.lowest, ops.minimum: dtype.highest}).get(kind)


def flatten_combiners(function: Function) -> Function:
    """Leave only constants and pure elementwise ops on scalars in the regions of `reduce` and `scan`.

    Branches become selects, and what does not depend on the elements moves out. An op whose region loops
    or touches memory is replaced by its decomposition.
    """
    combiners = (op.regions[0] for op in function.body.walk() if op.kind in (ops.reduce, ops.scan))
    if all(map(_is_flat, combiners)):
        return function
    return decompose(function, {ops.reduce: _flatten, ops.scan: _flatten})


def reduce_by_pairs(b: Builder, op: Op) -> list[Value]:
    """Combine neighbours until one element is left."""
    tiles, axis = list(op.operands), op.attrs["axis"]
    while (size := tiles[0].shape[axis]) > 1:
        evens, odds = (_slices(b, tiles, axis, start, size // 2, step=2) for start in (0, 1))
        combined = lift(b, op.regions[0], evens + odds)
        tiles = _joined(b, combined, _slices(b, tiles, axis, size - 1, 1), axis) if size % 2 else combined
    return [b.reshape(tile, result.shape) for tile, result in zip(tiles, op.results, strict=True)]


def scan_by_doubling(b: Builder, op: Op) -> list[Value]:
    """Each round doubles the length of the stretch that every element has combined."""
    tiles, axis = list(op.operands), op.attrs["axis"]
    size, distance = tiles[0].shape[axis], 1
    while distance < size:
        earlier, later = (_slices(b, tiles, axis, start, size - distance) for start in (0, distance))
        combined = lift(b, op.regions[0], earlier + later)
        tiles = _joined(b, _slices(b, tiles, axis, 0, distance), combined, axis)
        distance *= 2
    return tiles


def _slices(b: Builder, tiles: list[Value], axis: int, start: int, size: int, step: int = 1) -> list[Value]:
    return [b.emit(ops.slice_, tile, axis=axis, start=start, size=size, step=step) for tile in tiles]


def _joined(b: Builder, heads: list[Value], tails: list[Value], axis: int) -> list[Value]:
    return [b.emit(ops.concat, head, tail, axis=axis) for head, tail in zip(heads, tails, strict=True)]


def _is_simple(op: Op) -> bool:
    each = op.kind is ops.const or (op.kind.elementwise and not op.regions)
    return each and is_pure(op) and not op.results[0].shape


def _is_flat(region: Block) -> bool:
    return all(map(_is_simple, region.ops))


def _flatten(b: Builder, op: Op) -> Sequence[Value] | None:
    (region,) = op.regions
    if _is_flat(region):
        return None
    varying, invariant = set(region.args), []
    for inner in region.walk():
        if not inner.regions and is_pure(inner) and varying.isdisjoint(inner.operands):
            invariant.append(inner)
            continue
        varying.update(inner.results)
        passes_through = inner.kind in (ops.if_, ops.hint, ops.assume)
        if not (passes_through or _is_simple(inner)) or any(value.shape for value in inner.results):
            return (reduce_by_pairs if op.kind is ops.reduce else scan_by_doubling)(b, op)
    flattener = _Flattener(b)
    for inner in invariant:  # built outside the region, where the builder reuses them when it is copied
        flattener.copies.update(zip(inner.results, flattener.copy_op(inner), strict=True))
    return b.create(op.kind, op.operands, [flattener.copy_region(region)], **op.attrs)


class _Flattener(Copier):
    def copy_op(self, op: Op) -> Sequence[Value]:
        operands = self.lookup(op.operands)
        if op.kind is ops.if_:
            choices = zip(*(self.inline(region, ()) for region in op.regions), strict=True)
            return [self.b.emit(ops.select, *operands, *choice) for choice in choices]
        if op.kind is ops.assume:
            return ()
        return operands if op.kind is ops.hint else super().copy_op(op)
