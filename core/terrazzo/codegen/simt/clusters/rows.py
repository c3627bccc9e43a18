"""How many blocks a program needs, to hold its long rows in registers while it reduces them."""

from __future__ import annotations

from terrazzo.codegen.simt.passes.padding import padded_size
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import ops
from terrazzo.passes import may_wait

#: A row, its addresses and masks, and what is computed from it take about this many times its own registers.
_COPIES = 4


def blocks_for_rows(program: Program, most: int) -> int:
    """The fewest blocks, up to `most`, whose threads have room for the largest tile that is reduced.

    A kernel with a dot spends its registers otherwise. One that waits for other programs may need them all
    to run at once, which takes fewer blocks than clusters would.
    """
    hardware, found = program.hardware, list(program.function.body.walk())
    if any(op.kind is ops.dot or may_wait(op) for op in found):
        return 1
    reduced = (op.operands[0].type for op in found if op.kind is ops.reduce)
    words = max((tile.size * -(-tile.dtype.bytes // 4) for tile in reduced), default=1)
    room = hardware.threads * padded_size(hardware.registers) // _COPIES
    return min(padded_size(-(-words // room)), most)
