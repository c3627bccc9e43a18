"""The errors that every layer may raise, and the source positions that they point at."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple


class Span(NamedTuple):
    """A stretch of one line of kernel source, and the call that led there."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0
    function: str = ""
    caller: Span | None = None

    @classmethod
    def _from_json(cls, fields: Sequence[Any] | None) -> Span | None:
        """JSON has made a list of it."""
        return cls._make([*fields[:-1], cls._from_json(fields[-1])]) if fields else None

    def render(self, relative: bool = False) -> str:
        """The chain of calls, outermost first, each with its source line and a caret.

        `relative` adds the line and column within the function's own `src`.
        """
        frames: list[str] = []
        span: Span | None = self
        while span is not None:
            if (frame := span._render_frame(relative)) not in frames:  # recursion repeats its frames
                frames.append(frame)
            span = span.caller
        return "\n".join(reversed(frames))

    def _render_frame(self, relative: bool) -> str:
        lines = [f'  File "{self.file}", line {self.line}, in {self.function}{self._offset() * relative}']
        text = linecache.getline(self.file, self.line).rstrip()
        if text:
            indent = len(text) - len(text.lstrip())
            width = max(min(self.end_column, len(text)) - self.column, 1)
            lines += [f"    {text[indent:]}", f"    {' ' * (self.column - indent)}{'^' * width}"]
        return "\n".join(lines)

    def _offset(self) -> str:
        for above, text in enumerate(reversed(linecache.getlines(self.file)[: self.line])):
            if text.lstrip().startswith(f"def {self.function}("):
                return f", at {above + 1}:{self.column - text.index('def')}:"
        return ""


class TerrazzoError(Exception):
    """The base of every error that terrazzo raises on purpose."""


class LocatedError(TerrazzoError):
    """An error that belongs to a line of a kernel."""

    def __init__(self, message: str, span: Span | None = None) -> None:
        super().__init__(message, span)
        self.message = message
        self.span = span

    def __str__(self) -> str:
        return f"{self.message}\n{self.span.render()}" if self.span else self.message


class CompilationError(LocatedError):
    """The kernel is not a valid program, or the target cannot compile it."""

    @property
    def error_message(self) -> str:
        return self.message

    def __str__(self) -> str:
        if self.span is None:
            return self.message
        return f"cannot compile {self.span.function}\n{self.span.render(relative=True)}\n{self.message}"


class CompileTimeAssertionFailure(CompilationError):
    """A `tl.static_assert` failed."""


class IRError(CompilationError):
    """An op breaks its type rule, or a function is malformed."""


class MissingCapability(ValueError):
    """What lies behind a `CompilationError` if the kernel needs something that the target says it lacks."""


class DeviceAssertionError(LocatedError, AssertionError, RuntimeError):
    """A `tl.device_assert` failed while the kernel ran."""

    @classmethod
    def at(cls, message: str, program_id: tuple[int, ...], span: Span | None) -> DeviceAssertionError:
        return cls(f"device assertion failed in program {program_id}: {message}".rstrip(": "), span)


class RaceError(LocatedError, RuntimeError):
    """Two accesses of a launch race. `span` is that of the later, and `other_span` that of the earlier."""

    def __init__(self, message: str, span: Span | None = None, other_span: Span | None = None) -> None:
        super().__init__(message, span)
        self.other_span = other_span or span


class NaNError(LocatedError, FloatingPointError):
    """A kernel stores a NaN of its own. `span` is where it is made, and `store_span` where it is stored."""

    def __init__(self, message: str, span: Span | None = None, store_span: Span | None = None) -> None:
        super().__init__(message, span)
        self.store_span = store_span

    def __str__(self) -> str:
        return super().__str__() + (
            f"\nIt is stored here:\n{self.store_span.render()}" if self.store_span else ""
        )


class TargetError(TerrazzoError, RuntimeError):
    """No installed plugin serves the target, or the device cannot run the code."""


class OutOfResources(TerrazzoError):
    """The kernel needs more of something than the device has. The autotuner skips such configs.

    `advice` says how to need less. The resources that several targets have come with their own.
    """

    _ADVICE: ClassVar = {
        "shared memory": "Use smaller blocks or fewer stages.",
        "threads": "Use a smaller num_warps.",
    }

    def __init__(self, required: int, limit: int, name: str, advice: str = "") -> None:
        super().__init__(required, limit, name)
        self.required = required
        self.limit = limit
        self.name = name
        self.advice = advice or self._ADVICE.get(name, "")

    def __str__(self) -> str:
        shortage = f"the kernel needs {self.required} and the limit is {self.limit}"
        return f"out of resource: {self.name}: {shortage}. {self.advice}".rstrip()
