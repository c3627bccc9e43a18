"""Warp specialisation: one more warp, the *producer*, makes the TMA loads of the loops that ask for it.

It runs a copy of the program that keeps only what those loads need, as far ahead as their rings allow.
Each slot has two mbarriers, for being full and for being empty again, so the loop needs no barrier.
Where a write may conflict with what the producer reads, it and the *consumers* meet at a `tma.order`.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor, copy_of
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Type, Value, constant_of, define, ops
from terrazzo.ir.nodes import all_blocks, used_values
from terrazzo.ir.types import i1
from terrazzo.passes import ACCESSES
from terrazzo.passes.dce import must_run, sweep_dead_code
from terrazzo.plugin import Retry

from terrazzo_nvidia.producer_queues import drain, fork, peek, queue, receive, send
from terrazzo_nvidia.producer_requests import is_innermost
from terrazzo_nvidia.tma import mbarrier
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.lowering import TMACopy
from terrazzo_nvidia.tma.ordering import Timeline
from terrazzo_nvidia.tma.pointer_walks import asks_for_producer

#: For each of the producer's loads, the queues of all the loads in its batch.
_Queues = dict[Op, dict[Op, Value]]


@define(lambda op: op.attrs["types"], name="nvidia.missing")
def _missing(*, types: Sequence[Type]) -> None:
    """Stands for what the producer cannot compute. No program is left with one."""


def specialize(program: Program) -> None:
    if program.hardware.roles and not _add_producer(program) and "num_warps" in program.function.attrs:
        raise Retry(1, 0, "producer warps", "layouts", {"no_roles": True})  # the tiles were split for one


def _add_producer(program: Program) -> bool:
    """Declines if the loads depend on tiles, or must keep their order with other effects."""
    body = program.function.body
    loads = dict(_candidates(body, program.num_stages, asked=False, in_loop=False))
    if not loads or any(map(_orders_loads, body.walk())):
        return False
    e = Editor(program, next(iter(loads)).span)
    queues: _Queues = {}
    for batch in _batches(body, loads):
        queues |= dict.fromkeys(batch, _open(e, batch, loads[batch[0]]))
    (role,) = program.hardware.roles
    start, meetings = Block(), set[Op]()
    while True:
        slicer = _Slicer(program, queues, meetings)
        start.ops = [*e.ops, Op(fork, (), {"role": role}, (slicer.copy(body),), e.span)]
        sweep_dead_code(start)
        if any(op.kind is _missing for op in start.walk()):
            return False
        # To get to a meeting, the producer may have to look up more.
        sites = _meetings(body, [slicer.lookups[op] for op in start.walk() if op in slicer.lookups])
        if sites <= meetings:
            break
        meetings |= sites
    if _keeps_step(body, queues, meetings):
        return False
    _receive_in(program, body, queues, meetings)
    body.ops[:0] = start.ops
    program.set_attrs(roles=(role,))
    program.mark_applied("producer")
    sweep_dead_code(body)
    return True


def _candidates(block: Block, slots: int, asked: bool, in_loop: bool) -> Iterator[tuple[Op, int]]:
    """The loads within loops that ask, each with its number of slots: one, unless its loop is innermost."""
    for op in block.ops:
        if op.kind is tma.load and asked and not tma.is_by_rows(op.operands):
            yield op, max(slots, 2) if in_loop else 1
        for region in op.regions if op.kind in ops.CONTROL else ():
            hints = dict(op.attrs.get("hints", ()))
            yield from _candidates(
                region,
                hints.get("num_stages", slots),
                asked or asks_for_producer(op),
                in_loop if op.kind is ops.if_ else is_innermost(region),
            )


def _orders_loads(op: Op) -> bool:
    return op.kind is tma.flush or (op.kind in (ops.inline_asm, ops.extern, ops.load) and must_run(op))


def _meetings(body: Block, lookups: Sequence[Op]) -> set[Op]:
    """The ops before which the sides must meet, if both are to get the same from these loads of scalars."""
    writes = [op for op in body.walk() if op.kind.writes and op.kind in (*ACCESSES, tma.store)]
    return set(
        Timeline(body).before([*itertools.product(writes, lookups), *itertools.product(lookups, writes)])
    )


def _keeps_step(body: Block, queues: _Queues, meetings: set[Op]) -> bool:
    """Whether the sides would meet in every trip of a loop of loads, which the pipeliner serves better."""

    def always_meets(op: Op) -> bool:
        is_meeting = op.kind is tma.order and op.attrs["loads"]
        return op in meetings or (is_meeting and constant_of(op.operands[0]) is True)

    loops = (op.regions[-1] for op in body.walk() if op.kind in ops.LOOPS)
    trips = (loop.ops for loop in loops if is_innermost(loop))
    return any(not queues.keys().isdisjoint(trip) and any(map(always_meets, trip)) for trip in trips)


def _meet(e: Editor) -> None:
    e.add(tma.order, [e.const(True, i1)], threads=True, loads=True)


def _batches(body: Block, loads: Collection[Op]) -> Iterator[list[Op]]:
    """The loads that are sent together: they have one first reader, and no other access lies between them."""
    for block in all_blocks(body):
        origins: dict[Value, Op] = {}
        #: For each load that has no reader yet, the number of other accesses before it.
        unread: dict[Op, int] = {}
        accesses = 0
        for op in block.ops:
            used = [origins[x] for x in used_values(op) if x in origins]
            if op in loads:
                origins[op.result], unread[op] = op, accesses
            elif used and any(map(simt.is_buffer, op.results)):
                origins[op.result] = used[0]
            elif op.kind is not tma.fallback:
                ready = [(load, unread.pop(load)) for load in [*unread] if load in used]
                yield from ([load for load, _ in run] for _, run in itertools.groupby(ready, lambda x: x[1]))
                accesses += bool(op.regions or op.kind.reads or op.kind.writes)
        yield from ([load] for load in unread)


def _open(e: Editor, batch: Sequence[Op], slots: int) -> dict[Op, Value]:
    layouts = {load: TMACopy().buffer_layout(load) for load in batch}
    rings = {load: e.ring(load.result.type, shared, slots) for load, shared in layouts.items()}
    full, empty = (mbarrier.new_ring(e, slots, arrivals) for arrivals in (1, e.program.hardware.num_warps))
    return {load: e.buffer(queue, [rings[load], full, empty], layouts[load]) for load in batch}


class _Slicer:
    """Copies the control flow and the arithmetic on scalars, and sends each of the loads."""

    def __init__(self, program: Program, queues: _Queues, meetings: set[Op]) -> None:
        self._program, self._queues, self._meetings = program, queues, meetings
        self._copies: dict[Value, Value] = {}
        #: The loads of scalars, by their copies.
        self.lookups: dict[Op, Op] = {}

    def copy(self, old: Block, args: Sequence[Value] = ()) -> Block:
        block, e = Block(arg.type for arg in args), Editor(self._program, None)
        self._copies.update(zip(args, block.args, strict=True))
        for op in old.ops:
            operands, e.span = [self._copies.get(value, value) for value in op.operands], op.span
            if op in self._meetings:
                _meet(e)
            if (batch := self._queues.get(op)) and op is [*batch][-1]:
                boxes = (x for load, queue in batch.items() for x in (queue, *load.operands))
                e.add(send, [self._copies.get(value, value) for value in boxes])
            if op.kind is tma.tensor_map and old is not self._program.function.body:
                for load in (x for x in self._queues if x.operands[0] is op.result):
                    e.add(drain, [self._queues[load][load]])  # the last trip's map is about to be overwritten
            if op.kind in ops.CONTROL:
                regions = tuple(self.copy(region, region.args) for region in op.regions)
                e.ops.append(copy_of(op, operands, regions))
            elif self._can_run(op):
                copy = e.clone(op, operands, self._copies)
                if op.kind is ops.load:
                    self.lookups[copy] = op
            else:
                e.add(_missing, (), types=tuple(value.type.tile for value in op.results))
            self._copies.update(zip(op.results, e.ops[-1].results, strict=True))
        block.ops, block.results = e.ops, [self._copies.get(value, value) for value in old.results]
        return block

    def _can_run(self, op: Op) -> bool:
        if op.kind is tma.order:
            return bool(op.attrs["loads"])
        if op.kind is tma.fallback:
            return True
        if must_run(op) or op.regions or any(x.type.size > 1 for x in (*op.operands, *op.results)):
            return False
        if op.kind is ops.load:
            return True
        return not op.kind.reads and not any(simt.is_buffer(x) for x in (*op.operands, *op.results))


def _receive_in(program: Program, block: Block, queues: _Queues, meetings: set[Op]) -> None:
    e, tickets = Editor(program, None), dict[Op, Value]()
    for op in block.ops:
        e.span = op.span
        for region in op.regions:
            _receive_in(program, region, queues, meetings)
        if op in meetings:
            _meet(e)
        if op.kind is simt.share and (load := op.operands[0].op) in queues and load is not None:
            batch = queues[load]
            if load not in tickets:
                tickets |= dict.fromkeys(batch, e.add(receive, batch.values()).result)
            e.redefine(op.result, e.buffer(peek, [batch[load], tickets[load]], simt.buffer_layout(op.result)))
        else:
            e.ops.append(op)
    block.ops = e.ops
