"""Work out the bounds of each store's mask early, so that the products before it can stop there too.

A tile made for a GPU has 16 to 256 rows, of which a step of decoding may want one. The store's mask says so,
but only after the loop that multiplies. `schedule.extents` carries its bounds back from there.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from terrazzo import passes
from terrazzo.ir import Block, Builder, Function, Op, Value, ops, unbroadcast
from terrazzo.ir.nodes import reachable
from terrazzo.ir.types import i32
from terrazzo.passes import (
    Copier,
    MaskBounds,
    copy_function,
    index_along,
    reduce_all,
    single_combiner,
)

from terrazzo_cpu.own_ops import WRITES

_DEEPEST_TERM = 4


def bound_early(function: Function) -> Function:
    if not any(op.kind is ops.dot for op in function.body.walk()):
        return function
    if not all(MaskBounds.of(mask).complete for mask in _masks(function)):
        function = passes.rewrite(function, dict.fromkeys(WRITES, _add_bounds))
    bounds = [bound for mask in _masks(function) for bound in MaskBounds.of(mask).bounds]
    scalars = [scalar for bound in bounds for scalar in (bound.stop, bound.guard) if scalar]
    needed = reachable(scalars, lambda value: value.op.operands if value.op and _can_move(value.op) else ())
    early = [op for op in function.body.walk() if _can_move(op) and not needed.isdisjoint(op.results)]
    return copy_function(function, lambda b: _EagerCopier(b, early)) if early else function


def _masks(function: Function) -> list[Value]:
    return [op.operands[2] for op in function.body.walk() if op.kind in WRITES and op.operands[2].shape[1:]]


def _add_bounds(b: Builder, write: Op) -> Sequence[Value]:
    """A mask of rows that is no interval, such as `tokens < n` for loaded tokens, has a last true one."""
    pointer, value, mask = write.operands
    terms = defaultdict(list)
    for axis, term in _one_dimensional_terms(mask) if mask.shape[1:] else ():
        terms[axis].append(b.reshape(term, (mask.shape[axis],)))
    for axis, rows in terms.items():
        live, size = functools.reduce(functools.partial(b.emit, ops.and_), rows), mask.shape[axis]
        ends = b.emit(ops.select, live, (index_along(b, 0, (size,)) + 1).value, b.const(0, i32, (size,)))
        interval = b.emit(ops.interval, b.const(0, i32), reduce_all(b, ops.maximum, ends), size=size)
        mask = b.emit(ops.and_, b.spread(interval, axis, mask.shape), mask)
    return b.create(write.kind, [pointer, value, mask], **write.attrs)


def _one_dimensional_terms(mask: Value, depth: int = _DEEPEST_TERM) -> Iterator[tuple[int, Value]]:
    """The terms of a conjunction that vary along one axis and are not made of intervals, with that axis."""
    term = unbroadcast(mask)
    axes = [axis for axis, size in enumerate(term.shape) if size > 1]
    if len(axes) == 1 and not MaskBounds.of(term).complete:
        yield axes[0], term
    elif depth and (conjunction := term.defined_by(ops.and_)):
        for operand in conjunction.operands:
            yield from _one_dimensional_terms(operand, depth - 1)


def _can_move(op: Op) -> bool:
    closed = not op.regions or (op.kind is ops.reduce and single_combiner(op) is not None)
    return closed and not (op.kind.reads or op.kind.writes)


class _EagerCopier(Copier):
    """Copies each of the `early` ops as soon as its operands are there."""

    def __init__(self, builder: Builder, early: list[Op]) -> None:
        super().__init__(builder)
        self._lacking = {op: len(op.operands) for op in early}
        self._ready = [op for op in early if not op.operands]
        self._waiting: dict[Value, list[Op]] = defaultdict(list)
        for op in early:
            for operand in op.operands:
                self._waiting[operand].append(op)

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        self._define(block.args, args)
        return super().inline(block, args)

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op not in self._lacking:
            self._define(op.results, super().copy_op(op))
        return self.lookup(op.results)

    def _define(self, values: Sequence[Value], copies: Sequence[Value]) -> None:
        ready, self._ready, span = self._ready, [], self.b.span
        ready += self._release(values, copies)
        for op in ready:
            self.b.span = op.span or span
            ready += self._release(op.results, super().copy_op(op))
        self.b.span = span

    def _release(self, values: Sequence[Value], copies: Sequence[Value]) -> Iterator[Op]:
        self.copies.update(zip(values, copies, strict=True))
        for op in (op for value in values for op in self._waiting.pop(value, ())):
            self._lacking[op] -= 1
            if not self._lacking[op]:
                yield op
