"""What every builtin stands on: the compilation in progress, and the decorators that reach it."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from terrazzo.language.values import unwrap

F = TypeVar("F", bound=Callable[..., Any])

TRITON_BUILTIN = "__triton_builtin__"

#: The front end's `Semantic` while this thread compiles a kernel.
active_semantic: contextvars.ContextVar[Any] = contextvars.ContextVar("active_semantic", default=None)


def current_semantic(user: str) -> Any:
    semantic = active_semantic.get()
    if semantic is None:
        raise ValueError(f"{user} works only inside a kernel. Did you forget to add @terrazzo.jit?")
    return semantic


def builtin(fn: F) -> F:
    """Make a Python function callable from kernels. It runs while they compile.

    It is given tensors and constexprs, and the `Semantic` as the keyword argument `_semantic`.
    """

    @functools.wraps(fn)
    def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        return fn(*args, **kwargs, _semantic=_semantic or current_semantic(fn.__name__))

    setattr(call, TRITON_BUILTIN, True)
    return call  # type: ignore[return-value]


def plain_builtin(fn: F) -> F:
    """Like `builtin`, but the function is given Python values in the place of constexprs."""

    @functools.wraps(fn)
    def call(*args: Any, _semantic: Any = None, _generator: Any = None, **kwargs: Any) -> Any:
        keywords = {name: unwrap(value) for name, value in kwargs.items()}
        return fn(*map(unwrap, args), **keywords, _semantic=_semantic or current_semantic(fn.__name__))

    setattr(call, TRITON_BUILTIN, True)
    return call  # type: ignore[return-value]


def is_builtin(fn: object) -> bool:
    return getattr(fn, TRITON_BUILTIN, False) is True


def must_use_result(x: Any, s: str | bool = True) -> Any:
    """Make it an error to drop what a function returns. `@must_use_result("why")` adds to the message."""
    if isinstance(x, str):
        return lambda fn: must_use_result(fn, x)
    x._must_use_result = s
    return x
