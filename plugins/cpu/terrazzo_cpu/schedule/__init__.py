"""From tile IR to a schedule: loop nests in order, and a place in scratch memory for the tiles between."""

from __future__ import annotations

from terrazzo.ir import Function

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.schedule.borrowing import borrow_tiles
from terrazzo_cpu.schedule.extents import Extents
from terrazzo_cpu.schedule.fusion import fuse_steps
from terrazzo_cpu.schedule.in_place import update_in_place
from terrazzo_cpu.schedule.planner import Planner
from terrazzo_cpu.schedule.reads import record_accesses
from terrazzo_cpu.schedule.rereads import note_earlier_reads
from terrazzo_cpu.schedule.scratch import allocate
from terrazzo_cpu.schedule.steps import Schedule
from terrazzo_cpu.schedule.tails import Tails, trim_nests


def make_schedule(function: Function, chip: Chip) -> Schedule:
    extents, tails = Extents(function), Tails(function)
    schedule = Planner(chip, extents).plan(function)
    record_accesses(schedule, function.body)
    extents.apply(schedule)
    fuse_steps(schedule, tails)
    update_in_place(schedule)
    borrow_tiles(schedule)
    trim_nests(tails, schedule, chip)
    note_earlier_reads(schedule)
    allocate(schedule, function.body)
    return schedule
