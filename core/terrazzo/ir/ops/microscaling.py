"""The block-scaled matrix product, on the microscaling (MX) formats and their kin."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from terrazzo.ir import numerics
from terrazzo.ir.nodes import Op, Value
from terrazzo.ir.numerics import Array
from terrazzo.ir.table import define, require
from terrazzo.ir.types import DType, Shape, Type, bf16, f8e4nv, f8e5, f16, f32, f64, u8

T = TypeVar("T")

_E2M1 = np.array([sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


def packed_axes(k_packed: Sequence[bool]) -> tuple[int, int]:
    """The axes of the two operands, counted from the end, along which e2m1 elements are paired in bytes."""
    return -1 if k_packed[0] else -2, -2 if k_packed[1] else -1


def unpacked_shape(operand: Type, packed_axis: int) -> Shape:
    shape = list(operand.shape)
    shape[packed_axis] *= 2 if operand.dtype is u8 else 1
    return tuple(shape)


def scale_shapes(rows: Shape, k: int) -> list[Shape]:
    """The shapes that an operand's scales may have: 32 or 16 neighbours along K share one."""
    return [(*rows, k // size) for size in (32, 16) if k % size == 0]


def factor_dtype(operands: Iterable[DType]) -> DType:
    """What the scaled elements are rounded to before they are multiplied."""
    return f16 if f16 in operands else bf16


def is_nvfp4(operands: Sequence[Value]) -> bool:
    """Whether these operands of a `dot_scaled` are NVIDIA's fp4: e2m1, with an e4m3 scale for each 16."""
    a, b, _, *scales = operands
    has_types = a.dtype is b.dtype is u8 and [x.dtype for x in scales] == [f8e4nv, f8e4nv]
    return has_types and all(2 * x.type.size == 16 * y.type.size for x, y in zip((a, b), scales, strict=True))


def scale_of_each(scales: Sequence[T], scaled: Sequence[bool]) -> list[T | None]:
    """The scale of each of the two operands, or None."""
    given = iter(scales)
    return [next(given) if has_scale else None for has_scale in scaled]


def _dot_scaled_type(op: Op) -> Type:
    (a, b, acc, *scales), scaled = op.operands, op.attrs["scaled"]
    fits = {a.dtype, b.dtype} <= {u8, f8e4nv, f8e5, bf16, f16} and acc.dtype is f32
    require(op, fits and all(x.dtype is u8 or x.dtype.is_float for x in scales), "the types do not fit")
    require(op, len(scaled) == len(op.attrs["k_packed"]) == 2, "needs two flags in `scaled` and `k_packed`")
    require(op, len(scales) == sum(scaled), "needs a scale for each operand that is scaled")
    require(op, len(a.shape) == len(b.shape) == len(acc.shape) >= 2, "needs matrices of one rank")
    left, right = map(unpacked_shape, (a.type, b.type), packed_axes(op.attrs["k_packed"]))
    (*batch, m, n), k = acc.shape, left[-1]
    require(op, left == (*batch, m, k) and right == (*batch, k, n), "the shapes do not fit")
    for rows, scale in zip((m, n), scale_of_each(scales, scaled), strict=True):
        shapes = scale_shapes((*batch, rows), k)
        require(op, scale is None or scale.shape in shapes, f"needs scales of one of the shapes {shapes}")
    return acc.type


@define(_dot_scaled_type)
def dot_scaled(
    a: Array,
    b: Array,
    acc: Array,
    *scales: Array,
    scaled: tuple[bool, bool],
    k_packed: tuple[bool, bool] = (True, True),
    fast_math: bool = False,
    op: Op,
) -> Array:
    """`dot`, after each group of elements along K has been multiplied by its scale.

    `scaled` says which of `a` and `b` have one of `scales`, of shape [M, groups] and [N, groups].
    A u8 operand holds two e2m1 elements in a byte, the first one low: along K, or else along M or N.
    A u8 scale is e8m0: 2 ** (scale - 127), with 255 for NaN. `fast_math` lets a target ignore that NaN.
    The scales of NVIDIA's fp4 have no sign, so that bit is ignored.
    A target may skip the rounding of the scaled elements to `factor_dtype`.
    """
    dtypes = [value.dtype for value in op.operands]
    a, b = map(_elements, (a, b), dtypes, packed_axes(k_packed))
    numbers = map(_scale, scales, dtypes[3:])
    by_operand = scale_of_each(list(map(np.abs, numbers) if is_nvfp4(op.operands) else numbers), scaled)
    factors, narrow = [], factor_dtype(dtypes[:2])
    for rows, scale in zip((a, b.swapaxes(-1, -2)), by_operand, strict=True):
        if scale is not None:
            rows = rows * scale.repeat(rows.shape[-1] // scale.shape[-1], -1)
        factors.append(numerics.convert(numerics.convert(rows, f32, narrow), narrow, f64))
    return numerics.convert(np.matmul(factors[0], factors[1].swapaxes(-1, -2)) + acc, f64, f32)


def _elements(tile: Array, dtype: DType, packed_axis: int) -> Array:
    if dtype is not u8:
        return numerics.convert(tile, dtype, f32)
    pairs = _E2M1[np.stack([tile & 15, tile >> 4], packed_axis)]
    return pairs.reshape(unpacked_shape(Type(u8, tile.shape), packed_axis))


def _scale(scale: Array, dtype: DType) -> Array:
    if dtype is not u8:
        return numerics.convert(scale, dtype, f32)
    return np.where(scale == 255, np.nan, np.ldexp(1.0, scale.astype(np.int32) - 127)).astype(np.float32)
