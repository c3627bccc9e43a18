"""Which of a kernel's arguments a pointer may derive from. Two arguments may overlap: see `footprints`."""

from __future__ import annotations

from terrazzo.ir import Function, Op, Value, ops
from terrazzo.ir.nodes import reachable

Roots = frozenset[Value]


def joined_values(op: Op) -> dict[Value, list[Value]]:
    """For each result of a branch, or value that a loop carries, all that it may be."""
    joined = {}
    for k, result in enumerate(op.results, -len(op.results)):
        if op.kind is ops.if_:
            joined[result] = [region.results[k] for region in op.regions]
        else:
            for carrier in (result, *(region.args[k] for region in op.regions)):
                joined[carrier] = [op.operands[k], op.regions[-1].results[k]]
    return joined


class Origins:
    def __init__(self, function: Function) -> None:
        self._arguments = set(function.body.args)
        self._joined: dict[Value, list[Value]] = {}
        self._known: dict[Value, Roots] = {}
        for op in function.body.walk():
            if op.kind in ops.CONTROL:
                self.record(op)

    def record(self, op: Op) -> None:
        """Learn what a loop or a branch carries."""
        self._joined |= joined_values(op)

    def roots(self, pointer: Value) -> Roots:
        """What `pointer` may derive from: arguments, and pointers that were loaded or made from integers."""
        if pointer not in self._known:
            self._known[pointer] = frozenset(
                x for x in reachable([pointer], self._sources) if not self._sources(x)
            )
        return self._known[pointer]

    def of(self, pointer: Value) -> Roots | None:
        """The `roots` of `pointer`, or None unless all are arguments."""
        roots = self.roots(pointer)
        return roots if roots <= self._arguments else None

    def may_overlap(self, one: Value, other: Value) -> bool:
        first, second = self.of(one), self.of(other)
        return first is None or second is None or not first.isdisjoint(second)

    def _sources(self, value: Value) -> list[Value]:
        if value in self._joined or value.op is None or value.op.kind.reads:
            return self._joined.get(value, [])
        return [operand for operand in value.op.operands if operand.dtype.is_pointer]
