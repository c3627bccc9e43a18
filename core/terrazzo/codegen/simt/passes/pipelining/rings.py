"""Pipelining through shared memory: copies fill some slots of a ring while the loop reads others."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.hooks import AsyncCopy, Channel
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import SharedLayout
from terrazzo.codegen.simt.layouts.swizzle import swizzled
from terrazzo.codegen.simt.layouts.views import after_views, before_views, view_of
from terrazzo.codegen.simt.mma import plan_scalar
from terrazzo.codegen.simt.passes.pipelining.loops import Lookahead, Loop, Trip
from terrazzo.codegen.simt.passes.pipelining.refetching import refetch, refetch_sites
from terrazzo.ir import Op, Value, ops
from terrazzo.ir.nodes import used_values

#: A thread's part of a tile that only registers want is prefetched into those, if it is no larger than this.
_PREFETCHED_BYTES = 32


@dataclass
class Feed:
    """A load that goes through a ring."""

    load: Op
    shared: SharedLayout
    copy: AsyncCopy
    #: The `share`s that a slot stands in for, each with the reshapes and permutations that lead to it.
    shares: dict[Op, tuple[Op, ...]]
    #: The ops that use their buffers.
    readers: list[Op]
    #: The first op that wants the tile in registers, as it was loaded.
    fetched_for: Op | None


def find_feeds(
    loop: Loop, loads: Sequence[Op], feeding: Collection[Op], copies: Sequence[AsyncCopy]
) -> list[Feed]:
    """The loads that get rings. One that is also worked on in registers needs room twice."""
    program, feeds = loop.program, []
    for load in loads:
        consumers = list(loop.consumers(load.result))
        shares = {user: path for user, path in consumers if user.kind is simt.share}
        direct = [(*path, user)[0] for user, path in consumers if user not in shares]
        is_optional = load.kind is ops.load and bool(direct) and load in feeding
        has_filling = load.kind is ops.load and not simt.is_zero(load.operands[1])
        is_small = not shares and load.result.type.bytes <= _PREFETCHED_BYTES * program.hardware.threads
        if (is_optional and (program.is_frugal or is_small)) or (shares and has_filling):
            continue
        readers = [reader for share in shares for reader, _ in loop.consumers(share.result)]
        offers = ((shared, each) for shared in _layouts(loop, load, shares) for each in copies)
        if taken := next((offer for offer in offers if offer[1].accepts(program, load, offer[0])), None):
            if is_optional:
                program.mark_lavish()
            first = min(direct, key=lambda op: loop.positions.get(op, 0), default=None)
            feeds.append(Feed(load, *taken, shares, readers, load if first is loop.op else first))
    return feeds


def _layouts(loop: Loop, load: Op, shares: dict[Op, tuple[Op, ...]]) -> Iterator[SharedLayout]:
    """The layouts that a ring might have, best first."""
    program, unit = loop.program, load.result.dtype.bytes

    def adapts(share: Op) -> bool:
        readers = (reader for reader, _ in loop.consumers(share.result))
        return all(x.kind is simt.fetch or (x.kind is ops.dot and "plan" not in x.notes) for x in readers)

    wanted = {share: before_views(simt.buffer_layout(share.result), path) for share, path in shares.items()}
    if fixed := {wanted[x] for x in shares if not adapts(x)}:
        yield from fixed if len(fixed) == 1 else ()
        return
    yield from wanted.values()
    vector, layout = tuple(load.notes.get("vector", ())), program.layout(load.result)
    if not shares:
        if not layout.copy_mask:
            order = tuple(dict.fromkeys([*vector, *gf2.bits(layout.register_mask)]))
            plain = replace(program.hardware, loads_matrices=False, stores_matrices=False)
            yield swizzled(layout, layout, order, unit, plain, 0, vector)
    elif unit > 1:  # single bytes are better transposed as they are written
        share, path = next(iter(shares.items()))
        reader, views = next(loop.consumers(share.result))
        for view in (path := (*path, *views)):
            moved = view_of(view).inverse(layout.size)
            vector, layout = tuple(gf2.apply(moved, bit) for bit in vector), layout.mapped(moved, layout.size)
        if reader.kind is simt.fetch:
            target, order = program.layout(reader.result), reader.attrs["order"]
        else:
            plan = plan_scalar(reader, program.layout(reader.result))
            use = plan.a if reader.operands[0] is (share, *views)[-1].result else plan.b
            target, order = use.layout, use.elements
        yield before_views(swizzled(layout, target, order, unit, program.hardware, 0, vector), path)


@dataclass
class _Group:
    """A channel, and the positions in the old body before which it is awaited and started."""

    copy: AsyncCopy
    feeds: list[Feed]
    channel: Channel
    awaited: int
    started: int

    def start(self, e: Editor, trip: Trip, slot: Value) -> None:
        self.copy.start(e, self.channel, [trip.unplaced(x.load) for x in self.feeds], slot, trip.live)


def _refill(groups: Sequence[_Group], slot: Value, loads: Collection[Op], e: Editor, trip: Trip) -> None:
    """The groups of a copy that `refills_alone` are refilled as one, which takes one pair of waits."""
    batches: dict[object, tuple[_Group, dict[Op, Value]]] = {}
    for number, group in enumerate(groups):
        _, due = batches.setdefault(group.copy if group.copy.refills_alone else number, (group, {}))
        pairs = zip(group.feeds, group.channel.rings, strict=True)
        due.update((feed.load, ring) for feed, ring in pairs if feed.load in loads)
    for group, due in batches.values():
        if due:
            channel = replace(group.channel, rings=[*due.values()])
            group.copy.refill(e, channel, [*map(trip.unplaced, due)], slot, trip.live)


def feed_through_rings(loop: Loop, feeds: Sequence[Feed], stages: int, spare: int) -> list[Op]:
    """Put each feed in a ring. Returns the loads that give the feeds their addresses, which may follow."""
    for feed in feeds:
        _fill_afterwards(loop, feed)
    slots = stages - 1 + spare
    # Where a barrier follows the wait anyway, it also frees the last trip's slot, which saves a second one.
    has_barrier = all(x.copy.needs_barrier for x in feeds) and any(x.shares for x in feeds)
    early = not spare and slots > 1 and has_barrier
    distance = stages - 1 - early
    ahead = Lookahead(loop, [feed.load for feed in feeds], distance)
    before, e, after = ahead.before, ahead.inside, loop.editor()
    sites = refetch_sites(loop, (feed.load for feed in feeds))
    groups = _schedule(loop, before, feeds, slots, early, spare, sites)
    for group in groups:
        group.copy.open(before, group.channel)
    for number, first in enumerate(ahead.first_trips()):
        for group in groups:
            group.start(before, first, before.const(number))

    trip, zero = ahead.later_trip(), before.const(0)
    reading, writing, phase = (loop.argument(zero) for _ in range(3))
    read, written = (zero, zero) if slots == 1 else (reading, reading if distance == slots else writing)
    dropped = {op for feed in feeds for op in (feed.load, *feed.shares)}
    old, filled = loop.body.ops, dict[Op, Value]()
    for position in range(len(old) + 1):
        if position in sites:
            e.ops.append(refetch(loop, position, functools.partial(_refill, groups, read, sites[position])))
        for group in (x for x in groups if x.awaited == position):
            group.copy.wait(e, group.channel, read, phase, _pending(group, groups, distance))
            for feed, ring in zip(group.feeds, group.channel.rings, strict=True):
                filled[feed.load] = e.slot(ring, read)
                _stand_in(loop, e, feed, filled[feed.load])
        for group in (x for x in groups if x.started == position):
            group.start(e, trip, written)
        for op in old[position : position + 1]:
            for load in (feed.load for feed in feeds if feed.fetched_for is op):
                layout, vector = e.program.layout(load.result), load.notes.get("vector", ())
                e.redefine(load.result, e.fetch(filled[load], layout, vector))
            e.ops += [op] * (op not in dropped)

    def turned(slot: Value) -> Value:
        return e.scalar(ops.select, e.scalar(ops.eq, slot, slots - 1), zero, e.scalar(ops.add, slot, 1))

    loop.carry(zero, reading, turned(reading))
    loop.carry(before.const(distance), writing, reading if slots == distance + 1 else turned(writing))
    wraps = e.scalar(ops.eq, read, slots - 1)
    loop.carry(zero, phase, e.scalar(ops.select, wraps, e.scalar(ops.xor, phase, 1), phase))
    for group in groups:
        group.copy.close(after, group.channel)
    ahead.finish(trip, after.ops)
    loop.keep_rolled(stages)
    return trip.lookups


def _fill_afterwards(loop: Loop, feed: Feed) -> None:
    """An `AsyncCopy` leaves zeros where the mask is false. A `select` puts in any other `other`."""
    old = feed.load
    if old.kind is ops.load and not simt.is_zero(old.operands[1]):
        e, (pointers, other, mask), position = loop.editor(), old.operands, loop.positions[old]
        feed.load = e.clone(old, [pointers, e.spread(e.const(0, other.dtype), other), mask], {})
        filled = e.add(ops.select, [mask, feed.load.result, other], e.program.layout(other))
        e.redefine(old.result, filled.result)
        loop.body.ops[position : position + 1] = e.ops
        feed.fetched_for = filled
        loop.refresh()


def _schedule(
    loop: Loop,
    e: Editor,
    feeds: Sequence[Feed],
    slots: int,
    early: bool,
    spare: int,
    sites: dict[int, list[Op]],
) -> list[_Group]:
    """One group for each round of products and kind of copy, or if `early` for each kind, as they start."""
    positions = loop.positions
    products = [position for op, position in positions.items() if loop.is_product(op)]
    # A ring's only slot must be refilled as soon as its product is done.
    ends = [] if early else products if slots == 1 else _ends_of_rounds(loop)

    def uses(feed: Feed) -> list[int]:
        return [positions[op] for op in (*feed.shares, *feed.readers, feed.fetched_for) if op]

    members: dict[tuple[AsyncCopy, int, int], list[Feed]] = defaultdict(list)
    site_of = {load: site for site, loads in sites.items() for load in loads}
    for feed in feeds:
        turn = sum(k < min(uses(feed)) for k in ends)
        members[feed.copy, turn, 0 if feed.copy.refills_alone else site_of.get(feed.load, 0)].append(feed)
    groups = []
    for (copy, *_), fed in members.items():
        channel = Channel([e.ring(feed.load.result.type, feed.shared, slots) for feed in fed], slots)
        used = [position for feed in fed for position in uses(feed)]
        # A barrier between a fetch and its product would keep all the fragments in registers at once.
        done = min((k for k in products if k >= max(used)), default=max(used))
        groups.append(_Group(copy, fed, channel, min(used), min(used) if early else done + 1))
    barriers = [group.awaited for group in groups if group.copy.needs_barrier]
    if barriers and not spare and any(x.shares for x in feeds):  # a refill needs a barrier, and can share one
        barriers.append(max(group.started for group in groups))
    for group in groups:
        group.started = min((k for k in barriers if k >= group.started), default=group.started)
    return sorted(groups, key=lambda group: group.started)


def _ends_of_rounds(loop: Loop) -> list[int]:
    """A *round* is a run of products none of which makes another's factor. Gives where each one's last is."""
    ends: list[int] = []
    made: set[Value] = set()
    for op, position in loop.positions.items():
        if loop.is_product(op):
            if made.isdisjoint(op.operands[:2]):
                del ends[-1:]
            else:
                made.clear()
            ends.append(position)
        if loop.is_product(op) or not made.isdisjoint(used_values(op)):
            made.update(op.results)
    return ends


def _pending(group: _Group, groups: Sequence[_Group], distance: int) -> int:
    """How many groups of the same kind of copy are started between the start of `group` and its wait."""
    alike = [other for other in groups if other.copy is group.copy]
    later = len(alike) - 1 - next(k for k, other in enumerate(alike) if other is group)
    return later + (distance - 1) * len(alike) + sum(other.started < group.awaited for other in alike)


def _stand_in(loop: Loop, e: Editor, feed: Feed, slot: Value) -> None:
    """Make the result of each `share` a view of the slot. That may change its layout, and so its views'."""
    for share, path in feed.shares.items():
        e.redefine(share.result, e.viewed(slot, path))
        for view in (view for _, views in loop.consumers(share.result) for view in views):
            shared = after_views(simt.buffer_layout(view.operands[0]), [view])
            view.result.type = view.result.type.placed(shared)
