"""Which of a kernel's arguments a pointer may derive from. Two arguments may overlap: see `footprints`."""

from __future__ import annotations

from collections.abc import Iterator

from terrazzo.ir import Function, Op, Value, ops

Roots = frozenset[Value]


class Origins:
    def __init__(self, function: Function) -> None:
        self._parameters, self._arguments = function.body.args, set(function.body.args)
        #: For a result of a branch or a value that a loop carries, all that it may be.
        self._joined: dict[Value, list[Value]] = {}
        self._known: dict[Value, Roots] = {}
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

    def roots(self, pointer: Value) -> Roots:
        """What `pointer` may derive from: arguments, and pointers that were loaded or made from integers."""
        if pointer not in self._known:
            self._known[pointer] = frozenset(self._trace(pointer))
        return self._known[pointer]

    def of(self, pointer: Value) -> Roots | None:
        """The `roots` of `pointer`, or None unless all are arguments."""
        roots = self.roots(pointer)
        return roots if roots <= self._arguments else None

    def unwritten_by(self, loop: Op) -> Roots:
        """The arguments through which `loop` reads only what a test has shown that it does not write."""
        return frozenset(self._parameters[position] for position in loop.notes.get("unwritten", ()))

    def may_overlap(self, one: Value, other: Value) -> bool:
        first, second = self.of(one), self.of(other)
        return first is None or second is None or not first.isdisjoint(second)

    def _trace(self, pointer: Value) -> Iterator[Value]:
        seen, pending = {pointer}, [pointer]
        while pending:
            value = pending.pop()
            sources = self._joined.get(value, [])
            if not sources and value.op is not None and not value.op.kind.reads:
                sources = [operand for operand in value.op.operands if operand.dtype.is_pointer]
            if not sources:
                yield value
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
