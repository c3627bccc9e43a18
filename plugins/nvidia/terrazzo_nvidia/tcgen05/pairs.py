"""Block pairs (`cta_group::2`): the two blocks of a cluster make each product together.

Each has half the rows, and loads only half of `b`. The first block starts the product, which reads the shared
memory and writes the tensor memory of both, and whose commit reaches the mbarriers of both.
"""

from __future__ import annotations

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.clusters.ops import cluster_barrier
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.passes.padding import padded
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Function, Op, ops
from terrazzo.ir.nodes import all_blocks

from terrazzo_nvidia.tcgen05 import ops as tcgen05
from terrazzo_nvidia.tcgen05.plan import MOST_COLUMNS, MOST_ROWS, uses_tcgen05

#: The attributes of a function whose products are paired, and of one that has tried that in vain.
PAIRED, UNPAIRED = "block_pairs", "no_block_pairs"
_LEAST_COLUMNS = 32


def can_pair(function: Function, hardware: Hardware) -> bool:
    """All of a kernel's products must have one `cta_group`."""
    dots = [op for op in function.body.walk() if op.kind is ops.dot]
    return bool(dots) and UNPAIRED not in function.attrs and all(_fits(dot, hardware) for dot in dots)


def _fits(dot: Op, hardware: Hardware) -> bool:
    rows, columns = dot.result.shape[-2:]
    has_shape = rows >= 2 * MOST_ROWS and _LEAST_COLUMNS <= columns <= MOST_COLUMNS
    return has_shape and all(x.shape == padded(x.shape) for x in dot.operands) and uses_tcgen05(dot, hardware)


def join_pairs(program: Program) -> None:
    """The blocks meet before they take columns, before they free them, and before each product.

    By then each has its factors in place, and has done with what the product overwrites.
    """
    body = program.function.body
    if not any(op.kind is tcgen05.mma and op.attrs["product"] == simt.paired_dot.name for op in body.walk()):
        return
    for block in all_blocks(body):
        original, block.ops = block.ops, []
        for op in original:
            if op.kind in (tcgen05.alloc, tcgen05.mma, tcgen05.free):
                block.ops.append(cluster_barrier(op.span, orders="shared"))
            block.ops.append(op)
    program.set_attrs(**{PAIRED: True})
