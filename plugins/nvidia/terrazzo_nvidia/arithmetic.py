"""The elementwise ops that NVIDIA's chips do in one instruction, many of them on two halves at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.ir import DType, Op, OpKind, ops
from terrazzo.ir.numerics import Number
from terrazzo.ir.types import bf16, f8e4nv, f8e5, f16, f32, i16, i32, u32

from terrazzo_nvidia.assembly import AssemblyWriter
from terrazzo_nvidia.lowering import HALF_ARITHMETIC

#: As LLVM names the type, and as PTX and LLVM's intrinsics do.
_HALVES = {f16: ("half", "f16"), bf16: ("bfloat", "bf16")}
_EIGHTHS = {f8e4nv: "e4m3x2", f8e5: "e5m2x2"}


class ArithmeticInstructions(AssemblyWriter):
    def op(self, kind: OpKind, *operands: Reg | Number, **attrs: Any) -> Reg:
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Reg))
        if kind in HALF_ARITHMETIC and dtype in _HALVES:
            return self._on_halves(kind, [x if isinstance(x, Reg) else constant(x, dtype) for x in operands])
        if kind is ops.sqrt and dtype is f32 and attrs.get("approximate"):
            return self.call("llvm.nvvm.sqrt.approx.f", f32, 1, cast(Reg, operands[0]))
        return super().op(kind, *operands, **attrs)

    def op_on_pairs(self, op: Op) -> bool:
        if op.kind is ops.cast:
            return op.attrs["rounding"] == "rtne" and _converts_pairs(op.operands[0].dtype, op.result.dtype)
        return op.kind in HALF_ARITHMETIC and op.result.dtype in _HALVES

    def emit_pair(self, op: Op, operands: Sequence[Sequence[Reg]]) -> list[Reg]:
        dtype = op.result.dtype
        if op.kind is ops.cast:
            return self._convert_pair(operands[0], dtype)
        pairs = [self.reinterpret(self.pack(pair)[0], dtype) for pair in operands]
        return self.unpack([self.reinterpret(self._on_halves(op.kind, pairs), i32)], dtype)

    def _on_halves(self, kind: OpKind, operands: Sequence[Reg]) -> Reg:
        """They are never fused, since one rounding fewer would show at this precision."""
        first = operands[0]
        type, suffix = _HALVES[first.dtype]
        if first.lanes == 2:
            type, suffix = f"<2 x {type}>", f"v2{suffix}"
        refs = [self.raw(f"bitcast {operand} to {type}") for operand in operands]
        if kind is ops.fma:
            function = self.declare(f"llvm.fma.{suffix}", type, [type] * 3)
            result = self.raw(f"call {type} {function}({', '.join(f'{type} {ref}' for ref in refs)})")
        else:
            result = self.raw(f"f{kind.name} {type} {', '.join(refs)}")
        return self.emit(first.dtype, first.lanes, f"bitcast {type} {result} to {first.type}")

    def _convert_pair(self, pair: Sequence[Reg], dtype: DType) -> list[Reg]:
        if dtype in _EIGHTHS:  # the first operand goes in the upper half
            word = self.compute(f"cvt.rn.satfinite.{_EIGHTHS[dtype]}.f32", i16, *pair[::-1])
        elif pair[0].dtype in _EIGHTHS:
            word = self.compute(f"cvt.rn.f16x2.{_EIGHTHS[pair[0].dtype]}", i32, *self.pack(pair))
        else:
            word = self.compute(f"cvt.rn.{_HALVES[dtype][1]}x2.f32", i32, *pair[::-1])
        return self.unpack([word], dtype)

    def _op_cast(self, value: Reg, dtype: DType, rounding: str = "rtne") -> Reg:
        source = value.dtype
        if source is f32 and dtype in _HALVES:
            mode = "rn" if rounding == "rtne" else "rz"
            return self.compute(f"cvt.{mode}.{_HALVES[dtype][1]}.f32", dtype, value)
        if source is f32 and dtype in (i32, u32):  # this saturates, and makes zero of NaN
            return self.compute(f"cvt.rzi.{'s' if dtype.is_signed else 'u'}32.f32", dtype, value)
        if _converts_pairs(source, dtype):
            return self._convert_pair([value, value], dtype)[0]
        return super()._op_cast(value, dtype, rounding)

    def _op_div(self, lhs: Reg, rhs: Reg, approximate: bool = False) -> Reg:
        if approximate and lhs.dtype is f32:
            return self.call("llvm.nvvm.div.full", f32, 1, lhs, rhs)
        return super()._op_div(lhs, rhs)

    def _op_exp2(self, value: Reg) -> Reg:
        flush = ".ftz" * bool(self.options.enable_reflect_ftz)
        return self.call(f"llvm.nvvm.ex2.approx{flush}.f", f32, 1, value)

    def _op_rsqrt(self, value: Reg) -> Reg:
        return self.call("llvm.nvvm.rsqrt.approx.f", f32, 1, value)


def _converts_pairs(source: DType, target: DType) -> bool:
    return (source is f32 and (target in _HALVES or target in _EIGHTHS)) or (source, target) == (f8e4nv, f16)
