"""Ops that combine many elements: reductions, scans, histograms and matrix products."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from terrazzo.ir import numerics
from terrazzo.ir.nodes import Op
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import check_region, common_shape, types_of, valid_axis, valid_shape
from terrazzo.ir.table import Machine, define, require
from terrazzo.ir.types import Type, f64, i1, i32

DOT_PRECISIONS = ("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6")


def _scan_types(op: Op) -> Sequence[Type]:
    common_shape(op)
    valid_axis(op)
    elements = [Type(value.dtype) for value in op.operands]
    check_region(op, op.regions[0], elements * 2, elements)
    return types_of(op.operands)


def _reduce_types(op: Op) -> Sequence[Type]:
    axis = op.attrs["axis"]
    return [Type(type.dtype, type.shape[:axis] + type.shape[axis + 1 :]) for type in _scan_types(op)]


@define(_reduce_types, regions=1)
def reduce(first: Array, *rest: Array, axis: int, op: Op, machine: Machine) -> list[Array]:
    """Fold an axis away. The region combines two sets of scalars, and may be applied in any order."""
    tiles = [np.moveaxis(tile, axis, 0) for tile in (first, *rest)]
    while (size := len(tiles[0])) > 1:
        even = size - size % 2
        pairs = [tile[0:even:2] for tile in tiles] + [tile[1:even:2] for tile in tiles]
        combined = machine.run_lanes(op.regions[0], pairs)
        tiles = [np.concatenate([done, tile[even:]]) for done, tile in zip(combined, tiles, strict=True)]
    return [tile[0] for tile in tiles]


@define(_scan_types, regions=1)
def scan(first: Array, *rest: Array, axis: int, op: Op, machine: Machine) -> list[Array]:
    """Inclusive prefixes along an axis. The region may be regrouped, but earlier elements come first."""
    tiles = [np.moveaxis(tile, axis, 0) for tile in (first, *rest)]
    distance = 1
    while distance < len(tiles[0]):
        pairs = [tile[:-distance] for tile in tiles] + [tile[distance:] for tile in tiles]
        combined = machine.run_lanes(op.regions[0], pairs)
        tiles = [np.concatenate([tile[:distance], done]) for done, tile in zip(combined, tiles, strict=True)]
        distance *= 2
    return [np.moveaxis(tile, 0, axis) for tile in tiles]


def _map_types(op: Op) -> Sequence[Type]:
    (body,), shape = op.regions, common_shape(op)
    results = [Type(value.dtype) for value in body.results]
    check_region(op, body, [Type(value.dtype) for value in op.operands], results)
    return [Type(type.dtype, shape) for type in results]


@define(_map_types, regions=1)
def map_(first: Array, *rest: Array, op: Op, machine: Machine) -> list[Array]:
    """Run a region over scalars, which may branch and loop, for each element."""
    return machine.run_lanes(op.regions[0], [first, *rest])


def _histogram_type(op: Op) -> Type:
    values, mask = op.operands
    fits = len(common_shape(op)) == 1 and values.dtype.is_integer and mask.dtype is i1
    require(op, fits, "needs a row of integers and its mask")
    return Type(i32, valid_shape(op, (op.attrs["bins"],)))


@define(_histogram_type)
def histogram(values: Array, mask: Array, *, bins: int) -> Array:
    """How many live elements equal each of 0 to `bins - 1`. Others are not counted."""
    values = values.astype(np.int64)
    return np.bincount(values[mask & (values >= 0) & (values < bins)], minlength=bins).astype(np.int32)


def _dot_type(op: Op) -> Type:
    a, b, acc = op.operands
    fits = len(a.shape) == len(b.shape) >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    require(op, fits and acc.shape == (*a.shape[:-1], b.shape[-1]), "the shapes do not fit")
    numbers = all(value.dtype.is_float for value in op.operands)
    require(op, numbers or all(value.dtype.is_integer for value in op.operands), "the types do not fit")
    require(op, op.attrs["precision"] in DOT_PRECISIONS, "has no such precision")
    return acc.type


@define(_dot_type)
def dot(a: Array, b: Array, acc: Array, *, precision: str = "ieee", max_imprecise: int = 0, op: Op) -> Array:
    """`a @ b + acc` over the last two axes, summed in any order and at least at `acc`'s precision.

    `precision` lets a target round f32 operands, and `max_imprecise` lets it sum that many products of
    8-bit floats at a lower precision. Neither obliges it to.
    """
    dtype = op.result.dtype
    if dtype.is_integer:
        return (np.matmul(a.astype(np.int64), b.astype(np.int64)) + acc.astype(np.int64)).astype(acc.dtype)
    a, b, acc = (numerics.convert(x, v.dtype, f64) for x, v in zip((a, b, acc), op.operands, strict=True))
    return numerics.convert(np.matmul(a, b) + acc, f64, dtype)
