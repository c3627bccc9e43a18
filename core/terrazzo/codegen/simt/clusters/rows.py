"""The clusters that might hold a program's long rows in registers, where one block would spill them."""

from __future__ import annotations

from terrazzo.codegen.simt.ops import PRODUCTS
from terrazzo.codegen.simt.passes.padding import padded_size
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import ops
from terrazzo.passes import may_wait

#: A row that takes over half of the registers spills. One that takes under a 16th is not why a kernel does.
_MOST_SHARE, _LEAST_SHARE = 1 / 2, 1 / 16


def sizes_for_rows(program: Program, most: int) -> list[int]:
    """The sizes to try in turn, going by the largest tile that is reduced. Only the assembler can choose.

    A kernel with a dot spends its registers otherwise. One that waits for other programs may need them all
    to run at once, and a device holds fewer clusters than blocks.
    """
    hardware, found = program.hardware, list(program.function.body.walk())
    if any(op.kind in PRODUCTS or may_wait(op) for op in found):
        return [1]
    reduced = (op.operands[0].type for op in found if op.kind is ops.reduce)
    words = max((tile.size * -(-tile.dtype.bytes // 4) for tile in reduced), default=1)
    share = words / hardware.threads / padded_size(hardware.registers)
    sizes = [1 << k for k in range(most.bit_length())]
    fitting = [size for size in sizes if _LEAST_SHARE <= share / size <= _MOST_SHARE]
    return fitting or [1 if share < _LEAST_SHARE else most]
