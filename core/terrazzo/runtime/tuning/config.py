"""The autotuner's vocabulary: a config, and its errors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any

from terrazzo.errors import CompileTimeAssertionFailure, OutOfResources, TerrazzoError
from terrazzo.plugin.tools import ToolError
from terrazzo.runtime.arguments.constants import constant_key
from terrazzo.runtime.arguments.tensors import is_tensor_type, view_of

_OPTIONS = ("num_warps", "num_ctas", "num_stages", "maxnreg", "ir_override")

#: These rule out one config. Any other error is the kernel's, and ends the tuning.
UNFIT = (OutOfResources, CompileTimeAssertionFailure, ToolError)


class AutotunerError(TerrazzoError):
    """The autotuner's settings do not fit the kernel or the launch."""

    def __str__(self) -> str:
        return f"Autotuner error: {super().__str__()}"


class NoSafeTrial(AutotunerError):
    """A trial would leave a trace, so the config must be chosen without any."""


class _GivenTwice(ValueError, TypeError):
    """Triton raises ValueError while it tunes, and TypeError otherwise."""


class Config:
    """Keyword arguments and compile options for the autotuner to try.

    `pre_hook` is called with the launch's arguments, by name, before every launch with this config.
    """

    def __init__(
        self,
        kwargs: dict[str, Any],
        num_warps: int | None = 4,
        num_stages: int | None = 3,
        num_ctas: int | None = 1,
        maxnreg: int | None = None,
        pre_hook: Callable[[dict[str, Any]], object] | None = None,
        ir_override: str | None = None,
    ) -> None:
        self.kwargs = kwargs
        self.num_warps = num_warps
        self.num_ctas = num_ctas
        self.num_stages = num_stages
        self.maxnreg = maxnreg
        self.pre_hook = pre_hook
        self.ir_override = ir_override

    def all_kwargs(self) -> dict[str, Any]:
        """The keywords that a launch gets: `kwargs`, and each option that is not None."""
        keywords = dict(self.kwargs)
        for name in _OPTIONS:
            if (value := getattr(self, name)) is not None:
                keywords[name] = value
        return keywords

    def __str__(self) -> str:
        settings = [*self.kwargs.items(), *((name, getattr(self, name)) for name in _OPTIONS)]
        return ", ".join(f"{name}: {value}" for name, value in settings)

    def __repr__(self) -> str:
        return f"<Config {self}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Config):
            return NotImplemented
        return self.pre_hook == other.pre_hook and self._typed_kwargs() == other._typed_kwargs()

    def __hash__(self) -> int:
        return hash(frozenset((name, hashable(value)) for name, value in self.all_kwargs().items()))

    def _typed_kwargs(self) -> dict[str, tuple[type, Any]]:
        """2 and 2.0 are equal, yet make different kernels."""
        return {name: (type(value), value) for name, value in self.all_kwargs().items()}


def with_config(kwargs: dict[str, Any], config: Config) -> dict[str, Any]:
    keywords = kwargs | (settings := config.all_kwargs())
    if len(keywords) < len(kwargs) + len(settings):
        twice = ", ".join(sorted(kwargs.keys() & settings.keys()))
        raise _GivenTwice(f"{twice} must come either from the launch or from a config, not both")
    return keywords


def with_schedule(config: Config, name: str) -> Config:
    """A copy of `config` that asks for one more schedule."""
    variant, asked = copy.copy(config), config.kwargs.get("schedule")
    variant.kwargs = config.kwargs | {"schedule": f"{asked}+{name}" if asked else name}
    return variant


def hashable(value: Any) -> Any:
    """`value` in a form that can key a dict. An array stands for its shape."""
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    if getattr(value, "ndim", 0):
        return tuple(value.shape)
    if not isinstance(value, Hashable):
        return constant_key(value)
    # A tensor hashes by identity, and a key that held one would keep it alive.
    return tuple(view_of(value).shape or ()) if is_tensor_type(type(value)) else value
