"""The IR's elementwise ops as LLVM instructions, on scalars or vectors, with no undefined behaviour.

Floats must be f32 or f64, and transcendental functions gone: see `terrazzo.codegen.math`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from terrazzo.codegen.llvm.text import FunctionWriter, Reg, constant, type_name, type_suffix
from terrazzo.ir import DType, OpKind, ops, types
from terrazzo.ir.numerics import Number
from terrazzo.ir.types import f32, f64, i1, i64

_BINARY = {ops.add: "add", ops.sub: "sub", ops.mul: "mul", ops.and_: "and", ops.or_: "or", ops.xor: "xor"}
_COMPARISONS = {ops.eq: ("eq", "oeq"), ops.ne: ("ne", "une"), ops.lt: ("lt", "olt"), ops.le: ("le", "ole")}
_INTRINSICS = {
    ops.sqrt: "sqrt",
    ops.fma: "fma",
    ops.floor: "floor",
    ops.ceil: "ceil",
    ops.trunc: "trunc",
    ops.rint: "rint",
}
_INTEGER_FOLDS: dict[OpKind, Callable[[Any, Any], Any]] = {
    ops.add: operator.add,
    ops.sub: operator.sub,
    ops.mul: operator.mul,
    ops.and_: operator.and_,
    ops.minimum: min,
    ops.maximum: max,
    ops.eq: operator.eq,
    ops.lt: operator.lt,
    ops.le: operator.le,
}


def _method_for(kind: OpKind) -> str:
    """A plugin's op goes without its prefix."""
    return f"_op_{kind.name.rpartition('.')[2]}"


