"""What `wgmma` and `tcgen05` have in common when they wait for products that run in the background."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.passes.allocation import shared_bytes
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Value, ops


class RunningProduct(Protocol):
    @property
    def buffers(self) -> tuple[Value, ...]: ...

    @property
    def inherited(self) -> bool:
        """Whether it was started in the trip before."""


_Product = TypeVar("_Product", bound=RunningProduct)


class ProductWaits(ABC, Generic[_Product]):
    def __init__(self, program: Program) -> None:
        self._program = program

    def settle(self, block: Block) -> None:
        """Leave nothing running at the end of `block`."""
        self._visit_regions(block)
        block.ops, running = self._scheduled(block, [])
        block.ops += self._wait_for(running, len(running))

    def _visit_regions(self, block: Block) -> None:
        original, block.ops = block.ops, []
        for op in original:
            if op.kind is ops.for_:
                block.ops += self._overlap_trips(op)
                continue
            block.ops.append(op)
            for region in op.regions if op.kind in ops.CONTROL else ():
                self.settle(region)

    def _needs_memory(self, op: Op, old: _Product, spent: set[Op]) -> bool:
        """Whether `op` needs shared memory that `old` reads. `spent` buffers are kept only for products."""
        if old.inherited:
            return self._refills_buffer(op, old)
        # A trip fills other slots than it reads, and `old` keeps its buffers alive: wait only for room.
        return not spent.isdisjoint(map(simt.owner, old.buffers)) and shared_bytes(op, self._program) > 0

    def _refills_buffer(self, op: Op, old: _Product) -> bool:
        fills = op.kind.buffers is not None and op.kind.buffers.starts == "write"
        return fills and any(owner.result in old.buffers for owner in simt.owners(op))

    @abstractmethod
    def _overlap_trips(self, loop: Op) -> list[Op]:
        """The loop, with what must stand around it if products outlast their trips."""

    @abstractmethod
    def _scheduled(self, block: Block, running: list[_Product]) -> tuple[list[Op], list[_Product]]:
        """The ops of `block` with waits among them, and the products that still run after the last."""

    @abstractmethod
    def _wait_for(self, running: Sequence[_Product], count: int) -> list[Op]:
        """The wait for the first `count` of the products."""
