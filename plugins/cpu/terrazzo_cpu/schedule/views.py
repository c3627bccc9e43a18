"""The tiles that need no nest of their own: index arithmetic, and views that only rearrange another tile."""

from __future__ import annotations

from terrazzo.ir import Function, Op, Value, ops
from terrazzo.ir.nodes import reachable
from terrazzo.passes import source_axes

from terrazzo_cpu.own_ops import transposed_words, unpaired
from terrazzo_cpu.products import TRANSPOSE_BLOCK
from terrazzo_cpu.schedule.lane_strides import run_stride

VIEWS = (ops.broadcast, ops.reshape, ops.permute, ops.slice_, ops.guarded, unpaired)
#: The longest chain of ops in one nest. It bounds the emitter's recursion, and the size of LLVM's blocks.
MAX_DEPTH = 100

_INDEX_SOURCES = (ops.iota, ops.interval, ops.strided)
#: Index arithmetic of more ops than this is worth computing once, like any other tile.
_MOST_OPS = 32
#: Unless it makes runs of addresses, for each of which it is done on scalars.
_MOST_OPS_IN_RUNS = 128


def find_recomputed(function: Function) -> set[Value]:
    """The tiles that are evaluated afresh wherever they are used."""
    short = _index_arithmetic(function, _MOST_OPS)
    accesses = (op for op in function.body.walk() if op.kind in (ops.load, ops.store))
    pointers = [pointer for op in accesses if (pointer := op.operands[0]).shape and pointer not in short]
    long = _index_arithmetic(function, _MOST_OPS_IN_RUNS) if pointers else short
    runs = [pointer for pointer in pointers if run_stride(pointer, long) is not None]
    return short | long.intersection(reachable(runs, lambda x: x.op.operands if x.op and x in long else ()))


def _index_arithmetic(function: Function, most_ops: int) -> set[Value]:
    """And views."""
    recomputed: set[Value] = set()
    index_sizes: dict[Value, int] = {}  # the ops of each of those that reads no buffer
    for op in function.body.walk():
        if len(op.results) != 1 or not op.result.shape:
            continue
        tiles = [operand for operand in op.operands if operand.shape]
        size = sum(index_sizes.get(tile, most_ops + 1) for tile in tiles)
        is_index = size <= most_ops
        arithmetic = op.kind.elementwise and not op.regions
        arithmetic = arithmetic and not any(value.dtype.is_float for value in (*op.operands, op.result))
        if op.kind in VIEWS:
            if (is_index or not transposes(op)) and _view_depth(op.result, recomputed) < MAX_DEPTH // 8:
                recomputed.add(op.result)
                if is_index and not regroups(op):
                    index_sizes[op.result] = size
                elif op.kind is ops.broadcast and tiles[0].shape[-1] == 1 < op.result.shape[-1]:
                    index_sizes[op.result] = 1  # one scalar for each row, such as where that row starts
        elif op.kind in _INDEX_SOURCES or (arithmetic and size < most_ops):
            recomputed.add(op.result)
            index_sizes[op.result] = size + 1
    return recomputed


def _view_depth(value: Value, recomputed: set[Value]) -> int:
    depth = 0
    while value.op and value.op.kind in VIEWS and (value := value.op.operands[-1]) in recomputed:
        depth += 1
    return depth


def regroups(op: Op) -> bool:
    """Whether `op` is a reshape that no mapping of axes describes. It reads its operand's buffer as is."""
    return op.kind is unpaired or (op.kind is ops.reshape and source_axes(op) is None)


def transposes(op: Op) -> bool:
    """Whether `op` is a permutation that moves the last axis, and that can be done in square blocks."""
    if op.kind is not ops.permute or op.attrs["order"][-1] == len(op.result.shape) - 1:
        return op.kind is transposed_words
    return all(value.shape[-1] % TRANSPOSE_BLOCK == 0 for value in (op.result, *op.operands))
