"""For passes that compute a *shadow* beside a kernel's values, such as where each pointer came from."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Sequence

from terrazzo.ir import Block, Function, Op, Value, ops
from terrazzo.passes.combiners import flatten_combiners
from terrazzo.passes.decompose import decompose
from terrazzo.passes.decompositions import DECOMPOSITIONS
from terrazzo.passes.rewrite import Copier

#: Ops that only move elements about, and which of their operands the elements come from.
MOVES = dict.fromkeys([ops.broadcast, ops.reshape, ops.permute, ops.slice_, ops.concat], slice(None))
MOVES |= {ops.select: slice(1, None), ops.guarded: slice(1, None), ops.gather: slice(1)}


def without_scalar_regions(function: Function) -> Function:
    """Regions over scalars become ops on tiles, but for combiners with no control flow and no effects."""
    rules = {kind: DECOMPOSITIONS[kind] for kind in (ops.map_, ops.hint)}
    return decompose(flatten_combiners(function), rules)


class ShadowingCopier(Copier, abc.ABC):
    """Carries shadows through loops and branches, after the values themselves."""

    @abc.abstractmethod
    def shadows_of(self, values: Sequence[Value]) -> list[Value]:
        """The shadows of values of the old function. How many there are depends only on the types."""

    @abc.abstractmethod
    def receive_shadows(self, values: Sequence[Value], shadows: Iterable[Value]) -> None:
        """Record shadows that come in the order of `shadows_of`."""

    def with_shadows(self, values: Sequence[Value]) -> list[Value]:
        return [*self.lookup(values), *self.shadows_of(values)]

    def without_shadows(self, values: Sequence[Value], copies: Sequence[Value]) -> Sequence[Value]:
        """The inverse of `with_shadows`, for a region's arguments or an op's results."""
        self.receive_shadows(values, copies[len(values) :])
        return copies[: len(values)]

    def on_shadows(self, op: Op, which: slice, shadow: Callable[[Value], Value]) -> Value:
        """`op` again, with these of its operands replaced by their shadows."""
        operands = self.lookup(op.operands)
        operands[which] = map(shadow, op.operands[which])
        return self.b.emit(op.kind, *operands, **op.attrs)

    def copy_control(self, op: Op) -> Sequence[Value]:
        count = 0 if op.kind is ops.if_ else len(op.results)
        fixed = len(op.operands) - count
        carried = self.with_shadows(op.operands[fixed:])

        def copy(region: Block) -> Block:
            index = len(region.args) - count

            def fill(*args: Value) -> Sequence[Value]:
                own = self.without_shadows(region.args[index:], args[index:])
                results = self.inline(region, [*args[:index], *own])
                is_condition = op.kind is ops.while_ and region is op.regions[0]
                return results if is_condition else self.with_shadows(region.results)

            return self.b.region([value.type for value in (*region.args[:index], *carried)], fill)

        operands = [*self.lookup(op.operands[:fixed]), *carried]
        results = self.b.create(op.kind, operands, list(map(copy, op.regions)), **op.attrs)
        return self.without_shadows(op.results, results)
