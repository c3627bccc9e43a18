"""Skewing a loop into two stages, so that each trip runs its own *head* and the *tail* of the trip before.

if the loop has a trip:
    head(0)
    for i in 1, 2, ..., n - 1:
        head(i) and tail(i - 1), in any order that keeps each one's dependences
    tail(n - 1)
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.passes.pipelining.loops import Lookahead, Loop
from terrazzo.ir import Block, Op, Value, ops
from terrazzo.ir.nodes import used_values

HEAD, TAIL = 0, 1


class Step(NamedTuple):
    """An op of the old body in one of the stages. An op that is cheap to repeat may be in both."""

    stage: int
    op: Op


def skew(loop: Loop, steps: Sequence[Step], head_state: Collection[Value]) -> None:
    """`steps` are the new body. The heads step the carried values in `head_state`, and the tails the rest."""
    old, body, (index, *carried) = loop.op, loop.body, loop.body.args
    head, tail = (
        sorted((x for x in steps if x.stage == stage), key=lambda x: loop.positions[x.op]) for stage in (0, 1)
    )
    state = [[x for x in carried if (x in head_state) == (stage == HEAD)] for stage in (HEAD, TAIL)]
    yields = dict(zip(carried, body.results, strict=True))
    # What a tail takes from its head, which the new loop carries.
    from_head = {index, *state[HEAD], *(value for x in head for value in x.op.results)}
    from_head -= {value for x in tail for value in x.op.results}
    needed = [*(value for x in tail for value in used_values(x.op)), *(yields[x] for x in state[TAIL])]
    crossing = [value for value in dict.fromkeys(needed) if value in from_head]

    def run(e: Editor, steps: Iterable[Step], copies: Sequence[dict[Value, Value]]) -> None:
        for stage, op in steps:
            new = e.clone(op, _renamed(op.operands, copies[stage]), copies[stage])
            copies[stage].update(zip(op.results, new.results, strict=True))

    def following(stage: int, copies: dict[Value, Value]) -> list[Value]:
        return _renamed([yields[x] for x in state[stage]], copies)

    def named(values: Sequence[Value]) -> list[dict[Value, Value]]:
        """Each stage's names for what the new loop carries."""
        rest = iter(values)
        return [{x: next(rest) for x in olds} for olds in (state[HEAD], [*state[TAIL], *crossing])]

    ahead, e = Lookahead(loop, (), 2), loop.editor()
    first, second = ahead.first_trips()
    (start, stop, step), initial = old.operands[:3], dict(zip(carried, old.operands[3:], strict=True))
    copies = [{index: start, **initial}]
    run(e, head, copies)
    entering = [*following(HEAD, copies[HEAD]), *_renamed(state[TAIL], initial)]
    entering += _renamed(crossing, copies[HEAD])

    trip, inside = Block(x.type for x in (index, *state[HEAD], *state[TAIL], *crossing)), loop.editor()
    copies = named(trip.args[1:])
    copies[HEAD][index] = trip.args[0]
    run(inside, steps, copies)
    trip.ops = inside.ops
    trip.results = [*following(HEAD, copies[HEAD]), *following(TAIL, copies[TAIL])]
    trip.results += _renamed(crossing, copies[HEAD])

    results = dict(zip(carried, old.results, strict=True))
    placements = [x.type.placement for x in (*_renamed([*state[HEAD], *state[TAIL]], results), *crossing)]
    bounds = e.scalar(ops.select, second.live, *second.values([index]), stop), stop, step
    notes = {**old.notes, "skewed": True}
    e.ops.append(Op(ops.for_, (*bounds, *entering), old.attrs, (trip,), old.span, placements, notes))
    copies = named(e.ops[-1].results)
    run(e, tail, copies)
    last = copies[HEAD] | dict(zip(state[TAIL], following(TAIL, copies[TAIL]), strict=True))

    taken, skipped = Block(), Block()
    taken.ops, taken.results, skipped.results = e.ops, _renamed(carried, last), [*initial.values()]
    position = loop.parent.ops.index(old)
    _recount_waits(loop.parent.ops[:position], taken)
    branch = old.replaced(kind=ops.if_, operands=(first.live,), attrs={}, regions=(taken, skipped), notes={})
    loop.parent.ops[position : position + 1] = [*ahead.before.ops, branch]


def _renamed(values: Iterable[Value], copies: dict[Value, Value]) -> list[Value]:
    return [copies.get(value, value) for value in values]


def _recount_waits(before: Sequence[Op], skewed: Block) -> None:
    """Groups of copies are now committed in another order, so give each wait the fewest that follow its own.

    The order repeats once the groups that were committed `before` the loop have been awaited.
    """
    position = next(k for k, op in enumerate(skewed.ops) if op.kind is ops.for_)
    trip, pending = skewed.ops[position].regions[0], dict[Op, int]()
    prologue, head, body, tail = (
        [op for op in part if op.kind in (simt.copy, simt.commit, simt.wait)]
        for part in (before, skewed.ops[:position], trip.ops, skewed.ops[position:])
    )
    rings = {ring for op in body for ring in simt.owners(op)}
    slots = max((ring.attrs["slots"] for ring in rings), default=0)
    for trips in range(slots + 2):
        #: The rings of each group so far that have yet to be awaited, and then those of the open group.
        groups: list[set[Op]] = [set()]
        for op in (*prologue, *head, *body * trips, *tail):
            if op.kind is simt.commit:
                groups.append(set())
            elif op.kind is simt.copy:
                groups[-1].update(simt.owners(op))
            elif rings.issuperset(own := simt.owners(op)):
                awaited = next(k for k, group in enumerate(groups) if group.issuperset(own))
                groups[awaited].clear()
                pending[op] = min(pending.get(op, len(groups)), len(groups) - 2 - awaited)
    for block in (skewed, trip):
        block.ops = [op.replaced(attrs={"pending": pending[op]}) if op in pending else op for op in block.ops]
