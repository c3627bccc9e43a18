"""Blackwell's tensor memory: its allocation, `tcgen05.ld` and `tcgen05.st`, and the order of accesses to it.

A block has 128 lanes of 512 columns of 32 bits. An address has the lane in its upper half.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from terrazzo.simulator import (
    Array,
    Block,
    DivergenceError,
    OutOfBoundsError,
    RaceError,
    SimulationError,
    UninitializedReadError,
)

from terrazzo_nvidia.chips import TENSOR_COLUMNS, TENSOR_LANES
from terrazzo_nvidia.models.async_proxy import AsyncSharedMemory
from terrazzo_nvidia.models.instruction import RAW, Instruction, Meaning, define

#: The time of a load or a store that its warp has not waited for.
_PENDING = np.iinfo(np.int32).max
#: The clock of each access is a column of `SharedMemory.ordered`: a warp's, or that of a thread's products.
_ACCESS = np.dtype([("time", np.int32), ("clock", np.int32), ("site", object)])


class TensorMemory:
    """The tensor memory of one block. A *cell* is a lane times 512, plus a column."""

    def __init__(self, block: Block) -> None:
        self._block, self._shared = block, block.own(AsyncSharedMemory)
        self.data = np.zeros(TENSOR_LANES * TENSOR_COLUMNS, np.uint32)
        #: The last write of each cell, and its last reads by a load and by a product.
        self._writes, self._loads, self._uses = np.zeros((3, len(self.data)), _ACCESS)
        self._pending: dict[tuple[str, int], list[Array]] = {}
        self._allocations: dict[int, int] = {}
        self._is_allocated = np.zeros(TENSOR_COLUMNS, bool)
        self.may_allocate = True
        block.at_end.append(self._check_freed)

    @staticmethod
    def of(block: Block, thread: int, rank: int | None = None) -> TensorMemory:
        """That of the thread's own block, or of the block `rank`."""
        if (
            key := (TensorMemory, int(block.cluster.rank[thread]) if rank is None else rank)
        ) not in block.state:
            block.state[key] = TensorMemory(block)
        return block.state[key]

    def allocate(self, count: int) -> int:
        """From the top down, so that code which takes the address for zero fails."""
        if count not in (32, 64, 128, 256, 512) or not self.may_allocate:
            reason = "is no power of two from 32 to 512" if self.may_allocate else "follows the last permit"
            raise SimulationError(f"an allocation of {count} columns of tensor memory {reason}")
        free = np.flatnonzero(~self._is_allocated.reshape(-1, count).any(axis=1))
        if not len(free):
            raise DivergenceError(f"a warp waits for ever for {count} more columns of tensor memory")
        first = int(free[-1]) * count
        self._allocations[first], self._is_allocated[first : first + count] = count, True
        return first

    def free(self, warp: int, first: int, count: int) -> None:
        if self._allocations.pop(first, None) != count:
            raise SimulationError(f"no allocation of tensor memory has {count} columns from {first}")
        cells = self.check_idle(warp, first, count)
        for earlier in (self._writes, self._loads, self._uses):
            earlier[cells] = 0
        self._is_allocated[first : first + count] = False

    def check_idle(self, warp: int, first: int, count: int) -> Array:
        """That the warp follows every access to these columns. Returns their cells."""
        cells = np.arange(len(self.data)).reshape(TENSOR_LANES, -1)[:, first : first + count]
        for earlier in (self._writes, self._loads, self._uses):
            self._check_after(earlier, warp, cells, "frees")
        return cells

    def _check_freed(self) -> None:
        if self._allocations:
            raise SimulationError(f"{self._is_allocated.sum()} columns of tensor memory are never freed")

    def cells(self, address: int, lanes: Array, columns: Array) -> Array:
        lanes, columns = lanes + (address >> 16), columns + (address & 0xFFFF)
        if lanes.max() >= TENSOR_LANES or columns.max() >= TENSOR_COLUMNS:
            raise OutOfBoundsError(f"an access from {address:#x} leaves tensor memory")
        if not (inside := self._is_allocated[columns]).all():
            raise OutOfBoundsError(f"column {columns[~inside][0]} of tensor memory is not allocated")
        return lanes * TENSOR_COLUMNS + columns

    def _check_after(
        self, earlier: Array, warp: int, cells: Array, verb: str, queue: int | None = None
    ) -> None:
        """A thread's products and copies run in order, so those on its own `queue` need no wait."""
        times, clocks = earlier["time"][cells], earlier["clock"][cells]
        is_own = ((clocks == warp) & (times != _PENDING)) | (clocks == queue)
        if not (early := (times > self._shared.ordered[warp, clocks]) & ~is_own).any():
            return
        cell = cells[early][0]
        time, clock, site = earlier[cell]
        if clock >= self._shared.warps:
            problem = "before the commit and the wait for the product"
        elif time == _PENDING:
            problem = f"before warp {clock}'s tcgen05.wait for its access"
        else:
            problem = f"with no barrier after warp {clock}'s access"
        lane, column = divmod(cell, TENSOR_COLUMNS)
        raise RaceError(
            f"race in tensor memory: warp {warp} {verb} column {column} of lane {lane} "
            f"{problem}{self._block.place_of(site)}"
        )

    def _record(self, accesses: Array, action: str, warp: int, cells: Array, queue: int | None) -> None:
        accesses["site"][cells] = self._block.site
        if queue is None:
            accesses["time"][cells], accesses["clock"][cells] = _PENDING, warp
            self._pending.setdefault((action, warp), []).append(cells)
        else:
            accesses["time"][cells], accesses["clock"][cells] = self._shared.tick(), queue

    def read(self, warp: int, cells: Array, queue: int | None = None) -> Array:
        """By a load, or with a `queue` by a product."""
        self._check_after(self._writes, warp, cells, "reads", queue)
        if (unwritten := self._writes["time"][cells] == 0).any():
            lane, column = divmod(cells[unwritten][0], TENSOR_COLUMNS)
            raise UninitializedReadError(
                f"nothing has written column {column} of lane {lane} of tensor memory"
            )
        self._record(self._loads if queue is None else self._uses, "ld", warp, cells, queue)
        return self.data[cells]

    def write(self, warp: int, cells: Array, words: Array, queue: int | None = None) -> None:
        for earlier in (self._writes, self._loads, self._uses):
            self._check_after(earlier, warp, cells, "writes", queue)
        self._record(self._writes, "st", warp, cells, queue)
        self.data[cells] = words

    def wait(self, action: str, warp: int) -> None:
        accesses, now = self._loads if action == "ld" else self._writes, self._shared.tick()
        for cells in self._pending.pop((action, warp), ()):
            accesses["time"][cells[accesses["clock"][cells] == warp]] = now


