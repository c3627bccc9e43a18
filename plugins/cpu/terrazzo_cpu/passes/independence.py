"""A test, at run time, that no trip of a loop touches memory that another trip writes.

It is a copy of the loop that only works out the range of addresses of each access.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.ir import Builder, Expr, Op, Value, ops
from terrazzo.ir.nodes import reachable, used_values
from terrazzo.ir.types import i1, i64
from terrazzo.passes import Copier, Strided

from terrazzo_cpu.passes.boxes import Box


class _Hull(NamedTuple):
    """The bytes from `start` up to `end`. It is empty if they are the greatest and the least i64."""

    start: Expr
    end: Expr

    def joined(self, other: _Hull) -> _Hull:
        return _Hull(self.start.minimum(other.start), self.end.maximum(other.end))

    def misses(self, other: _Hull) -> Expr:
        return (self.end <= other.start) | (other.end <= self.start)


def is_plain_access(op: Op) -> bool:
    if op.kind not in (ops.load, ops.store) or op.attrs.get("volatile"):
        return False
    return not op.operands[0].shape or Strided.of(op.operands[0]) is not None


def can_inspect(loop: Op) -> bool:
    """Whether all that it does to memory is by plain accesses, at places that do not depend on its loads."""
    (body,) = loop.regions
    accesses, own = [op for op in body.walk() if op.kind.reads or op.kind.writes], set(body.ops)
    places = [operand for op in accesses for operand in (op.operands[0], op.operands[-1])]
    sources = reachable(places, lambda value: used_values(value.op) if value.op in own and value.op else ())
    is_loaded = any(value.op in own and value.defined_by(ops.load) for value in sources)
    return not is_loaded and all(op in own and is_plain_access(op) for op in accesses)


def are_independent(copier: Copier, loop: Op, earlier_loads: Sequence[Op]) -> Expr:
    """Write the test. It also fails if the loop writes what was loaded before it."""
    b, (body,) = copier.b, loop.regions
    accesses = [op for op in body.ops if op.kind in (ops.load, ops.store)]
    stores, own = [op for op in accesses if op.kind is ops.store], len(loop.results)

    def trip(*args: Value) -> list[Value]:
        dry_run = _DryRun(b, copier.copies)
        results = dry_run.inline(body, args[: 1 + own])
        holds, *edges = (Expr(b, arg) for arg in args[1 + own :])
        past = dict(zip(accesses, map(_Hull, edges[::2], edges[1::2]), strict=True))
        for one, other in itertools.product(accesses, repeat=2):
            if one in stores or other in stores:
                holds &= dry_run.hulls[one].misses(past[other])
        edges = [edge for op in accesses for edge in past[op].joined(dry_run.hulls[op])]
        return [*results, *(each.value for each in (holds & dry_run.are_strided, *edges))]

    empty = b.const(i64.highest, i64), b.const(i64.lowest, i64)
    operands = [*copier.lookup(loop.operands), b.const(True, i1), *empty * len(accesses)]
    region = b.region([value.type for value in (operands[0], *operands[3:])], trip)
    holds, *edges = (Expr(b, result) for result in b.create(ops.for_, operands, [region])[own:])
    whole = dict(zip(accesses, map(_Hull, edges[::2], edges[1::2]), strict=True))
    for load in earlier_loads:
        hull, is_strided = _hull(b, copier.lookup(load.operands))
        for store in stores:
            holds &= is_strided & hull.misses(whole[store])
    return holds


class _DryRun(Copier):
    """Leaves out the accesses, so that all but the arithmetic for their hulls is dead."""

    def __init__(self, builder: Builder, copies: dict[Value, Value]) -> None:
        super().__init__(builder)
        self.copies = dict(copies)
        self.hulls: dict[Op, _Hull] = {}
        self.are_strided = Expr(builder, builder.const(True, i1))

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op.kind not in (ops.load, ops.store):
            return super().copy_op(op)
        self.hulls[op], is_strided = _hull(self.b, operands := self.lookup(op.operands))
        self.are_strided &= is_strided
        return operands[1:2] if op.kind is ops.load else ()


def _hull(b: Builder, operands: Sequence[Value]) -> tuple[_Hull, Expr]:
    """That of an access's live elements, and whether it can be trusted."""
    pointer, box = operands[0], Box.of(b, operands[-1])
    base, strides, guard = Strided.of(pointer) or (pointer, (), None)
    assert pointer.dtype.pointee is not None
    start, width = Expr(b, base).bitcast(i64), pointer.dtype.pointee.bytes
    end = start + width
    for stride, first, stop in zip(strides, box.starts, box.stops, strict=True):
        one, other = (index * stride * width for index in (first, stop - 1))
        start, end = start + one.minimum(other), end + one.maximum(other)
    hull = _Hull(box.empty.where(i64.highest, start), box.empty.where(i64.lowest, end))
    return hull, Expr(b, guard or b.const(True, i1))
