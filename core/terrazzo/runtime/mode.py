"""The knobs that choose among a function's kernels, in a form cheap enough to read at every launch."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from terrazzo import knobs
from terrazzo.host.environment import ENVIRONMENT, newest_variable, variables_set
from terrazzo.host.locks import unforked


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


class _Reading(NamedTuple):
    """A mode, and what it was read from."""

    mode: Mode
    group: knobs.base_knobs
    version: int
    variables: dict[Any, Any]
    newest_variable: Any


_last: _Reading | None = None


@functools.lru_cache(maxsize=1)
def _variables_of(groups: tuple[knobs.base_knobs, ...]) -> list[str]:
    watched = [knobs.runtime.knob_descriptors[name] for name in _WATCHED]
    watched += [knob for group in groups for knob in group.knob_descriptors.values() if knob.affects_code]
    return [variable for knob in watched for variable in knob.variables]


def mode_variables() -> list[str]:
    """The environment variables that have a say in the mode."""
    return _variables_of(tuple(knobs.groups().values()))


def launch_mode() -> Mode:
    global _last
    group, mode = knobs.runtime, None
    if _last:
        mode, its_group, version, variables, newest = _last
        if its_group is not group or version != group.version:
            mode = None
        elif newest is newest_variable() and (not variables or variables.items() <= ENVIRONMENT.items()):
            return mode
    with unforked():  # the first reading imports the plugins
        version, newest, now = group.version, newest_variable(), variables_set(mode_variables())
        if mode is None or now != variables:
            settings = repr(knobs.code_settings())
            mode = _mode(group.interpret, group.simulate, group.debug, group.override_arch, settings)
    _last = _Reading(mode, group, version, now, newest)
    return mode
