"""Cluster barriers and `all_gather`s in a program that has its layouts. All blocks must reach each."""

from __future__ import annotations

from collections import defaultdict

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.aliasing import joined_values
from terrazzo.codegen.simt.clusters.ops import (
    all_gather,
    block_rank,
    cluster_barrier,
    is_cluster_barrier,
    lent,
)
from terrazzo.codegen.simt.clusters.plan import conditions
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.layouts.swizzle import row_major
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Value, ops
from terrazzo.ir.nodes import all_blocks, reachable

#: An exchange takes the dearer barrier, if that frees more than this.
_MOST_LENT_BYTES = 4096


def lower_exchanges(program: Program) -> None:
    """Each barrier so far is the whole program's, and so becomes the cluster's.

    For an `all_gather`, each block shares its tiles, and after a barrier reads the others' buffers. The next
    barrier that orders all accesses frees those, and one is added if none follows in the same region.
    """
    for block in all_blocks(program.function.body) if program.cluster_size > 1 else ():
        _lower(Editor(program, None), block)


def _lower(e: Editor, block: Block) -> None:
    buffers: list[Value] = []

    def meet() -> None:
        e.ops.append(cluster_barrier(e.span))
        if buffers:
            e.add(lent, buffers)
        buffers.clear()

    last = next((op for op in reversed(block.ops) if op.kind in (ops.barrier, all_gather)), None)
    for op in block.ops:
        e.span = op.span
        if op.kind is all_gather:
            layouts = (row_major(x.type.size, x.dtype.bytes, e.program.hardware) for x in op.operands)
            shared = [
                e.buffer(simt.share, [x], layout) for x, layout in zip(op.operands, layouts, strict=True)
            ]
            if sum(x.type.bytes for x in buffers) > _MOST_LENT_BYTES:
                meet()
            else:
                e.ops.append(cluster_barrier(e.span, orders="shared"))
            e.ops.append(op.replaced(operands=tuple(shared)))
            buffers += shared
        elif op.kind is not ops.barrier:
            e.ops.append(op)
        if op.kind is ops.barrier or op is last:
            meet()
    block.ops = e.ops


def varying_by_block(body: Block) -> set[Value | Op]:
    """The values that may differ from block to block, and the ops that some blocks may run and others not."""
    affected: dict[Value | Op, list[Value | Op]] = defaultdict(list)
    for op in body.walk():
        affected[op] += op.results
        if op.kind in ops.CONTROL:
            for region in op.regions:
                for condition in conditions(op):
                    affected[condition] += [*region.args, *region.ops, *op.results]
            for value, sources in joined_values(op).items():
                for source in sources:
                    affected[source].append(value)
        elif op.kind is not all_gather:
            for operand in op.operands:
                affected[operand] += op.results
        affected[op] += [inner for region in op.regions for inner in region.ops]
    return reachable([op.result for op in body.walk() if op.kind is block_rank], affected.__getitem__)


def keeps_step(program: Program) -> bool:
    """Whether all blocks reach the same cluster barriers. A pass may have made versions of a loop."""
    varying = varying_by_block(program.function.body)
    return not any(is_cluster_barrier(op) and op in varying for op in program.function.body.walk())
