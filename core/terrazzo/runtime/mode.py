"""The knobs that choose among a function's kernels, in a form cheap enough to read at every launch."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from terrazzo import knobs
from terrazzo.runtime.system import variable_watcher


@dataclass(frozen=True, eq=False)
class Mode:
    """Equal modes are one object."""

    interpret: bool
    simulate: bool
    debug: bool
    override_arch: str | None
    code_settings: str


_mode = functools.cache(Mode)
_WATCHED = ("interpret", "simulate", "debug", "check", "override_arch")
WATCHED_VARIABLES = [v for name in _WATCHED for v in knobs.runtime.knob_descriptors[name].variables]
_variables = variable_watcher(WATCHED_VARIABLES)
_last: tuple[Any, Any] = (None, None)


def launch_mode() -> Mode:
    global _last
    group = knobs.runtime
    state = (_variables(), group.version, group)
    seen, mode = _last
    if state != seen:
        mode = _mode(
            group.interpret, group.simulate, group.debug, group.override_arch, repr(knobs.code_settings())
        )
        _last = state, mode
    return mode
