"""Layouts for rings, in which a wave's vectors are consecutive and the readers have no bank conflicts.

Take f16[128, 64], of which a wave copies eight rows at once. Rows 0, 2, 4, ... would start in one bank.
With the row's bits 2, 4 and 8 xored into the number of the vector in its row, 16 rows take all the banks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from terrazzo.codegen.simt import Hardware, Program, SharedLayout
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.swizzle import Transfer, conflicts, read_transfer, served_together
from terrazzo.codegen.simt.layouts.views import after_views, renamed_from, view_of
from terrazzo.ir import Op
from terrazzo.ir.nodes import all_blocks


def swizzle_rings(program: Program) -> None:
    """Lay out again each ring that copies fill, and with it its slots and their views."""
    body = program.function.body
    copies = {simt.owner(op.operands[1]): op for op in body.walk() if op.kind is simt.copy}
    if not copies:
        return
    fetches = defaultdict(list)
    for op in (op for op in body.walk() if op.kind is simt.fetch):
        fetches[simt.owner(op.operands[0])].append(op)
    layouts = {ring: _swizzled(program, copy, fetches[ring]) for ring, copy in copies.items()}
    for buffer in (value for op in body.walk() for value in op.results if simt.is_buffer(value)):
        if shared := layouts.get(simt.owner(buffer)):
            buffer.type = buffer.type.placed(after_views(shared, renamed_from(buffer)[1]))
    for block in all_blocks(body):
        block.ops = [op.noted(swizzled=True) if op.kind is simt.copy else op for op in block.ops]
    program.mark_lavish()


def _swizzled(program: Program, copy: Op, fetches: Sequence[Op]) -> SharedLayout:
    hardware, layout, unit = program.hardware, program.layout(copy.operands[0]), copy.operands[1].dtype.bytes
    order = list(dict.fromkeys([*copy.notes["vector"], *layout.lanes, *gf2.bits(layout.size - 1)]))
    vector = tuple(order[: gf2.log2(hardware.vector_bytes // unit)])
    shared = SharedLayout(gf2.invert(order), vector)
    reads = [_read(program, fetch, shared) for fetch in fetches]
    # A row of the banks is no longer than what a wave copies, so to flip these bits is to change lanes.
    flips = range(0, 4 * hardware.shared_banks // unit, 1 << len(vector))
    served = {bit for read in reads for bit in served_together(read, hardware)}
    for bit in (bit for bit in order if bit in served and shared.position(bit) >= flips.stop):
        choices = [_flipped(shared, bit, flip) for flip in flips]
        shared = min(choices, key=lambda choice: _turns(choice, reads, unit, hardware))
    return shared


def _read(program: Program, fetch: Op, shared: SharedLayout) -> Transfer:
    """How `fetch` would read a slot with this layout, by the index bits of the slot and not of a view."""
    path, unit = renamed_from(fetch.operands[0])[1], fetch.result.dtype.bytes
    vector, layout = after_views(shared, path).vector, program.layout(fetch.result)
    read = read_transfer(vector, layout, fetch.attrs["order"], unit, program.hardware)
    for view in reversed(path):
        read = read._replace(lanes=tuple(gf2.apply(view_of(view).matrix, bit) for bit in read.lanes))
    return read


def _flipped(shared: SharedLayout, bit: int, flip: int) -> SharedLayout:
    positions = tuple(x ^ flip if 1 << k == bit else x for k, x in enumerate(shared.positions))
    return SharedLayout(positions, shared.vector)


def _turns(shared: SharedLayout, reads: Sequence[Transfer], unit: int, hardware: Hardware) -> int:
    return sum(conflicts(shared, read, unit, hardware) for read in reads)
