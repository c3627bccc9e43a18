"""Remove copies between buffers, by computing a tile where it is wanted next.

This is what keeps an accumulator in one place for a whole loop.
"""

from __future__ import annotations

from terrazzo.ir import Block

from terrazzo_cpu.schedule.steps import Buffer, Dot, Nest, Reach, Schedule, Step


def update_in_place(schedule: Schedule) -> None:
    for block in reversed(schedule.steps):
        _Merger(schedule, block).run()


class _Merger:
    def __init__(self, schedule: Schedule, block: Block) -> None:
        self._schedule = schedule
        self._block = block
        #: The steps of the block that use each buffer, under the name of its root.
        self._users: dict[Buffer, list[Step]] = {}
        for step in schedule.steps[block]:
            for root in {buffer.root for buffer in (*step.reads, *step.writes)}:
                self._users.setdefault(root, []).append(step)

    def run(self) -> None:
        steps = self._schedule.steps[self._block]
        # Last first: a tile that ends up in a carried buffer takes its predecessors along.
        steps[:] = reversed([step for step in reversed(steps) if not self._elide(step)])
        for step in reversed(steps):
            if (
                isinstance(step, Dot)
                and (acc := self._schedule.buffers.get(step.op.operands[2])) in step.reads
            ):
                self._accumulate_in_place(step, acc.root, step.result.root)

    def _elide(self, step: Step) -> bool:
        """Whether `step` is a plain copy that can go, with its source now living in its target."""
        if not isinstance(step, Nest) or step.actions or step.computed or len(step.outputs) != 1:
            return False
        value, target, _ = step.outputs[0]
        if value in self._schedule.recomputed or target.type is not value.type or target.panel:
            return False
        source, target = self._schedule.buffers[value].root, target.root
        if source is not target and not self._merge(source, target, step):
            return False
        self._users[target].remove(step)
        return True

    def _accumulate_in_place(self, dot: Dot, acc: Buffer, result: Buffer) -> None:
        if acc is not result and _reach(dot, acc) is Reach.SAME_ELEMENT and _reach(dot, result) is None:
            self._merge(acc, result, dot)

    def _merge(self, source: Buffer, target: Buffer, handover: Step) -> bool:
        """Move `source` into `target`, if the two are never alive together before or after `handover`."""
        if source.owner is not self._block:
            return False
        mine, theirs = self._users[source], self._users[target]
        first = mine[0]
        if any(first.position < step.position < handover.position for step in theirs):
            return False
        if first in theirs and first is not handover and not _updates_elementwise(first, source, target):
            return False
        # Afterwards, the source may be read only for as long as nothing else is written there.
        last = mine[-1].position
        later = [step for step in theirs if handover.position < step.position <= last]
        if any(_writes(step, target) for step in later) or (
            isinstance(handover, Dot) and mine[-1] is not handover
        ):
            return False
        if any(step.position > handover.position and _writes(step, source) for step in mine):
            return False
        source.home = target
        self._users[target] = sorted({*mine, *theirs}, key=lambda step: step.position)
        return True


def _reach(step: Step, root: Buffer) -> Reach | None:
    return max((reach for buffer, reach in step.reads.items() if buffer.root is root), default=None)


def _writes(step: Step, root: Buffer) -> bool:
    return any(buffer.root is root for buffer in step.writes)


def _updates_elementwise(step: Step, source: Buffer, target: Buffer) -> bool:
    """Whether `step` has read an element of `target` for the last time when it writes it of `source`."""
    if _reach(step, target) is not Reach.SAME_ELEMENT or _writes(step, target):
        return False
    if isinstance(step, Nest):
        return step.shape == source.type.shape and any(
            output.buffer.root is source for output in step.outputs
        )
    return isinstance(step, Dot)
