"""From tile IR to a schedule: loop nests in order, and a place in scratch memory for the tiles between."""

from __future__ import annotations

from terrazzo.ir import Function

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.schedule.fusion import fuse_steps
from terrazzo_cpu.schedule.in_place import update_in_place
from terrazzo_cpu.schedule.planner import Planner
from terrazzo_cpu.schedule.reads import record_accesses
from terrazzo_cpu.schedule.scratch import allocate
from terrazzo_cpu.schedule.slopes import argument_of
from terrazzo_cpu.schedule.steps import Nest, Schedule
from terrazzo_cpu.schedule.tails import Tails, trim_nests


def make_schedule(function: Function, chip: Chip) -> Schedule:
    schedule, tails = Planner(chip).plan(function), Tails(function)
    record_accesses(schedule, function.body)
    fuse_steps(schedule, tails)
    update_in_place(schedule)
    trim_nests(tails, schedule)
    nests = [step for steps in schedule.steps.values() for step in steps if isinstance(step, Nest)]
    for nest in sorted(nests, key=lambda nest: -nest.position):
        schedule.first_read.update((argument_of(load.operands[0]), nest.position) for load in nest.loads)
    allocate(schedule, function.body)
    return schedule
