"""Waiting for the products that run in the background, as late as can be, even in a loop's next trip."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.codegen.simt import fences, forms
from terrazzo.codegen.simt.allocation import shared_bytes
from terrazzo.codegen.simt.assignment import CONTROL
from terrazzo.codegen.simt.groups import GroupPlan
from terrazzo.ir import Block, Op, Trait, Value, define, ops
from terrazzo.ir.nodes import all_blocks, used_values
from terrazzo.ir.numerics import Array


@define(lambda op: op.operands[2].type, Trait.READS, name="simt.product")
def product(a: Array, b: Array, acc: Array, *, in_place: bool, op: Op) -> Array:
    """A `dot` that runs in the background. Before a `finish`, its result can only be another's `acc`.

    It works on a copy of `a`, if that is in registers, and unless it is `in_place` on a copy of `acc`.
    """
    return ops.dot.meaning(a, b, acc, op=op)


@define(lambda op: (), Trait.WRITES, name="simt.finish")
def finish(*values: Array, pending: int) -> None:
    """Wait for all products but the last `pending`. `values` are their sums, and the buffers they read."""


forms.ROLES.update({product: forms.Role("read", ""), finish: forms.Role("", "read")})
fences.ENGINES[product] = False
fences.BYSTANDERS.add(finish)


def spare_slots(program: forms.Program, readers: Sequence[Op]) -> int:
    """For the pipeliner: a ring needs one more slot if a product still reads it in the next trip."""
    return any(isinstance(program.plans.get(op), GroupPlan) for op in readers)


class _Product(NamedTuple):
    dot: Op
    #: The name that its sum has here, or None if a later product has taken that over.
    sum: Value | None
    buffers: tuple[Value, ...]
    #: Whether it was started in the trip before.
    inherited: bool = False


def await_products(program: forms.Program) -> None:
    if not any(isinstance(plan, GroupPlan) for plan in program.plans.values()):
        return
    for block in all_blocks(program.function.body):
        own = {*block.args, *(value for op in block.ops for value in op.results)}
        uses = Counter([*block.results, *(value for op in block.ops for value in used_values(op))])
        for op in block.ops:
            if isinstance(program.plans.get(op), GroupPlan):
                acc = op.operands[2]
                op.kind, op.attrs = product, {"in_place": acc in own and uses[acc] == 1}
    _Waits(program).settle(program.function.body)


class _Waits:
    def __init__(self, program: forms.Program) -> None:
        self._program = program

    def settle(self, block: Block) -> None:
        """Leave nothing running at the end of `block`."""
        self._visit_regions(block)
        block.ops, running = self._scheduled(block, [])
        block.ops += _finishing(running, len(running))

    def _visit_regions(self, block: Block) -> None:
        original, block.ops = block.ops, []
        for op in original:
            block.ops.append(op)
            if op.kind is ops.for_:
                block.ops += self._overlap_trips(op)
            elif op.kind in CONTROL:
                for region in op.regions:
                    self.settle(region)

    def _overlap_trips(self, loop: Op) -> list[Op]:
        """Returns the wait that must follow the loop."""
        (body,) = loop.regions
        self._visit_regions(body)
        plain, running = self._scheduled(body, [])
        local, count = set(body.ops), 0
        while count < len(running) and self._may_outlast(running[~count], body, local):
            count += 1
        kept = running[len(running) - count :]

        def renamed(names: Sequence[Value]) -> list[_Product]:
            return [
                _Product(
                    x.dot,
                    x.sum and names[body.results.index(x.sum)],
                    tuple(forms.owner(buffer).result for buffer in x.buffers),
                    inherited=True,
                )
                for x in kept
            ]

        overlapped, left = self._scheduled(body, renamed(body.args[1:]))
        # A product that the next trip would finish before it starts another has gained nothing.
        first = next((op for op in overlapped if op.kind in (finish, product)), None)
        if not kept or first is None or first.kind is finish:
            body.ops = plain + _finishing(running, len(running))
            return []
        body.ops = overlapped + _finishing(left, len(left) - count)
        # Were the sums to meet those of a loop of no trips while in flight, the assembler would copy them.
        last = renamed(loop.results)
        leaving = self._program.exits[loop] = Block()
        leaving.ops, leaving.results = _finishing(last, count), list(loop.results)
        return _finishing([x._replace(sum=None) for x in last], count)

    def _may_outlast(self, old: _Product, body: Block, local: set[Op]) -> bool:
        """Whether its sum only goes round the loop, and the next trip writes its operands elsewhere."""
        if not _has_spare_slots(old.buffers, local):
            return False
        a = old.dot.operands[0]
        if a not in self._program.buffers and not _follows_product(a, local):
            return False
        if old.sum is None or body.results.count(old.sum) != 1:
            return old.sum is None
        # It must take over the registers of the last trip's, since a sum in flight cannot be copied.
        last = body.args[1 + body.results.index(old.sum)]
        later = body.ops[body.ops.index(old.dot) + 1 :]
        is_read_later = last in body.results or any(last in used_values(op) for op in later)
        return not is_read_later and _starts_from(old.dot, last, local)

    def _waits_itself(self, op: Op) -> bool:
        plan = self._program.plans.get(op)
        return isinstance(plan, GroupPlan) and plan.exact_every is not None

    def _scheduled(self, block: Block, running: list[_Product]) -> tuple[list[Op], list[_Product]]:
        """The ops of `block` with waits among them, and the products that still run after the last."""
        scheduled: list[Op] = []
        last_uses, spent = self._last_uses(block), set[Op]()
        for op in block.ops:
            count = max((k + 1 for k, x in enumerate(running) if self._needs(op, x, spent)), default=0)
            spent.update(last_uses[op])
            scheduled += [*_finishing(running, count), op]
            running = running[count:]
            if op.kind is product:
                running = [x._replace(sum=None) if x.sum is op.operands[2] else x for x in running]
                buffers = tuple(x for x in op.operands if x in self._program.buffers)
                running.append(_Product(op, op.result, buffers))
                if self._waits_itself(op):
                    scheduled += _finishing(running, 1)
                    running = []
        return scheduled, running

    def _last_uses(self, block: Block) -> dict[Op, list[Op]]:
        """For each op, the owners of the block's own buffers that no later op uses."""
        local, buffers, found = set(block.ops), self._program.buffers, defaultdict(list)
        last = {forms.owner(x): op for op in block.ops for x in used_values(op) if x in buffers}
        for owner in local.intersection(last):
            found[last[owner]].append(owner)
        return found

    def _needs(self, op: Op, old: _Product, spent: set[Op]) -> bool:
        """Whether `op` must wait for `old`. The memory of `spent` buffers is kept only for products."""
        if op.kind in CONTROL or self._waits_itself(op) or self._takes_sum(op, old):
            return True
        if old.dot.operands[0].op is None:
            return True  # The assembler would put a carried `a` and the next one in the same registers.
        if old.inherited:
            return self._refills_buffer(op, old)
        # A trip fills other slots than it reads, and `old` keeps its buffers alive: so room is all it costs.
        return not spent.isdisjoint(map(forms.owner, old.buffers)) and shared_bytes(op, self._program) > 0

    def _takes_sum(self, op: Op, old: _Product) -> bool:
        """Only a product that continues a running sum, in the same registers, need not wait for it."""
        if old.sum not in op.operands:
            return False
        plans, in_place = self._program.plans, op.kind is product and op.attrs["in_place"]
        return not (in_place and old.sum is op.operands[2] and plans[op].c == plans[old.dot].c)

    def _refills_buffer(self, op: Op, old: _Product) -> bool:
        filled = op.operands if forms.ROLES.get(op.kind, forms.Role()).starts == "write" else ()
        return any(x in self._program.buffers and forms.owner(x).result in old.buffers for x in filled)


