"""What every builtin stands on: the compilation in progress, and the decorators that reach it."""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from terrazzo.language.values import unwrap

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")

TRITON_BUILTIN = "__triton_builtin__"

#: The default of a builtin's `_semantic`, which its decorator replaces with the active one.
ACTIVE: Any = None
_SEMANTIC = inspect.Parameter("_semantic", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=ACTIVE)

#: The front end's `Semantic` while this thread compiles a kernel.
active_semantic: contextvars.ContextVar[Any] = contextvars.ContextVar("active_semantic", default=None)


def current_semantic(user: str) -> Semantic:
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


def builtin_for(rule: Callable[..., R], module: str) -> Callable[..., R]:
    """The builtin of `module` that has the name, parameters and docstring of a method of `Semantic`.

    It calls that method, or a target's override of it, with every argument by position. A builtin's module
    is part of the `cache_key` of each kernel that imports it by name, and so must not change.
    """
    _, *parameters = inspect.signature(rule).parameters.values()
    name, signature = rule.__name__, inspect.Signature(parameters)

    def call(*args: Any, _semantic: Semantic, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(parameters):
            args = tuple(bind_arguments(name, signature, args, kwargs).values())
        return getattr(_semantic, name)(*args)

    call.__name__ = call.__qualname__ = name
    call.__module__, call.__doc__ = module, rule.__doc__
    call.__signature__ = inspect.Signature([*parameters, _SEMANTIC])  # type: ignore[attr-defined]
    return plain_builtin(call)


def bind_arguments(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The value of each parameter in a call of the function `name`, defaults included."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"cannot call {name}: {error}") from None
    bound.apply_defaults()
    return bound.arguments


def is_builtin(fn: object) -> bool:
    return getattr(fn, TRITON_BUILTIN, False) is True


def must_use_result(x: Any, s: str | bool = True) -> Any:
    """Make it an error to drop what a function returns. `@must_use_result("why")` adds to the message."""
    if isinstance(x, str):
        return lambda fn: must_use_result(fn, x)
    x._must_use_result = s
    return x
