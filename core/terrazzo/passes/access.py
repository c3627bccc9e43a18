"""What access recovery found, in the form that a back end wants: a base, strides, and bounds per axis."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from terrazzo.ir import Op, Value, constant_of, ops

#: The ops whose first operand is a pointer and whose last is its mask.
ACCESSES = (ops.load, ops.store, ops.atomic_rmw, ops.atomic_cas)

_MAX_MASK_TERMS = 64


class Strided(NamedTuple):
    """A pointer tile that is `base + sum(strides[k] * index[k])` when `guard` is true or absent."""

    base: Value
    strides: tuple[Value, ...]
    guard: Value | None

    @staticmethod
    def of(pointer: Value) -> Strided | None:
        guard = None
        if guarded := pointer.defined_by(ops.guarded):
            guard, pointer, _ = guarded.operands
        op = pointer.defined_by(ops.strided)
        return Strided(op.operands[0], op.operands[1:], guard) if op else None


class Bound(NamedTuple):
    """When `guard` is true or absent, only indices from `start` up to `stop` along `axis` are live."""

    axis: int
    start: Value
    stop: Value
    guard: Value | None


@dataclass
class MaskBounds:
    """The terms of a mask that is a conjunction: intervals along axes, and scalar conditions."""

    bounds: list[Bound] = field(default_factory=list)
    conditions: list[Value] = field(default_factory=list)
    #: Whether the mask has no other term.
    complete: bool = True

    @staticmethod
    def of(mask: Value) -> MaskBounds:
        found = MaskBounds()
        pending: list[tuple[Value, tuple[int, ...], Value | None]] = [
            (mask, tuple(range(len(mask.shape))), None)
        ]
        for _ in range(_MAX_MASK_TERMS):
            if not pending:
                return found
            term, axes, guard = pending.pop()
            op = term.op
            if not term.shape and guard is None:
                found.conditions += [] if constant_of(term) else [term]
            elif op is None:
                found.complete = False
            elif op.kind is ops.and_ or (op.kind is ops.select and constant_of(op.operands[2]) == 0):
                pending += [(operand, axes, guard) for operand in reversed(op.operands[:2])]
            elif op.kind is ops.guarded and guard is None:
                pending.append((op.operands[1], axes, op.operands[0]))
            elif op.kind is ops.interval and term.shape[0] == mask.shape[axes[0]]:
                found.bounds.append(Bound(axes[0], op.operands[0], op.operands[1], guard))
            elif (sources := source_axes(op)) is not None:
                pending.append((op.operands[0], tuple(axes[axis] for axis in sources), guard))
            else:
                found.complete = False
        found.complete = False
        return found


def source_axes(op: Op) -> tuple[int, ...] | None:
    """For each axis of the operand of a view, the axis of the result that runs along it.

    Views are broadcasts, permutations, and reshapes that only add or drop axes of size one; for any other
    op this is None. The entry for an axis of size one has no meaning.
    """
    if op.kind is ops.broadcast:
        return tuple(range(len(op.operands[0].shape)))
    if op.kind is ops.permute:
        return tuple(map(op.attrs["order"].index, range(len(op.result.shape))))
    if op.kind is not ops.reshape:
        return None
    source, shape = op.operands[0].shape, op.result.shape
    if [size for size in source if size > 1] != [size for size in shape if size > 1]:
        return None
    axes = (axis for axis, size in enumerate(shape) if size > 1)
    return tuple(next(axes) if size > 1 else 0 for size in source)
