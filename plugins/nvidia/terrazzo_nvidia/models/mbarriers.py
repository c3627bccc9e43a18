"""mbarriers: barriers in shared memory, which count arrivals and the bytes that TMA has copied."""

from __future__ import annotations

import numpy as np
from terrazzo.simulator import (
    SHARED,
    Array,
    Block,
    MisalignedAccessError,
    SimulationError,
    Until,
    Waiting,
    convert_pointers,
)

from terrazzo_nvidia.models.async_proxy import AsyncSharedMemory
from terrazzo_nvidia.models.instruction import RAW, Instruction, Meaning, define

#: What the eight bytes hold from `init` to `inval`, so that a store over them is noticed.
_ALIVE = np.frombuffer(b"mbarrier", np.uint8)
_MAX_COUNT = 2**20 - 1


class MBarrier:
    def __init__(self, offset: int, expected: int) -> None:
        self.offset, self.expected, self.pending = offset, expected, expected
        self.phase = self.bytes = 0
        #: What has been released to it, and the part of that which completed phases pass on.
        self.gathered: Array = 0
        self.released: Array = 0

    def update(self, block: Block, arrivals: int = 0, bytes: int = 0) -> None:
        """Count arrivals, and bytes that are expected or, if negative, have come."""
        self.pending -= arrivals
        self.bytes += bytes
        if self.pending < 0 or abs(self.bytes) > _MAX_COUNT:
            raise SimulationError(f"too much has come to {self}")
        if self.pending == 0 == self.bytes:
            self.phase, self.pending = self.phase + 1, self.expected
            self.released = np.maximum(self.gathered, block.own(AsyncSharedMemory).landed(self.offset))

    def __str__(self) -> str:
        return (
            f"the mbarrier at byte {self.offset}, whose phase {self.phase} "
            f"lacks {self.pending} of {self.expected} arrivals and {self.bytes} bytes"
        )


def _offsets(block: Block, space: int, pointers: Array) -> Array:
    """Of the barriers that the active threads point at, which may be in other blocks."""
    addresses = convert_pointers(pointers[block.active], space, SHARED).astype(np.int64)
    return block.cluster.locate(np.flatnonzero(block.active), addresses, 8)


def find(block: Block, threads: Array, offset: int) -> MBarrier:
    """The barrier that these threads name. They read it, so they must come after its `init`."""
    if offset % 8:
        raise MisalignedAccessError(f"an mbarrier is at byte {offset}, which is not a multiple of 8")
    content = block.own(AsyncSharedMemory).read_mbarrier(threads, np.full(len(threads), offset, np.uint64), 8)
    if content[0].tobytes() != _ALIVE.tobytes():
        raise SimulationError(f"the mbarrier at byte {offset} is not initialised, or has been overwritten")
    return block.state[MBarrier, offset]


def named(block: Block, space: int, pointers: Array) -> list[tuple[MBarrier, Array]]:
    """Each barrier that active threads point at, with those threads."""
    threads, offsets = np.flatnonzero(block.active), _offsets(block, space, pointers)
    groups = {offset: threads[offsets == offset] for offset in set(offsets.tolist())}
    return [(find(block, group, offset), group) for offset, group in groups.items()]


def _space(instruction: Instruction) -> int:
    instruction.ignore("release", "acquire", "cta", "cluster")
    return instruction.space()


def _release(block: Block, barrier: MBarrier, threads: Array) -> None:
    barrier.gathered = np.maximum(barrier.gathered, block.own(AsyncSharedMemory).release_by(threads))


@define("mbarrier.init")
def _initialize(instruction: Instruction) -> Meaning:
    space = _space(instruction)

    def initialize(block: Block, pointers: Array, counts: Array) -> None:
        block.store(space, pointers, np.tile(_ALIVE, (block.threads, 1)))
        offsets = _offsets(block, space, pointers).tolist()
        if any((MBarrier, offset) in block.state for offset in offsets):
            raise SimulationError("an mbarrier is initialised again with no mbarrier.inval")
        for offset, count in zip(offsets, counts[block.active].tolist(), strict=True):
            if not 1 <= count <= _MAX_COUNT:
                raise SimulationError(f"an mbarrier cannot expect {count} arrivals")
            block.state[MBarrier, offset] = MBarrier(offset, count)

    return Meaning(initialize, (RAW, "u32"), has_result=False)


@define("mbarrier.inval")
def _invalidate(instruction: Instruction) -> Meaning:
    space = _space(instruction)

    def invalidate(block: Block, pointers: Array) -> None:
        for barrier, _ in named(block, space, pointers):
            del block.state[MBarrier, barrier.offset]
        block.store(space, pointers, block.uniform(0, np.uint64))

    return Meaning(invalidate, (RAW,), has_result=False)


@define("mbarrier.arrive mbarrier.arrive_drop")
def _arrive(instruction: Instruction) -> Meaning:
    space, drops = _space(instruction), instruction.opcode.endswith("drop")
    expects, releases = instruction.has("expect_tx"), not instruction.has("relaxed")

    def arrive(block: Block, pointers: Array, amounts: Array = None) -> Array:
        phases = block.uniform(0, np.uint64)
        for barrier, threads in named(block, space, pointers):
            if releases:
                _release(block, barrier, threads)
            for thread in threads.tolist():
                amount = 1 if amounts is None else int(amounts[thread])
                arrivals, bytes = (1, amount) if expects else (amount, 0)
                phases[thread] = barrier.phase
                barrier.expected -= arrivals * drops
                barrier.update(block, arrivals, bytes)
        return phases

    return Meaning(arrive, (RAW, "u32"))


@define("mbarrier.expect_tx mbarrier.complete_tx")
def _count_bytes(instruction: Instruction) -> Meaning:
    instruction.ignore("relaxed")
    space, sign = _space(instruction), 1 if "expect" in instruction.opcode else -1

    def count(block: Block, pointers: Array, amounts: Array) -> None:
        for barrier, threads in named(block, space, pointers):
            barrier.update(block, bytes=sign * int(amounts[threads].sum()))

    return Meaning(count, (RAW, "u32"), has_result=False)


@define("cp.async.mbarrier.arrive")
def _arrive_after_copies(instruction: Instruction) -> Meaning:
    space, counts = _space(instruction), instruction.has("noinc")

    def arrive(block: Block, pointers: Array) -> None:
        block.shared.wait_for_copies(block.active, -1)  # uncommitted ones too
        for barrier, threads in named(block, space, pointers):
            _release(block, barrier, threads)
            barrier.update(block, len(threads) * counts)

    return Meaning(arrive, (RAW,), has_result=False)


@define("mbarrier.try_wait")
def _wait(instruction: Instruction) -> Meaning:
    """The wait never times out. A state from `arrive` is the number of its phase."""
    space, acquires = _space(instruction), not instruction.has("relaxed")
    instruction.ignore("parity")

    def wait_for(block: Block, barrier: MBarrier, parity: int, warps: Array) -> Waiting:
        if barrier.phase & 1 == parity:
            yield Until(lambda: barrier.phase & 1 != parity, lambda: f"for ever at {barrier}")
        if acquires:
            block.shared.acquire(warps, barrier.released)

    def wait(block: Block, pointers: Array, phases: Array, patience: Array = None) -> Waiting:
        for barrier, threads in named(block, space, pointers):
            for parity in set((phases[threads] & 1).tolist()):
                warps = np.unique(threads[phases[threads] & 1 == parity] // block.warp_size)
                yield from wait_for(block, barrier, parity, warps)
        return block.uniform(True, bool)

    return Meaning(wait, (RAW, "u32", "u32"))
