"""The elementwise ops that NVIDIA's chips do in one instruction, many of them on two halves at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from terrazzo.codegen.llvm import Reg
from terrazzo.codegen.simt.native import HalfArithmetic
from terrazzo.ir import DType, Op, OpKind, ops
from terrazzo.ir.numerics import Number
from terrazzo.ir.types import bf16, f8e4nv, f8e5, f16, f32, i16, i32, u32

from terrazzo_nvidia.assembly import AssemblyWriter

_HALVES = (f16, bf16)
_FP8_FORMATS = {f8e4nv: "e4m3x2", f8e5: "e5m2x2"}


class ArithmeticInstructions(AssemblyWriter, HalfArithmetic):
    def op(self, kind: OpKind, *operands: Reg | Number, **attrs: Any) -> Reg:
        first = operands[0]
        if kind is ops.sqrt and attrs.get("approximate") and isinstance(first, Reg) and first.dtype is f32:
            return self.call("llvm.nvvm.sqrt.approx.f", f32, 1, first)
        return super().op(kind, *operands, **attrs)

    def op_on_pairs(self, op: Op) -> bool:
        if op.kind is ops.cast and _converts_pairs(op.operands[0].dtype, op.result.dtype):
            return op.attrs["rounding"] == "rtne"
        return super().op_on_pairs(op)

    def emit_pair(self, op: Op, operands: Sequence[Sequence[Reg]]) -> list[Reg]:
        if op.kind is ops.cast and _converts_pairs(op.operands[0].dtype, op.result.dtype):
            return self._convert_pair(operands[0], op.result.dtype)
        return super().emit_pair(op, operands)

    def _convert_pair(self, pair: Sequence[Reg], dtype: DType) -> list[Reg]:
        if dtype in _FP8_FORMATS:  # the first operand goes in the upper half
            word = self.compute(f"cvt.rn.satfinite.{_FP8_FORMATS[dtype]}.f32", i16, *pair[::-1])
        elif pair[0].dtype in _FP8_FORMATS:
            word = self.compute(f"cvt.rn.f16x2.{_FP8_FORMATS[pair[0].dtype]}", i32, *self.pack(pair))
        else:
            word = self.compute(f"cvt.rn.{dtype.name}x2.f32", i32, *pair[::-1])
        return self.unpack([word], dtype)

    def _op_cast(self, value: Reg, dtype: DType, rounding: str = "rtne") -> Reg:
        source = value.dtype
        if source is f32 and dtype in _HALVES:
            mode = "rn" if rounding == "rtne" else "rz"
            return self.compute(f"cvt.{mode}.{dtype.name}.f32", dtype, value)
        if source is f32 and dtype in (i32, u32):  # this saturates, and makes zero of NaN
            return self.compute(f"cvt.rzi.{'s' if dtype.is_signed else 'u'}32.f32", dtype, value)
        if _converts_pairs(source, dtype):
            return self._convert_pair([value, value], dtype)[0]
        return super()._op_cast(value, dtype, rounding)

    def _op_div(self, lhs: Reg, rhs: Reg, approximate: bool = False) -> Reg:
        if approximate and lhs.dtype is f32:
            return self.call("llvm.nvvm.div.full", f32, 1, lhs, rhs)
        return super()._op_div(lhs, rhs)

    def _op_exp(self, value: Reg, approximate: bool) -> Reg:
        return self.call("llvm.nvvm.ex2.approx.f", f32, 1, self.op(ops.mul, value, math.log2(math.e)))

    def _op_exp2(self, value: Reg) -> Reg:
        flush = ".ftz" * bool(self.options.enable_reflect_ftz)
        return self.call(f"llvm.nvvm.ex2.approx{flush}.f", f32, 1, value)

    def _op_rsqrt(self, value: Reg) -> Reg:
        return self.call("llvm.nvvm.rsqrt.approx.f", f32, 1, value)


def _converts_pairs(source: DType, target: DType) -> bool:
    return (source is f32 and (target in _HALVES or target in _FP8_FORMATS)) or (source, target) == (
        f8e4nv,
        f16,
    )
