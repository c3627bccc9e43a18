"""Operators for values, so that a formula in a pass reads as a formula."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from terrazzo.ir import ops
from terrazzo.ir.builder import Builder
from terrazzo.ir.nodes import Value
from terrazzo.ir.numerics import Number
from terrazzo.ir.table import OpKind
from terrazzo.ir.types import DType

Operand: TypeAlias = "Expr | Value | Number"


def _operator(kind: OpKind, swapped: bool = False) -> Callable[[Expr, Operand], Expr]:
    if swapped:
        return lambda self, other: self.like(other).apply(kind, self)
    return lambda self, other: self.apply(kind, other)


class Expr:
    """A value and its builder. Shapes broadcast, Python numbers take the value's type, nothing promotes.

    `/` and `%` are the ops `div` and `rem`, so on integers they round toward zero.
    """

    __slots__ = ("b", "value")

    def __init__(self, b: Builder, value: Value) -> None:
        self.b = b
        self.value = value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def like(self, other: Operand) -> Expr:
        """`other` as an expression; a number becomes a scalar of this one's element type."""
        if isinstance(other, Expr):
            return other
        return Expr(self.b, other if isinstance(other, Value) else self.b.const(other, self.dtype))

    def apply(self, kind: OpKind, *others: Operand, **attrs: Any) -> Expr:
        """The elementwise op `kind` of this value and `others`."""
        values = [self.value, *(self.like(other).value for other in others)]
        shape = tuple(map(max, zip(*(value.shape for value in values if value.shape), strict=True)))
        return Expr(self.b, self.b.emit(kind, *(self.b.broadcast(value, shape) for value in values), **attrs))

    def where(self, if_true: Operand, if_false: Operand) -> Expr:
        """Choose by this condition. At most one of the two may be a Python number."""
        typed = self.like(if_false if isinstance(if_true, int | float) else if_true)
        return self.apply(ops.select, typed.like(if_true), typed.like(if_false))

    def cast(self, dtype: DType) -> Expr:
        return Expr(self.b, self.b.cast(self.value, dtype))

    def bitcast(self, dtype: DType) -> Expr:
        return Expr(self.b, self.b.bitcast(self.value, dtype))

    def __neg__(self) -> Expr:
        return self.apply(ops.neg)

    def __abs__(self) -> Expr:
        return self.apply(ops.abs_)

    def __invert__(self) -> Expr:
        return self.apply(ops.xor, -1)

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no truth value while the program is being built; use where()")

    __add__ = __radd__ = _operator(ops.add)
    __mul__ = __rmul__ = _operator(ops.mul)
    __and__ = __rand__ = _operator(ops.and_)
    __or__ = __ror__ = _operator(ops.or_)
    __xor__ = __rxor__ = _operator(ops.xor)
    __sub__, __rsub__ = _operator(ops.sub), _operator(ops.sub, swapped=True)
    __truediv__, __rtruediv__ = _operator(ops.div), _operator(ops.div, swapped=True)
    __mod__, __rmod__ = _operator(ops.rem), _operator(ops.rem, swapped=True)
    __lshift__, __rlshift__ = _operator(ops.shl), _operator(ops.shl, swapped=True)
    __rshift__, __rrshift__ = _operator(ops.shr), _operator(ops.shr, swapped=True)
    __lt__, __gt__ = _operator(ops.lt), _operator(ops.lt, swapped=True)
    __le__, __ge__ = _operator(ops.le), _operator(ops.le, swapped=True)
    eq, ne = _operator(ops.eq), _operator(ops.ne)
    minimum, maximum = _operator(ops.minimum), _operator(ops.maximum)
