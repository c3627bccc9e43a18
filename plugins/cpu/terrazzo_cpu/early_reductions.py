"""A tile that a loop only accumulates, and that is then reduced, is reduced in each trip instead.

On a GPU the tile stays in registers and a reduction is dear. A CPU has the tile in memory, and reduces fast.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.ir import Builder, Function, Op, Value, ops
from terrazzo.passes import Copier, copy_function, find_users, single_combiner

#: Folding the lanes of a shorter row costs more than adding it to a tile.
_SHORTEST_ROW = 128


class _Accumulation(NamedTuple):
    step: Op
    #: What each trip adds.
    term: Value
    reduction: Op


def reduce_early(function: Function) -> Function:
    users = find_users(function.body)
    loops = {op: _accumulations(op, users) for op in function.body.walk() if op.kind is ops.for_}
    return copy_function(function, lambda b: _Reducer(b, loops)) if any(loops.values()) else function


def _accumulations(loop: Op, users: dict[Value, list[Op | None]]) -> dict[int, _Accumulation]:
    found, (body,) = {}, loop.regions
    for position, (result, arg, yielded) in enumerate(
        zip(loop.results, body.args[1:], body.results, strict=True)
    ):
        step, (reduction, *others) = yielded.op, users[result] or [None]
        if others or reduction is None or reduction.kind is not ops.reduce or len(reduction.operands) > 1:
            continue
        combiner, axis = single_combiner(reduction), reduction.attrs["axis"]
        if not (combiner and step) or users[arg] != [step] or users[yielded] != [None]:
            continue
        alike = step.kind is combiner.kind and step.attrs == combiner.attrs
        narrow = result.dtype.is_float and result.dtype.bits < 32
        if alike and not narrow and (axis < len(result.shape) - 1 or result.shape[axis] >= _SHORTEST_ROW):
            found[position] = _Accumulation(step, step.operands[step.operands[0] is arg], reduction)
    return found


class _Reducer(Copier):
    def __init__(self, builder: Builder, loops: dict[Op, dict[int, _Accumulation]]) -> None:
        super().__init__(builder)
        self._loops = loops
        accumulations = [each for found in loops.values() for each in found.values()]
        self._steps = {each.step: each for each in accumulations}
        self._done = {each.reduction for each in accumulations}

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op in self._done:
            return self.lookup(op.operands)
        if each := self._steps.get(op):
            (total,) = (value for value in op.operands if value is not each.term)
            return self.b.create(op.kind, [*self.lookup([total]), self._reduced(each.term, each)], **op.attrs)
        if not (found := self._loops.get(op)):
            return super().copy_op(op)
        bounds, initial = self.lookup(op.operands[:3]), op.operands[3:]
        carried = [
            self._reduced(x, found[k]) if k in found else self.lookup([x])[0] for k, x in enumerate(initial)
        ]
        types = [value.type for value in (bounds[0], *carried)]
        body = self.b.region(types, lambda *args: self.inline(op.regions[0], args))
        return self.b.create(op.kind, [*bounds, *carried], [body], **op.attrs)

    def _reduced(self, tile: Value, accumulation: _Accumulation) -> Value:
        reduction = accumulation.reduction
        region = self.copy_region(reduction.regions[0])
        return self.b.create(ops.reduce, self.lookup([tile]), [region], **reduction.attrs)[0]
