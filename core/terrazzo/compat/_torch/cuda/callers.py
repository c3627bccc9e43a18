"""Telling the program, which is shown a GPU, from torch and terrazzo, which must see the truth."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_KNOW_BETTER = ("torch", "functorch", "terrazzo", "")
#: The name of a global that marks a module as the program's, whatever the module is called.
PROGRAM_MARK = "_is_the_programs"


def package_of(namespace: dict[str, Any]) -> str:
    """The top-level package of the code that has these globals. A plugin counts as terrazzo."""
    return _package(namespace.get("__name__") or "")


@functools.lru_cache(maxsize=1024)
def _package(module: str) -> str:
    package = module.partition(".")[0]
    return "terrazzo" if package.startswith("terrazzo_") else package


def is_program(namespace: dict[str, Any]) -> bool:
    return package_of(namespace) not in _KNOW_BETTER or PROGRAM_MARK in namespace


def called_by_program(depth: int = 1) -> bool:
    """Whether the program called the function that is `depth` frames up."""
    caller = sys._getframe(depth).f_back
    return caller is not None and is_program(caller.f_globals)


def for_the_program(answer: Callable[..., Any], truth: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `answer` to the program, and `truth` to all others."""

    @functools.wraps(truth)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (answer if called_by_program() else truth)(*args, **kwargs)

    either._torchdynamo_inline = answer  # type: ignore[attr-defined]
    return either


def constant_when_traced(function: _Function) -> _Function:
    """This is `torch.compiler.assume_constant_result`, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def stand_in(theirs: Any, ours: type, is_wanted: Callable[..., bool]) -> type:
    """Replaces a C class of torch's. It makes one of `ours` where `is_wanted` says so of the arguments."""

    class Either(type(theirs)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not replacement:
                return super().__call__(*args, **kwargs)
            return (ours if is_wanted(*args, **kwargs) else theirs)(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            if cls is not replacement:
                return super().__instancecheck__(instance)
            return isinstance(instance, theirs) or (isinstance(instance, ours) and called_by_program())

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, theirs) if cls is replacement else super().__subclasscheck__(kind)

    replacement = Either(theirs.__name__, (theirs,), {"__module__": "torch"})
    return replacement
