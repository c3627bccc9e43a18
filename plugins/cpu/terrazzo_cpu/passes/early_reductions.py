"""A tile that a loop only accumulates, and that is then reduced, is reduced in each trip instead.

On a GPU the tile stays in registers and a reduction is dear. A CPU has the tile in memory, and reduces fast.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.ir import Builder, Function, Op, Value, constant_of, ops
from terrazzo.passes import Copier, copy_function, find_users, identity_of, single_combiner

#: Folding the lanes of a shorter row costs more than adding it to a tile.
_SHORTEST_ROW = 128


class _Accumulation(NamedTuple):
    step: Op
    #: What each trip adds.
    term: Value
    reduction: Op
    #: The `where(mask, total + term, total)` that the trip yields, if it has one.
    choice: Op | None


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
        if not (combiner and step) or users[yielded] != [None]:
            continue
        choice = step if step.kind is ops.select and step.operands[2] is arg else None
        if choice and identity_of(combiner) is not None and users[choice.operands[1]] == [choice]:
            step = choice.operands[1].op
        if step is None or users[arg] != [step, *filter(None, [choice])]:
            continue
        alike = step.kind is combiner.kind and step.attrs == combiner.attrs
        narrow = result.dtype.is_float and result.dtype.bits < 32
        if alike and not narrow and (axis < len(result.shape) - 1 or result.shape[axis] >= _SHORTEST_ROW):
            found[position] = _Accumulation(step, step.operands[step.operands[0] is arg], reduction, choice)
    return found


class _Reducer(Copier):
    def __init__(self, builder: Builder, loops: dict[Op, dict[int, _Accumulation]]) -> None:
        super().__init__(builder)
        self._loops = loops
        accumulations = [each for found in loops.values() for each in found.values()]
        self._steps = {each.choice or each.step: each for each in accumulations}
        self._done = {op for each in accumulations for op in (each.reduction, each.choice and each.step)}

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op in self._done:
            return self.lookup(op.operands[:1])
        if each := self._steps.get(op):
            return self._add_reduced(each)
        if not (found := self._loops.get(op)):
            return super().copy_op(op)
        bounds, initial = self.lookup(op.operands[:3]), self.lookup(op.operands[3:])
        carried = [self._reduced(x, found[k]) if k in found else x for k, x in enumerate(initial)]
        types = [value.type for value in (bounds[0], *carried)]
        body = self.b.region(types, lambda *args: self.inline(op.regions[0], args))
        return self.b.create(op.kind, [*bounds, *carried], [body], **op.attrs)

    def _add_reduced(self, accumulation: _Accumulation) -> Sequence[Value]:
        b, step, choice = self.b, accumulation.step, accumulation.choice
        (total,) = self.lookup(value for value in step.operands if value is not accumulation.term)
        (term,) = self.lookup([accumulation.term])
        if choice:
            (mask,), identity = self.lookup(choice.operands[:1]), identity_of(step)
            assert identity is not None
            term = b.emit(ops.select, mask, term, b.const(identity, term.dtype, term.shape))
        return b.create(step.kind, [total, self._reduced(term, accumulation)], **step.attrs)

    def _reduced(self, tile: Value, accumulation: _Accumulation) -> Value:
        reduction, number, kind = accumulation.reduction, constant_of(tile), accumulation.step.kind
        if number is not None and (kind in (ops.maximum, ops.minimum) or (kind is ops.add and number == 0)):
            return self.b.const(number, tile.dtype, reduction.result.shape)
        region = self.copy_region(reduction.regions[0])
        return self.b.create(ops.reduce, [tile], [region], **reduction.attrs)[0]
