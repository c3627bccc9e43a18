"""Join steps that follow one another, so that their reads, arithmetic and writes overlap in time.

The planner gives each store, reduction and scan a nest. Here neighbours of one shape become one nest, a
`dot` computes the value that it adds to and packs its own operand, and a transposition converts its result.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Any

from terrazzo.ir import Block, ops

from terrazzo_cpu.schedule.extents import join_wanted
from terrazzo_cpu.schedule.lane_strides import can_share_nest
from terrazzo_cpu.schedule.steps import Buffer, Control, Dot, Nest, Reach, Scalar, Schedule, Step, Transpose
from terrazzo_cpu.schedule.tails import Tails

#: Beyond these a body runs out of registers, or spends too long on testing its accesses for overlap.
_MOST_OPS = 64
_MOST_ACTIONS = 4
_MOST_OVERLAP_TESTS = 32
#: The ops that make a `dot`'s starting value are written once for each register of its block, and those that
#: make its right operand once for each across it.
_MOST_STARTING_OPS, _MOST_PACKING_OPS = 2, 8
#: Those after a transposition are written once for each element of a 32-bit word.
_MOST_CONVERTING_OPS = 32
_MOST_STEPS_BACK = 300


def fuse_steps(schedule: Schedule, tails: Tails) -> None:
    fuser = _Fuser(schedule, tails, Counter(buffer for step in schedule.leaves() for buffer in step.reads))
    for block in schedule.steps:
        fuser.fuse_block(block)


@dataclasses.dataclass(eq=False, repr=False)
class _Fuser:
    schedule: Schedule
    tails: Tails
    readers: Counter[Buffer]

    def fuse_block(self, block: Block) -> None:
        steps = self.schedule.steps[block]
        positions = [step.position for step in steps]
        lean: list[Step] = []
        for step in steps:
            if isinstance(step, Dot):
                self._absorb_packing(lean, step)
                self._absorb_start(lean, step)
            elif isinstance(step, Nest):
                step = self._after_transposing(lean, step) or step
            lean.append(step)
        steps.clear()
        for step in lean:
            if not (isinstance(step, Nest) and self._join_last_nest(steps, step)):
                steps.append(step)
        # A loop keeps its place among the steps of its regions, which lie just after it.
        floor = 0
        for step in steps:
            floor = positions.index(step.position, floor) if isinstance(step, Control) else floor
            step.position, floor = positions[floor], floor + 1
        for step in steps:
            if isinstance(step, Nest):
                _add_staging(step)

    def _join_last_nest(self, done: list[Step], second: Nest) -> bool:
        start = len(done)
        while start and isinstance(done[start - 1], Scalar):
            start -= 1
        first = done[start - 1] if start else None
        if not isinstance(first, Nest) or (joined := self._joined(first, second)) is None:
            return False
        # The scalars between the two go before both, unless they wait for the first.
        before: list[Step] = []
        after: list[Step] = []
        pending = {result for action in first.actions for result in action.op.results}
        for step in done[start:]:
            assert isinstance(step, Scalar)
            reads_memory = step.op.kind.reads
            waits = not pending.isdisjoint(step.scalars) or any(b in first.writes for b in step.reads)
            if not waits and not (reads_memory and first.stores):
                before.append(step)
            elif reads_memory and second.stores:
                return False
            else:
                after.append(step)
                pending.add(step.op.result)
        if not pending.isdisjoint(second.scalars):
            return False
        self.readers.subtract([*first.reads, *second.reads])
        self.readers.update(joined.reads.keys())
        done[start - 1 :] = [*before, joined, *after]
        return True

    def _joined(self, first: Nest, second: Nest) -> Nest | None:
        if first.shape != second.shape or not (self._is_joinable(first) and self._is_joinable(second)):
            return None
        forwarded = {
            output.buffer
            for output in first.outputs
            if self.schedule.buffers.get(output.value) is output.buffer
        }
        for buffer in first.writes:
            if buffer in second.reads and (
                buffer not in forwarded or second.reads[buffer] != Reach.SAME_ELEMENT
            ):
                return None
        if not (first.actions or second.actions) and forwarded.isdisjoint(second.reads):
            return None
        unread = {buffer for buffer in forwarded if self.readers[buffer] == (buffer in second.reads)}
        joined = Nest(
            position=first.position,
            block=first.block,
            shape=first.shape,
            actions=first.actions + second.actions,
            outputs=[output for output in first.outputs if output.buffer not in unread] + second.outputs,
            computed=second.computed | first.computed,
            reads=dict(first.reads),
            writes=[buffer for buffer in first.writes if buffer not in unread] + second.writes,
            scalars=first.scalars | second.scalars,
            wanted=join_wanted([first.wanted, second.wanted]),
        )
        for buffer, reach in second.reads.items():
            if buffer not in forwarded:
                joined.note_read(buffer, reach)
        if len(joined.computed) > _MOST_OPS or len(joined.actions) > _MOST_ACTIONS:
            return None
        if self.tails.of_nest(joined) is None and (self.tails.of_nest(first) or self.tails.of_nest(second)):
            return None
        return joined if not (first.stores and second.loads) and self._can_test_overlap(joined) else None

    @staticmethod
    def _is_joinable(nest: Nest) -> bool:
        """Plain copies are left for `in_place` to remove."""
        kinds = all(action.op.kind in (ops.store, ops.reduce, ops.scan) for action in nest.actions)
        whole = nest.outputs_whole_tiles
        volatile = any(load.attrs["volatile"] for load in nest.loads)
        return bool(nest.shape and (nest.actions or nest.computed)) and kinds and whole and not volatile

    def _can_test_overlap(self, nest: Nest) -> bool:
        pairs = nest.hazards
        testable = all(can_share_nest(*pair, self.schedule.recomputed) for pair in pairs)
        return testable and len(pairs) <= _MOST_OVERLAP_TESTS

    def _maker(self, done: list[Step], buffer: Buffer | None) -> Nest | None:
        """The nest that only fills `buffer`, if that has one reader and the nest may wait for it."""
        for step in done[: -_MOST_STEPS_BACK - 1 : -1] if buffer and self.readers[buffer] == 1 else ():
            if isinstance(step, Control) or (isinstance(step, Nest) and not step.is_quiet):
                break
            if isinstance(step, Nest) and step.writes == [buffer] and not step.actions:
                return step if self.schedule.buffers.get(step.outputs[0].value) is buffer else None
        return None

    def _absorb(self, done: list[Step], host: Step, guest: Step, least: Reach) -> None:
        self.readers.subtract(buffer for buffer in guest.reads if buffer in host.reads)
        for buffer, reach in guest.reads.items():
            host.note_read(buffer, max(reach, least))
        host.scalars |= guest.scalars
        del done[done.index(guest, -_MOST_STEPS_BACK)]

    def _absorb_start(self, done: list[Step], dot: Dot) -> None:
        start = self.schedule.buffers.get(dot.op.operands[2])
        nest = self._maker(done, start) if start and dot.reads.get(start) == Reach.SAME_ELEMENT else None
        if nest and start and 0 < len(nest.computed) <= _MOST_STARTING_OPS and not nest.loads:
            dot.computed = nest.computed
            del dot.reads[start]
            self._absorb(done, dot, nest, Reach.SAME_ELEMENT)

    def _absorb_packing(self, done: list[Step], dot: Dot) -> None:
        """The product then fills the panels as it goes. If thin it does without, or fetches meanwhile."""
        step = done[-1] if done else None
        if not isinstance(step, Nest | Transpose) or step.writes != [dot.panels] or _has_accesses(step):
            return
        is_light = isinstance(step, Nest) and len(step.computed) <= _MOST_PACKING_OPS
        if dot.may_be_thin or (is_light and dot.op.kind is ops.dot):
            dot.packing = step
            dot.writes.append(dot.panels)
            del dot.reads[dot.panels]
            self._absorb(done, dot, step, Reach.ROWS)

    def _after_transposing(self, done: list[Step], nest: Nest) -> Transpose | None:
        """One step in the place of a transposition and of a nest that only computes on its result."""
        if (
            _has_accesses(nest)
            or len(nest.outputs) != 1
            or not 0 < len(nest.computed) <= _MOST_CONVERTING_OPS
        ):
            return None
        for step in done[: -_MOST_STEPS_BACK - 1 : -1]:
            if isinstance(step, Transpose) and not step.computed and step.moved.shape == nest.shape:
                target, (output,) = step.output.buffer, nest.outputs
                is_only_reader = nest.reads.get(target) is Reach.SAME_ELEMENT and self.readers[target] == 1
                if is_only_reader and output.buffer.type.shape == nest.shape:
                    del nest.reads[target]
                    joined = Transpose(
                        **_common_fields(nest), moved=step.moved, source=step.source, output=output
                    )
                    self._absorb(done, joined, step, Reach.ROWS)
                    return joined
        return None


def _has_accesses(step: Step) -> bool:
    return isinstance(step, Nest) and bool(step.actions or step.loads)


def _common_fields(step: Step) -> dict[str, Any]:
    return {field.name: getattr(step, field.name) for field in dataclasses.fields(Step)}


def _add_staging(nest: Nest) -> None:
    if nest.stores and nest.shape and len(nest.stores) + len(nest.loads) > 1:
        for store in nest.stores:
            store.staging = Buffer(store.inputs[1].type, nest.block)
            nest.writes.append(store.staging)
