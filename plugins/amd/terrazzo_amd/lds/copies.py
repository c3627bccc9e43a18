"""Which loads are copied directly, and how many instructions a wait leaves in flight."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from terrazzo.codegen.simt import Program, SharedLayout
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.speculation import has_short_formula
from terrazzo.codegen.simt.layouts.views import renamed_from
from terrazzo.codegen.simt.passes.pipelining.thread_copy import ThreadCopy
from terrazzo.ir import Op
from terrazzo.ir.nodes import all_blocks

#: The largest number that `s_waitcnt` has room for.
_MOST_VMCNT = 63


@dataclass(frozen=True)
class DirectCopy(ThreadCopy):
    """Only for the factors of dots. Other tiles are better off in registers, of which CDNA has plenty."""

    #: Two stages are a double buffer: with one slot, no copy would run under a product.
    extra_slots = 1

    def accepts(self, program: Program, load: Op, shared: SharedLayout) -> bool:
        if not super().accepts(program, load, shared) or (program.is_frugal and program.num_stages <= 2):
            return False
        shares = (op for op in program.function.body.walk() if op.kind is simt.share)
        is_shared = any(renamed_from(share.operands[0])[0] is load.result for share in shares)
        return is_shared and all(program.layout(load.result).lanes) and has_short_formula(load)


def count_copies(program: Program) -> None:
    """Give each wait the note `vmcnt`: the chip has no groups, and counts instructions.

    Loads return in order. So a count that leaves some out, such as the loop's other loads, only waits longer.
    """
    for block in all_blocks(program.function.body):
        for position, op in enumerate(block.ops):
            if op.kind is simt.wait:
                # The trip before ends with the same groups, and so does the code before the loop.
                groups = list(_group_sizes(program, block.ops[position:] + block.ops[:position]))
                pending = sum(groups[(-1 - k) % len(groups)] for k in range(op.attrs["pending"]))
                block.ops[position] = op.noted(vmcnt=min(pending, _MOST_VMCNT))


def _group_sizes(program: Program, some: list[Op]) -> Iterator[int]:
    """The instructions that every wave issues for each group. A wave that holds copies of a tile has none."""
    size = 0
    for op in some:
        if op.kind is simt.commit:
            yield size
            size = 0
        elif op.kind is simt.copy and not (layout := program.layout(op.operands[0])).copy_mask:
            size += len(layout.offsets) >> len(op.notes["vector"])
