"""Along which axis a tile of pointers is contiguous or nearly so, before or after access recovery."""

from __future__ import annotations

from terrazzo.ir import Function, Value, constant_of, ops
from terrazzo.passes import Strided

from terrazzo_cpu.schedule.lane_strides import stride_along
from terrazzo_cpu.schedule.steps import lane_axis

_LARGEST_INDEX = 64
#: Those that take a few plain loads, and no gather.
_NEAR_STRIDES = (1, -1, 2, 3, 4)


def is_matrix(value: Value) -> bool:
    """Whether the order of its axes makes a difference."""
    return sum(size > 1 for size in value.shape) > 1


def index_arithmetic(function: Function) -> dict[Value, int]:
    """The broadcasts and integer tiles that take few ops to make from vectors, with how many."""
    sizes: dict[Value, int] = {}
    for op in function.body.walk():
        if len(op.results) != 1 or not op.result.shape or op.regions or op.kind.reads or op.kind.writes:
            continue
        is_integral = not any(value.dtype.is_float for value in (*op.operands, op.result))
        is_source = op.kind in (ops.iota, ops.strided, ops.broadcast, ops.guarded)
        if is_source or (is_integral and (op.kind.elementwise or op.kind in (ops.reshape, ops.permute))):
            size = 1 + sum(sizes.get(x, _LARGEST_INDEX * is_matrix(x)) for x in op.operands)
            if size <= _LARGEST_INDEX:
                sizes[op.result] = size
    return sizes


def contiguous_axis(pointer: Value, indices: dict[Value, int], shortest: int = 2) -> int | None:
    if not is_matrix(pointer):
        return None
    shape, strided = pointer.shape, Strided.of(pointer)
    axes = range(len(shape))
    strides = [
        constant_of(strided.strides[k]) if strided else stride_along(pointer, k, indices) for k in axes
    ]
    own = lane_axis(shape)
    if strides[own] == 0:
        return None
    near = [k for k in (own, *axes) if strides[k] in _NEAR_STRIDES and (k == own or shape[k] >= shortest)]
    return min(near, key=lambda axis: abs(strides[axis] or 0), default=None)
