"""Ops that make tiles and move their elements about."""

from __future__ import annotations

import math

import numpy as np

from terrazzo.ir.nodes import Op
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import valid_axis, valid_shape
from terrazzo.ir.table import BufferEffect, define, require
from terrazzo.ir.types import Shape, Type, i32


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@define(lambda op: Type(i32, valid_shape(op, (op.attrs["size"],))))
def iota(*, size: int) -> Array:
    return np.arange(size, dtype=np.int32)


def _broadcast_type(op: Op) -> Type:
    (value,), shape = op.operands, valid_shape(op, op.attrs["shape"])
    if value.shape:
        fits = all(a in (1, b) for a, b in zip(value.shape, shape, strict=False))
        require(op, fits and len(value.shape) == len(shape), f"cannot become {shape}")
    return Type(value.dtype, shape)


@define(_broadcast_type)
def broadcast(value: Array, *, shape: Shape) -> Array:
    """Repeat a scalar, or a tile of the same rank along its axes of size one."""
    return np.broadcast_to(value, shape)


def _reshape_type(op: Op) -> Type:
    (value,), shape = op.operands, valid_shape(op, op.attrs["shape"])
    require(op, value.type.size == math.prod(shape), f"cannot become {shape}")
    return Type(value.dtype, shape)


@define(_reshape_type, buffers=BufferEffect())
def reshape(value: Array, *, shape: Shape) -> Array:
    """The same elements in row-major order."""
    return np.reshape(value, shape)


def _permute_type(op: Op) -> Type:
    (value,), order = op.operands, op.attrs["order"]
    require(op, sorted(order) == list(range(len(value.shape))), f"{order} is not an order of the axes")
    return Type(value.dtype, tuple(value.shape[axis] for axis in order))


@define(_permute_type, buffers=BufferEffect())
def permute(value: Array, *, order: tuple[int, ...]) -> Array:
    """Axis `k` of the result is axis `order[k]` of the operand."""
    return np.transpose(value, order)


def _slice_type(op: Op) -> Type:
    (value,), axis = op.operands, valid_axis(op)
    start, size, step = op.attrs["start"], op.attrs["size"], op.attrs["step"]
    inside = all(0 <= index < value.shape[axis] for index in (start, start + (size - 1) * step))
    require(op, inside and step != 0, "reaches outside the tile")
    return Type(value.dtype, valid_shape(op, _resized(value.shape, axis, size)))


@define(_slice_type)
def slice_(value: Array, *, axis: int, start: int, size: int, step: int = 1) -> Array:
    """`size` elements along one axis. A step of -1 flips it."""
    return np.take(value, start + step * np.arange(size), axis)


def _concat_type(op: Op) -> Type:
    first, axis = op.operands[0], valid_axis(op)
    others = {(value.dtype, len(value.shape), _resized(value.shape, axis, 1)) for value in op.operands}
    require(op, len(others) == 1, f"needs tiles that differ only along axis {axis}")
    return Type(first.dtype, _resized(first.shape, axis, sum(value.shape[axis] for value in op.operands)))


@define(_concat_type)
def concat(first: Array, *rest: Array, axis: int) -> Array:
    return np.concatenate([first, *rest], axis)


def _gather_type(op: Op) -> Type:
    (source, indices), axis = op.operands, valid_axis(op)
    fits = len(source.shape) == len(indices.shape)
    fits = fits and _resized(source.shape, axis, 1) == _resized(indices.shape, axis, 1)
    require(op, fits and indices.dtype.is_integer, f"needs indices that differ only along axis {axis}")
    return Type(source.dtype, indices.shape)


@define(_gather_type)
def gather(source: Array, indices: Array, *, axis: int) -> Array:
    """The elements at `indices` along one axis. An index outside the tile reads zero."""
    indices = indices.astype(np.int64)
    inside = (indices >= 0) & (indices < source.shape[axis])
    taken = np.take_along_axis(source, np.where(inside, indices, 0), axis)
    return np.where(inside, taken, np.zeros_like(taken))
