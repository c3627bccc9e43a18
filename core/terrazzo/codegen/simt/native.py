"""Arithmetic that GPUs have instructions for: that of 16-bit floats, and `exp2` and `rsqrt` of f32."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.math import MATH_RULES, NARROW_FLOAT_RULES, conversion_rules
from terrazzo.codegen.math.conversions import Cast
from terrazzo.codegen.math.narrow import bf16_fma_in_f32
from terrazzo.codegen.simt.emitter.writer import HALF_TYPES, ThreadWriter
from terrazzo.codegen.simt.passes.halves import narrow_arithmetic
from terrazzo.ir import Builder, DType, Expr, Op, OpKind, Value, ops
from terrazzo.ir.numerics import Number
from terrazzo.ir.types import bf16, f8e5, f16, f32, i1, i8, i32, u8
from terrazzo.passes import Rule, chain_rules

_COMPARISONS = {ops.eq: "oeq", ops.ne: "une", ops.lt: "olt", ops.le: "ole"}
_HALF_ARITHMETIC = (ops.add, ops.sub, ops.mul, ops.fma, ops.minimum, ops.maximum, *_COMPARISONS)
#: The ops that give the same bits whether they work on a word or on each half of it.
_BITWISE = (ops.and_, ops.or_, ops.xor, ops.select)
#: The types that become f16 by being put in one of its bytes.
_BYTES = (f8e5, i8, u8)


def gpu_rules(
    own: Mapping[OpKind, Rule], halves: Collection[DType], casts: Collection[Cast], has_exp: bool = False
) -> dict[OpKind, Rule]:
    """A plugin's `own` rules, then the core's. They leave `casts`, `exp2` and `rsqrt` of f32, and what
    `HalfArithmetic` writes for `halves`. `has_exp` leaves the approximate `exp` of f32 too, which must not
    go through an `exp2` that flushes to zero."""
    casts = {*casts, (bf16, f32, "rtne"), *((dtype, f16, "rtne") for dtype in _BYTES)}
    shorter: dict[OpKind, Rule] = {
        ops.exp: _fast_exp,
        ops.fma: bf16_fma_in_f32,
        ops.cast: functools.partial(narrow_arithmetic, halves),
    }
    rules = chain_rules(own, shorter, NARROW_FLOAT_RULES, MATH_RULES, conversion_rules(casts))
    native = dict.fromkeys(_HALF_ARITHMETIC, halves) | dict.fromkeys((ops.exp2, ops.rsqrt), (f32,))
    if has_exp:
        exact = rules[ops.exp]
        rules[ops.exp] = lambda b, op: None if _is_fast(op) else exact(b, op)
    return rules | {kind: _except_for(dtypes, rules[kind]) for kind, dtypes in native.items()}


def _except_for(dtypes: Collection[DType], rule: Rule) -> Rule:
    return lambda b, op: None if op.operands[0].dtype in dtypes else rule(b, op)


def _is_fast(exp: Op) -> bool:
    return exp.result.dtype is f32 and exp.attrs["approximate"]


def _fast_exp(b: Builder, op: Op) -> Value | None:
    if not _is_fast(op):
        return None
    return b.emit(ops.exp2, (Expr(b, op.operands[0]) * math.log2(math.e)).value)


class HalfArithmetic(ThreadWriter):
    """Sums, products, extrema and comparisons of f16 and bf16, and casts from bytes to f16, two at a time if
    they can be. Halves stay in the words that they were loaded in for as long as possible."""

    def op(self, kind: OpKind, *operands: Reg | Number, **attrs: Any) -> Reg:
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Reg))
        if kind in _HALF_ARITHMETIC and dtype in HALF_TYPES:
            regs = [x if isinstance(x, Reg) else constant(x, dtype) for x in operands]
            return self._on_halves(kind, regs, **attrs)
        if kind in _BITWISE and (half := self._within_words(kind, operands)):
            return half
        if kind is ops.cast and dtype in _BYTES and attrs["dtype"] is f16:
            return self._widened_bytes(2 * [x for x in operands if isinstance(x, Reg)])[0]
        return super().op(kind, *operands, **attrs)

    def _place_of_half(self, value: Reg) -> tuple[Reg, int] | None:
        return self.places.get(value.ref) if value.dtype.bits == 16 else None

    def _within_words(self, kind: OpKind, operands: Sequence[Reg | Number]) -> Reg | None:
        """Work on whole words, if each operand is a constant or the same half of one."""
        condition, data = tuple(operands[:-2]), [x for x in operands[-2:] if isinstance(x, Reg)]
        places = [self._place_of_half(x) for x in data if x.known is None]
        if len(data) < 2 or not places or not all(places) or len({x[1] for x in places if x}) > 1:
            return None
        words = [self.places[x.ref][0] if x.known is None else self.pack([x, x])[0] for x in data]
        word = self.remember((kind, *condition, *words), lambda: self.op(kind, *condition, *words))
        position = next(x[1] for x in places if x)
        return self.unpack([word], data[0].dtype)[position]

    def _op_cast(self, value: Reg, dtype: DType, rounding: str = "rtne") -> Reg:
        if value.dtype is not bf16 or dtype is not f32:
            return super()._op_cast(value, dtype, rounding)
        word, upper = self._place_of_half(value) or (self.convert("zext", value, i32), 0)
        bits = (
            self.op(ops.and_, word, -1 << 16) if upper else self.instruction("shl", word, constant(16, i32))
        )
        return self.reinterpret(bits, f32)

    def op_on_pairs(self, op: Op) -> bool:
        if op.kind is ops.cast:
            return op.operands[0].dtype in _BYTES and op.result.dtype is f16
        return op.kind in _HALF_ARITHMETIC and op.operands[0].dtype in HALF_TYPES

    def emit_pair(self, op: Op, operands: Sequence[Sequence[Reg]]) -> list[Reg]:
        if op.kind is ops.cast:
            return self._widened_bytes(operands[0])
        dtype = op.operands[0].dtype
        pairs = [self.reinterpret(self.pack(pair)[0], dtype) for pair in operands]
        both = self._on_halves(op.kind, pairs, **op.attrs)
        return self.elements(both) if both.dtype is i1 else self.unpack([self.reinterpret(both, i32)], dtype)

    def _widened_bytes(self, pair: Sequence[Reg]) -> list[Reg]:
        """Two bytes as f16. An e5m2 is the upper byte of its f16.

        0x6400 is 1024.0, whose last bit is worth 1, so 0x6400 | n is 1024 + n, and subtracting gives n.
        A signed byte first has its sign bit flipped, which adds 128.
        """
        dtype = pair[0].dtype
        if dtype is f8e5:
            return self.unpack(self.pack([byte for x in pair for byte in (self.zero(dtype), x)]), f16)
        (word,) = self.pack([byte for x in pair for byte in (x, constant(0x64, dtype))])
        word = self.op(ops.xor, word, 0x00800080) if dtype.is_signed else word
        bias = self.vector([constant(1024 + 128 * dtype.is_signed, f16)] * 2)
        return self.unpack(
            [self.reinterpret(self._on_halves(ops.sub, [self.reinterpret(word, f16), bias]), i32)], f16
        )

    def as_halves(self, value: Reg) -> tuple[str, str]:
        """LLVM's own type for a scalar or vector of f16 or bf16, and the value in it."""
        name = HALF_TYPES[value.dtype]
        type = name if value.lanes == 1 else f"<{value.lanes} x {name}>"
        return type, self.raw(f"bitcast {value} to {type}")

    def _on_halves(self, kind: OpKind, operands: Sequence[Reg], propagate_nan: bool = False) -> Reg:
        """Arithmetic on halves is never contracted: at this precision one rounding fewer would show."""
        first, typed = operands[0], [self.as_halves(operand) for operand in operands]
        type, refs = typed[0][0], ", ".join(ref for _, ref in typed)
        if kind in _COMPARISONS:
            return self.emit(i1, first.lanes, f"fcmp {_COMPARISONS[kind]} {type} {refs}")
        if kind in (ops.add, ops.sub, ops.mul):
            result = self.raw(f"f{kind.name} {type} {refs}")
        else:
            name = kind.name if kind is ops.fma or propagate_nan else f"{kind.name[:3]}num"
            function = self.declare(
                f"llvm.{name}.{'v2' * (first.lanes == 2)}{first.dtype.name}", type, [type] * len(typed)
            )
            result = self.raw(f"call {type} {function}({', '.join(map(' '.join, typed))})")
        return self.emit(first.dtype, first.lanes, f"bitcast {type} {result} to {first.type}")
