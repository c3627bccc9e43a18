"""The state of the process that a launch depends on, declared once as guards.

The Python path tests the guards in `launch_mode`, and a native recipe tests the same ones.
"""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass

from terrazzo import knobs
from terrazzo.dependencies import Guards
from terrazzo.host.locks import unforked
from terrazzo.knobs.environment import ENVIRONMENT, newest_variable
from terrazzo.plugin import Driver
from terrazzo.runtime.driver import driver


@dataclass(frozen=True, eq=False)
class Mode:
    """What chooses among a function's kernels and devices. Equal modes are one object."""

    interpret: bool
    simulate: bool
    debug: bool
    override_arch: str | None
    code_settings: str
    chosen_driver: Driver | None


_intern = functools.cache(Mode)
#: Beside those that affect code. A native launch has its thread count built in.
_WATCHED_KNOBS = ("interpret", "simulate", "debug", "check", "override_arch", "num_threads")
_last: tuple[Mode, Guards] | None = None


def launch_mode() -> Mode:
    last = _last
    return last[0] if last and last[1].hold() else _read_anew()[0]


def guarded_mode() -> tuple[Mode, Guards]:
    """The mode, with guards that hold until it may have changed."""
    last = _last
    return last if last and last[1].hold() else _read_anew()


@unforked()  # the first reading imports the plugins
def _read_anew() -> tuple[Mode, Guards]:
    global _last
    guards = Guards()
    group, version = guards.entry(vars(knobs), "runtime"), guards.watch(knobs.base_knobs, "version")
    guards.entry(vars(driver), "_active")
    guards.entry(sys.modules, "torch")  # launchers take their stream or their threads from torch
    guards.probe(newest_variable)
    watched = _variables(tuple(knobs.groups().values()))
    environment = tuple((key, guards.entry(ENVIRONMENT, key)) for key in watched if key in ENVIRONMENT)
    _last = reading = _from_knobs(group, version, environment, driver.chosen), guards
    return reading


@functools.lru_cache(maxsize=1)
def _from_knobs(group: knobs.base_knobs, version: int, environment: object, chosen: Driver | None) -> Mode:
    """Reading every knob is slow, so an unrelated variable that comes or goes must not cause it."""
    now, settings = knobs.runtime, repr(knobs.code_settings())
    return _intern(now.interpret, now.simulate, now.debug, now.override_arch, settings, chosen)


@functools.lru_cache(maxsize=1)
def _variables(groups: tuple[knobs.base_knobs, ...]) -> list[object]:
    watched = [knobs.runtime.knob_descriptors[name] for name in _WATCHED_KNOBS]
    watched += [knob for group in groups for knob in group.knob_descriptors.values() if knob.affects_code]
    return [variable for knob in watched for variable in knob.encoded_variables]
