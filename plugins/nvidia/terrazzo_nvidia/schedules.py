"""The option `schedule`: orders of work that may be faster, and that only a device can judge.

Its value is names joined by `+`. A pass that finds its condition met calls `Program.mark_applied`.
"""

from __future__ import annotations

from terrazzo.plugin import OptionError

from terrazzo_nvidia.chips import Chip

#: Each name, with the others that it builds on.
SCHEDULES: dict[str, tuple[str, ...]] = {
    "cluster": (),
    "longest_first": (),
    "multicast": (),
    "overlap": (),
    "persistent": (),
    "producer": (),
    "tma": (),
    "pingpong": ("overlap", "producer"),
}


def offered(chip: Chip) -> tuple[str, ...]:
    """Those that can change a kernel on this chip."""
    names = (name for name in SCHEDULES if chip.is_hopper or name not in ("overlap", "pingpong"))
    return tuple(names) if chip.has_tma else ()


def parse(schedule: object) -> frozenset[str]:
    """The names that a value of the option asks for, and those that they build on."""
    names = schedule.split("+") if isinstance(schedule, str) else None
    if names is None or not SCHEDULES.keys() >= {*names} - {""}:
        known = ", ".join(map(repr, SCHEDULES))
        raise OptionError(f"schedule must be one of {known}, or several joined by '+', not {schedule!r}")
    return frozenset(each for name in names if name for each in (name, *SCHEDULES[name]))
