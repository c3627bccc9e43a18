"""Printing, assertions and hints."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any

from terrazzo.errors import Span
from terrazzo.frontend.host import RuntimeText
from terrazzo.frontend.semantic.conversion import ConversionRules, listed
from terrazzo.ir import constant_of, ops
from terrazzo.language import core as tl
from terrazzo.language.core import tensor


def _text(text: Any, role: str) -> str:
    if isinstance(text, RuntimeText):
        raise TypeError(f"{role} cannot format a tensor; only constexprs can go in an f-string here")
    if not isinstance(text, str):
        raise TypeError(f"{role} must be a string, not {text!r}")
    return text


class DebugRules(ConversionRules):
    def warn(self, message: str) -> None:
        """Give a warning that points at the kernel's line."""
        span = self.builder.span or Span("<kernel>", 0)
        warnings.warn_explicit(message, UserWarning, span.file, span.line)

    def device_print(self, prefix: Any, args: Sequence[Any], hex: bool) -> None:
        prefix = _text(prefix, "the prefix of a print")
        if args:
            prefix = prefix.removesuffix(" ").removesuffix(":") + ": "
        if len(prefix) > 2 and prefix[0] != " ":
            prefix = f" {prefix}"
        values = [self.to_tensor(arg).handle for arg in args]
        self.builder.create(ops.print_, values, prefix=prefix, hex=bool(hex))

    def device_assert(self, condition: Any, message: Any, mask: Any = None) -> None:
        if self.options.debug:
            self.check(condition, message, mask)

    def check(self, condition: Any, message: Any, mask: Any = None) -> None:
        """An assertion that is made whether or not debug mode is on."""
        holds = self.to_bool(condition)
        if mask is not None:
            holds, live = self.broadcast(holds, self.to_bool(mask))
            holds = self.emit(
                ops.select, tl.int1, live, holds, self.constant(True, tl.int1, live.handle.shape)
            )
        message = _text(message, "the message of an assertion")
        if not constant_of(holds.handle):
            self.builder.create(ops.assert_, [holds.handle], message=message)

    def assume(self, condition: Any) -> None:
        self.builder.create(ops.assume, [self.to_bool(condition).handle])

    def hint(self, input: Any, fact: str, values: Any) -> Any:
        per_axis = tuple(operator.index(value) or 1 for value in listed(values))  # zero promises nothing
        if not isinstance(self.operand(input), tensor):
            return input
        if len(per_axis) != max(len(input.shape), 1) or min(per_axis) < 1:
            raise ValueError(
                f"a hint on {input} needs one positive value for each axis, not {list(per_axis)}"
            )
        return self.emit(ops.hint, input.dtype, input, fact=fact, per_axis=per_axis)

    def debug_barrier(self) -> None:
        self.builder.create(ops.barrier, [])
