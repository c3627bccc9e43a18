"""Thread block clusters: `barrier.cluster`, the fences that go with it, and `mapa`."""

from __future__ import annotations

import numpy as np
from terrazzo.simulator import RANK_SHIFT, Array, Block, SimulationError, Waiting

from terrazzo_nvidia.models.async_proxy import AsyncSharedMemory
from terrazzo_nvidia.models.instruction import RAW, Instruction, Meaning, define


def ranks_in(block: Block, mask: int) -> list[int]:
    """The blocks that a multicast goes to."""
    if not 0 < mask < 1 << block.cluster.size:
        raise SimulationError(f"a cluster of {block.cluster.size} cannot multicast to the blocks {mask:#b}")
    return [rank for rank in range(block.cluster.size) if mask >> rank & 1]


class _Fences:
    """For each warp, the clock that its last fence released, which a relaxed arrival passes on."""

    def __init__(self, block: Block) -> None:
        self.released = np.zeros_like(block.shared.ordered)


@define("fence membar")
def _fence(instruction: Instruction) -> Meaning:
    """Threads run one instruction at a time here, so a fence matters only to a relaxed arrival.

    `fence.mbarrier_init` counts as a whole fence, though it is meant for `mbarrier.init` alone.
    """
    releases = not instruction.pick(("cta", "acquire", "proxy"))
    instruction.ignore("")

    def fence(block: Block, *_: Array) -> None:
        if releases and block.cluster.size > 1:
            for warp in np.unique(block.warp[block.active]).astype(np.intp)[:, None]:
                block.own(_Fences).released[warp] = block.shared.release(warp)

    return Meaning(fence, (RAW,) * 2, has_result=False)


def _relaxed_release(block: Block) -> Array:
    warps = block.require_whole_warps("a cluster barrier")
    fenced = block.own(_Fences).released[warps].max(axis=0)
    return np.maximum(fenced, block.own(AsyncSharedMemory).release_reads(warps))


@define("barrier.cluster.arrive")
def _arrive(instruction: Instruction) -> Meaning:
    """Even a relaxed arrival follows its warp's reads of shared memory: Triton's code frees buffers so."""
    instruction.ignore("release", "aligned")
    is_relaxed = instruction.has("relaxed")

    def arrive(block: Block) -> None:
        block.cluster.arrive(_relaxed_release(block) if is_relaxed else None)

    return Meaning(arrive, (), has_result=False)


@define("barrier.cluster.wait")
def _wait(instruction: Instruction) -> Meaning:
    instruction.ignore("acquire", "aligned")

    def wait(block: Block) -> Waiting:
        yield from block.cluster.wait()

    return Meaning(wait, (), has_result=False)


@define("mapa")
def _map_address(instruction: Instruction) -> Meaning:
    instruction.space()
    return Meaning(lambda block, *operands: block.cluster.in_block(*operands), (instruction.type, "u32"))


@define("getctarank")
def _rank_of(instruction: Instruction) -> Meaning:
    instruction.space()
    return Meaning(lambda block, addresses: addresses.astype(np.uint32) >> RANK_SHIFT, (instruction.type,))
