"""Move pure work that is the same in every iteration out of its loop."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.ir import Builder, Function, Op, Value, ops
from terrazzo.passes.rewrite import Copier, copy_function


def hoist_invariants(function: Function) -> Function:
    """Pure ops cannot trap, so it does no harm if the loop then runs no iteration."""
    return copy_function(function, _Hoister)


class _Hoister(Copier):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._hoisted: set[Op] = set()

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op in self._hoisted:
            return self.lookup(op.results)
        if op.kind in (ops.for_, ops.while_):
            self._hoist_from(op)
        return super().copy_op(op)

    def _hoist_from(self, loop: Op) -> None:
        span, body = self.b.span, loop.regions[-1]
        varying = set(body.args)
        for op in body.ops:
            if op.regions or op.kind.reads or op.kind.writes or not varying.isdisjoint(op.operands):
                varying.update(op.results)
            else:
                self.b.span = op.span or span
                self.copies.update(zip(op.results, super().copy_op(op), strict=True))
                self._hoisted.add(op)
        self.b.span = span
