"""Find the loads that need not copy: their readers can take the tile from where it lies in memory.

A load is a snapshot, so nothing may be written until the last reader is done. That no lane is masked out is
tested at run time: see `emit/borrowing.py`.
"""

from __future__ import annotations

from collections import Counter

from terrazzo.ir import Op, constant_of
from terrazzo.passes import MaskBounds, Strided

from terrazzo_cpu.schedule.steps import Buffer, Control, Nest, Reach, Schedule, Step

#: The most lanes in a step along a row. With a multiple of this, no reader runs past a row's end.
_ROW_MULTIPLE = 16


def can_borrow(load: Op) -> bool:
    pointer, shape = Strided.of(load.operands[0]), load.result.shape
    has_rows = len(shape) > 1 and shape[-1] % _ROW_MULTIPLE == 0
    if pointer is None or not has_rows or load.attrs["volatile"]:
        return False
    return constant_of(pointer.strides[-1]) == 1 and MaskBounds.of(load.operands[2]).complete


def borrow_tiles(schedule: Schedule) -> None:
    writers = Counter(buffer.root for step in schedule.leaves() for buffer in step.writes)
    for steps in schedule.steps.values():
        unharmed: set[Buffer] = set()
        for step in steps:
            if isinstance(step, Control) or (isinstance(step, Nest) and not step.is_quiet):
                unharmed.clear()
            for buffer, reach in step.reads.items():
                buffer.borrowed &= buffer in unharmed and reach <= Reach.ROWS
            if (loaded := _loaded_by(step)) and writers[loaded] == 1 and not loaded.home:
                loaded.borrowed = True
                unharmed.add(loaded)


def _loaded_by(step: Step) -> Buffer | None:
    """The buffer of a nest that does nothing but load a tile which could be borrowed."""
    if not isinstance(step, Nest) or step.actions or not len(step.computed) == len(step.outputs) == 1:
        return None
    (value, buffer, _), loads = step.outputs[0], step.loads
    is_plain = loads and loads[0].result is value and step.outputs_whole_tiles and buffer.owner is step.block
    return buffer if is_plain and can_borrow(loads[0]) else None