def _has_spare_slots(buffers: Sequence[Value], local: set[Op]) -> bool:
    """Whether each is a slot of a ring that has more, or is not written in the loop at all."""
    return not any(x in local or x.attrs.get("slots") == 1 for x in map(forms.owner, buffers))


def _sources(value: Value, local: set[Op]) -> set[Value]:
    """`value`, and all that the `local` ops make it from."""
    seen, pending = {value}, [value]
    while pending:
        if (op := pending.pop().op) is not None and op in local:
            found = set(used_values(op)) - seen
            seen |= found
            pending += found
    return seen


def _follows_product(a: Value, local: set[Op]) -> bool:
    """Whether it is made from a sum of the same trip. The wait for that ends all earlier trips' products."""
    return any(x.defined_by(product) in local for x in _sources(a, local))


def _starts_from(dot: Op, last: Value, local: set[Op]) -> bool:
    """Whether the first `acc` of its chain is made from `last`, and so only after the wait for that."""
    while (earlier := dot.operands[2].defined_by(product)) is not None and earlier in local:
        dot = earlier
    return last in _sources(dot.operands[2], local)


def _finishing(running: Sequence[_Product], count: int) -> list[Op]:
    """The wait for the first `count` of the products."""
    if count <= 0:
        return []
    values = dict.fromkeys(value for x in running[:count] for value in (x.sum, *x.buffers) if value)
    return [Op(finish, tuple(values), {"pending": len(running) - count}, (), running[count - 1].dot.span)]
