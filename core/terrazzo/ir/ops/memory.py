"""Addresses, masks and the ops that touch memory. A masked lane touches nothing, whatever its address."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import common_shape, no_results, valid_shape
from terrazzo.ir.table import Machine, Trait, define, require
from terrazzo.ir.types import DType, Kind, Shape, Type, i1, i32, i64


def _pointee(op: Op) -> DType:
    pointee = op.operands[0].dtype.pointee
    require(op, pointee is not None, "needs a pointer first")
    assert pointee is not None
    return pointee


def _addptr_type(op: Op) -> Type:
    _pointee(op)
    common_shape(op)
    require(op, op.operands[1].dtype.is_integer, "needs an integer offset")
    return op.operands[0].type


@define(_addptr_type, Trait.ELEMENTWISE)
def addptr(pointer: Array, offset: Array, *, op: Op) -> Array:
    """Advance by `offset` elements. The offset is widened to 64 bits first, by its own signedness."""
    return np.add(pointer, np.multiply(offset.astype(np.uint64), np.uint64(_pointee(op).bytes)))


def _strided_type(op: Op) -> Type:
    (base, *strides), shape = op.operands, valid_shape(op, op.attrs["shape"])
    _pointee(op)
    fits = not base.shape and len(strides) == len(shape) and all(s.type is Type(i64) for s in strides)
    require(op, fits, "needs a scalar base and an i64 stride for each axis")
    return Type(base.dtype, shape)


@define(_strided_type)
def strided(base: Array, *strides: Array, shape: Shape, op: Op) -> Array:
    """The pointer tile `base + sum(strides[k] * index[k])`, in elements and in 64 bits."""
    offsets = sum(index * stride for index, stride in zip(np.indices(shape, np.int64), strides, strict=True))
    return np.add(base, np.asarray(offsets * _pointee(op).bytes).astype(np.uint64))


def _interval_type(op: Op) -> Type:
    require(op, all(value.type is Type(i32) for value in op.operands), "needs i32 bounds")
    return Type(i1, valid_shape(op, (op.attrs["size"],)))


@define(_interval_type)
def interval(start: Array, stop: Array, *, size: int) -> Array:
    """The mask that is true from `start` up to `stop`. Both must lie in 0 to `size`."""
    index = np.arange(size)
    return (start <= index) & (index < stop)


def _guarded_type(op: Op) -> Type:
    guard, structured, general = op.operands
    require(op, guard.type is Type(i1) and structured.type is general.type, "needs a scalar i1 and two tiles")
    return general.type


@define(_guarded_type)
def guarded(guard: Array, structured: Array, general: Array) -> Array:
    """A tile in two forms, which are equal whenever `guard` holds. A back end may always take `general`."""
    return structured if guard else general


def _access_type(op: Op) -> Type:
    """Checks `(pointer, *values, mask)` and returns the type of the values."""
    type = Type(_pointee(op), common_shape(op))
    require(op, type.dtype is not i1, "bools are accessed as bytes")
    require(op, all(value.type.tile is type for value in op.operands[1:-1]), f"needs values of type {type}")
    require(op, op.operands[-1].dtype is i1, "needs an i1 mask last")
    return type


@define(_access_type, Trait.READS)
def load(
    pointer: Array,
    other: Array,
    mask: Array,
    *,
    cache: str = "",
    eviction: str = "",
    volatile: bool = False,
    op: Op,
    machine: Machine,
) -> Array:
    """A snapshot of memory, with `other` in the masked lanes."""
    result = np.array(other)
    result[mask] = machine.read(pointer, mask, op.result.dtype)
    return result


def _store_type(op: Op) -> Sequence[Type]:
    _access_type(op)
    return ()


@define(_store_type, Trait.WRITES)
def store(
    pointer: Array, value: Array, mask: Array, *, cache: str = "", eviction: str = "", machine: Machine
) -> None:
    """Where several live lanes share an address, any one of them stays."""
    machine.write(pointer, mask, value)


ATOMIC_UPDATES: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "max": np.fmax,
    "min": np.fmin,
    "xchg": lambda old, new: new,
}
ORDERINGS = ("relaxed", "acquire", "release", "acq_rel")
SCOPES = ("cta", "gpu", "sys")


def _atomic_type(op: Op) -> Type:
    type = _access_type(op)
    require(op, op.attrs["ordering"] in ORDERINGS and op.attrs["scope"] in SCOPES, "has a bad attribute")
    update = op.attrs.get("update", "xchg")
    require(op, update in ATOMIC_UPDATES, f"has no update {update!r}")
    require(op, type.dtype.is_integer or update not in ("and", "or", "xor"), f"{update} needs integers")
    require(op, type.dtype.kind in Kind.NUMBER or update == "xchg", f"{update} needs numbers")
    return type


def _update_each(
    op: Op, machine: Machine, pointer: Array, mask: Array, update: Callable, *values: Array
) -> Array:
    """Lanes that share an address take turns in row-major order, and all others go at once."""
    operands = [np.asarray(value)[mask] for value in values]
    _, first, cell, counts = np.unique(np.asarray(pointer)[mask], True, True, True)
    queue, heads = np.argsort(cell, kind="stable"), np.cumsum(counts) - counts
    seen = machine.read(pointer, mask, op.result.dtype)
    cells = seen[first]
    for turn in range(counts.max(initial=0)):
        busy = np.flatnonzero(counts > turn)
        lanes = queue[heads[busy] + turn]
        seen[lanes] = cells[busy]
        cells[busy] = update(seen[lanes], *(operand[lanes] for operand in operands))
    olds, news = np.zeros(np.shape(mask), seen.dtype), np.zeros(np.shape(mask), seen.dtype)
    olds[mask], news[mask] = seen, cells[cell]
    machine.write(pointer, mask, news)
    return olds


@define(_atomic_type, Trait.READS | Trait.WRITES)
def atomic_rmw(
    pointer: Array,
    value: Array,
    mask: Array,
    *,
    update: str,
    ordering: str = "acq_rel",
    scope: str = "gpu",
    op: Op,
    machine: Machine,
) -> Array:
    """Update each live element once, in any order, and return what it held. Masked lanes give zero."""
    return _update_each(op, machine, pointer, mask, ATOMIC_UPDATES[update], value)


@define(_atomic_type, Trait.READS | Trait.WRITES)
def atomic_cas(
    pointer: Array,
    expected: Array,
    value: Array,
    mask: Array,
    *,
    ordering: str = "acq_rel",
    scope: str = "gpu",
    op: Op,
    machine: Machine,
) -> Array:
    """Like `atomic_rmw`, writing `value` where memory has the same bits as `expected`."""

    def swap(old: Array, expected: Array, new: Array) -> Array:
        bits = f"u{old.itemsize}"
        return np.where(old.view(bits) == expected.view(bits), new, old)

    return _update_each(op, machine, pointer, mask, swap, expected, value)


@define(no_results, Trait.READS | Trait.WRITES)
def barrier() -> None:
    """Every earlier access of this program is seen by every later one, on all its threads."""


@define(no_results, Trait.READS | Trait.WRITES, name="memory.fence")
def fence() -> None:
    """No program, and not the host, sees a later access of this program before an earlier one."""
