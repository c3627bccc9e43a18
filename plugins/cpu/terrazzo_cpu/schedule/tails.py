"""Let a nest stop where its mask does, so that a block much longer than the row costs no more than the row.

Beyond a load's bound every element is `other`, and so is the same; and what is computed from such tiles is
the same there too. A nest over them computes the first element of that tail, and skips the rest. A sum
counts that element once for each that it stands for, and a maximum need not.

A nest whose results are read only by nests that stop at some bound stops there too.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Iterable

from terrazzo.ir import Function, Op, OpKind, Value, ops
from terrazzo.passes import Bound, MaskBounds

from terrazzo_cpu.schedule.steps import Buffer, Control, Nest, Reach, Schedule


class _Tail(enum.Enum):
    FLAT = "the same along the whole last axis"
    VARYING = "not known to be the same anywhere"


_Fact = Bound | _Tail
_COUNTABLE = (ops.add, ops.maximum, ops.minimum, ops.and_, ops.or_)


def single_combiner(op: Op) -> Op | None:
    """The one op that a `reduce` or `scan` combines with, if that is all its region does."""
    (region,) = op.regions
    if len(region.ops) != 1 or region.results != list(region.ops[0].results):
        return None
    (combiner,) = region.ops
    return combiner if combiner.kind.commutative and set(combiner.operands) == set(region.args) else None


def trim_nests(function: Function, schedule: Schedule) -> None:
    facts: dict[Value, _Fact] = {}
    for op in function.body.walk():
        if len(op.results) == 1 and op.result.shape:
            facts[op.result] = _fact_of_result(op, facts)
    steps = [step for block in schedule.steps.values() for step in block if not isinstance(step, Control)]
    # The bounds at which each buffer's readers stop. None stands for one that may read all of it, as is
    # assumed of a buffer that is written more than once.
    wanted: dict[Buffer, set[Bound | None]] = defaultdict(set)
    writes = Counter(buffer.root for step in steps for buffer in step.writes)
    wanted.update((buffer, {None}) for buffer, count in writes.items() if count > 1)
    for step in sorted(steps, key=lambda step: -step.position):
        bound = None
        if isinstance(step, Nest) and step.shape and step.shape[-1] > 1:
            limits = {limit for buffer in step.writes for limit in wanted[buffer.root]}
            bound = step.bound = _bound_of_nest(step, facts) or _bound_of_readers(step, limits)
            for buffer in step.writes:
                buffer.needs_tail = bound is None or wanted[buffer.root] != {bound}
        for buffer, reach in step.reads.items():
            wanted[buffer.root].add(None if reach is Reach.ANYWHERE else bound)


def _bound_of_readers(nest: Nest, limits: set[Bound | None]) -> Bound | None:
    """The bound must be known by the time that the nest runs."""
    if len(limits) != 1 or (nest.action and nest.action.kind is not ops.scan):
        return None
    masks = [op.operands[2] for value in nest.computed if (op := value.defined_by(ops.load))]
    return next((bound for mask in masks for bound in _last_axis_bounds(mask) if bound in limits), None)


def _last_axis_bounds(mask: Value) -> list[Bound]:
    """With the axis counted from the end, so that bounds of tiles of different ranks compare."""
    last = len(mask.shape) - 1
    return [bound._replace(axis=-1) for bound in MaskBounds.of(mask).bounds if bound.axis == last]


def _fact(value: Value, facts: dict[Value, _Fact]) -> _Fact:
    return _Tail.FLAT if not value.shape or value.shape[-1] == 1 else facts.get(value, _Tail.VARYING)


def _join(facts: Iterable[_Fact]) -> _Fact:
    distinct = set(facts) - {_Tail.FLAT}
    return _Tail.VARYING if len(distinct) > 1 else distinct.pop() if distinct else _Tail.FLAT


def _fact_of_result(op: Op, facts: dict[Value, _Fact]) -> _Fact:
    kind: OpKind = op.kind
    if kind is ops.broadcast or (kind is ops.reshape and op.operands[0].shape[-1:] == op.result.shape[-1:]):
        return _fact(op.operands[0], facts)
    if kind is ops.load or kind is ops.select:
        mask, otherwise = (op.operands[2], op.operands[1]) if kind is ops.load else op.operands[::2]
        for bound in _last_axis_bounds(mask)[:1]:
            return _join([bound, _fact(otherwise, facts)])
    if kind in (ops.interval, ops.guarded) and not op.result.dtype.is_pointer:
        return next(iter(_last_axis_bounds(op.result)), _Tail.VARYING)
    return _join(_fact(operand, facts) for operand in op.operands) if kind.elementwise else _Tail.VARYING


def _bound_of_nest(nest: Nest, facts: dict[Value, _Fact]) -> Bound | None:
    if any(keep.buffer.panel for keep in nest.keeps):
        return None
    needed = [_fact(keep.value, facts) for keep in nest.keeps]
    action = nest.action
    if action is not None and action.kind is ops.store:
        bounds, fact = _last_axis_bounds(nest.inputs[2]), _fact(nest.inputs[1], facts)
        needed.append(fact if fact in bounds else next(iter(bounds), _Tail.VARYING))
    elif action is not None:
        combiner = single_combiner(action) if action.kind is ops.reduce else None
        if combiner is None or combiner.kind not in _COUNTABLE or action.attrs["axis"] != len(nest.shape) - 1:
            return None
        needed.append(_fact(nest.inputs[0], facts))
    fact = _join(needed)
    return fact if isinstance(fact, Bound) else None
