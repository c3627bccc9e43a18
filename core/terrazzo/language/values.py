"""Compile-time values and tuples, and the protocol by which control flow takes any value apart."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from terrazzo.language.types import base_type, constexpr_type, record_type, tuple_type


class base_value:
    """Anything that a kernel's variable can hold."""

    __triton_builtin__ = True


class composite(base_value):
    """A value made of others. Branches and loops carry its parts one by one."""

    def _parts(self) -> Sequence[Any]:
        raise NotImplementedError

    def _with_parts(self, parts: Sequence[Any]) -> composite:
        raise NotImplementedError

    @property
    def type(self) -> base_type:
        return record_type(builtins.type(self), map(type_of, self._parts()))


def _forward(function: Callable[..., Any], swapped: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        result = function(*map(unwrap, operands[::-1] if swapped else operands))
        return result if isinstance(result, base_value) else constexpr(result)

    return method


def _both_ways(function: Callable[..., Any]) -> builtins.tuple[Callable[..., Any], Callable[..., Any]]:
    return _forward(function), _forward(function, swapped=True)


class constexpr(base_value):
    """A value that is known while the kernel compiles. Its operators are Python's."""

    _is_constexpr = True
    value: Any

    def __init__(self, value: Any) -> None:
        self.value = value.value if isinstance(value, constexpr) else value

    @property
    def type(self) -> constexpr_type:
        return constexpr_type(self.value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value}]"

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self.value[unwrap(index)]

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __eq__, __ne__ = _forward(operator.eq), _forward(operator.ne)
    __neg__, __pos__, __abs__ = _forward(operator.neg), _forward(operator.pos), _forward(operator.abs)
    __invert__ = _forward(operator.invert)
    logical_and = _forward(lambda lhs, rhs: lhs and rhs)
    logical_or = _forward(lambda lhs, rhs: lhs or rhs)


CONSTEXPR_0 = constexpr(0)


class tuple(composite, builtins.tuple):
    """What tuples, named tuples and lists all become in a kernel. It equals a list of the same elements."""

    _fields: Sequence[str] = ()

    def __new__(cls, args: Iterable[Any] = (), type: tuple_type | None = None) -> tuple:
        self = builtins.tuple.__new__(cls, args)
        fields = type.fields if type is not None else getattr(args, "_fields", ())
        return self._named(fields) if fields else self

    def _named(self, fields: Sequence[str]) -> tuple:
        vars(self).update(zip(fields, self, strict=False), _fields=fields)
        return self

    def _parts(self) -> Sequence[Any]:
        return self

    def _with_parts(self, parts: Sequence[Any]) -> tuple:
        return tuple(parts)._named(self._fields)

    @property
    def type(self) -> tuple_type:
        return tuple_type(map(type_of, self), self._fields)

    @property
    def values(self) -> list[Any]:
        return list(self)

    def __getitem__(self, index: Any) -> Any:
        item = builtins.tuple.__getitem__(self, index)
        return tuple(item) if isinstance(index, slice) else item

    def __add__(self, other: Any) -> tuple:
        return tuple([*self, *unwrap(other)])

    def __radd__(self, other: Any) -> tuple:
        return tuple([*unwrap(other), *self])

    def __mul__(self, count: Any) -> tuple:
        return tuple(list(self) * operator.index(count))

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        other = unwrap(other)
        return isinstance(other, list | builtins.tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = builtins.tuple.__hash__


def unwrap(value: Any) -> Any:
    """`value` without the constexprs around it and around its elements."""
    if isinstance(value, constexpr):
        value = value.value
    if isinstance(value, tuple):
        return value._with_parts([unwrap(item) for item in value])
    if type(value) in (list, builtins.tuple):
        return type(value)([unwrap(item) for item in value])
    return value


def wrap(value: Any) -> Any:
    """A Python object as a kernel holds it: sequences become tuples, and plain data becomes constexprs."""
    held = value.value if isinstance(value, constexpr) else value
    if isinstance(held, list | builtins.tuple):
        return tuple([wrap(item) for item in held])._named(getattr(held, "_fields", ()))
    if isinstance(held, base_value):
        return held
    held = held.item() if isinstance(held, np.number | np.bool_) else held
    return constexpr(held) if held is None or isinstance(held, int | float | str) else value


def as_constexpr(value: Any) -> Any:
    """Like `wrap`, but types, functions and other Python objects become constexprs too."""
    value = wrap(value)
    return value if isinstance(value, base_value) else constexpr(value)


def type_of(value: Any) -> base_type:
    return getattr(as_constexpr(value), "type", None) or constexpr_type(value)
