"""Move pure work that is the same in every iteration out of its loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from terrazzo.ir import Block, Builder, Function, Op, Value, ops
from terrazzo.passes.rewrite import Copier, copy_function


def hoist_invariants(function: Function, keeps_indices: Callable[[Block], bool] | None = None) -> Function:
    """Pure ops cannot trap, so it does no harm if the loop then runs no iteration.

    A loop for whose body `keeps_indices` is true keeps its tiles of integers and pointers.
    """
    return copy_function(function, lambda builder: _Hoister(builder, keeps_indices))


class _Hoister(Copier):
    def __init__(self, builder: Builder, keeps_indices: Callable[[Block], bool] | None) -> None:
        super().__init__(builder)
        self._keeps_indices = keeps_indices
        self._hoisted: set[Op] = set()

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op in self._hoisted:
            return self.lookup(op.results)
        if op.kind in ops.LOOPS:
            self._hoist_from(op)
        return super().copy_op(op)

    def _hoist_from(self, loop: Op) -> None:
        span, body = self.b.span, loop.regions[-1]
        varying, keeps_indices = set(body.args), self._keeps_indices and self._keeps_indices(body)
        for op in body.ops:
            is_kept = keeps_indices and any(x.shape and not x.dtype.is_float for x in op.results)
            stays = op.regions or op.kind.reads or op.kind.writes or is_kept
            if stays or not varying.isdisjoint(op.operands):
                varying.update(op.results)
            else:
                self.b.span = op.span or span
                self.copies.update(zip(op.results, super().copy_op(op), strict=True))
                self._hoisted.add(op)
        self.b.span = span
