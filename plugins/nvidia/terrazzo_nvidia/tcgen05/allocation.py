"""Giving each region its columns of tensor memory, by when it is live."""

from __future__ import annotations

import itertools

from terrazzo.codegen.simt.passes.allocation import Demand, live_ranges, overlap, packed
from terrazzo.codegen.simt.program import Program
from terrazzo.errors import OutOfResources
from terrazzo.ir import Op, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.plugin import Retry

from terrazzo_nvidia.chips import TENSOR_COLUMNS
from terrazzo_nvidia.tcgen05 import ops as tcgen05
from terrazzo_nvidia.tcgen05.layouts import QUARTER_BITS, is_in_tensor_memory, tensor_layout
from terrazzo_nvidia.tcgen05.residency import CROWDED

_LEAST_COLUMNS = 32


def allocate_columns(program: Program) -> None:
    body = program.function.body
    if not any(op.kind is tcgen05.alloc for op in body.ops):
        return
    starts, total = packed(live_ranges(body, _demand, _regions))
    if total > TENSOR_COLUMNS:
        if CROWDED in program.function.attrs:
            advice = "Use smaller blocks, so that the accumulators have fewer columns."
            raise OutOfResources(total, TENSOR_COLUMNS, "tensor memory", advice)
        raise Retry(total, TENSOR_COLUMNS, "tensor memory", "layouts", {CROWDED: True})
    total = max(1 << (total - 1).bit_length(), _LEAST_COLUMNS)
    # With more than four warps, two reach each lane, and one may still be loading the columns' last tile.
    lent = _lent(starts) if program.hardware.warp_bits > QUARTER_BITS else set()
    stored = {op.operands[0].op for op in body.walk() if op.kind is tcgen05.store}
    for block in all_blocks(body):
        original, block.ops = block.ops, []
        for op in original:
            if op in lent and op in stored:
                block.ops.append(Op(ops.barrier, (), {}, (), op.span))
            if op.kind in (tcgen05.alloc, tcgen05.free):
                op = op.replaced(attrs={"columns": total})
            block.ops.append(op.noted(column=starts[op]) if op in starts else op)
    program.set_attrs(tensor_columns=total)


def _columns(region: Op) -> int:
    return tensor_layout(region.result).columns


def _demand(op: Op) -> Demand | None:
    return Demand(_columns(op), min(_columns(op), _LEAST_COLUMNS)) if op.kind is tcgen05.region else None


def _regions(op: Op) -> list[Op]:
    return [value.op for value in op.operands if value.op and is_in_tensor_memory(value)]


def _lent(starts: dict[Op, int]) -> set[Op]:
    """The regions that have some of another's columns."""
    pairs = itertools.permutations(starts, 2)
    return {x for x, y in pairs if overlap(starts[x], _columns(x), starts[y], _columns(y))}
