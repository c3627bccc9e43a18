"""A *cluster*: a program of several blocks, which can reach each other's shared memory.

All its threads run in one `Block`, numbered on from one block to the next, and its blocks' shared memories
lie end to end in one `SharedMemory`. So the same clocks find the races within a block and between blocks.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from terrazzo.simulator.addresses import RANK_SHIFT
from terrazzo.simulator.faults import DivergenceError, OutOfBoundsError, RaceError
from terrazzo.simulator.memory import check_inside
from terrazzo.simulator.values import Array, round_up

if TYPE_CHECKING:
    from terrazzo.simulator.block import Block, Waiting

#: Each block's memory starts at a multiple of this, so that no byte loses its alignment or its bank.
_ALIGNMENT = 1024
#: The time at which every block has started, and has done nothing else.
STARTED = 1


@dataclass
class _Round:
    """One round of the cluster's barrier."""

    arrived: Array
    released: Array = 0


class Cluster:
    """A program of one block is a cluster too. A block's *rank* is its number in the cluster."""

    def __init__(self, block: Block, size: int) -> None:
        self._block, self.size = block, size
        self.block_threads = block.threads // size
        #: For each thread, the rank of its block, and its own number in that block.
        self.rank, self.thread = np.divmod(block.thread, np.uint32(self.block_threads))
        self._stride = round_up(block.shared_bytes, _ALIGNMENT)
        self.shared_bytes = self._stride * (size - 1) + block.shared_bytes
        warps = block.threads // block.warp_size
        #: For each block, when each warp of the others last accessed its memory, and by which line.
        self._visited_at = np.zeros((size, warps), np.int32)
        self._visit_sites = np.full((size, warps), "", object)
        self._round = _Round(np.zeros(block.threads, bool))
        #: For each warp that has arrived at the barrier and not yet waited, its round.
        self._pending: dict[int, _Round] = {}
        if size > 1:
            block.at_end.append(self._check_visits)

    def warps_of(self, rank: int) -> slice:
        count = self.block_threads // self._block.warp_size
        return slice(rank * count, (rank + 1) * count)

    def bytes_of(self, rank: int) -> slice:
        return slice(rank * self._stride, (rank + 1) * self._stride)

    @staticmethod
    def in_block(addresses: Array, ranks: Array) -> Array:
        """The addresses of the same bytes of shared memory in other blocks."""
        field, shift = (addresses.dtype.type(x) for x in (0xFF << RANK_SHIFT, RANK_SHIFT))
        return addresses & ~field | ranks.astype(addresses.dtype) << shift

    def locate(self, threads: Array, addresses: Array, width: int, visits: bool = True) -> Array:
        """Where the bytes at these addresses are in `SharedMemory`.

        A block must outlive the `visits` to it. Whoever turns that off checks it in another way.
        """
        if self.size == 1:
            return addresses
        ranks, offsets = np.divmod(addresses.astype(np.int64), 1 << RANK_SHIFT)
        if (absent := ranks >= self.size).any():
            thread, rank = threads[absent.argmax()], ranks[absent.argmax()]
            raise OutOfBoundsError(f"thread {thread} accesses block {rank} of a cluster of {self.size}")
        check_inside("shared", threads, offsets, width, self._block.shared_bytes)
        is_remote = ranks != self.rank[threads]
        for rank in set(ranks[is_remote].tolist()):
            self._visit(rank, threads[is_remote & (ranks == rank)], visits)
        return (ranks * self._stride + offsets).astype(addresses.dtype)

    def _visit(self, rank: int, threads: Array, is_recorded: bool) -> None:
        shared, warps = self._block.shared, threads // self._block.warp_size
        if (early := shared.ordered[warps, self.warps_of(rank)].max(axis=1) < STARTED).any():
            raise RaceError(
                f"thread {threads[early.argmax()]} accesses the shared memory of block {rank}, "
                "with no barrier to show that the block has started"
            )
        if is_recorded:
            self._visited_at[rank, warps], self._visit_sites[rank, warps] = shared.tick(), self._block.site

    def _check_visits(self) -> None:
        """A block gives up its memory when its last thread ends."""
        clocks = self._block.shared.ordered
        for rank, times in enumerate(self._visited_at):
            if (late := times > clocks[self.warps_of(rank), : len(times)].max(axis=0)).any():
                place = self._block.place_of(self._visit_sites[rank, late.argmax()])
                raise RaceError(
                    f"block {rank} may exit before warp {late.argmax()} accesses its shared memory{place}, "
                    "with no barrier in between"
                )

    def arrive(self, released: Array | None = None) -> None:
        """Arrive at the cluster's barrier, and pass on the clock `released`, or all earlier accesses."""
        block = self._block
        warps = block.require_whole_warps("a cluster barrier")
        if again := self._pending.keys() & set(warps.tolist()):
            raise DivergenceError(f"warp {min(again)} arrives at a cluster barrier twice, with no wait")
        if self._is_complete(self._round):
            self._round = _Round(np.zeros(block.threads, bool))
        round = self._round
        round.arrived = round.arrived | block.active
        round.released = np.maximum(
            round.released, block.shared.release(warps) if released is None else released
        )
        round.released[warps] = np.maximum(round.released[warps], STARTED)
        self._pending.update(dict.fromkeys(warps.tolist(), round))

    def _is_complete(self, round: _Round) -> bool:
        return bool((round.arrived | self._block.exited).all())

    def wait(self) -> Waiting:
        """Wait until each thread of the cluster has arrived, or has exited."""
        block = self._block
        warps = block.require_whole_warps("a cluster barrier")
        if absent := set(warps.tolist()) - self._pending.keys():
            raise DivergenceError(
                f"warp {min(absent)} waits at a cluster barrier at which it has not arrived"
            )
        for warp in warps.tolist():
            round = self._pending.pop(warp)
            if not self._is_complete(round):
                yield lambda round=round: self._is_complete(round)  # type: ignore[misc]
            block.shared.acquire(np.array([warp]), round.released)
        if block.shared.is_all_ordered():
            block.settle()
