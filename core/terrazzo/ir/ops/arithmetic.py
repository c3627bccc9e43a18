"""Constants, arithmetic, comparisons and conversions. Integers wrap, and nothing here traps."""

from __future__ import annotations

import numpy as np

from terrazzo.ir import numerics
from terrazzo.ir.nodes import Op
from terrazzo.ir.numerics import Array, Number
from terrazzo.ir.ops.rules import common_shape, comparison, same
from terrazzo.ir.table import Trait, define, require
from terrazzo.ir.types import DType, Kind, Type, i1

_EACH = Trait.ELEMENTWISE
_SYMMETRIC = Trait.ELEMENTWISE | Trait.COMMUTATIVE


@define(lambda op: Type(op.attrs["dtype"]))
def const(*, value: Number, dtype: DType) -> Array:
    """A scalar. A constant tile is the `broadcast` of one."""
    return numerics.to_array(value, dtype)


@define(same(Kind.NUMBER), _SYMMETRIC)
def add(lhs: Array, rhs: Array) -> Array:
    return np.add(lhs, rhs)


@define(same(Kind.NUMBER), _EACH)
def sub(lhs: Array, rhs: Array) -> Array:
    return np.subtract(lhs, rhs)


@define(same(Kind.NUMBER), _SYMMETRIC)
def mul(lhs: Array, rhs: Array) -> Array:
    return np.multiply(lhs, rhs)


@define(same(Kind.NUMBER), _EACH)
def div(lhs: Array, rhs: Array, *, approximate: bool = False, op: Op) -> Array:
    """Integers round toward zero, and a zero divisor acts as one. `approximate` allows 2 ulp."""
    if op.result.dtype.is_float:
        return np.divide(lhs, rhs)
    rhs = _nonzero(rhs)
    return np.floor_divide(np.subtract(lhs, np.fmod(lhs, rhs)), rhs)


@define(same(Kind.NUMBER), _EACH)
def rem(lhs: Array, rhs: Array, *, op: Op) -> Array:
    """The exact remainder of a division that rounds toward zero: it has the dividend's sign."""
    return np.fmod(lhs, rhs if op.result.dtype.is_float else _nonzero(rhs))


def _nonzero(divisor: Array) -> Array:
    return np.where(divisor == 0, np.ones_like(divisor), divisor)


@define(same(Kind.INTEGER), _SYMMETRIC)
def mulhi(lhs: Array, rhs: Array, *, op: Op) -> Array:
    """The upper half of the double-width product."""
    bits = op.result.dtype.bits
    wide = object if bits == 64 else f"{lhs.dtype.kind}8"
    product = np.asarray(lhs).astype(wide) * np.asarray(rhs).astype(wide)
    return np.asarray(product >> np.asarray(bits, wide), lhs.dtype)


@define(same(Kind.NUMBER), _EACH)
def neg(value: Array) -> Array:
    return np.negative(value)


@define(same(Kind.NUMBER), _EACH)
def abs_(value: Array) -> Array:
    return np.abs(value)


@define(same(Kind.NUMBER), _SYMMETRIC)
def minimum(lhs: Array, rhs: Array, *, propagate_nan: bool = False) -> Array:
    """Between 0.0 and -0.0, either may be chosen."""
    return np.minimum(lhs, rhs) if propagate_nan else _skipping_nan(lhs < rhs, lhs, rhs)


@define(same(Kind.NUMBER), _SYMMETRIC)
def maximum(lhs: Array, rhs: Array, *, propagate_nan: bool = False) -> Array:
    """Between 0.0 and -0.0, either may be chosen."""
    return np.maximum(lhs, rhs) if propagate_nan else _skipping_nan(lhs > rhs, lhs, rhs)


def _skipping_nan(lhs_wins: Array, lhs: Array, rhs: Array) -> Array:
    return np.where(lhs_wins | (rhs != rhs), lhs, rhs)


@define(same(Kind.BITS), _SYMMETRIC)
def and_(lhs: Array, rhs: Array) -> Array:
    return np.bitwise_and(lhs, rhs)


@define(same(Kind.BITS), _SYMMETRIC)
def or_(lhs: Array, rhs: Array) -> Array:
    return np.bitwise_or(lhs, rhs)


@define(same(Kind.BITS), _SYMMETRIC)
def xor(lhs: Array, rhs: Array) -> Array:
    return np.bitwise_xor(lhs, rhs)


@define(same(Kind.INTEGER), _EACH)
def shl(value: Array, count: Array) -> Array:
    """The count is read as unsigned, and one of the type's width or more shifts every bit out."""
    return np.left_shift(value, count)


@define(same(Kind.INTEGER), _EACH)
def shr(value: Array, count: Array) -> Array:
    """An arithmetic shift for a signed type, and a logical one otherwise. The count is as for `shl`."""
    return np.right_shift(value, count)


_ORDERED = Kind.NUMBER | Kind.BOOL | Kind.POINTER


@define(comparison(_ORDERED), _SYMMETRIC)
def eq(lhs: Array, rhs: Array) -> Array:
    return np.equal(lhs, rhs)


@define(comparison(_ORDERED), _SYMMETRIC)
def ne(lhs: Array, rhs: Array) -> Array:
    """The only comparison that is true of NaN."""
    return np.not_equal(lhs, rhs)


@define(comparison(_ORDERED), _EACH)
def lt(lhs: Array, rhs: Array) -> Array:
    return np.less(lhs, rhs)


@define(comparison(_ORDERED), _EACH)
def le(lhs: Array, rhs: Array) -> Array:
    return np.less_equal(lhs, rhs)


def _select_type(op: Op) -> Type:
    condition, if_true, if_false = op.operands
    common_shape(op)
    require(
        op,
        condition.dtype is i1 and if_true.type.tile is if_false.type.tile,
        "needs an i1 and two of one type",
    )
    return if_true.type


@define(_select_type, _EACH)
def select(condition: Array, if_true: Array, if_false: Array) -> Array:
    return np.where(condition, if_true, if_false)


def _cast_type(op: Op) -> Type:
    (value,), dtype = op.operands, op.attrs["dtype"]
    require(op, not (value.dtype.is_pointer or dtype.is_pointer), "pointers convert by bitcast")
    narrows = value.dtype.is_float and dtype.is_float
    require(op, op.attrs["rounding"] in (("rtne", "rtz") if narrows else ("rtne",)), "has no such rounding")
    return Type(dtype, value.shape)


@define(_cast_type, _EACH)
def cast(value: Array, *, dtype: DType, rounding: str = "rtne", op: Op) -> Array:
    """The same number in another type, rounded once.

    To i1 it compares with zero. Integers truncate or extend. A float goes to an integer toward zero and
    saturates, with NaN as zero. An 8-bit float saturates at its largest finite value.
    """
    return numerics.convert(value, op.operands[0].dtype, dtype, rounding)


def _bitcast_type(op: Op) -> Type:
    (value,), dtype = op.operands, op.attrs["dtype"]
    require(op, value.dtype.bits == dtype.bits, f"{dtype} has another width")
    return Type(dtype, value.shape)


@define(_bitcast_type, _EACH)
def bitcast(value: Array, *, dtype: DType) -> Array:
    """The same bits as another type of the same width, pointers included."""
    return np.asarray(value).view(numerics.numpy_dtype(dtype))
