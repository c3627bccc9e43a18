"""Conversions, choices, and the operators that take options."""

from __future__ import annotations

import enum
from typing import Any

from terrazzo.language.builtins.core import plain_builtin
from terrazzo.language.tile import tensor, tensor_method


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
    _semantic: Any = None,
) -> tensor:
    """Convert to `dtype`. Narrowing a float rounds by "rtne" or "rtz"; `bitcast` keeps the bits instead."""
    return _semantic.bitcast(input, dtype) if bitcast else _semantic.cast(input, dtype, fp_downcast_rounding)


@plain_builtin
def where(condition: Any, x: Any, y: Any, _semantic: Any = None) -> tensor:
    """`x` where `condition` holds and `y` elsewhere. Both are always evaluated."""
    return _semantic.where(condition, x, y)


@plain_builtin
def add(x: Any, y: Any, sanitize_overflow: bool = True, _semantic: Any = None) -> tensor:
    """`x + y`. With `sanitize_overflow=False` it may wrap in debug mode too."""
    return _semantic.add(x, y, sanitize_overflow)


@plain_builtin
def sub(x: Any, y: Any, sanitize_overflow: bool = True, _semantic: Any = None) -> tensor:
    """`x - y`. With `sanitize_overflow=False` it may wrap in debug mode too."""
    return _semantic.sub(x, y, sanitize_overflow)


@plain_builtin
def mul(x: Any, y: Any, sanitize_overflow: bool = True, _semantic: Any = None) -> tensor:
    """`x * y`. With `sanitize_overflow=False` it may wrap in debug mode too."""
    return _semantic.mul(x, y, sanitize_overflow)


@plain_builtin
def minimum(x: Any, y: Any, propagate_nan: Any = PropagateNan.NONE, _semantic: Any = None) -> tensor:
    """The lesser of each pair of elements."""
    return _semantic.minimum(x, y, _propagates(propagate_nan))


@plain_builtin
def maximum(x: Any, y: Any, propagate_nan: Any = PropagateNan.NONE, _semantic: Any = None) -> tensor:
    """The greater of each pair of elements."""
    return _semantic.maximum(x, y, _propagates(propagate_nan))


@plain_builtin
def clamp(
    x: Any, min: Any, max: Any, propagate_nan: Any = PropagateNan.NONE, _semantic: Any = None
) -> tensor:
    """`x`, kept between `min` and `max`."""
    return _semantic.clamp(x, min, max, _propagates(propagate_nan))
