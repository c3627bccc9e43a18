"""Type promotion, the operators, and the builtins that are operators with options."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from terrazzo.ir import OpKind, ops
from terrazzo.language.builtins.coercion import Operand, literal_type
from terrazzo.language.builtins.core import ACTIVE, builtin_for, plain_builtin
from terrazzo.language.tile import tensor, tensor_method
from terrazzo.language.types import (
    bfloat16,
    dtype,
    float16,
    float32,
    float64,
    get_int_dtype,
    int1,
    int32,
    int64,
    uint8,
)

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


def _invalid(what: str, *operands: Any) -> TypeError:
    types = " and ".join(str(x.dtype if isinstance(x, tensor) else type(x).__name__) for x in operands)
    return TypeError(f"invalid operands of type {types} for {what}")


def _is_pointer(operand: Any) -> bool:
    return isinstance(operand, tensor) and operand.dtype.is_ptr()


class ArithmeticRules:
    _allows_overflow = False

    @contextlib.contextmanager
    def allow_overflow(self: Semantic) -> Iterator[None]:
        """For library code, which computes on bits and counts on integers to wrap."""
        outer, self._allows_overflow = self._allows_overflow, True
        try:
            yield
        finally:
            self._allows_overflow = outer

    def integer_type(self: Semantic, lhs: dtype, rhs: dtype) -> dtype:
        """C's rule without its widening to int: the wider type, and of equal widths the unsigned one."""
        return max(lhs, rhs, key=lambda type: (type.int_bitwidth, type.is_int_unsigned()))

    def common_type(self: Semantic, lhs: dtype, rhs: dtype, divides: bool = False) -> dtype:
        """The type in which two tensors combine. `divides` is for `/`, `//` and `%`."""
        if lhs.is_int() and rhs.is_int():
            if divides and lhs.int_signedness != rhs.int_signedness:
                raise TypeError(
                    f"Cannot use /, // or % with {lhs} and {rhs} because they have different signedness. "
                    "Cast one of them."
                )
            return self.integer_type(lhs, rhs)
        if lhs.is_ptr() or rhs.is_ptr():
            if lhs != rhs:
                raise TypeError(f"invalid operands of type {lhs} and {rhs}")
            return lhs
        if float64 in (lhs, rhs):
            return float64
        if divides or float32 in (lhs, rhs):
            return float32
        if lhs == rhs:
            return lhs
        if float16 in (lhs, rhs) or (lhs.is_fp8() and rhs.is_fp8()):
            return float16
        if bfloat16 in (lhs, rhs):
            return float32
        raise TypeError(f"invalid operands of type {lhs} and {rhs}: cast the 8-bit float first")

    def result_type(self: Semantic, operands: list[Operand], divides: bool = False) -> dtype:
        """Python numbers take the tensors' type, unless they are of a higher kind: bool < integer < float."""
        types = [operand.dtype for operand in operands if isinstance(operand, tensor)]
        literals = [literal_type(operand) for operand in operands if not isinstance(operand, tensor)]
        if types and literals and not any(type.is_ptr() for type in types):
            kind = max(type.kind().value for type in types)
            literals = [type for type in literals if type.kind().value > kind]
        types += literals
        return functools.reduce(lambda lhs, rhs: self.common_type(lhs, rhs, divides), types, types[0])

    def promote(self: Semantic, *operands: Any, divides: bool = False) -> list[tensor]:
        """The operands in one type and shape."""
        checked = [self.operand(operand) for operand in operands]
        type = self.result_type(checked, divides)
        for operand in checked:
            if not isinstance(operand, tensor) and not type.holds(operand):
                raise ValueError(f"the scalar {operand} is out of range for {type}. Cast the tensor first.")
        return self.broadcast(
            *[self.cast(x, type) if isinstance(x, tensor) else self.constant(x, type) for x in checked]
        )

    def _compute(self: Semantic, kind: OpKind, *operands: tensor, **attrs: Any) -> tensor:
        """An op on numbers of one type. Bools and 8-bit floats widen: the IR does no arithmetic on them."""
        type = operands[0].dtype
        if type.is_ptr():
            raise _invalid(kind.name, *operands)
        if not (type.is_bool() or type.is_fp8()):
            return self.emit(kind, type, *operands, **attrs)
        wide = uint8 if type.is_bool() else float32
        result = self.emit(kind, wide, *[self.cast(operand, wide) for operand in operands], **attrs)
        return self.cast(self.and_(result, 1) if type.is_bool() else result, type)

    def _wrapping(self: Semantic, kind: OpKind, lhs: Any, rhs: Any, sanitize_overflow: bool) -> tensor:
        lhs, rhs = self.promote(lhs, rhs)
        type, options = lhs.dtype, self.options
        checked = sanitize_overflow and options.debug and options.sanitize_overflow
        if checked and not self._allows_overflow and type.is_int() and 1 < type.int_bitwidth < 64:
            exact = self.emit(kind, int64, self.cast(lhs, int64), self.cast(rhs, int64))
            fits = self.equal(self.cast(self.cast(exact, type), int64), exact)
            self.check(fits, f"{type} overflow detected for operation {kind.name}")
        return self._compute(kind, lhs, rhs)

    def _offset(self: Semantic, pointer: tensor, offset: Any) -> tensor:
        offset = self.to_tensor(offset)
        if not offset.dtype.is_int():
            raise _invalid("pointer arithmetic", pointer, offset)
        return self.cast(offset, int32) if offset.dtype.int_bitwidth < 32 else offset

    def add(self: Semantic, x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
        """`x + y`. With `sanitize_overflow=False` it may wrap in debug mode too."""
        if _is_pointer(x) or _is_pointer(y):
            pointer, offset = (x, y) if _is_pointer(x) else (y, x)
            return self.emit(
                ops.addptr, pointer.dtype, *self.broadcast(pointer, self._offset(pointer, offset))
            )
        return self._wrapping(ops.add, x, y, sanitize_overflow)

    def sub(self: Semantic, x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
        """`x - y`. With `sanitize_overflow=False` it may wrap in debug mode too."""
        if _is_pointer(x):
            offset = self._offset(x, y)
            return self.add(x, self.minus(offset if offset.dtype.is_int32() else self.cast(offset, int64)))
        return self._wrapping(ops.sub, x, y, sanitize_overflow)

    def mul(self: Semantic, x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
        """`x * y`. With `sanitize_overflow=False` it may wrap in debug mode too."""
        return self._wrapping(ops.mul, x, y, sanitize_overflow)

    def truediv(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        lhs, rhs = self.promote(lhs, rhs, divides=True)
        if lhs.dtype.is_int():
            lhs, rhs = self.cast(lhs, float32), self.cast(rhs, float32)
        return self._compute(ops.div, lhs, rhs, approximate=lhs.dtype.is_fp32())

    def fdiv(self: Semantic, lhs: Any, rhs: Any, ieee_rounding: bool) -> tensor:
        lhs, rhs = self.promote(lhs, rhs, divides=True)
        if not lhs.dtype.is_floating():
            raise _invalid("a division of floats", lhs, rhs)
        return self._compute(ops.div, lhs, rhs, approximate=lhs.dtype.is_fp32() and not ieee_rounding)

    def floordiv(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self._compute(ops.div, *self._integers("//", lhs, rhs, divides=True))

    def mod(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self._compute(ops.rem, *self.promote(lhs, rhs, divides=True))

    def minus(self: Semantic, input: tensor) -> tensor:
        return self._compute(ops.neg, input)

    def abs(self: Semantic, x: Any) -> tensor:
        """The absolute value."""
        x = self.to_tensor(x)
        format = x.dtype.ir.format
        if x.dtype.is_fp8() and format is not None and format.has_negative_zero:
            return self.bitcast(self.and_(self.bitcast(x, uint8), 0x7F), x.dtype)
        return x if x.dtype.is_int_unsigned() else self._compute(ops.abs_, x)

    def float_op(self: Semantic, kind: OpKind, *operands: Any, **attrs: Any) -> tensor:
        """An elementwise op of the IR that is defined on floats only."""
        promoted = self.promote(*operands)
        if not promoted[0].dtype.is_floating():
            raise TypeError(f"{kind.name} needs floats, not {promoted[0].dtype}. Cast with .to(tl.float32).")
        return self._compute(kind, *promoted, **attrs)

    def _integers(self: Semantic, what: str, lhs: Any, rhs: Any, divides: bool = False) -> list[tensor]:
        for operand in map(self.operand, (lhs, rhs)):
            if not (operand.dtype.is_int() if isinstance(operand, tensor) else isinstance(operand, int)):
                raise _invalid(what, lhs, rhs)
        return self.promote(lhs, rhs, divides=divides)

    def _bitwise(self: Semantic, kind: OpKind, symbol: str, lhs: Any, rhs: Any) -> tensor:
        lhs, rhs = self._integers(symbol, lhs, rhs)
        return self.emit(kind, lhs.dtype, lhs, rhs)

    def and_(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self._bitwise(ops.and_, "&", lhs, rhs)

    def or_(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self._bitwise(ops.or_, "|", lhs, rhs)

    def xor_(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self._bitwise(ops.xor, "^", lhs, rhs)

    def invert(self: Semantic, input: tensor) -> tensor:
        if not input.dtype.is_int():
            raise _invalid("~", input)
        return self.xor_(input, self.constant(-1, input.dtype))

    def logical_and(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self.and_(self.to_bool(lhs), self.to_bool(rhs))

    def logical_or(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self.or_(self.to_bool(lhs), self.to_bool(rhs))

    def not_(self: Semantic, input: tensor) -> tensor:
        return self.invert(self.to_bool(input))

    def shl(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self._compute(ops.shl, *self._integers("<<", lhs, rhs))

    def shr(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        """Whether the sign is shifted in depends on the left operand, whatever the result's type."""
        value, count = self._integers(">>", lhs, rhs)
        signed = (lhs if isinstance(lhs, tensor) else value).dtype.is_int_signed()
        type = get_int_dtype(value.dtype.int_bitwidth, signed)
        shifted = self._compute(ops.shr, self.bitcast(value, type), self.bitcast(count, type))
        return self.bitcast(shifted, value.dtype)

    def umulhi(self: Semantic, x: Any, y: Any) -> tensor:
        """The upper half of the double-width product of two integers, both read as unsigned."""
        x, y = self._integers("umulhi", x, y)
        unsigned = get_int_dtype(x.dtype.int_bitwidth, signed=False)
        high = self._compute(ops.mulhi, self.bitcast(x, unsigned), self.bitcast(y, unsigned))
        return self.bitcast(high, x.dtype)

    def _comparable(self: Semantic, lhs: Any, rhs: Any) -> list[tensor]:
        """`promote`, but a tensor widens to meet an integer that its own type cannot hold."""
        operands = [self.operand(lhs), self.operand(rhs)]
        tile, number = operands if isinstance(operands[0], tensor) else operands[::-1]
        if isinstance(tile, tensor) and isinstance(number, int) and not tile.dtype.holds(number):
            wide = int32 if tile.dtype.int_bitwidth < 32 and int32.holds(number) else int64
            if tile.dtype.int_bitwidth < 64 and (number >= 0 or not tile.dtype.is_uint32()):
                operands = [self.cast(x, wide) if x is tile else x for x in operands]
        return self.promote(*operands)

    def _compare(self: Semantic, kind: OpKind, lhs: Any, rhs: Any) -> tensor:
        operands = self._comparable(lhs, rhs)
        if operands[0].dtype.is_fp8():
            operands = [self.cast(operand, float32) for operand in operands]
        return self.emit(kind, int1, *operands)

    def equal(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self._compare(ops.eq, lhs, rhs)

    def not_equal(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self._compare(ops.ne, lhs, rhs)

    def less_than(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self._compare(ops.lt, lhs, rhs)

    def less_equal(self: Semantic, lhs: Any, rhs: Any) -> tensor:
        return self._compare(ops.le, lhs, rhs)

    def _extreme(self: Semantic, kind: OpKind, lhs: Any, rhs: Any, propagate_nan: bool) -> tensor:
        lhs, rhs = self._comparable(lhs, rhs)
        return self._compute(kind, lhs, rhs, propagate_nan=propagate_nan and lhs.dtype.is_floating())

    def minimum(self: Semantic, lhs: Any, rhs: Any, propagate_nan: bool = False) -> tensor:
        return self._extreme(ops.minimum, lhs, rhs, propagate_nan)

    def maximum(self: Semantic, lhs: Any, rhs: Any, propagate_nan: bool = False) -> tensor:
        return self._extreme(ops.maximum, lhs, rhs, propagate_nan)

    def clamp(self: Semantic, input: Any, low: Any, high: Any, propagate_nan: bool = False) -> tensor:
        input, low, high = self.promote(input, low, high)
        return self.minimum(self.maximum(input, low, propagate_nan), high, propagate_nan)

    def where(self: Semantic, condition: Any, x: Any, y: Any) -> tensor:
        """`x` where `condition` holds and `y` elsewhere. Both are always evaluated."""
        if isinstance(condition, tensor) and not condition.dtype.is_bool():
            self.warn(f"tl.where was given a condition of type {condition.dtype}; compare it with zero")
        operands = self.broadcast(self.to_bool(condition), *self.promote(x, y))
        return self.emit(ops.select, operands[1].dtype, *operands)


where = builtin_for(ArithmeticRules.where, __name__)
add = builtin_for(ArithmeticRules.add, __name__)
sub = builtin_for(ArithmeticRules.sub, __name__)
mul = builtin_for(ArithmeticRules.mul, __name__)


class PropagateNan(enum.Enum):
    """Whether a minimum or maximum with one NaN operand is the other operand (NONE) or NaN (ALL)."""

    NONE = 0
    ALL = 0xFFFF


def _propagates(choice: Any) -> bool:
    if not isinstance(choice, PropagateNan):
        raise ValueError(f"propagate_nan must be tl.PropagateNan.NONE or .ALL, not {choice!r}")
    return choice is PropagateNan.ALL


@tensor_method
@plain_builtin
def cast(
    input: Any,
    dtype: Any,
    fp_downcast_rounding: str | None = None,
    bitcast: bool = False,
    _semantic: Semantic = ACTIVE,
) -> tensor:
    """Convert to `dtype`. Narrowing a float rounds by "rtne" or "rtz"; `bitcast` keeps the bits instead."""
    return _semantic.bitcast(input, dtype) if bitcast else _semantic.cast(input, dtype, fp_downcast_rounding)


@plain_builtin
def minimum(x: Any, y: Any, propagate_nan: Any = PropagateNan.NONE, _semantic: Semantic = ACTIVE) -> tensor:
    """The lesser of each pair of elements."""
    return _semantic.minimum(x, y, _propagates(propagate_nan))


@plain_builtin
def maximum(x: Any, y: Any, propagate_nan: Any = PropagateNan.NONE, _semantic: Semantic = ACTIVE) -> tensor:
    """The greater of each pair of elements."""
    return _semantic.maximum(x, y, _propagates(propagate_nan))


@plain_builtin
def clamp(
    x: Any, min: Any, max: Any, propagate_nan: Any = PropagateNan.NONE, _semantic: Semantic = ACTIVE
) -> tensor:
    """`x`, kept between `min` and `max`."""
    return _semantic.clamp(x, min, max, _propagates(propagate_nan))
