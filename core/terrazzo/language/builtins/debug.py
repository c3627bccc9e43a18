"""Printing, assertions, and promises to the compiler."""

from __future__ import annotations

from typing import Any

from terrazzo.errors import CompileTimeAssertionFailure
from terrazzo.language.builtins.core import plain_builtin
from terrazzo.language.tile import tensor


@plain_builtin
def static_print(
    *values: Any,
    sep: str = " ",
    end: str = "\n",
    file: Any = None,
    flush: bool = False,
    _semantic: Any = None,
) -> None:
    """Python's `print`, run while the kernel compiles. A tensor shows as its type."""
    print(*values, sep=sep, end=end, file=file, flush=flush)


@plain_builtin
def static_assert(cond: Any, msg: str = "", _semantic: Any = None) -> None:
    """Stop the compilation unless the constexpr `cond` holds."""
    if isinstance(cond, tensor):
        raise TypeError("static_assert needs a condition that is known at compile time; use tl.device_assert")
    if not cond:
        raise CompileTimeAssertionFailure(str(msg) or "static assertion failed", _semantic.builder.span)


@plain_builtin
def device_print(prefix: str, *args: Any, hex: bool = False, _semantic: Any = None) -> None:
    """Print a line for each element of `args` when the kernel runs."""
    _semantic.device_print(prefix, args, hex)


@plain_builtin
def device_assert(cond: Any, msg: str = "", mask: Any = None, _semantic: Any = None) -> None:
    """In debug mode, end the launch with an error unless `cond` holds wherever `mask` does."""
    _semantic.device_assert(cond, msg, mask)


@plain_builtin
def expect_zero(x: Any, mask: Any, _semantic: Any = None) -> tensor:
    """`x`, which debug mode checks to be zero wherever `mask` is true."""
    _semantic.device_assert(_semantic.equal(x, 0), "expect_zero found a value that is not zero", mask)
    return _semantic.to_tensor(x)


@plain_builtin
def assume(cond: Any, _semantic: Any = None) -> None:
    """Promise that `cond` holds."""
    _semantic.assume(cond)


@plain_builtin
def multiple_of(input: Any, values: Any, _semantic: Any = None) -> Any:
    """`input`, with a promise that along each axis its contiguous runs start at multiples of `values`."""
    return _semantic.hint(input, "divisibility", values)


@plain_builtin
def max_contiguous(input: Any, values: Any, _semantic: Any = None) -> Any:
    """`input`, with a promise that along each axis it counts up by one in runs of `values`."""
    return _semantic.hint(input, "contiguity", values)


@plain_builtin
def max_constancy(input: Any, values: Any, _semantic: Any = None) -> Any:
    """`input`, with a promise that along each axis it is constant in runs of `values`."""
    return _semantic.hint(input, "constancy", values)
