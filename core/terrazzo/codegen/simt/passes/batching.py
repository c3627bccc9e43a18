"""Sharing the factors of dots together: each goes with the first `share` that follows its own making.

One barrier then serves them all, their products need not wait for each other's memory, and a tile's
registers are free meanwhile. A tile that takes many of them does not wait for a batch.
"""

from __future__ import annotations

from collections import defaultdict

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.layouts.views import RENAMINGS, renamed_from
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Value
from terrazzo.ir.nodes import all_blocks, reachable

_READS = RENAMINGS | {simt.fetch}
#: The part of a thread's registers that a tile may hold while it waits.
_WAITING_SHARE = 1 / 4


def batch_shares(program: Program) -> None:
    body = program.function.body
    factors = [value for op in body.walk() if op.kind in simt.PRODUCTS for value in op.operands[:2]]
    if program.is_frugal or not factors:
        return
    sources = reachable(factors, lambda x: x.op.operands if x.op and x.op.kind in _READS else ())
    shares = {share for value in sources if (share := value.defined_by(simt.share))}
    shares = {x for x in shares if not program.hardware.is_bulk_loaded(renamed_from(x.operands[0])[0])}
    for block in all_blocks(body):
        if (batched := _batched(program, block, shares)) != block.ops:
            block.ops = batched
            program.mark_lavish()


def _batched(program: Program, block: Block, shares: set[Op]) -> list[Op]:
    #: Each batch is its first `share`, and the ops that go in its place.
    batches: list[tuple[Op, list[Op]]] = []
    #: For each value, the number of the first batch after its op.
    following: dict[Value, int] = defaultdict(int)
    #: The ops that follow the making of a large tile at once.
    urgent: dict[Op | None, list[Op]] = defaultdict(list)
    for op in block.ops:
        following.update(dict.fromkeys(op.results, len(batches)))
        if op in shares:
            tile, path = renamed_from(op.operands[0])
            moved = [*(view for view in path if view in block.ops), op]
            if tile in following and _is_large(program, tile):
                urgent[tile.op] += moved
                continue
            if following[tile] == len(batches):
                batches.append((op, []))
            batches[following[tile]][1].extend(moved)
    placed = dict(batches)
    return [*dict.fromkeys(new for op in block.ops for new in (*placed.get(op, [op]), *urgent[op]))]


def _is_large(program: Program, tile: Value) -> bool:
    words = len(program.layout(tile).offsets) * tile.dtype.bytes / 4
    return words > program.hardware.registers * _WAITING_SHARE
