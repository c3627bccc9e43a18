"""Placing the wait for each product as late as can be, even in a loop's next trip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Value, ops
from terrazzo.ir.nodes import used_values

from terrazzo_nvidia.product_waits import ProductWaits
from terrazzo_nvidia.tcgen05 import ops as tcgen05
from terrazzo_nvidia.tcgen05.layouts import is_in_tensor_memory


class _Product(NamedTuple):
    mma: Op
    buffers: tuple[Value, ...]
    regions: tuple[Value, ...]
    #: Whether it was started in the trip before.
    inherited: bool = False

    @staticmethod
    def of(mma: Op) -> _Product:
        used = mma.operands[:-2]
        return _Product(mma, tuple(filter(simt.is_buffer, used)), tuple(filter(is_in_tensor_memory, used)))

    def in_next_trip(self) -> _Product:
        return self._replace(buffers=tuple(simt.owner(x).result for x in self.buffers), inherited=True)


def place_waits(program: Program) -> None:
    body = program.function.body
    if base := next((op for op in body.ops if op.kind is tcgen05.base), None):
        _Waits(program, *base.operands).settle(body)


class _Waits(ProductWaits[_Product]):
    def __init__(self, program: Program, token: Value, mbarriers: Value) -> None:
        super().__init__(program)
        self._token, self._mbarriers = token, mbarriers

    def _overlap_trips(self, loop: Op) -> list[Op]:
        """Returns the loop, between the regions of the products that outlast their trips and a last wait."""
        (body,) = loop.regions
        self._visit_regions(body)
        local, kept = set(body.ops), self._scheduled(body, [])[1]
        while not all(simt.has_spare_slots(product.buffers, local) for product in kept):
            kept = kept[1:]
        hoisted = dict.fromkeys(x.op for product in kept for x in product.regions if x.op and x.op in local)
        inherited, body.ops = [x.in_next_trip() for x in kept], [op for op in body.ops if op not in hoisted]
        body.ops, running = self._scheduled(body, inherited)
        body.ops += self._wait_for(running, len(running) - len(kept))
        return [*hoisted, loop, *self._wait_for(inherited, len(kept))]

    def _scheduled(self, block: Block, running: list[_Product]) -> tuple[list[Op], list[_Product]]:
        """The ops of `block` with waits and fences among them, and the products that still run after them."""
        scheduled, local = list[Op](), set(block.ops)
        last_uses = {simt.owner(x): op for op in block.ops for x in used_values(op) if simt.is_buffer(x)}
        spent = set[Op]()
        for op in block.ops:
            count = max((k + 1 for k, x in enumerate(running) if self._needs(op, x, spent)), default=0)
            if op.kind is tcgen05.mma:
                count = max(count, len(running) + 2 - tcgen05.MBARRIERS)
            scheduled += [*self._wait_for(running, count), op]
            running = running[count:] + ([_Product.of(op)] if op.kind is tcgen05.mma else [])
            spent.update(x for x in simt.owners(op) if x in local and last_uses[x] is op)
            if op.kind in (tcgen05.load, tcgen05.store):
                scheduled.append(Op(tcgen05.fence, (self._token,), {}, (), op.span))
        return scheduled, running

    def _needs(self, op: Op, old: _Product, spent: set[Op]) -> bool:
        """Whether `op` must wait for `old`."""
        if op.kind in ops.CONTROL:
            return any(self._needs(x, old, spent) or x.kind is tcgen05.mma for y in op.regions for x in y.ops)
        if op.kind is tcgen05.load:
            return op.operands[0] is old.mma.operands[2]
        if op.kind is tcgen05.store:
            return op.operands[0] in old.regions
        return self._needs_memory(op, old, spent)

    def _wait_for(self, running: Sequence[_Product], count: int) -> list[Op]:
        if count <= 0:
            return []
        used = dict.fromkeys(x for product in running[:count] for x in (*product.buffers, *product.regions))
        pending, span = len(running) - count, running[count - 1].mma.span
        return [
            Op(tcgen05.wait, (self._mbarriers, *used), {"pending": pending}, (), span),
            Op(tcgen05.fence, (self._token,), {}, (), span),
        ]
