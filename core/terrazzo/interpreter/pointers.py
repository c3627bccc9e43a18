"""Pointers remember the argument that they came from, so an overrun is caught wherever it lands."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from terrazzo.ir import Op, ops
from terrazzo.ir.numerics import Array

#: The origin of a pointer that was loaded or made from an integer. That of argument `k` is `k + 1`.
UNKNOWN = 0

_ADVANCES = {ops.addptr, ops.strided, ops.bitcast, ops.hint}
_MOVES = {
    ops.select,
    ops.guarded,
    ops.broadcast,
    ops.reshape,
    ops.permute,
    ops.slice_,
    ops.concat,
    ops.gather,
}


class Pointers(np.ndarray):
    """Addresses, with one `origin` for all or an array of them. NumPy's own operations drop it."""

    origin: Array = UNKNOWN


def with_origin(addresses: Array, origin: Array) -> Pointers:
    pointers = np.asarray(addresses).view(Pointers)
    pointers.origin = origin
    return pointers


def origin_of(array: Array) -> Array:
    return array.origin if isinstance(array, Pointers) else UNKNOWN


def result_origin(op: Op, operands: Sequence[Array]) -> Array:
    """The origin of the pointers that a pure op without regions gives."""
    if op.kind in _ADVANCES:
        return origin_of(operands[0])
    if op.kind not in _MOVES:
        return UNKNOWN
    pairs = list(zip(operands, op.operands, strict=True))
    origins = [origin_of(array) for array, value in pairs if value.dtype.is_pointer]
    if all(isinstance(origin, int) and origin == origins[0] for origin in origins):
        return origins[0]
    # Origins move exactly as the addresses do.
    shadows = [np.broadcast_to(origin_of(a), np.shape(a)) if v.dtype.is_pointer else a for a, v in pairs]
    return op.kind.evaluate(op, shadows)[0]


def element(array: Array, lane: tuple[int, ...]) -> Array:
    """`array[lane]`, keeping its origin."""
    if not isinstance(array, Pointers):
        return array[lane]
    return with_origin(array[lane], int(np.broadcast_to(array.origin, array.shape)[lane]))
