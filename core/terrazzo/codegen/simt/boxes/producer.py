"""Warp specialisation: one more warp, the *producer*, loads the boxes of the loops that ask for it.

It runs a copy of the program that keeps only what those loads need, as far ahead as their rings allow.
Each slot has two signals, for being full and for being empty again, so the loop needs no barrier.
Where a write may conflict with what the producer reads, the two sides meet at an `order`.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from terrazzo.codegen.simt import fences, overlap
from terrazzo.codegen.simt import forms as core
from terrazzo.codegen.simt.assignment import CONTROL
from terrazzo.codegen.simt.boxes import forms
from terrazzo.codegen.simt.boxes.lowering import signals
from terrazzo.codegen.simt.boxes.ordering import Timeline
from terrazzo.codegen.simt.boxes.walks import asks_for_producer
from terrazzo.codegen.simt.pipelining.editor import Editor
from terrazzo.ir import Block, Machine, Op, Trait, Type, Value, constant_of, define, ops
from terrazzo.ir.nodes import all_blocks, used_values
from terrazzo.ir.numerics import Array
from terrazzo.ir.types import i1
from terrazzo.passes import ACCESSES
from terrazzo.passes.dce import must_run, sweep_dead_code


@define(core.first_type, Trait.READS, name="simt.queue")
def queue(ring: Array, full: Array, empty: Array) -> Any:
    """A ring with its signals. Each side counts its own way round."""
    return deque[Array]()


@define(lambda op: (), Trait.READS | Trait.WRITES, name="simt.send")
def send(queue: Any, *operands: Array, op: Op, machine: Machine) -> None:
    """Wait for the next slot to be empty, and start a `load_box` into it."""
    queue.append(forms.load_box.meaning(*operands, tile=core.slot_type(op), machine=machine))


@define(lambda op: (), Trait.WRITES, name="simt.drain")
def drain(queue: Any) -> None:
    """Wait until all that was sent has arrived, and so no longer needs its map."""


@define(core.slot_type, Trait.READS | Trait.WRITES, name="simt.receive")
def receive(queue: Any) -> Array:
    """The next slot, once it is full."""
    return queue.popleft()


@define(lambda op: (), Trait.WRITES, name="simt.release")
def release(queue: Any, *, keep: int) -> None:
    """Give the oldest slot back, if more than `keep` are held."""


@define(lambda op: (), Trait.WRITES, name="simt.fork", regions=1)
def fork(*, op: Op, machine: Machine) -> None:
    """The producer runs the region and ends, and the other warps go on. The interpreter runs it first."""
    machine.run(op.regions[0], ())


@define(lambda op: (), Trait.WRITES, name="simt.hold")
def hold(*rings: Array) -> None:
    """Their memory has no other use up to here."""


@define(lambda op: op.attrs["types"], name="simt.missing")
def _missing(*, types: Sequence[Type]) -> None:
    """Stands for what the producer cannot compute. No program is left with one."""


core.ROLES.update(dict.fromkeys((queue, send, drain, receive, release, hold), core.Role("", "")))
fences.ENGINES[release] = True
fences.BYSTANDERS.update((queue, send, drain, receive, hold))


def specialize(program: core.Program, stages: int) -> None:
    """Does nothing if the loads depend on tiles, or must keep their order with other effects."""
    body = program.function.body
    loads = dict(_candidates(body, stages, asked=False, in_loop=False))
    if not loads or not program.hardware.producer_warps or any(map(_orders_loads, body.walk())):
        return
    e = Editor(program, next(iter(loads)).span)
    queues = {load: _open(e, load, slots) for load, slots in loads.items()}
    start, meetings = Block(), set[Op]()
    while True:
        slicer = _Slicer(program, queues, meetings)
        start.ops = [*e.ops, Op(fork, (), {}, (slicer.copy(body),), e.span)]
        sweep_dead_code(start)
        if any(op.kind is _missing for op in start.walk()):
            return
        # To get to a meeting, the producer may have to look up more.
        sites = _meetings(body, [slicer.lookups[op] for op in start.walk() if op in slicer.lookups])
        if sites <= meetings:
            break
        meetings |= sites
    if _keeps_step(body, queues, meetings):
        return
    _receive_in(program, body, queues, meetings)
    body.ops[:0] = start.ops
    program.extra_warps = program.hardware.producer_warps
    sweep_dead_code(body)


def _candidates(block: Block, slots: int, asked: bool, in_loop: bool) -> Iterator[tuple[Op, int]]:
    """The loads within loops that ask, each with its number of slots: one, unless its loop is innermost."""
    for op in block.ops:
        if op.kind is forms.load_box and asked:
            yield op, max(slots, 2) if in_loop else 1
        for region in op.regions if op.kind in CONTROL else ():
            hints = dict(op.attrs.get("hints", ()))
            yield from _candidates(
                region,
                hints.get("num_stages", slots),
                asked or asks_for_producer(op),
                in_loop if op.kind is ops.if_ else _is_innermost(region),
            )


def _orders_loads(op: Op) -> bool:
    return op.kind is forms.flush or (op.kind in (ops.inline_asm, ops.extern, ops.load) and must_run(op))


def _meetings(body: Block, lookups: Sequence[Op]) -> set[Op]:
    """The ops before which the sides must meet, if both are to get the same from these loads of scalars."""
    writes = [op for op in body.walk() if op.kind.writes and op.kind in (*ACCESSES, forms.store_box)]
    return set(
        Timeline(body).before([*itertools.product(writes, lookups), *itertools.product(lookups, writes)])
    )


def _keeps_step(body: Block, queues: dict[Op, Value], meetings: set[Op]) -> bool:
    """Whether the sides would meet in every trip of a loop of loads, which the pipeliner serves better."""

    def always_meets(op: Op) -> bool:
        is_meeting = op.kind is forms.order and op.attrs["loads"]
        return op in meetings or (is_meeting and constant_of(op.operands[0]) is True)

    loops = (op.regions[-1] for op in body.walk() if op.kind in (ops.for_, ops.while_))
    trips = (loop.ops for loop in loops if _is_innermost(loop))
    return any(not queues.keys().isdisjoint(trip) and any(map(always_meets, trip)) for trip in trips)


def _is_innermost(region: Block) -> bool:
    return not any(op.kind in (ops.for_, ops.while_) for op in region.walk())


def _meet(e: Editor) -> None:
    e.add(forms.order, [e.const(True, i1)], threads=True, loads=True)


def _open(e: Editor, load: Op, slots: int) -> Value:
    shared = forms.Box.of(load.result.type).panels.shared
    ring = e.ring(load.result.type, shared, slots)
    return e.buffer(
        queue, [ring, signals(e, slots, 1), signals(e, slots, e.program.hardware.num_warps)], shared
    )


class _Slicer:
    """Copies the control flow and the arithmetic on scalars, and sends each of the loads."""

    def __init__(self, program: core.Program, queues: dict[Op, Value], meetings: set[Op]) -> None:
        self._program, self._queues, self._meetings = program, queues, meetings
        self._copies: dict[Value, Value] = {}
        #: The loads of scalars, by their copies.
        self.lookups: dict[Op, Op] = {}

    def copy(self, old: Block, args: Sequence[Value] = ()) -> Block:
        block, e = Block(arg.type for arg in args), Editor(self._program, None)
        self._rename(args, block.args)
        for op in old.ops:
            operands, e.span = [self._copies.get(value, value) for value in op.operands], op.span
            if op in self._meetings:
                _meet(e)
            if op in self._queues:
                e.add(send, [self._queues[op], *operands])
            if op.kind is forms.tensor_map and old is not self._program.function.body:
                for load in (x for x in self._queues if x.operands[0] is op.result):
                    e.add(drain, [self._queues[load]])  # the last trip's map is about to be overwritten
            if op.kind in CONTROL:
                regions = tuple(self.copy(region, region.args) for region in op.regions)
                e.ops.append(Op(op.kind, tuple(operands), op.attrs, regions, op.span))
            elif self._can_run(op):
                copy = e.clone(op, operands, self._copies)
                if op.kind is ops.load:
                    self.lookups[copy] = op
            else:
                e.add(_missing, (), types=tuple(value.type for value in op.results))
            self._rename(op.results, e.ops[-1].results)
        block.ops, block.results = e.ops, [self._copies.get(value, value) for value in old.results]
        return block

    def _rename(self, olds: Sequence[Value], news: Sequence[Value]) -> None:
        layouts = self._program.layouts
        self._copies.update(zip(olds, news, strict=True))
        layouts.update((new, layouts[old]) for old, new in zip(olds, news, strict=True) if old in layouts)

    def _can_run(self, op: Op) -> bool:
        if op.kind is forms.order:
            return bool(op.attrs["loads"])
        if op.kind is forms.detour:
            return True
        if must_run(op) or op.regions or any(x.type.size > 1 for x in (*op.operands, *op.results)):
            return False
        if op.kind is ops.load:
            return True
        return not op.kind.reads and not any(x in self._program.buffers for x in (*op.operands, *op.results))


def _receive_in(program: core.Program, block: Block, queues: dict[Op, Value], meetings: set[Op]) -> None:
    e = Editor(program, None)
    for op in block.ops:
        e.span = op.span
        for region in op.regions:
            _receive_in(program, region, queues, meetings)
        if op in meetings:
            _meet(e)
        if op.kind is core.share and (load := op.operands[0].op) in queues and load is not None:
            e.redefine(op.result, e.buffer(receive, [queues[load]], program.buffers[op.result]))
        else:
            e.ops.append(op)
    block.ops = e.ops


def release_slots(program: core.Program) -> None:
    """After `await_products`, when it is known where each slot's last reader ends."""
    body = program.function.body
    if not program.extra_warps:
        return
    _release_in(program, body, None)
    # The producer does not keep step with the others, so what it uses is never free.
    position = next(k for k, op in enumerate(body.ops) if op.kind is fork)
    (region,) = body.ops[position].regions
    own = [op for op in region.walk() if op.kind is core.ring]
    for block in all_blocks(region):
        block.ops = [op for op in block.ops if op not in own]
    rings = [op.result for op in (*own, *body.ops[:position]) if op.kind is core.ring]
    body.ops = [*own, *body.ops, Op(hold, tuple(rings), {})]


def _release_in(program: core.Program, block: Block, after: Op | None) -> list[Op]:
    """`after` follows the op that `block` is in. Returns the releases that must follow that."""
    following: dict[Op, list[Op]] = {op: [] for op in block.ops}
    late = []
    for op, successor in zip(block.ops, [*block.ops[1:], None], strict=False):
        for region in op.regions:
            following[successor or op] += _release_in(program, region, successor)
        if op.kind is not receive:
            continue
        ring = core.owner(op.result)
        users = [x for x in block.ops if _touches(program, x, ring)]
        outlasts = after is not None and after.kind is overlap.finish and ring.result in after.operands
        if outlasts:  # the last trip's slot is free once the wait that names the whole ring is over
            users = [x for x in users if x is op or ring.result in x.operands]
            late.append(Op(release, op.operands, {"keep": 0}, (), op.span))
        following[users[-1]].append(Op(release, op.operands, {"keep": int(outlasts)}, (), op.span))
    block.ops = [each for op in block.ops for each in (op, *following[op])]
    return late


def _touches(program: core.Program, op: Op, ring: Op) -> bool:
    return any(x in program.buffers and core.owner(x) is ring for x in used_values(op))
