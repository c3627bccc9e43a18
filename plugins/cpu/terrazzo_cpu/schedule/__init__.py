"""From tile IR to a schedule: loop nests in order, and a place in scratch memory for the tiles between."""

from __future__ import annotations

from collections.abc import Callable

from terrazzo.ir import Function, Type

from terrazzo_cpu.schedule.in_place import update_in_place
from terrazzo_cpu.schedule.planner import Planner
from terrazzo_cpu.schedule.reads import record_accesses
from terrazzo_cpu.schedule.scratch import allocate
from terrazzo_cpu.schedule.steps import Schedule
from terrazzo_cpu.schedule.tails import trim_nests


def make_schedule(function: Function, panel_width: Callable[[Type], int]) -> Schedule:
    """`panel_width` gives, for the type of a `dot`, how many columns its micro-kernel takes at once."""
    schedule = Planner(panel_width).plan(function)
    record_accesses(schedule, function.body)
    update_in_place(schedule)
    trim_nests(function, schedule)
    allocate(schedule, function.body)
    return schedule
