"""Which of a kernel's arguments a pointer may derive from. Different arguments are taken not to overlap."""

from __future__ import annotations

from collections import defaultdict

from terrazzo.ir import Function, Op, Value, ops


class Origins:
    def __init__(self, function: Function) -> None:
        self._arguments = set(function.body.args)
        #: For a result of a branch or a value that a loop carries, all that it may be.
        self._joined: dict[Value, list[Value]] = defaultdict(list)
        self._known: dict[Value, frozenset[Value] | None] = {}
        for op in function.body.walk():
            if op.kind in (ops.for_, ops.while_, ops.if_):
                self.record(op)

    def record(self, op: Op) -> None:
        """Learn what a loop or a branch carries."""
        for k, result in enumerate(op.results, -len(op.results)):
            if op.kind is ops.if_:
                self._joined[result] = [region.results[k] for region in op.regions]
            else:
                for carrier in (result, *(region.args[k] for region in op.regions)):
                    self._joined[carrier] = [op.operands[k], op.regions[-1].results[k]]

    def of(self, pointer: Value) -> frozenset[Value] | None:
        """None if it may have been loaded, or made from an integer."""
        if pointer not in self._known:
            self._known[pointer] = self._trace(pointer)
        return self._known[pointer]

    def may_overlap(self, one: Value, other: Value) -> bool:
        first, second = self.of(one), self.of(other)
        return first is None or second is None or not first.isdisjoint(second)

    def _trace(self, pointer: Value) -> frozenset[Value] | None:
        seen, pending = {pointer}, [pointer]
        while pending:
            value = pending.pop()
            if value in self._arguments:
                continue
            sources = self._joined.get(value)
            if sources is None and value.op is not None and not value.op.kind.reads:
                sources = [operand for operand in value.op.operands if operand.dtype.is_pointer]
            if not sources:
                return None
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
        return frozenset(seen & self._arguments)
