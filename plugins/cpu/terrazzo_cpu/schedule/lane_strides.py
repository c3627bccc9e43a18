"""The constant stride of a pointer from lane to lane, where it has one along a row if not over the tile.

`table + ids[:, None] * width + columns` has a new start in each row, and `bias + offsets % width` in each
period. Each is made of *runs*, within which the stride is constant.
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from terrazzo.ir import Op, Value, constant_of, ops
from terrazzo.ir.nodes import reachable
from terrazzo.ir.types import i1
from terrazzo.passes import Strided, source_axes

from terrazzo_cpu.schedule.steps import lane_axis

_LARGEST_STRIDE = 1 << 16
#: Shorter runs are not worth finding: they hold no whole step of a loop.
_SHORTEST_PERIOD = 16
#: Piecewise ops. Each has a strided form only in tiles that lie within one of its pieces.
_PIECEWISE = (ops.div, ops.rem, ops.select, ops.minimum, ops.maximum)


def run_stride(pointer: Value, recomputed: Container[Value]) -> int | None:
    """The stride of a pointer that should be followed run by run, since no `strided` op can be relied on."""
    if not pointer.shape or pointer.shape[axis := lane_axis(pointer.shape)] == 1:
        return None
    step, strided = stride_along(pointer, axis, recomputed), Strided.of(pointer)
    if step is None or strided is None:
        return step
    return step if constant_of(strided.strides[axis]) == step and is_piecewise(pointer, recomputed) else None


def lane_stride(pointer: Value, recomputed: Container[Value]) -> int | None:
    """How far a pointer moves from lane to lane in a fast body, if that is constant in each run."""
    if strided := Strided.of(pointer):
        step = 1 if likely_unit_stride(pointer) else constant_of(strided.strides[lane_axis(pointer.shape)])
        return None if step is None else int(step)
    return run_stride(pointer, recomputed)


def likely_unit_stride(pointer: Value) -> Value | None:
    """A lane stride that is known only at run time, if no other axis is known to be the contiguous one."""
    strided = Strided.of(pointer)
    if strided is None or 1 in map(constant_of, strided.strides):
        return None
    stride = strided.strides[lane_axis(pointer.shape)]
    return stride if constant_of(stride) is None else None


def stride_along(value: Value, axis: int, recomputed: Container[Value]) -> int | None:
    """What `value` gains with each step along `axis`, until something in it wraps or starts a period."""
    if not value.shape or value.shape[axis] == 1:
        return 0
    op = value.op
    if op is None or value not in recomputed:
        return None
    if (axes := source_axes(op)) is not None:
        (source,) = op.operands
        along = [k for k, target in enumerate(axes) if target == axis and source.shape[k] > 1]
        return stride_along(source, along[0], recomputed) if along else 0
    if op.kind is ops.guarded:
        return stride_along(op.operands[2], axis, recomputed)
    if op.kind is ops.iota:
        return 1
    if op.kind is ops.strided:
        step = constant_of(op.operands[1 + axis])
    elif op.kind.elementwise:
        strides = [
            each for operand in op.operands if (each := stride_along(operand, axis, recomputed)) is not None
        ]
        step = _combined(op, strides) if len(strides) == len(op.operands) else None
    else:
        step = None
    return int(step) if step is not None and abs(step) <= _LARGEST_STRIDE else None


def _combined(op: Op, strides: list[int]) -> int | None:
    if not any(strides):
        return 0
    if op.result.dtype is i1:
        return None
    if op.kind in (ops.add, ops.addptr, ops.cast):
        return sum(strides)
    if op.kind is ops.sub:
        return strides[0] - strides[1]
    if op.kind is ops.neg:
        return -strides[0]
    numbers = [constant_of(operand) for operand in op.operands]
    if op.kind is ops.mul:
        return next((int(number) * sum(strides) for number in numbers if number is not None), None)
    divides = op.kind in (ops.div, ops.rem) and strides[0] > 0 and not strides[1]
    if divides and (numbers[1] is None or numbers[1] >= _SHORTEST_PERIOD * strides[0]):
        return strides[0] if op.kind is ops.rem else 0
    return None


def is_piecewise(value: Value, recomputed: Container[Value]) -> bool:
    if value.op is None or value not in recomputed:
        return False
    return value.op.kind in _PIECEWISE or any(is_piecewise(each, recomputed) for each in value.op.operands)


def piecewise_guards(masks: Iterable[Value], recomputed: Container[Value]) -> set[Value]:
    """The guards of those terms that are intervals only in a tile that lies within one piece."""
    terms = reachable(masks, lambda x: x.op.operands if x.op and x.shape and x.dtype is i1 else ())
    guarded = (op for term in terms if (op := term.defined_by(ops.guarded)))
    return {op.operands[0] for op in guarded if is_piecewise(op.operands[2], recomputed)}


def can_share_nest(access: Op, store: Op, recomputed: Container[Value]) -> bool:
    """Whether a nest can test at run time that two accesses do not interfere, with a fair hope of passing."""
    pointers = access.operands[0], store.operands[0]
    if any(lane_stride(pointer, recomputed) is None for pointer in pointers):
        return False
    one, other = map(Strided.of, pointers)
    if one and other and one.strides == other.strides:
        return True
    return argument_of(pointers[0]) is not argument_of(pointers[1])


def argument_of(pointer: Value) -> Value:
    """The kernel's argument, or other root, that a pointer is an offset from."""
    while (op := pointer.op) and op.kind in (
        ops.addptr,
        ops.strided,
        ops.guarded,
        ops.broadcast,
        ops.reshape,
    ):
        pointer = op.operands[op.kind is ops.guarded]
    return pointer
