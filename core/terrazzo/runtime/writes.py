"""Which of a kernel's arguments it may write through."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from terrazzo.ir import Function, Op, Value, ops

_STORES = (ops.store, ops.atomic_rmw, ops.atomic_cas)
_HARMLESS = (ops.print_, ops.assert_, ops.assume)


def written_parameters(function: Function, suspect_foreign_code: bool = False) -> list[int]:
    """The positions of the pointers from which the address of a store or an atomic can be computed.

    With `suspect_foreign_code`, also those that reach impure assembly, external functions or a plugin's ops.
    """
    sources: dict[Value, list[Value]] = defaultdict(list)
    pending = []
    for op in function.body.walk():
        if op.kind in _STORES:
            pending.append(op.operands[0])
        elif (
            suspect_foreign_code and op.kind.writes and op.kind not in _HARMLESS and not op.attrs.get("pure")
        ):
            pending += op.operands
        for value, source in _flows(op):
            sources[value].append(source)
    reached = set()
    while pending:
        value = pending.pop()
        if value not in reached:
            reached.add(value)
            pending += sources[value]
    return [
        i
        for i, argument in enumerate(function.body.args)
        if argument in reached and argument.dtype.is_pointer
    ]


def _flows(op: Op) -> Iterable[tuple[Value, Value]]:
    """Pairs of a value that `op` defines and one that it may take its address from."""
    if op.kind is ops.if_:
        return [pair for region in op.regions for pair in zip(op.results, region.results, strict=True)]
    if op.kind is ops.for_ or op.kind is ops.while_:
        count = len(op.results)
        holders = [op.results, *[region.args[len(region.args) - count :] for region in op.regions]]
        givers = [op.operands[len(op.operands) - count :], op.regions[-1].results]
        return [pair for held in holders for given in givers for pair in zip(held, given, strict=True)]
    if op.kind.reads:  # an address read from memory is not an argument's, as far as can be told
        return []
    if op.kind is ops.addptr or op.kind is ops.strided:
        return [(op.result, op.operands[0])]
    operands = op.operands[1:] if op.kind is ops.select else op.operands
    return [(result, operand) for result in op.results for operand in operands]
