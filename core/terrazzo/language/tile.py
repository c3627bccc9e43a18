"""`tl.tensor`: a tile or a scalar whose value is known only when the kernel runs."""

from __future__ import annotations

import types as python_types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from terrazzo.ir import Value, constant_of
from terrazzo.language import types, values
from terrazzo.language.builtins.core import ACTIVE, current_semantic, plain_builtin
from terrazzo.language.values import base_value, constexpr, unwrap

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic

F = TypeVar("F")


def _binary(rule: str, swapped: bool = False) -> Callable[..., Any]:
    def method(self: tensor, other: Any, _semantic: Semantic = ACTIVE) -> Any:
        other = unwrap(other)
        if not isinstance(other, tensor | int | float | complex):
            return NotImplemented
        apply = getattr(_semantic or current_semantic("a tensor's operator"), rule)
        return apply(other, self) if swapped else apply(self, other)

    return method


def _both_ways(rule: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _binary(rule), _binary(rule, swapped=True)


def _unary(rule: str) -> Callable[..., Any]:
    def method(self: tensor, _semantic: Semantic = ACTIVE) -> Any:
        return getattr(_semantic or current_semantic("a tensor's operator"), rule)(self)

    return method


class tensor(base_value):
    """An IR value with its type in the language. Most functions of `tl` are also its methods."""

    def __init__(self, handle: Value, type: types.dtype) -> None:
        self.handle = handle
        self.dtype = type.scalar

    @property
    def type(self) -> types.dtype:
        return types.block_type(self.dtype, self.handle.shape) if self.handle.shape else self.dtype

    @property
    def shape(self) -> values.tuple:
        return values.tuple(map(constexpr, self.handle.shape))

    @property
    def numel(self) -> constexpr:
        return constexpr(self.handle.type.size)

    @property
    def T(self) -> tensor:
        """The tile with its last two axes swapped."""
        return self.trans()

    @plain_builtin
    def to(
        self,
        dtype: Any,
        fp_downcast_rounding: str | None = None,
        bitcast: bool = False,
        _semantic: Semantic = ACTIVE,
    ) -> tensor:
        """The same as `tl.cast`."""
        return (
            _semantic.bitcast(self, dtype) if bitcast else _semantic.cast(self, dtype, fp_downcast_rounding)
        )

    @plain_builtin
    def __getitem__(self, slices: Any, _semantic: Semantic = ACTIVE) -> tensor:
        return _semantic.subscript(self, slices)

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __lshift__, __rlshift__ = _both_ways("shl")
    __rshift__, __rrshift__ = _both_ways("shr")
    __and__, __rand__ = _both_ways("and_")
    __or__, __ror__ = _both_ways("or_")
    __xor__, __rxor__ = _both_ways("xor_")
    __lt__, __gt__ = _both_ways("less_than")
    __le__, __ge__ = _both_ways("less_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")
    logical_and, logical_or = _binary("logical_and"), _binary("logical_or")
    __neg__, __abs__, __invert__, __not__ = _unary("minus"), _unary("abs"), _unary("invert"), _unary("not_")
    __hash__ = object.__hash__
    __iter__ = None

    def __pos__(self) -> tensor:
        return self

    def __bool__(self) -> bool:
        raise TypeError(f"a {self} has no truth value while the kernel compiles")

    def __index__(self) -> int:
        """A variable that was assigned an integer constant may stand where a constexpr is needed."""
        number = constant_of(self.handle)
        if number is None or self.handle.shape or not self.dtype.is_int():
            raise TypeError(
                f"a compile-time integer is needed here, but this {self} is known only at run time. "
                "Annotate the parameter or variable with tl.constexpr."
            )
        return int(number)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.handle.shape))}]"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def method_of(owner: type[base_value]) -> Callable[[F], F]:
    """Make a builtin or a device function a method of that class too."""

    def attach(fn: Any) -> Any:
        setattr(owner, fn.__name__, property(lambda self: python_types.MethodType(fn, self)))
        return fn

    return attach


tensor_method = method_of(tensor)
