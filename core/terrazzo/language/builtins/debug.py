"""Printing, assertions, and promises to the compiler."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.errors import CompileTimeAssertionFailure, Span
from terrazzo.ir import constant_of, ops
from terrazzo.language.builtins.coercion import listed
from terrazzo.language.builtins.core import ACTIVE, builtin_for, plain_builtin
from terrazzo.language.tile import tensor
from terrazzo.language.types import (
    int1,
)

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic


#: A field of an f-string: the value, its conversion such as `repr`, and its format.
Field = tuple[Any, Callable[[Any], Any], str]


class RuntimeText(str):
    """An f-string with tensors in it. While compiling it shows their types, and `print` their values."""

    fields: Sequence[Field]


def _text(text: Any, role: str) -> str:
    if isinstance(text, RuntimeText):
        raise TypeError(f"{role} cannot format a tensor; only constexprs can go in an f-string here")
    if not isinstance(text, str):
        raise TypeError(f"{role} must be a string, not {text!r}")
    return text


class DebugRules:
    def warn(self: Semantic, message: str) -> None:
        """Give a warning that points at the kernel's line."""
        span = self.builder.span or Span("<kernel>", 0)
        warnings.warn_explicit(message, UserWarning, span.file, span.line)

    def device_print(self: Semantic, prefix: Any, args: Sequence[Any], hex: bool) -> None:
        prefix = _text(prefix, "the prefix of a print")
        if args:
            prefix = prefix.removesuffix(" ").removesuffix(":") + ": "
        if len(prefix) > 2 and prefix[0] != " ":
            prefix = f" {prefix}"
        values = [self.to_tensor(arg).handle for arg in args]
        self.builder.create(ops.print_, values, prefix=prefix, hex=bool(hex))

    def device_assert(self: Semantic, cond: Any, msg: str = "", mask: Any = None) -> None:
        """In debug mode, end the launch with an error unless `cond` holds wherever `mask` does."""
        if self.options.debug:
            self.check(cond, msg, mask)

    def check(self: Semantic, condition: Any, message: Any, mask: Any = None) -> None:
        """An assertion that is made whether or not debug mode is on."""
        holds = self.to_bool(condition)
        if mask is not None:
            holds, live = self.broadcast(holds, self.to_bool(mask))
            holds = self.emit(ops.select, int1, live, holds, self.constant(True, int1, live.handle.shape))
        message = _text(message, "the message of an assertion")
        if not constant_of(holds.handle):
            self.builder.create(ops.assert_, [holds.handle], message=message)

    def assume(self: Semantic, cond: Any) -> None:
        """Promise that `cond` holds."""
        self.builder.create(ops.assume, [self.to_bool(cond).handle])

    def hint(self: Semantic, input: Any, fact: str, values: Any) -> Any:
        per_axis = tuple(operator.index(value) or 1 for value in listed(values))  # zero promises nothing
        if not isinstance(self.operand(input), tensor):
            return input
        if len(per_axis) != max(len(input.shape), 1) or min(per_axis) < 1:
            raise ValueError(
                f"a hint on {input} needs one positive value for each axis, not {list(per_axis)}"
            )
        return self.emit(ops.hint, input.dtype, input, fact=fact, per_axis=per_axis)


device_assert = builtin_for(DebugRules.device_assert, __name__)
assume = builtin_for(DebugRules.assume, __name__)


@plain_builtin
def static_print(
    *values: Any,
    sep: str = " ",
    end: str = "\n",
    file: Any = None,
    flush: bool = False,
    _semantic: Semantic = ACTIVE,
) -> None:
    """Python's `print`, run while the kernel compiles. A tensor shows as its type."""
    print(*values, sep=sep, end=end, file=file, flush=flush)


@plain_builtin
def static_assert(cond: Any, msg: str = "", _semantic: Semantic = ACTIVE) -> None:
    """Stop the compilation unless the constexpr `cond` holds."""
    if isinstance(cond, tensor):
        raise TypeError("static_assert needs a condition that is known at compile time; use tl.device_assert")
    if not cond:
        raise CompileTimeAssertionFailure(str(msg) or "static assertion failed", _semantic.builder.span)


@plain_builtin
def device_print(prefix: str, *args: Any, hex: bool = False, _semantic: Semantic = ACTIVE) -> None:
    """Print a line for each element of `args` when the kernel runs."""
    _semantic.device_print(prefix, args, hex)


@plain_builtin
def expect_zero(x: Any, mask: Any, _semantic: Semantic = ACTIVE) -> tensor:
    """`x`, which debug mode checks to be zero wherever `mask` is true."""
    _semantic.device_assert(_semantic.equal(x, 0), "expect_zero found a value that is not zero", mask)
    return _semantic.to_tensor(x)


@plain_builtin
def multiple_of(input: Any, values: Any, _semantic: Semantic = ACTIVE) -> Any:
    """`input`, with a promise that along each axis its contiguous runs start at multiples of `values`."""
    return _semantic.hint(input, "divisibility", values)


@plain_builtin
def max_contiguous(input: Any, values: Any, _semantic: Semantic = ACTIVE) -> Any:
    """`input`, with a promise that along each axis it counts up by one in runs of `values`."""
    return _semantic.hint(input, "contiguity", values)


@plain_builtin
def max_constancy(input: Any, values: Any, _semantic: Semantic = ACTIVE) -> Any:
    """`input`, with a promise that along each axis it is constant in runs of `values`."""
    return _semantic.hint(input, "constancy", values)
