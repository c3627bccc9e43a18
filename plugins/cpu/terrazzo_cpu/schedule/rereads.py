"""Find the nests that end the work on a row, during which the next row can be fetched."""

from __future__ import annotations

from collections import defaultdict

from terrazzo.ir import Block, Shape, Value

from terrazzo_cpu.schedule.lane_strides import argument_of
from terrazzo_cpu.schedule.steps import Nest, Schedule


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
        schedule.read_earlier[last] = [load for nest in earlier for load in nest.loads] + again
