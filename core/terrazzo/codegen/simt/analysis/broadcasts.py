"""Which tiles are broadcast, and so are held by many threads at once."""

from __future__ import annotations

from collections import defaultdict

from terrazzo.codegen.simt.layouts.views import view_of
from terrazzo.ir import Function, Shape, Value, ops
from terrazzo.ir.nodes import reachable


def wanted_in_copies(function: Function) -> set[Value]:
    """The reduced tiles that are spread over larger ones again, and those that meet them in some op."""
    related: dict[Value, list[Value]] = {}
    broadcast: list[Value] = []

    def relate(first: Value, *others: Value) -> None:
        related.setdefault(first, []).extend(others)
        for other in others:
            related.setdefault(other, []).append(first)

    for op in function.body.walk():
        reduced = [value for value in op.operands if value in related]
        if op.kind is ops.reduce:
            relate(*op.results)
        elif op.kind is ops.broadcast:
            broadcast += reduced
        elif op.kind in ops.CONTROL:
            for k, result in enumerate(op.results, -len(op.results)):
                yielded = [region.results[k] for region in op.regions[op.kind is ops.while_ :]]
                looped = [op.operands[k], *(x.args[k] for x in op.regions)] if op.kind in ops.LOOPS else []
                if result.shape:
                    relate(result, *(x for x in (*yielded, *looped) if not x.defined_by(ops.broadcast)))
        elif reduced and op.results:
            relate(*op.results, *reduced)
    return set(reachable(broadcast, related.__getitem__))


def broadcast_vectors(function: Function) -> dict[Shape, list[int]]:
    """By the shape of its result, the index bits along which each broadcast of a tile of floats varies."""
    masks: dict[Shape, list[int]] = defaultdict(list)
    for op in function.body.walk():
        if op.kind is ops.broadcast and op.operands[0].shape and op.result.dtype.is_float:
            masks[op.result.shape].append(sum(1 << k for k, bit in enumerate(view_of(op).matrix) if bit))
    return masks
