"""Settings, in groups: `knobs.cache.dir`, `knobs.runtime.debug`.

A knob has the value that code gave it, else that of TERRAZZO_X, else that of TRITON_X, else its default.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from terrazzo.knobs import definitions
from terrazzo.knobs.base import HookChain, base_knobs, env, env_base, hook, pinned_values
from terrazzo.knobs.kinds import (
    env_bool,
    env_class,
    env_int,
    env_opt_bool,
    env_opt_int,
    env_opt_str,
    env_seconds,
    env_size,
    env_str,
)

__all__ = [
    "CompileTimes",
    "HookChain",
    "autotuning",
    "base_knobs",
    "build",
    "cache",
    "compilation",
    "env",
    "env_base",
    "env_bool",
    "env_class",
    "env_int",
    "env_opt_bool",
    "env_opt_int",
    "env_opt_str",
    "env_seconds",
    "env_size",
    "env_str",
    "groups",
    "hook",
    "language",
    "propagate_env",
    "proton",
    "redis",
    "refresh_knobs",
    "runtime",
]

#: Whether setting a knob also writes its variable, so that child processes see it.
propagate_env = True

runtime = definitions.runtime_knobs()
compilation = definitions.compilation_knobs()
language = definitions.language_knobs()
cache = definitions.cache_knobs()
redis = definitions.redis_knobs()
autotuning = definitions.autotuning_knobs()
proton = definitions.proton_knobs()
build = definitions.build_knobs()

#: Each is asked for its groups when one is looked for. Where two give a name, the earlier wins.
group_sources: list[Callable[[], Mapping[str, base_knobs]]] = []


class CompileTimes(NamedTuple):
    """What the compilation listener is told, in microseconds."""

    #: Finding the cache key, and then either reading the cache or running the front end.
    ir_initialization: int
    lowering_stages: list[tuple[str, int]]
    store_results: int

    @property
    def total_lowering(self) -> int:
        return sum(duration for _, duration in self.lowering_stages)

    @property
    def total(self) -> int:
        return self.ir_initialization + self.total_lowering + self.store_results


def groups() -> dict[str, base_knobs]:
    """Every group by its name, those of plugins included."""
    for source in group_sources:
        for name, group in source().items():
            globals().setdefault(name, group)
    return {name: group for name, group in list(globals().items()) if isinstance(group, base_knobs)}


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and name in (known := groups()):
        return known[name]
    raise AttributeError(f"there is no knob group named {name!r}; a plugin brings its own when installed")


def refresh_knobs() -> None:
    """Make the next launch read every knob again."""
    base_knobs.version += 1


def _code_knobs() -> Iterator[tuple[str, base_knobs, env_base]]:
    for group_name, group in groups().items():
        for name, knob in group.knob_descriptors.items():
            if knob.affects_code:
                yield f"{group_name}.{name}", group, knob


def code_settings() -> dict[str, Any]:
    """The knobs that affect generated code and are not at their defaults."""
    values = [(label, knob.__get__(group), knob.default_in(group)) for label, group, knob in _code_knobs()]
    return {label: value for label, value, default in values if value != default}


@contextlib.contextmanager
def pinned(settings: Mapping[str, Any]) -> Iterator[None]:
    """Make this thread see what `code_settings` gave, perhaps earlier or in another process."""
    token = pinned_values.set(
        {knob: settings[label] for label, _, knob in _code_knobs() if label in settings}
    )
    try:
        yield
    finally:
        pinned_values.reset(token)
