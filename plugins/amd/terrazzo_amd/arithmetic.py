"""The elementwise ops that AMD's chips have instructions for, and the rules that reduce the rest to them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.native import HalfArithmetic, gpu_rules
from terrazzo.ir import Builder, DType, Op, OpKind, Value, ops
from terrazzo.ir.numerics import Number
from terrazzo.ir.types import bf16, f16, f32, i1, i16, i32
from terrazzo.passes import Rule

from terrazzo_amd.chips import Chip

if TYPE_CHECKING:
    from terrazzo_amd.backend import HIPOptions

#: CDNA has packed instructions, such as v_pk_fma_f32, that do these ops on two f32.
_PACKED = (ops.add, ops.sub, ops.mul, ops.fma)


@functools.cache
def rules(chip: Chip) -> dict[OpKind, Rule]:
    narrow = [f16, *map(DType.named, chip.float8)]
    casts = {(f32, dtype, "rtne") for dtype in (*narrow, bf16)} | {(dtype, f32, "rtne") for dtype in narrow}
    return gpu_rules({ops.load: _fetch_again}, [f16], casts, has_exp=True)


def _fetch_again(b: Builder, op: Op) -> Value | None:
    """Of the cache modifiers only `.cv` changes what a load may see. A volatile load bypasses the caches."""
    if op.attrs["cache"] != ".cv":
        return None
    return b.emit(ops.load, *op.operands, **op.attrs | {"cache": "", "volatile": True})


class ArithmeticInstructions(HalfArithmetic):
    chip: Chip
    options: HIPOptions

    def op(self, kind: OpKind, *operands: Reg | Number, **attrs: Any) -> Reg:
        first = operands[0]
        if kind is ops.sqrt and attrs.get("approximate") and isinstance(first, Reg) and first.dtype is f32:
            return self._root(first)
        return super().op(kind, *operands, **attrs)

    def op_on_pairs(self, op: Op) -> bool:
        is_own = self._makes_float8(op) or self._packs_singles(op) or self._scales_powers(op)
        return is_own or super().op_on_pairs(op)

    def _scales_powers(self, op: Op) -> bool:
        keeps_denormals = op.kind is ops.exp or (op.kind is ops.exp2 and not self.options.allow_flush_denorm)
        return self.chip.is_cdna and keeps_denormals and op.result.dtype is f32

    def _packs_singles(self, op: Op) -> bool:
        return self.chip.is_cdna and op.kind in _PACKED and op.result.dtype is f32

    def _makes_float8(self, op: Op) -> bool:
        return op.kind is ops.cast and op.result.dtype.name in self.chip.float8

    def emit_pair(self, op: Op, operands: Sequence[Sequence[Reg]]) -> list[Reg]:
        if self._makes_float8(op):
            return self._to_float8(operands[0], op.result.dtype)
        if self._packs_singles(op):
            return self.elements(self.op(op.kind, *map(self.vector, operands), **op.attrs))
        if self._scales_powers(op):
            return self._powers(operands[0], math.log2(math.e) if op.kind is ops.exp else 1.0)
        return super().emit_pair(op, operands)

    def _powers(self, pair: Sequence[Reg], factor: float) -> list[Reg]:
        """`exp2(x * factor)`. An exponent below -126 is raised by 24, and its power scaled back.

        LLVM's `exp2` does the like by a comparison and selects, which have no packed forms.
        """
        exponents = self.op(ops.mul, self.vector(pair), factor)
        # Exactly 0 or 1, since floats near 126 are 2^-17 apart. The chip limits a result to [0, 1] for free.
        gaps = (self.op(ops.fma, x, -(2.0**17), -126 * 2.0**17) for x in self.elements(exponents))
        is_low = self.vector([self.op(ops.minimum, self.op(ops.maximum, x, 0.0), 1.0) for x in gaps])
        raised = self.elements(self.op(ops.fma, is_low, 24.0, exponents))
        powers = self.vector([self._op_exp2_ftz(x) for x in raised])
        return self.elements(self.op(ops.mul, powers, self.op(ops.fma, is_low, 2.0**-24 - 1, 1.0)))

    def _op_cast(self, value: Reg, dtype: DType, rounding: str = "rtne") -> Reg:
        if dtype.name in self.chip.float8:
            return self._to_float8([value, value], dtype)[0]
        if value.dtype.name in self.chip.float8:
            name, word = self._float8_name(value.dtype), self.convert("zext", value, i32)
            return self.call(f"llvm.amdgcn.cvt.f32.{name}", f32, 1, word, self.zero())
        if dtype is bf16:
            return self.emit(bf16, 1, f"bitcast bfloat {self.raw(f'fptrunc {value} to bfloat')} to i16")
        if value.dtype is f32 and dtype.is_integer and dtype.bits == 32:
            return self.call(f"llvm.fpto{'s' if dtype.is_signed else 'u'}i.sat.i32.f32", dtype, 1, value)
        return super()._op_cast(value, dtype, rounding)

    def _float8_name(self, dtype: DType) -> str:
        return ("fp8", "bf8")[self.chip.float8.index(dtype.name)]

    def _to_float8(self, pair: Sequence[Reg], dtype: DType) -> list[Reg]:
        """The instruction overflows, where the language saturates."""
        assert dtype.format is not None
        largest = dtype.format.largest

        def saturated(x: Reg) -> Reg:
            limited = self.op(ops.minimum, self.op(ops.maximum, x, -largest), largest)
            return self.op(ops.select, self.op(ops.ne, x, x), x, limited)

        name = f"llvm.amdgcn.cvt.pk.{self._float8_name(dtype)}.f32"
        word = self.call(name, i32, 1, *map(saturated, pair), self.zero(), constant(False, i1))
        return self.unpack([self.cast(word, i16)], dtype)

    # `!fpmath` allows an error, in ulp. LLVM then takes the hardware's estimate, and scales denormals for it.

    def _root(self, value: Reg, flags: str = "") -> Reg:
        function = self.declare("llvm.sqrt.f32", "float", ["float"])
        return self.emit(f32, 1, f"call {flags}float {function}({value}), !fpmath !{{float 1.0}}")

    def _op_rsqrt(self, value: Reg) -> Reg:
        root = self._root(value, "contract ")
        return self.emit(f32, 1, f"fdiv contract float 1.0, {root.ref}, !fpmath !{{float 1.0}}")

    def _op_div(self, lhs: Reg, rhs: Reg, approximate: bool = False) -> Reg:
        if approximate and lhs.dtype is f32:
            return self.emit(f32, 1, f"fdiv {lhs}, {rhs.ref}, !fpmath !{{float 2.5}}")
        return super()._op_div(lhs, rhs)

    def _op_exp(self, value: Reg, approximate: bool) -> Reg:
        return self.intrinsic("exp2", self.op(ops.mul, value, math.log2(math.e)))

    def _op_exp2(self, value: Reg) -> Reg:
        """v_exp_f32 flushes denormal results. LLVM's `exp2` keeps them, by scaling."""
        return self._op_exp2_ftz(value) if self.options.allow_flush_denorm else self.intrinsic("exp2", value)

    def _op_exp2_ftz(self, value: Reg) -> Reg:
        return self.intrinsic("amdgcn.exp2", value)

    def _op_rcp_ftz(self, value: Reg) -> Reg:
        return self.intrinsic("amdgcn.rcp", value)
