"""Record which buffers each step reads and writes, and which scalars it needs."""

from __future__ import annotations

from terrazzo.ir import Block, Op, Value, ops
from terrazzo.passes import source_axes

from terrazzo_cpu.schedule.lane_strides import lane_stride
from terrazzo_cpu.schedule.steps import Control, Dot, Nest, Reach, Scalar, Schedule, Step, Transpose
from terrazzo_cpu.schedule.views import regroups


def record_accesses(schedule: Schedule, block: Block) -> None:
    """For the steps of `block` and of the blocks in it. A loop or a branch counts what its steps do."""
    for step in schedule.steps[block]:
        if isinstance(step, Nest):
            step.writes += [output.buffer for output in step.outputs]
            roots = [(output.value, Reach.SAME_ELEMENT) for output in step.outputs]
            for action in step.actions:
                roots += [(value, Reach.SAME_ELEMENT) for value in action.inputs]
                _note_regions(step, action.op)
            for pointer, _, mask in (store.inputs for store in step.stores):
                if lane_stride(pointer, schedule.recomputed) is not None:
                    # A store that is put off reads its pointer and mask again, after the nest's outputs.
                    roots += [(pointer, Reach.SAME_COLUMN), (mask, Reach.SAME_COLUMN)]
            _follow(schedule, step, roots)
        elif isinstance(step, Scalar):
            _follow(schedule, step, [(operand, Reach.ANYWHERE) for operand in step.op.operands])
            _note_regions(step, step.op)
        elif isinstance(step, Dot):
            _follow(schedule, step, [(step.op.operands[2], Reach.SAME_ELEMENT)])
            step.note_read(step.left, Reach.ROWS)
            step.note_read(step.panels, Reach.ANYWHERE)
        elif isinstance(step, Transpose):
            step.note_read(step.source, Reach.ROWS)
            step.writes.append(step.output.buffer)
        elif isinstance(step, Control):
            for region in step.op.regions:
                record_accesses(schedule, region)
                for inner in schedule.steps[region]:
                    step.reads.update((b, Reach.ANYWHERE) for b in inner.reads if b.owner is not region)
                    step.writes += [buffer for buffer in inner.writes if buffer.owner is not region]


def _follow(schedule: Schedule, step: Step, pending: list[tuple[Value, Reach]]) -> None:
    seen = set()
    while pending:
        value, reach = item = pending.pop()
        if not value.shape:
            step.scalars.add(value)
        if not value.shape or item in seen:
            continue
        seen.add(item)
        op = value.op
        if op is None or not (value in step.computed or value in schedule.recomputed):
            step.note_read(schedule.buffers[value], reach)
            continue
        operands = list(op.operands)
        _note_regions(step, op)
        if (op.kind is ops.gather or regroups(op)) and operands[0].shape:
            step.note_read(schedule.buffers[operands.pop(0)], Reach.ANYWHERE)
        pending += [(operand, max(reach, _reach_through(op))) for operand in operands]


def _note_regions(step: Step, op: Op) -> None:
    for region in op.regions:
        step.scalars.update(region.results)
        for inner in region.ops:
            step.scalars.update(inner.operands)
            _note_regions(step, inner)


def _reach_through(op: Op) -> Reach:
    if op.kind is ops.slice_:
        across_rows = op.attrs["axis"] < len(op.result.shape) - 1 and op.result.shape[-1] > 1
        return Reach.ROWS if across_rows else Reach.ANYWHERE
    if (axes := source_axes(op)) is None:
        return Reach.SAME_ELEMENT
    source, shape = op.operands[0].shape, op.result.shape
    keeps_columns = axes and axes[-1] == len(shape) - 1 and source[-1] == shape[-1] > 1
    return Reach.SAME_COLUMN if keeps_columns else Reach.ANYWHERE
