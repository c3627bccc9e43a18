"""Find, among the nests that work on a row, the one during which the next row is to be fetched."""

from __future__ import annotations

from collections import defaultdict

from terrazzo.ir import Block, Shape, Value

from terrazzo_cpu.schedule.lane_strides import argument_of
from terrazzo_cpu.schedule.steps import Nest, Schedule

#: A nest of so many ops leaves memory idle, and so is a better time than the last one, which stores.
_BUSY_OPS = 12


def note_earlier_reads(schedule: Schedule) -> None:
    nests = [step for step in schedule.leaves() if isinstance(step, Nest)]
    first_read: dict[Value, int] = {}
    for nest in sorted(nests, key=lambda nest: -nest.position):
        first_read.update((argument_of(load.operands[0]), nest.position) for load in nest.loads)
    rows: dict[tuple[Block, Shape], list[Nest]] = defaultdict(list)
    for nest in nests:
        if len(nest.shape) == 1 and (nest.actions or nest.computed):
            rows[nest.block, nest.shape].append(nest)
    for alike in rows.values():
        *earlier, last = alike
        again = [load for load in last.loads if first_read[argument_of(load.operands[0])] < alike[0].position]
        busy = [nest for nest in earlier[1:] if len(nest.computed) > _BUSY_OPS]
        host = max([last, *busy], key=lambda nest: len(nest.computed))
        schedule.read_earlier[last] = again
        for nest in earlier:
            schedule.read_earlier.setdefault(host if nest.position < host.position else last, []).extend(
                nest.loads
            )
