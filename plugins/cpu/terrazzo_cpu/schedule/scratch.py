"""Give each buffer its place in scratch memory. Buffers that are never alive together share one."""

from __future__ import annotations

import bisect

from terrazzo.ir import Block

from terrazzo_cpu.chips import CACHE_LINE
from terrazzo_cpu.schedule.steps import Buffer, Control, Schedule

#: Buffers start on a cache line. The gap after each takes the overhang of a vector at a row's end, and
#: keeps tiles of a power-of-two size from falling into the same cache sets.
_GAP = 3 * CACHE_LINE


def allocate(schedule: Schedule, block: Block, taken: list[tuple[int, int]] | None = None) -> None:
    """`taken` holds the byte ranges that are in use, in order."""
    taken = [] if taken is None else taken
    steps = schedule.steps[block]
    own = [
        [root for root in dict.fromkeys(b.root for b in (*step.writes, *step.reads)) if root.owner is block]
        for step in steps
    ]
    last_use = {buffer: position for position, buffers in enumerate(own) for buffer in buffers}
    for position, step in enumerate(steps):
        for buffer in own[position]:
            if buffer.offset < 0:
                buffer.offset = _first_fit(taken, _footprint(buffer))
                bisect.insort(taken, (buffer.offset, buffer.offset + _footprint(buffer)))
                schedule.scratch_bytes = max(schedule.scratch_bytes, taken[-1][1])
        if isinstance(step, Control):
            for region in step.op.regions:
                allocate(schedule, region, taken)
        for buffer in own[position]:
            if last_use[buffer] == position:
                del taken[bisect.bisect_left(taken, (buffer.offset, 0))]


def _footprint(buffer: Buffer) -> int:
    return -(-buffer.bytes // CACHE_LINE) * CACHE_LINE + _GAP


def _first_fit(taken: list[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, end in taken:
        if start - offset >= size:
            break
        offset = end
    return offset
