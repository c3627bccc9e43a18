"""Matrix products, plain and microscaled."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.ir import ops
from terrazzo.ir.ops.collective import DOT_PRECISIONS
from terrazzo.language.builtins.coercion import choice
from terrazzo.language.tile import tensor
from terrazzo.language.types import (
    bfloat16,
    dtype,
    float8e4nv,
    float8e5,
    float16,
    float32,
    int8,
    int32,
    uint8,
    uint16,
)

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic

#: The element type of each microscaled format. "e2m1" packs two elements in a byte, the first one low.
_FORMATS = {
    "e2m1": uint8,
    "e4m3": float8e4nv,
    "e5m2": float8e5,
    "bf16": bfloat16,
    "fp16": float16,
}


class MatmulRules:
    def dot(
        self: Semantic,
        input: Any,
        other: Any,
        acc: Any = None,
        input_precision: str | None = None,
        allow_tf32: bool | None = None,
        max_num_imprecise_acc: int | None = None,
        out_dtype: Any = None,
    ) -> tensor:
        """The matrix product over the last two axes, plus `acc`. Leading axes are a batch."""
        lhs, rhs = self.to_tensor(input), self.to_tensor(other)
        left, right = lhs.handle.shape, rhs.handle.shape
        if not (len(left) == len(right) >= 2 and left[:-2] == right[:-2] and left[-1] == right[-2]):
            raise ValueError(
                f"dot needs shapes [..., M, K] and [..., K, N], not {list(left)} and {list(right)}"
            )
        shape = self.shape((*left[:-1], right[-1]))
        acc = None if acc is None else self.to_tensor(acc)
        type = self._product_type(lhs.dtype, rhs.dtype, out_dtype or (float32 if acc is None else acc.dtype))
        if acc is None:
            acc = self.constant(0, type, shape)
        elif acc.dtype != type or acc.handle.shape != shape:
            raise TypeError(f"the accumulator of this dot must be {type}{list(shape)}, not {acc}")
        imprecise = operator.index(max_num_imprecise_acc or 0) if lhs.dtype.is_fp8() else 0
        if imprecise > left[-1]:
            raise ValueError(f"max_num_imprecise_acc ({imprecise}) must be <= K ({left[-1]})")
        if max_num_imprecise_acc is None and lhs.dtype.is_fp8():
            imprecise = self.usual_max_imprecise
        precision = self._precision(input_precision, allow_tf32)
        precision = precision if lhs.dtype.is_fp32() else "ieee"
        return self.emit(ops.dot, type, lhs, rhs, acc, precision=precision, max_imprecise=imprecise)

    def _product_type(self: Semantic, lhs: dtype, rhs: dtype, wanted: Any) -> dtype:
        wanted = self.element_type(wanted)
        if lhs != rhs and not (lhs.is_fp8() and rhs.is_fp8()):
            raise TypeError(f"both operands of dot must be of the same dtype, not {lhs} and {rhs}")
        if lhs in (int8, uint8):
            return int32
        if not lhs.is_floating():
            raise TypeError(f"dot needs floats or 8-bit integers, not {lhs}")
        if wanted.is_bf16():
            raise ValueError("dot cannot sum in bfloat16; use float32, and cast the result")
        if lhs.is_fp64():
            return lhs
        return float16 if wanted.is_fp16() and (lhs.is_fp16() or lhs.is_fp8()) else float32

    def _precision(self: Semantic, input_precision: str | None, allow_tf32: bool | None) -> str:
        if input_precision is not None and allow_tf32 is not None:
            raise ValueError("dot takes input_precision or allow_tf32, not both")
        usual = self.capabilities.default_dot_precision if self.capabilities else "ieee"
        default = knobs.language.fp32_default or (
            "ieee" if allow_tf32 is not None and not allow_tf32 else usual
        )
        return choice("input_precision", str(input_precision or default).lower(), DOT_PRECISIONS)

    def dot_scaled(
        self: Semantic,
        lhs: Any,
        lhs_scale: Any,
        lhs_format: str,
        rhs: Any,
        rhs_scale: Any,
        rhs_format: str,
        acc: Any = None,
        fast_math: bool = False,
        lhs_k_pack: bool = True,
        rhs_k_pack: bool = True,
        out_dtype: Any = float32,
    ) -> tensor:
        """The product of microscaled matrices, in which groups of elements along K share a scale."""
        lhs, rhs = self.to_tensor(lhs), self.to_tensor(rhs)
        if not len(lhs.handle.shape) == len(rhs.handle.shape) >= 2:
            raise ValueError(f"dot_scaled needs two matrices, or two batches of them, not {lhs} and {rhs}")
        lhs = self.decode_elements(lhs, lhs_format, -1 if lhs_k_pack else -2)
        rhs = self.decode_elements(rhs, rhs_format, -2 if rhs_k_pack else -1)
        groups = [self._group_size(lhs, lhs_scale), self._group_size(rhs.T, rhs_scale)]
        if None not in groups and groups[0] != groups[1]:
            raise ValueError(
                f"Operands must have the same scale factor; (lhs: {groups[0]} vs rhs: {groups[1]})"
            )
        type = float16 if "fp16" in (lhs_format, rhs_format) else bfloat16
        lhs, rhs = self.apply_scale(lhs, lhs_scale, type), self.apply_scale(rhs.T, rhs_scale, type).T
        if self.element_type(out_dtype).is_fp32():
            return self.dot(lhs, rhs, acc)
        return self.cast(self.dot(lhs, rhs, None if acc is None else self.cast(acc, float32)), out_dtype)

    def decode_elements(self: Semantic, tile: tensor, format: str, packed_axis: int) -> tensor:
        """The elements of a microscaled operand as float32, before scaling."""
        type = _FORMATS[choice("the format", format, list(_FORMATS))]
        if tile.dtype != type and not (tile.dtype.is_int() and tile.dtype.itemsize == type.itemsize):
            raise TypeError(f"an operand in the format {format} must be {type} or its bits, not {tile.dtype}")
        tile = self.bitcast(tile, type)
        if format != "e2m1":
            return self.cast(tile, float32)
        shape = list(tile.handle.shape)
        shape[packed_axis] *= 2
        low, high = [self.expand_dims(half, packed_axis) for half in (tile & 15, tile >> 4)]
        codes = self.cast(self.reshape(self.cat(low, high, packed_axis), shape), uint16)
        # In the same places of a float16, the bits give the value scaled by the difference of the biases.
        small = self.bitcast((codes & 8) << 12 | (codes & 7) << 9, float16)
        return self.cast(small, float32) * 2.0**14

    def _group_size(self: Semantic, tile: tensor, scale: Any) -> int | None:
        if scale is None:
            return None
        shape, scales = tile.handle.shape, self.to_tensor(scale).handle.shape
        if (
            len(scales) != len(shape)
            or scales[:-1] != shape[:-1]
            or shape[-1] not in (16 * scales[-1], 32 * scales[-1])
        ):
            raise ValueError(
                f"an operand with K = {shape[-1]} needs scales of shape {list(shape[:-1])} + [K // 32] "
                f"or [K // 16], not {list(scales)}"
            )
        return shape[-1] // scales[-1]

    def apply_scale(self: Semantic, tile: tensor, scale: tensor | None, type: dtype) -> tensor:
        """Multiply groups along the last axis. An integer scale is a biased exponent, with 255 for NaN."""
        if scale is None:
            return self.cast(tile, type)
        if scale.dtype.is_int():
            exponent = self.cast(self.bitcast(scale, uint8), int32)
            power = self.bitcast(self.maximum(exponent << 23, 1 << 22), float32)
            scale = self.where(exponent == 255, math.nan, power)
        groups = self.reshape(tile, (*scale.handle.shape, self._group_size(tile, scale)))
        scaled = groups * self.expand_dims(self.cast(scale, float32), -1)
        return self.cast(self.reshape(scaled, tile.handle.shape), type)
