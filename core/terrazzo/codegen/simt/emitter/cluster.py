"""What the blocks of a cluster do together."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.llvm import constant
from terrazzo.codegen.simt.clusters.ops import all_gather, block_rank, is_cluster_barrier, lent
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.ir import Op, OpKind, Value, ops
from terrazzo.ir.types import i32


def _gathered(context: Context, buffer: Value, result: Value) -> Tile:
    """The upper bits of an index in the result are a block's rank, and the rest an index in its buffer."""
    w, start, size, dtype = context.w, Buffer.of(context, buffer).start, buffer.type.size, buffer.dtype
    tile, first = Tile(), context.of_thread(context.layout(result).threads)
    for k in context.offsets(result):
        index = w.op(ops.or_, first, k)
        rank = w.instruction("lshr", index, constant(gf2.log2(size), i32))
        address = w.shared_address(w.op(ops.mul, w.op(ops.and_, index, size - 1), dtype.bytes), start)
        (tile[k],) = w.unpack(w.load_from_block(rank, address, dtype.bytes), dtype)
    return tile


def _all_gather(context: Context, op: Op) -> Sequence[Tile]:
    return [_gathered(context, *pair) for pair in zip(op.operands, op.results, strict=True)]


def _barrier(context: Context, op: Op) -> None:
    if is_cluster_barrier(op):
        context.w.cluster_barrier(op.notes["cluster"])
    else:
        context.w.barrier()


EMITTERS: dict[OpKind, Emitter] = {
    all_gather: _all_gather,
    block_rank: lambda context, op: [{0: context.w.block_rank()}],
    lent: lambda context, op: None,
    ops.barrier: _barrier,
}