def _of_warp(block: Block, operand: Array, warp: int, name: str) -> int:
    given = block.by_warp(operand)[warp]
    if (given != given[0]).any():
        raise DivergenceError(f"the lanes of warp {warp} give {name} different operands")
    return int(given[0])


def is_paired(instruction: Instruction) -> bool:
    return instruction.pick(("cta_group::1", "cta_group::2")) == "cta_group::2"


def peer_of(block: Block, thread: int) -> int:
    """The rank of the other block of the thread's pair. That must exist, and be known to have started."""
    peer, cluster = block.cluster.rank[[thread]] ^ 1, block.cluster
    if cluster.size == 1:
        raise SimulationError("cta_group::2 needs a cluster of at least two blocks")
    cluster.locate(np.array([thread]), cluster.in_block(np.zeros(1, np.uint32), peer), 1, visits=False)
    return int(peer[0])


@define("tcgen05.alloc tcgen05.dealloc tcgen05.relinquish_alloc_permit")
def _manage(instruction: Instruction) -> Meaning:
    """Each block of a pair takes and frees its own columns, once the other has done with them."""
    instruction.ignore("sync", "aligned")
    name, space, paired = instruction.opcode, instruction.space(), is_paired(instruction)

    def manage(block: Block, addresses: Array = None, counts: Array = None) -> None:
        for warp in block.require_whole_warps(name).tolist():
            memory = TensorMemory.of(block, 32 * warp)
            peer = TensorMemory.of(block, 32 * warp, peer_of(block, 32 * warp)) if paired else None
            if name == "tcgen05.alloc":
                first = memory.allocate(_of_warp(block, counts, warp, name))
                block.store(space, addresses, block.uniform(first), block.thread == 32 * warp)
            elif name == "tcgen05.dealloc":
                first, count = (_of_warp(block, x, warp, name) for x in (addresses, counts))
                memory.free(warp, first, count)
                if peer:
                    peer.check_idle(warp, first, count)
            else:
                memory.may_allocate = False

    return Meaning(manage, (RAW, "u32"), has_result=False)


