"""Arithmetic for grids and blocks, which works on the host and on a kernel's constexprs."""

from __future__ import annotations

import operator
from typing import Any

from terrazzo.language.function import constexpr_function


@constexpr_function
def cdiv(x: Any, y: Any) -> Any:
    """How many blocks of `y` cover `x`."""
    return (x + y - 1) // y


@constexpr_function
def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`, or 0 if `n` is not positive."""
    n = operator.index(n)
    return 1 << (n - 1).bit_length() if n > 0 else 0
