"""Placing the `wgmma.wait_group` of each product as late as can be, even in a loop's next trip."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.pressure import words_at_dots
from terrazzo.codegen.simt.passes.allocation import shared_bytes
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Trait, Value, define, ops
from terrazzo.ir.nodes import all_blocks, reachable, used_values
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import no_results
from terrazzo.ir.types import f32

from terrazzo_nvidia.product_waits import ProductWaits
from terrazzo_nvidia.proxy_fences import AsyncEffect
from terrazzo_nvidia.wgmma.plan import WgmmaPlan

#: What a thread needs beside its tiles, for addresses and for the work between products.
_WORKING_REGISTERS = 60


@define(
    lambda op: op.operands[2].type,
    Trait.READS,
    name="nvidia.wgmma",
    buffers=AsyncEffect(starts="read", proxy="read"),
)
def mma_async(a: Array, b: Array, acc: Array, *, in_place: bool, op: Op) -> Array:
    """A `dot` that runs in the background. Before a `wait_group`, its result can only be an `acc`.

    It works on a copy of `a`, if that is in registers, and unless it is `in_place` on a copy of `acc`.
    """
    return ops.dot.meaning(a, b, acc, op=op)


@define(no_results, Trait.WRITES, name="nvidia.wgmma_wait", buffers=AsyncEffect(ends="read"))
def wait_group(*values: Array, pending: int) -> None:
    """Wait for all products but the last `pending`. `values` are their sums, and the buffers they read."""


class _Product(NamedTuple):
    dot: Op
    #: The name that its sum has here, or None if a later product has taken that over.
    sum: Value | None
    buffers: tuple[Value, ...]
    #: Whether it was started in the trip before.
    inherited: bool = False


def place_waits(program: Program) -> None:
    """Turn each dot that has a `WgmmaPlan` into an `mma_async`, and wait for it where that is needed."""
    body = program.function.body
    if not any(map(_has_plan, body.walk())):
        return
    _relieve_pressure(program)
    for block in all_blocks(body):
        own = {*block.args, *(value for op in block.ops for value in op.results)}
        uses = Counter([*block.results, *(value for op in block.ops for value in used_values(op))])
        for position, op in enumerate(block.ops):
            if _has_plan(op):
                in_place = op.operands[2] in own and uses[op.operands[2]] == 1
                block.ops[position] = op.replaced(kind=mma_async, attrs={"in_place": in_place})
    _Waits(program).settle(body)


def _has_plan(op: Op) -> bool:
    return isinstance(op.notes.get("plan"), WgmmaPlan)


def _relieve_pressure(program: Program) -> None:
    """In a block that would spill, the products that start from zero go piecemeal."""
    if "overlap" in program.function.attrs.get("applied", ()):
        return  # which is undone if it does not fit
    pressure, room = words_at_dots(program), program.hardware.registers - _WORKING_REGISTERS
    for block in all_blocks(program.function.body):
        if any(pressure.get(op, 0) > room for op in block.ops):
            block.ops = [_piecemeal(op) if _has_plan(op) else op for op in block.ops]


def _piecemeal(dot: Op) -> Op:
    plan = dot.notes["plan"]
    suits = plan.repeats and dot.result.dtype is f32 and simt.is_zero(dot.operands[2])
    return dot.noted(plan=plan.piecemeal()) if suits else dot


class _Waits(ProductWaits[_Product]):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        trips = (op.regions[0] for op in program.function.body.walk() if "skewed" in op.notes)
        #: The branches that products run past. Only an overlap is undone if ptxas then serialises them.
        self._passed = {op for trip in trips for op in trip.ops if _only_computes(op, program)}

    def _overlap_trips(self, loop: Op) -> list[Op]:
        """Returns the loop, and the wait that must follow it if products outlast their trips."""
        (body,) = loop.regions
        self._visit_regions(body)
        plain, running = self._scheduled(body, [])
        local, count, skewed = set(body.ops), 0, "skewed" in loop.notes
        while count < len(running) and self._may_outlast(running[~count], body, local, skewed):
            count += 1
        kept = running[len(running) - count :]

        def renamed(names: Sequence[Value]) -> list[_Product]:
            return [
                _Product(
                    x.dot,
                    x.sum and names[body.results.index(x.sum)],
                    tuple(simt.owner(buffer).result for buffer in x.buffers),
                    inherited=True,
                )
                for x in kept
            ]

        if skewed:
            # At the end of the trip, ptxas would hoist the wait above the work that is to run under it.
            overlapped, left = [*self._wait_for(renamed(body.args[1:]), count), *plain], running
        else:
            overlapped, left = self._scheduled(body, renamed(body.args[1:]))
        # Otherwise, a product that the next trip would finish before it starts another has gained nothing.
        first = next((op for op in overlapped if op.kind in (wait_group, mma_async)), None)
        if not kept or first is None or (first.kind is wait_group and not skewed):
            body.ops = plain + self._wait_for(running, len(running))
            return [loop]
        body.ops = overlapped + self._wait_for(left, len(left) - count)
        # If sums in flight met those of a loop of no trips in a phi, ptxas would copy them. So the loop
        # itself waits for these results after its last trip, and the wait that follows names only buffers.
        last = renamed(loop.results)
        in_flight = tuple(loop.results.index(x.sum) for x in last if x.sum)
        return [loop.noted(in_flight=in_flight), *self._wait_for([x._replace(sum=None) for x in last], count)]

    def _may_outlast(self, old: _Product, body: Block, local: set[Op], awaited_first: bool) -> bool:
        """Whether `old` may run into the next trip: its sum is only carried, and its factors stay intact."""
        if not simt.has_spare_slots(old.buffers, local):
            return False
        a = old.dot.operands[0]
        if not (simt.is_buffer(a) or awaited_first or _follows_product(a, local)):
            return False
        if old.sum is None or body.results.count(old.sum) != 1:
            return old.sum is None
        # It must take over the registers of the last trip's, since a sum in flight cannot be copied.
        last = body.args[1 + body.results.index(old.sum)]
        later = body.ops[body.ops.index(old.dot) + 1 :]
        is_read_later = last in body.results or any(last in used_values(op) for op in later)
        return not is_read_later and _starts_from(old.dot, last, local)

    def _waits_itself(self, op: Op) -> bool:
        return _has_plan(op) and not op.notes["plan"].is_asynchronous

    def _scheduled(self, block: Block, running: list[_Product]) -> tuple[list[Op], list[_Product]]:
        scheduled: list[Op] = []
        last_uses, spent = self._last_uses(block), set[Op]()
        for op in block.ops:
            count = max((k + 1 for k, x in enumerate(running) if self._needs(op, x, spent)), default=0)
            spent.update(last_uses[op])
            scheduled += [*self._wait_for(running, count), op]
            running = running[count:]
            if op.kind is mma_async:
                running = [x._replace(sum=None) if x.sum is op.operands[2] else x for x in running]
                buffers = tuple(x for x in op.operands if simt.is_buffer(x))
                running.append(_Product(op, op.result, buffers))
                if self._waits_itself(op):
                    scheduled += self._wait_for(running, 1)
                    running = []
        return scheduled, running

    def _last_uses(self, block: Block) -> dict[Op, list[Op]]:
        """For each op, the owners of the block's own buffers that no later op uses."""
        local, found = set(block.ops), defaultdict(list)
        last = {simt.owner(x): op for op in block.ops for x in used_values(op) if simt.is_buffer(x)}
        for owner in local.intersection(last):
            found[last[owner]].append(owner)
        return found

    def _needs(self, op: Op, old: _Product, spent: set[Op]) -> bool:
        """Whether `op` must wait for `old`."""
        if op in self._passed:
            return any(value is old.sum for value in used_values(op))
        if op.kind in ops.CONTROL or self._waits_itself(op) or self._takes_sum(op, old):
            return True
        if old.dot.operands[0].op is None:
            return True  # ptxas would put a carried `a` and the next one in the same registers.
        return self._needs_memory(op, old, spent)

    def _takes_sum(self, op: Op, old: _Product) -> bool:
        """Only a product that continues a running sum, in the same registers, need not wait for it."""
        if old.sum not in op.operands:
            return False
        in_place = op.kind is mma_async and op.attrs["in_place"]
        return not (in_place and old.sum is op.operands[2] and op.notes["plan"].c == old.dot.notes["plan"].c)

    def _wait_for(self, running: Sequence[_Product], count: int) -> list[Op]:
        if count <= 0:
            return []
        values = dict.fromkeys(value for x in running[:count] for value in (x.sum, *x.buffers) if value)
        pending, span = len(running) - count, running[count - 1].dot.span
        return [Op(wait_group, tuple(values), {"pending": pending}, (), span)]


def _only_computes(op: Op, program: Program) -> bool:
    """Whether `op` is a branch that has nothing to do with shared memory, and so starts no product."""
    inside = (each for region in op.regions for each in region.walk())
    return op.kind is ops.if_ and not any(simt.owners(x) or shared_bytes(x, program) for x in inside)


def _sources(value: Value, local: set[Op]) -> set[Value]:
    """`value`, and all that the `local` ops make it from."""
    return reachable([value], lambda x: used_values(x.op) if x.op and x.op in local else ())


def _follows_product(a: Value, local: set[Op]) -> bool:
    """Whether `a` is made from a sum of the same trip, whose wait also ends all earlier trips' products."""
    return any(x.defined_by(mma_async) in local for x in _sources(a, local))


def _starts_from(dot: Op, last: Value, local: set[Op]) -> bool:
    """Whether the first `acc` of the chain of `dot` is made from `last`, and so only after its wait."""
    while (earlier := dot.operands[2].defined_by(mma_async)) is not None and earlier in local:
        dot = earlier
    return last in _sources(dot.operands[2], local)
