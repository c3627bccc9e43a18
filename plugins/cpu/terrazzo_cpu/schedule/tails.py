"""Let a nest stop where its mask does, so that a block much longer than the row costs no more than the row.

Beyond a load's bound every element is `other`, and so is the same; and what is computed from such tiles is
the same there too. A nest over them computes the first element of that tail, and skips the rest. A sum
counts that element once for each that it stands for, and a maximum need not. A step that reads further
into a buffer than its writer went first copies that element onwards.

A nest whose results are read only by nests that stop at some bound stops there too.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from terrazzo.ir import Block, Function, Op, Value, flows, ops
from terrazzo.passes import Bound, MaskBounds, single_combiner

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.schedule.short_rows import masks_short_rows
from terrazzo_cpu.schedule.steps import Action, Buffer, Nest, Reach, Schedule, Step, Tail

_COUNTABLE = (ops.add, ops.maximum, ops.minimum, ops.and_, ops.or_)
_MOST_LIMITS = 4
_MOST_ROUNDS = 4


class Tails:
    """Where each tile of a function stops changing along its last axis."""

    def __init__(self, function: Function) -> None:
        controls = [op for op in function.body.walk() if op.kind in ops.CONTROL]
        #: The tiles that pass through a loop or a branch and may have a tail, with what flows into each.
        self.carried = {tile: sources for op in controls for tile, sources in flows(op) if _has_rows(tile)}
        for _ in range(_MOST_ROUNDS):
            self._derive(function.body)
            lost = [tile for tile, sources in self.carried.items() if None in map(self.of, sources)]
            if not lost:
                return
            for tile in lost:
                del self.carried[tile]
        self.carried = {}
        self._derive(function.body)

    def of(self, value: Value) -> Tail:
        return self._known.get(value) if _has_rows(value) else ()

    def of_nest(self, nest: Nest) -> Tail:
        """Where a nest may stop, whoever reads its results."""
        if not _has_plain_rows(nest):
            return None
        return _join(
            [*(self.of(output.value) for output in nest.outputs), *map(self._of_action, nest.actions)]
        )

    def _of_action(self, action: Action) -> Tail:
        op, inputs = action.op, action.inputs
        if op.kind is ops.store:
            bounds, tail = _last_axis_bounds(inputs[2]), self.of(inputs[1])
            return tuple([bound for bound in bounds if bound in (tail or ())][:1] or bounds[:1]) or None
        if op.kind not in (ops.reduce, ops.scan) or op.attrs["axis"] != len(inputs[0].shape) - 1:
            return None
        if op.kind is ops.scan:
            return ()  # whatever uses the prefixes decides
        combiner = single_combiner(op)
        return self.of(inputs[0]) if combiner and combiner.kind in _COUNTABLE else None

    def _derive(self, body: Block) -> None:
        self._known: dict[Value, Tail] = {tile: (tile,) for tile in self.carried}
        for op in body.walk():
            if len(op.results) == 1 and op.result.shape and op.result not in self.carried:
                self._known[op.result] = self._of_result(op)

    def _of_result(self, op: Op) -> Tail:
        kind = op.kind
        if kind is ops.broadcast or (
            kind is ops.reshape and op.operands[0].shape[-1:] == op.result.shape[-1:]
        ):
            return self.of(op.operands[0])
        if kind is ops.load or kind is ops.select:
            mask, otherwise = (op.operands[2], op.operands[1]) if kind is ops.load else op.operands[::2]
            for bound in _last_axis_bounds(mask)[:1]:
                return _join([(bound,), self.of(otherwise)])
        if kind in (ops.interval, ops.guarded) and not op.result.dtype.is_pointer:
            return tuple(_last_axis_bounds(op.result)[:1]) or None
        return _join(map(self.of, op.operands)) if kind.elementwise else None


def _has_rows(value: Value) -> bool:
    return bool(value.shape) and value.shape[-1] > 1


def _join(tails: Iterable[Tail]) -> Tail:
    limits: dict[Bound | Value, None] = {}
    for tail in tails:
        if tail is None:
            return None
        limits.update(dict.fromkeys(tail))
    return tuple(limits) if len(limits) <= _MOST_LIMITS else None


def _last_axis_bounds(mask: Value) -> list[Bound]:
    """With the axis counted from the end, so that bounds of tiles of different ranks compare."""
    last = len(mask.shape) - 1
    return [bound._replace(axis=-1) for bound in MaskBounds.of(mask).bounds if bound.axis == last]


def _has_plain_rows(nest: Nest) -> bool:
    return nest.outputs_whole_tiles and bool(nest.shape) and nest.shape[-1] > 1


def trim_nests(tails: Tails, schedule: Schedule, chip: Chip) -> None:
    steps = schedule.leaves()
    schedule.carried_tails = set(tails.carried)
    carried = dict.fromkeys(schedule.buffers[tile].root for tile in tails.carried)
    writers = Counter(buffer.root for step in steps for buffer in step.writes)
    readers: dict[Buffer, list[tuple[Step, Tail]]] = defaultdict(list)
    for step in sorted(steps, key=lambda step: -step.position):
        tail = None
        if isinstance(step, Nest) and not masks_short_rows(step, chip):
            tail = tails.of_nest(step)
            if (
                tail == ()
                and step.outputs
                and not any(output.buffer.root in carried for output in step.outputs)
            ):
                tail = None
            if tail is None and all(writers[buffer.root] == 1 for buffer in step.writes):
                wanted = {each for buffer in step.writes for _, each in readers[buffer.root]}
                tail = _tail_of_readers(step, wanted)
            step.tail = tail
        for buffer, reach in step.reads.items():
            readers[buffer.root].append((step, None if reach >= Reach.ROWS else tail))

    short = dict(carried)
    for nest in steps:
        if isinstance(nest, Nest) and nest.tail is not None:
            for root in (output.buffer.root for output in nest.outputs):
                for step, reached in readers.pop(root, ()):
                    if writers[root] > 1 or reached is None or not set(reached) <= set(nest.tail):
                        step.extends[root] = step.extends.get(root, False) or reached is None
                        short[root] = None
    schedule.short = list(short)


def _tail_of_readers(nest: Nest, wanted: set[Tail]) -> Tail:
    """The bound must be known by the time that the nest runs."""
    scans = all(action.scans_rows for action in nest.actions)
    if len(wanted) != 1 or not scans or not _has_plain_rows(nest):
        return None
    bounds = [(bound,) for load in nest.loads for bound in _last_axis_bounds(load.operands[2])]
    return next((tail for tail in bounds if tail in wanted), None)