class ArithmeticWriter(FunctionWriter):
    """The method for an op is `_op_<name>`. A back end overrides those that its hardware does better."""

    def __init__(self, contract: bool) -> None:
        super().__init__()
        self._float_flags = " contract" if contract else ""
        #: The pointer and the offset that each vector of pointers was made from.
        self._advanced: dict[str, tuple[Reg, Reg]] = {}

    def supports(self, kind: OpKind) -> bool:
        return (
            kind in _BINARY or kind in _COMPARISONS or kind in _INTRINSICS or hasattr(self, _method_for(kind))
        )

    def op(self, kind: OpKind, *operands: Reg | Number, **attrs: Any) -> Reg:
        """Apply an elementwise op. Scalars are repeated, and a number takes the last register's type."""
        typed = [operand for operand in operands if isinstance(operand, Reg)]
        regs = [x if isinstance(x, Reg) else constant(x, typed[-1].dtype) for x in operands]
        if (folded := self._fold(kind, regs)) is not None:
            return folded
        lanes = max(reg.lanes for reg in regs)
        regs = [self.splat(reg, lanes) for reg in regs]
        if kind in _BINARY:
            prefix, flags = ("f", self._float_flags) if regs[0].dtype.is_float else ("", "")
            return self.instruction(f"{prefix}{_BINARY[kind]}{flags}", *regs)
        if kind in _COMPARISONS:
            return self._compare(kind, *regs)
        if kind in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[kind], *regs)
        return getattr(self, _method_for(kind))(*regs, **attrs)

    def _fold(self, kind: OpKind, regs: list[Reg]) -> Reg | None:
        """Enough folding for index arithmetic and masks, so that a caller can see what is constant."""
        if kind is ops.select and regs[0].known is not None:
            return regs[1 if regs[0].known else 2]
        if kind not in _INTEGER_FOLDS or regs[0].dtype.is_float or regs[0].dtype.is_pointer:
            return None
        lhs, rhs = regs
        if lhs.known is not None and rhs.known is not None:
            return constant(
                _INTEGER_FOLDS[kind](lhs.known, rhs.known), i1 if kind in _COMPARISONS else lhs.dtype
            )
        if lhs.known is not None and kind.commutative:
            lhs, rhs = rhs, lhs
        if rhs.known == 0 and kind in (ops.add, ops.sub, ops.mul, ops.and_):
            return lhs if kind in (ops.add, ops.sub) else rhs
        return lhs if rhs.known == 1 and (kind is ops.mul or (kind is ops.and_ and lhs.dtype is i1)) else None

    def instruction(self, name: str, lhs: Reg, rhs: Reg) -> Reg:
        return self.emit(lhs.dtype, lhs.lanes, f"{name} {lhs}, {rhs.ref}")

    def intrinsic(self, name: str, first: Reg, *rest: Reg) -> Reg:
        """Call `llvm.<name>`, whose result has the type of its first argument."""
        return self.call(
            f"llvm.{name}.{type_suffix(first.dtype, first.lanes)}", first.dtype, first.lanes, first, *rest
        )

    def convert(self, name: str, value: Reg, dtype: DType) -> Reg:
        return self.emit(dtype, value.lanes, f"{name} {value} to {type_name(dtype, value.lanes)}")

    def cast(self, value: Reg, dtype: DType) -> Reg:
        if value.known is not None and value.dtype.is_integer and dtype.is_integer:
            return constant(value.known, dtype, value.lanes)
        return value if value.dtype is dtype else self._op_cast(value, dtype)

    def any_of(self, mask: Reg) -> Reg:
        return self._across_lanes("or", mask)

    def all_of(self, mask: Reg) -> Reg:
        return self._across_lanes("and", mask)

    def _across_lanes(self, name: str, mask: Reg) -> Reg:
        if mask.lanes == 1 or mask.known is not None:
            return self.lane(mask, 0)
        return self.call(f"llvm.vector.reduce.{name}.{type_suffix(i1, mask.lanes)}", i1, 1, mask)

    def _compare(self, kind: OpKind, lhs: Reg, rhs: Reg) -> Reg:
        if lhs.dtype.is_pointer and lhs.lanes > 1:
            lhs, rhs = (self._op_bitcast(side, types.u64) for side in (lhs, rhs))
        integer, floating = _COMPARISONS[kind]
        sign = "" if kind.commutative else "s" if lhs.dtype.is_signed else "u"
        test = f"fcmp {floating}" if lhs.dtype.is_float else f"icmp {sign}{integer}"
        return self.emit(i1, lhs.lanes, f"{test} {lhs}, {rhs.ref}")

    def _op_div(self, lhs: Reg, rhs: Reg, approximate: bool = False) -> Reg:
        if lhs.dtype.is_float:
            return self.instruction("fdiv", lhs, rhs)
        return self.divide_integers("div", lhs, self._safe_divisor(lhs, rhs))

    def _op_rem(self, lhs: Reg, rhs: Reg) -> Reg:
        return self.divide_integers("rem", lhs, self._safe_divisor(lhs, rhs))

    def divide_integers(self, name: str, lhs: Reg, rhs: Reg) -> Reg:
        """`name` is "div" or "rem", and the division is known not to trap."""
        return self.instruction(("s" if lhs.dtype.is_signed else "u") + name, lhs, rhs)

    def _safe_divisor(self, lhs: Reg, rhs: Reg) -> Reg:
        if rhs.known not in (None, 0, -1):
            return rhs
        traps = self.op(ops.eq, rhs, 0)
        if lhs.dtype.is_signed:
            overflows = self.op(ops.and_, self.op(ops.eq, lhs, lhs.dtype.lowest), self.op(ops.eq, rhs, -1))
            traps = self.op(ops.or_, traps, overflows)
        return self.splat(self.op(ops.select, traps, 1, rhs), lhs.lanes)

    def _op_mulhi(self, lhs: Reg, rhs: Reg) -> Reg:
        bits, lanes = lhs.dtype.bits, lhs.lanes
        wide = f"i{2 * bits}" if lanes == 1 else f"<{lanes} x i{2 * bits}>"
        extend = "sext" if lhs.dtype.is_signed else "zext"
        left, right = (self.emit(lhs.dtype, lanes, f"{extend} {reg} to {wide}").ref for reg in (lhs, rhs))
        product = self.emit(lhs.dtype, lanes, f"mul {wide} {left}, {right}").ref
        count = bits if lanes == 1 else f"splat (i{2 * bits} {bits})"
        upper = self.emit(lhs.dtype, lanes, f"lshr {wide} {product}, {count}").ref
        return self.emit(lhs.dtype, lanes, f"trunc {wide} {upper} to {lhs.type}")

    def _op_neg(self, value: Reg) -> Reg:
        if value.dtype.is_float:
            return self.emit(value.dtype, value.lanes, f"fneg {value}")
        return self.op(ops.sub, 0, value)

    def _op_abs(self, value: Reg) -> Reg:
        if value.dtype.is_float:
            return self.intrinsic("fabs", value)
        return self.intrinsic("abs", value, constant(False, i1)) if value.dtype.is_signed else value

    def _op_minimum(self, lhs: Reg, rhs: Reg, propagate_nan: bool = False) -> Reg:
        return self.extremum("min", lhs, rhs, propagate_nan)

    def _op_maximum(self, lhs: Reg, rhs: Reg, propagate_nan: bool = False) -> Reg:
        return self.extremum("max", lhs, rhs, propagate_nan)

    def extremum(self, name: str, lhs: Reg, rhs: Reg, propagate_nan: bool) -> Reg:
        """`name` is "min" or "max"."""
        if lhs.dtype.is_float:
            return self.intrinsic(name + ("imum" if propagate_nan else "num"), lhs, rhs)
        return self.intrinsic(("s" if lhs.dtype.is_signed else "u") + name, lhs, rhs)

    def _op_shl(self, value: Reg, count: Reg) -> Reg:
        return self._shift("shl", value, count)

    def _op_shr(self, value: Reg, count: Reg) -> Reg:
        if not value.dtype.is_signed:
            return self._shift("lshr", value, count)
        limited = self.op(ops.minimum, self._unsigned(count), value.dtype.bits - 1)
        return self.instruction("ashr", value, self.splat(limited, value.lanes))

    def _shift(self, name: str, value: Reg, count: Reg) -> Reg:
        inside = self.op(ops.lt, self._unsigned(count), value.dtype.bits)
        return self.op(ops.select, inside, self.instruction(name, value, count), 0)

    def _unsigned(self, value: Reg) -> Reg:
        return self.cast(value, types.integer(value.dtype.bits, signed=False))

    def _op_select(self, condition: Reg, if_true: Reg, if_false: Reg) -> Reg:
        return self.emit(if_true.dtype, if_true.lanes, f"select {condition}, {if_true}, {if_false}")

    def _op_addptr(self, pointer: Reg, offset: Reg) -> Reg:
        assert pointer.dtype.pointee is not None
        element = f"i{8 * pointer.dtype.pointee.bytes}"
        offset = self.cast(offset, i64)
        result = self.emit(pointer.dtype, pointer.lanes, f"getelementptr {element}, {pointer}, {offset}")
        if result.lanes > 1:
            self._advanced[result.ref] = pointer, offset
        return result

    def _addresses(self, pointer: Reg) -> Reg:
        """Computed anew in integers, since LLVM can abort on a comparison of two vector `getelementptr`s."""
        if pointer.ref not in self._advanced:
            return self.convert("ptrtoint", pointer, i64)
        base, offset = self._advanced[pointer.ref]
        assert base.dtype.pointee is not None
        return self.op(ops.add, self._addresses(base), self.op(ops.mul, offset, base.dtype.pointee.bytes))

    def _op_bitcast(self, value: Reg, dtype: DType) -> Reg:
        if type_name(value.dtype) == type_name(dtype):
            return Reg(dtype, value.lanes, value.ref)
        if value.dtype.is_pointer:
            return self._op_bitcast(self._addresses(value), dtype)
        if dtype.is_pointer:
            return self.convert("inttoptr", self._op_bitcast(value, i64), dtype)
        return self.convert("bitcast", value, dtype)

    def _op_cast(self, value: Reg, dtype: DType, rounding: str = "rtne") -> Reg:
        source = value.dtype
        if dtype is i1:
            return self.op(ops.ne, value, 0)
        if types.f16 in (source, dtype):
            return self._cast_half(value, dtype)
        if source.is_float:
            if dtype.is_float:
                return self.convert("fpext" if dtype is f64 else "fptrunc", value, dtype)
            return self._saturate(value, dtype)
        if dtype.is_float:
            return self.convert("sitofp" if source.is_signed else "uitofp", value, dtype)
        if dtype.bits == source.bits:
            return Reg(dtype, value.lanes, value.ref)
        return self.convert(
            "trunc" if dtype.bits < source.bits else "sext" if source.is_signed else "zext", value, dtype
        )

    def _cast_half(self, value: Reg, dtype: DType) -> Reg:
        """Between f16 and f32, for targets with that instruction."""
        lanes = value.lanes
        half = "half" if lanes == 1 else f"<{lanes} x half>"
        if dtype is f32:
            bits = self.emit(dtype, lanes, f"bitcast {value} to {half}").ref
            return self.emit(dtype, lanes, f"fpext {half} {bits} to {type_name(dtype, lanes)}")
        rounded = self.emit(dtype, lanes, f"fptrunc {value} to {half}").ref
        return self.emit(dtype, lanes, f"bitcast {half} {rounded} to {type_name(dtype, lanes)}")

    def _saturate(self, value: Reg, dtype: DType) -> Reg:
        """Spelt out, since LLVM converts a vector lane by lane when asked to saturate."""
        result = self.convert("fptosi" if dtype.is_signed else "fptoui", value, dtype)
        result = self.op(ops.select, self.op(ops.le, float(dtype.lowest), value), result, dtype.lowest)
        result = self.op(ops.select, self.op(ops.le, float(dtype.highest + 1), value), dtype.highest, result)
        return self.op(ops.select, self.op(ops.ne, value, value), 0, result) if dtype.is_signed else result
