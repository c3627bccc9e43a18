"""Matrix products, plain and microscaled."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.ir import Shape, ops
from terrazzo.ir.ops.collective import DOT_PRECISIONS
from terrazzo.ir.ops.microscaling import factor_dtype, packed_axes, scale_shapes, unpacked_shape
from terrazzo.language.builtins.coercion import choice
from terrazzo.language.tile import tensor
from terrazzo.language.types import (
    bfloat16,
    dtype,
    float8e4nv,
    float8e5,
    float16,
    float32,
    from_ir,
    int8,
    int32,
    uint8,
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
        shape, k = self._product_shape(lhs.handle.shape, rhs.handle.shape), lhs.handle.shape[-1]
        acc = None if acc is None else self.to_tensor(acc)
        type = self._product_type(lhs.dtype, rhs.dtype, out_dtype or (float32 if acc is None else acc.dtype))
        acc = self._accumulator(acc, type, shape)
        imprecise = operator.index(max_num_imprecise_acc or 0) if lhs.dtype.is_fp8() else 0
        if imprecise > k:
            raise ValueError(f"max_num_imprecise_acc ({imprecise}) must be <= K ({k})")
        if max_num_imprecise_acc is None and lhs.dtype.is_fp8():
            imprecise = self.usual_max_imprecise
        precision = self._precision(input_precision, allow_tf32)
        precision = precision if lhs.dtype.is_fp32() else "ieee"
        return self.emit(ops.dot, type, lhs, rhs, acc, precision=precision, max_imprecise=imprecise)

    def _product_shape(self: Semantic, left: Shape, right: Shape) -> Shape:
        if not (len(left) == len(right) >= 2 and left[:-2] == right[:-2] and left[-1] == right[-2]):
            raise ValueError(
                f"dot needs shapes [..., M, K] and [..., K, N], not {list(left)} and {list(right)}"
            )
        return self.shape((*left[:-1], right[-1]))

    def _accumulator(self: Semantic, acc: Any, type: dtype, shape: Shape) -> tensor:
        acc = self.constant(0, type, shape) if acc is None else self.to_tensor(acc)
        if acc.dtype != type or acc.handle.shape != shape:
            raise TypeError(f"the accumulator of this dot must be {type}{list(shape)}, not {acc}")
        return acc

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
        lhs, rhs = self._microscaled(lhs, lhs_format), self._microscaled(rhs, rhs_format)
        if not len(lhs.handle.shape) == len(rhs.handle.shape) >= 2:
            raise ValueError(f"dot_scaled needs two matrices, or two batches of them, not {lhs} and {rhs}")
        self.element_type(from_ir(factor_dtype([lhs.dtype.ir, rhs.dtype.ir])))
        k_packed = bool(lhs_k_pack), bool(rhs_k_pack)
        unpacked = map(unpacked_shape, (lhs.handle.type, rhs.handle.type), packed_axes(k_packed))
        left, right = map(self.shape, unpacked)
        shape, k = self._product_shape(left, right), left[-1]
        rows = (left[:-1], (*right[:-2], right[-1]))
        scales = [
            self._scale(x, each, k)
            for x, each in zip((lhs_scale, rhs_scale), rows, strict=True)
            if x is not None
        ]
        groups = [k // scale.handle.shape[-1] for scale in scales]
        if len(set(groups)) > 1:
            raise ValueError(
                f"Operands must have the same scale factor; (lhs: {groups[0]} vs rhs: {groups[1]})"
            )
        if acc is not None and not self.element_type(out_dtype).is_fp32():
            acc = self.cast(acc, float32)
        operands = lhs, rhs, self._accumulator(acc, float32, shape), *scales
        scaled = lhs_scale is not None, rhs_scale is not None
        attrs = {"scaled": scaled, "k_packed": k_packed, "fast_math": bool(fast_math)}
        return self.cast(self.emit(ops.dot_scaled, float32, *operands, **attrs), out_dtype)

    def _microscaled(self: Semantic, operand: Any, format: str) -> tensor:
        """An operand of `dot_scaled`, in the element type that stands for its format."""
        tile, type = self.to_tensor(operand), _FORMATS[choice("the format", format, list(_FORMATS))]
        if tile.dtype != type and not (tile.dtype.is_int() and tile.dtype.itemsize == type.itemsize):
            raise TypeError(f"an operand in the format {format} must be {type} or its bits, not {tile.dtype}")
        if format == "e2m1":
            self.element_type(float16)  # the decomposition decodes through it
        return self.bitcast(tile, type)

    def _scale(self: Semantic, scale: Any, rows: Shape, k: int) -> tensor:
        scale = self.to_tensor(scale)
        if scale.handle.shape not in scale_shapes(rows, k):
            raise ValueError(
                f"an operand with K = {k} needs scales of shape {list(rows)} + [K // 32] "
                f"or [K // 16], not {list(scale.handle.shape)}"
            )
        return scale if scale.dtype.is_floating() else self.bitcast(scale, uint8)
