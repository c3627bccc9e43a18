"""How values pass through loops and branches."""

from __future__ import annotations

from collections.abc import Iterable

from terrazzo.ir import ops
from terrazzo.ir.nodes import Op, Value


def flows(op: Op) -> Iterable[tuple[Value, list[Value]]]:
    """The results and region arguments of a loop or a branch, each with the values that it may be."""
    yielding = op.regions if op.kind is ops.if_ else op.regions[-1:]
    for position in range(-len(op.results), 0):
        sources = [region.results[position] for region in yielding]
        yield op.results[position], sources
        if op.kind is not ops.if_:
            sources.append(op.operands[position])
            yield from ((region.args[position], sources) for region in op.regions)