class _Shape(NamedTuple):
    """A warp's access: each register's lane and column, by thread, and which half of `16x32bx2` it is in."""

    lanes: Array
    columns: Array
    halves: Array
    #: Whether each register has the low halves of two columns.
    is_packed: bool

    @staticmethod
    def of(instruction: Instruction, count: int) -> _Shape:
        name = instruction.pick(("32x32b", "16x32bx2", "16x256b"))
        thread, register = np.indices((32, count))
        lanes, columns, repeats = {
            "32x32b": (thread, register, count),
            "16x32bx2": (thread % 16, register, count),
            "16x256b": (
                thread // 4 + register // 2 % 2 * 8,
                thread % 4 * 2 + register % 2 + register // 4 * 8,
                count // 4,
            ),
        }[name]
        instruction.ignore("sync", "aligned")
        instruction.has(f"x{repeats}")
        return _Shape(lanes, columns, thread // 16, bool(instruction.pick(("pack::16b", "unpack::16b"))))

    def cells(self, block: Block, warp: int, addresses: Array, split: Array | None) -> Array:
        """`(32, registers, 1 or 2)`."""
        address, quarter = (
            _of_warp(block, addresses, warp, "tensor memory"),
            block.cluster.thread[32 * warp] // 32 % 4,
        )
        if ((lanes := self.lanes + (address >> 16)) // 32 != quarter).any():
            raise OutOfBoundsError(
                f"warp {warp} accesses lanes {lanes.min()} to {lanes.max()} of tensor memory, "
                f"and reaches only {32 * quarter} to {32 * quarter + 31}"
            )
        width = 1 + self.is_packed
        columns = self.columns * width + (0 if split is None else self.halves * int(split[0]))
        memory = TensorMemory.of(block, 32 * warp)
        return memory.cells(address, self.lanes[..., None], columns[..., None] + np.arange(width))


@define("tcgen05.ld")
def _load(instruction: Instruction) -> Meaning:
    """The registers are right at once, since the hardware follows their dependencies."""
    shape = _Shape.of(instruction, instruction.shapes[0] or 1)

    def load(block: Block, addresses: Array, split: Array = None) -> list[Array]:
        registers = np.zeros((block.threads // 32, *shape.lanes.shape), np.uint32)
        for warp in block.require_whole_warps("tcgen05.ld").tolist():
            words = TensorMemory.of(block, 32 * warp).read(warp, shape.cells(block, warp, addresses, split))
            registers[warp] = (words.astype(np.uint16).view(np.uint32) if shape.is_packed else words)[..., 0]
        return list(registers.reshape(block.threads, -1).T.copy())

    return Meaning(load, ("u32", "u32"))


@define("tcgen05.st")
def _store(instruction: Instruction) -> Meaning:
    shape = _Shape.of(instruction, instruction.shapes[-1] or 1)

    def store(block: Block, addresses: Array, *operands: Any) -> None:
        *split, registers = operands
        words = block.by_warp(np.stack(registers, axis=1))[..., None]
        for warp in block.require_whole_warps("tcgen05.st").tolist():
            cells = shape.cells(block, warp, addresses, split[0] if split else None)
            data = words[warp].view(np.uint16) if shape.is_packed else words[warp]
            TensorMemory.of(block, 32 * warp).write(warp, cells, data)

    return Meaning(store, ("u32", "u32", "u32"), has_result=False)


@define("tcgen05.wait::ld tcgen05.wait::st")
def _wait(instruction: Instruction) -> Meaning:
    instruction.ignore("sync", "aligned")

    def wait(block: Block) -> None:
        for warp in block.require_whole_warps(instruction.opcode).tolist():
            TensorMemory.of(block, 32 * warp).wait(instruction.opcode[-2:], warp)

    return Meaning(wait, (), has_result=False)


@define("tcgen05.fence::before_thread_sync tcgen05.fence::after_thread_sync")
def _fence(instruction: Instruction) -> Meaning:
    """Their absence is not reported, since Triton's code has none and is right on the chip."""
    return Meaning(lambda block: None, (), has_result=False)
