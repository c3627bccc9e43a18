"""Arithmetic for grids and blocks, which works on the host and on a kernel's constexprs."""

from __future__ import annotations

import operator
from typing import Any

from terrazzo.language.function import ConstexprFunction


class _HostArithmetic(ConstexprFunction):
    """Grid functions call these at every launch, with plain integers that need no unwrapping."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and args and type(args[0]) is int and type(args[-1]) is int:
            return self.fn(*args)
        return super().__call__(*args, **kwargs)


@_HostArithmetic
def cdiv(x: Any, y: Any) -> Any:
    """How many blocks of `y` cover `x`."""
    return (x + y - 1) // y


@_HostArithmetic
def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`, or 0 if `n` is not positive."""
    n = operator.index(n)
    return 1 << (n - 1).bit_length() if n > 0 else 0
