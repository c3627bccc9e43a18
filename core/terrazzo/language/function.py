"""Python functions that kernels can call: those compiled from source, and those run while compiling."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from terrazzo.language.builtins.core import active_semantic
from terrazzo.language.definition import Definition
from terrazzo.language.values import as_constexpr, unwrap

#: What `SourceFunction.lookup` finds for a name that is not defined.
MISSING: Any = object()


class SourceFunction(Definition):
    """What `@jit` and `@constexpr_function` make of a function."""

    def lookup(self, name: str) -> Any:
        """What a name that is not local means in this function, or `MISSING`."""
        value = self.namespace_of(name).get(name, MISSING)
        return getattr(builtins, name, MISSING) if value is MISSING else value

    def get_capture_scope(self) -> dict[str, Any]:
        free = inspect.unwrap(self.fn).__code__.co_freevars
        return self.__globals__ | {name: self.lookup(name) for name in free if self.namespace_of(name)}

    @property
    def cache_key(self) -> str:
        """A digest of the source and of what it names. It labels tunings, but not compiled code."""
        if self.hash is None:
            from terrazzo.language.source_key import source_key

            self.hash = source_key(self)
        return self.hash


class DeviceFunction(SourceFunction):
    """A function in the kernel language. Every call is inlined; `noinline` only limits it to scalars."""

    def __init__(self, fn: Callable[..., Any], noinline: bool | None = None) -> None:
        super().__init__(fn)
        self.noinline = noinline

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        semantic = active_semantic.get()
        if semantic is None:
            raise RuntimeError(
                f"Cannot call @jit function {self.__name__} outside of the scope of a kernel. "
                f"Launch it as {self.__name__}[grid](...)."
            )
        return semantic.call(self, args, kwargs)


class ConstexprFunction(SourceFunction):
    """Plain Python that a kernel may call on compile-time values. The host can call it too."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        result = self.fn(*map(unwrap, args), **{name: unwrap(value) for name, value in kwargs.items()})
        return result if _semantic is None else as_constexpr(result)


def device_function(fn: Callable[..., Any]) -> DeviceFunction:
    """`jit` for functions that are only ever called from kernels."""
    return DeviceFunction(fn)


def constexpr_function(fn: Callable[..., Any]) -> ConstexprFunction:
    """Let kernels call a Python function on constexprs. Its result is a constexpr."""
    return ConstexprFunction(fn)
