"""Calls. Device functions are inlined; builtins and plain Python run while the kernel compiles."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.dependencies import active_record
from terrazzo.errors import CompilationError, LocatedError, MissingCapability, Span
from terrazzo.frontend import host
from terrazzo.frontend.frame import Frame
from terrazzo.frontend.statements import run_function
from terrazzo.language import core as tl
from terrazzo.language.builtins.core import bind_arguments
from terrazzo.language.definition import TOO_DEEP
from terrazzo.language.function import ConstexprFunction, DeviceFunction
from terrazzo.language.values import as_constexpr, base_value, unwrap, wrap

if TYPE_CHECKING:
    from terrazzo.frontend.semantic import Semantic

MAX_CALL_DEPTH = 48


def call(semantic: Semantic, callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    callee, span = unwrap(callee), semantic.builder.span
    if isinstance(callee, MethodType) and isinstance(callee.__func__, DeviceFunction | ConstexprFunction):
        callee, args = callee.__func__, [callee.__self__, *args]
    try:
        if isinstance(callee, DeviceFunction):
            arguments = bind_arguments(callee.__name__, callee.signature, args, kwargs)
            variables = {name: as_constexpr(value) for name, value in arguments.items()}
            if callee.noinline and not semantic.interpreting:
                _require_scalars(callee, variables)
            return inline(semantic, callee, variables)
        return wrap(_run(semantic, callee, args, kwargs))
    except LocatedError as error:
        raise _locate(error, span) from error.__cause__
    except Exception as error:
        raise CompilationError(_describe(error), span) from error
    finally:
        semantic.builder.span = span


def inline(semantic: Semantic, function: DeviceFunction, variables: dict[str, Any]) -> Any:
    if _depth(semantic.builder.span) > MAX_CALL_DEPTH:
        raise CompilationError(
            f"calls nest more than {MAX_CALL_DEPTH} deep. Every call is inlined, so recursion must end "
            "on a condition that is a constexpr."
        )
    frame = Frame(semantic, function, variables)
    try:
        return run_function(frame)
    except LocatedError as error:
        raise _locate(error, semantic.builder.span) from error.__cause__
    except Exception as error:
        cause = error if knobs.compilation.front_end_debugging else None
        raise CompilationError(_describe(error), semantic.builder.span) from cause


def _depth(span: Span | None) -> int:
    return 0 if span is None else 1 + _depth(span.caller)


def _locate(error: LocatedError, span: Span | None) -> LocatedError:
    if error.span is None:
        error.span, error.args = span, (error.message, span)
    return error


def _describe(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    is_plain = type(error) in (TypeError, ValueError, MissingCapability)
    return str(error) if is_plain else f"{type(error).__name__}: {error}"


def _require_scalars(function: DeviceFunction, variables: Mapping[str, Any]) -> None:
    for name, value in variables.items():
        if isinstance(value, tl.tensor) and value.handle.type.size > 1:
            raise TypeError(f"{function.__name__} is noinline, so {name} must be a scalar, not {value}")


def _run(semantic: Semantic, callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not callable(callee):
        raise TypeError(f"{callee!r} is not a function")
    if isinstance(callee, ConstexprFunction):
        return as_constexpr(active_record().call(callee, args, kwargs))
    function = callee.__func__ if isinstance(callee, MethodType) else callee
    if isinstance(function, FunctionType):
        context = dict.fromkeys(_context_parameters(function), semantic)
        of_aggregate = isinstance(getattr(callee, "__self__", None), base_value)
        if context or of_aggregate or tl.is_builtin(function):
            if not (function.__module__ or "").startswith("terrazzo."):
                active_record().hand_over(function, [*args, *kwargs.values()])
            return callee(*args, **kwargs, **context)
    elif isinstance(callee, type) and issubclass(callee, base_value):
        return callee(*args, **kwargs)
    args, kwargs = [unwrap(arg) for arg in args], {name: unwrap(value) for name, value in kwargs.items()}
    for builtin, replacement in _PYTHON_BUILTINS:
        if callee is builtin:
            return replacement(semantic, *args, **kwargs)
    return active_record().call(callee, args, kwargs)


@functools.lru_cache(maxsize=1024)
def _context_parameters(function: FunctionType) -> list[str]:
    """The names under which a function asks for the `Semantic`. Triton's builtins have used all three."""
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [name for name in ("_semantic", "_builder", "_generator") if name in names]


def _print(semantic: Semantic, *args: Any, **options: Any) -> None:
    if semantic.interpreting and "hex" not in options:
        host.emit_print(semantic.builder, args, options)
    else:
        tl.device_print(*(args if args and isinstance(args[0], str) else ("", *args)), **options)


def _extreme(python: Callable[..., Any], elementwise: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(semantic: Semantic, *args: Any, **options: Any) -> Any:
        operands = list(args[0]) if len(args) == 1 and not isinstance(args[0], tl.tensor) else args
        if any(isinstance(operand, tl.tensor) for operand in operands):
            if len(args) == 1 and args[0] is operands[0]:
                raise TypeError(
                    f"{python.__name__} needs two or more values; tl.{python.__name__} reduces a tile"
                )
            return functools.reduce(functools.partial(elementwise, **options), operands)
        if any(isinstance(x, float) and (math.isnan(x) or repr(x) == "-0.0") for x in operands):
            raise ValueError(f"{python.__name__} of constexprs is ambiguous for NaN and for negative zero")
        options.pop("propagate_nan", None)
        return python(operands, **options)

    return extreme


_PYTHON_BUILTINS: list[tuple[Any, Callable[..., Any]]] = [
    (range, lambda semantic, *bounds, **hints: tl.range(*bounds, **hints)),
    (min, _extreme(min, tl.minimum)),
    (max, _extreme(max, tl.maximum)),
    (print, _print),
]
