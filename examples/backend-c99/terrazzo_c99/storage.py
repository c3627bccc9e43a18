"""Which values get a variable. The others are written out as expressions, where they are used."""

from __future__ import annotations

from terrazzo.ir import Block, Op, Value, ops
from terrazzo.passes import find_users

#: These cost no more to work out than to read.
_VIEWS = {ops.iota, ops.broadcast, ops.reshape}
#: Compilers and Python both limit how deeply an expression nests.
_MAX_DEPTH = 16


def inlined_values(body: Block) -> set[Value]:
    """Constants, views, and the tiles that only one loop nearby wants, which is thereby fused with theirs."""
    everything = list(body.walk())
    blocks = [body, *(region for op in everything for region in op.regions)]
    users = find_users(body)
    # A reshape reads its source by position, and a loop must have all that it yields before it assigns any.
    stored = {op.operands[0] for op in everything if op.kind is ops.reshape}
    stored.update(value for block in blocks for value in block.results)

    inlined = {op.result for op in everything if op.kind is ops.const}
    inlined.update(op.result for op in everything if op.kind in _VIEWS and _is_free_tile(op, stored))
    for block in blocks:
        depths: dict[Value, int] = {}
        for op in block.ops:
            fused = []
            if op.kind.elementwise or op.kind in (ops.load, ops.store):
                fused = [
                    x for x in op.operands if users[x] == [op] and depths.get(x, _MAX_DEPTH) < _MAX_DEPTH
                ]
                inlined.update(fused)
            if (op.kind.elementwise or op.kind is ops.gather) and _is_free_tile(op, stored):
                depths[op.result] = 1 + max((depths[value] for value in fused), default=0)
    return inlined


def _is_free_tile(op: Op, stored: set[Value]) -> bool:
    return bool(op.result.shape) and op.result not in stored
