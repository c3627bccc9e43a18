"""Meta-parameters that are computed from a launch's arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from terrazzo.runtime.jit import JITFunction, KernelInterface

Rules = Mapping[str, Callable[[dict[str, Any]], Any]]


class Heuristics(KernelInterface):
    """A kernel wrapped by `heuristics`."""

    def __init__(self, fn: Any, arg_names: Sequence[str], values: Rules) -> None:
        self.fn = fn
        self.arg_names = arg_names
        self.values = values

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self._apply(args, kwargs)
        return forward(self.fn, args, kwargs)

    def _apply(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        named = dict(zip(self.arg_names, args, strict=False), **kwargs)
        for name, rule in self.values.items():
            named[name] = kwargs[name] = rule(named)


def heuristics(values: Rules) -> Callable[[Any], Heuristics]:
    """Decorate a kernel to compute keywords at each launch.

    Each function in `values` is given the arguments by name, with the results of those before it.
    """
    return lambda fn: Heuristics(fn, argument_names(fn, "heuristics"), values)


def argument_names(kernel: Any, decorator: str) -> list[str]:
    try:
        return kernel.arg_names
    except AttributeError:
        raise TypeError(f"@{decorator} needs a kernel, not {kernel!r}: put @jit below it") from None


def layers(fn: Any) -> Iterator[Any]:
    """A kernel's wrappers from the outside in, then the kernel, then its Python function."""
    while fn is not None:
        yield fn
        fn = getattr(fn, "fn", None)


def forward(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`kernel.run(*args, **kwargs)`, but through the native shortcut of `kernel[grid]`. Alters `kwargs`."""
    if type(kernel) is JITFunction and kwargs.get("warmup") is False and "grid" in kwargs:
        del kwargs["warmup"]
        return kernel[kwargs.pop("grid")](*args, **kwargs)
    return kernel.run(*args, **kwargs)
