"""Remove the loops and branches that only stand between tiles which could share a loop nest.

A loop over the blocks of a row often has one trip, and a branch may only choose between two short formulas.
"""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.ir import Block, Function, Op, Value, constant_of, ops
from terrazzo.passes import Copier, copy_function

_CHEAP = (ops.const, ops.broadcast, ops.add, ops.sub, ops.mul, ops.div, ops.minimum, ops.maximum, ops.select)
_MOST_SPECULATED_OPS = 16


def straighten(function: Function) -> Function:
    if any(_runs_once(op, op.operands) or _is_choice(op) for op in function.body.walk()):
        return copy_function(function, _Straightener)
    return function


def _runs_once(op: Op, operands: Sequence[Value]) -> bool:
    bounds = [constant_of(bound) for bound in operands[:3]] if op.kind is ops.for_ else [None]
    start, stop, step = (0, 0, 0) if None in bounds else (int(bound or 0) for bound in bounds)
    return start < stop <= start + step


def _is_choice(op: Op) -> bool:
    """Integers are left alone, since they may be offsets that `carry_offsets` can follow through a branch."""
    if op.kind is not ops.if_ or not any(result.shape for result in op.results):
        return False
    return all(result.dtype.is_float for result in op.results) and all(map(_is_cheap, op.regions))


def _is_cheap(region: Block) -> bool:
    return len(region.ops) <= _MOST_SPECULATED_OPS and all(op.kind in _CHEAP for op in region.ops)


class _Straightener(Copier):
    def copy_op(self, op: Op) -> Sequence[Value]:
        b, operands = self.b, self.lookup(op.operands)
        if _runs_once(op, operands):
            return self.inline(op.regions[0], [operands[0], *operands[3:]])
        if op.kind is ops.if_ and (known := constant_of(operands[0])) is not None:
            return self.inline(op.regions[not known], ())
        if not _is_choice(op):
            return super().copy_op(op)
        choices = zip(*(self.inline(region, ()) for region in op.regions), strict=True)
        return [b.emit(ops.select, b.broadcast(operands[0], one.shape), one, other) for one, other in choices]
