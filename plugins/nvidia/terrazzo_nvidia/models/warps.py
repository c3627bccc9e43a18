"""What threads do together: shuffles, votes, reductions, barriers, and `setmaxnreg`."""

from __future__ import annotations

import functools

import numpy as np
from terrazzo.simulator import Array, Block, DivergenceError, SimulationError, Until, Waiting, floats

from terrazzo_nvidia.models.arithmetic import LOGIC
from terrazzo_nvidia.models.instruction import Instruction, Meaning, define

_LANES = np.arange(32, dtype=np.uint32)
_ALL = np.uint32(0xFFFFFFFF)


def _check_members(block: Block, members: Array, what: str) -> None:
    """Each active thread must be in its mask, and all the lanes in that must be active."""
    if np.count_nonzero(block.active & (members == _ALL)) == block.threads:
        return
    absent = members & ~block.ballot(block.active).astype(np.uint32)
    if (wrong := block.active & ((absent != 0) | (members >> block.lane & 1 == 0))).any():
        thread = wrong.argmax()
        raise DivergenceError(
            f"thread {thread} runs {what} with the lanes {members[thread]:#x}, "
            f"but those that reach it are {block.ballot(block.active)[thread]:#x}"
        )


def _whole_warp(block: Block, value: Array, members: Array) -> tuple[Array, Array]:
    """For each thread, the values of its warp's lanes, and which of them are members."""
    return block.by_warp(value)[block.warp], members[:, None] >> _LANES & 1 != 0


@define("shfl")
def _shuffle(instruction: Instruction) -> Meaning:
    instruction.ignore("sync")
    mode = instruction.pick(("up", "down", "bfly", "idx"))
    source_lane = {
        "up": lambda lane, b, segment: lane - b,
        "down": lambda lane, b, segment: lane + b,
        "bfly": lambda lane, b, segment: lane ^ b,
        "idx": lambda lane, b, segment: lane & segment | b & ~segment,
    }[mode]

    def shuffle(block: Block, value: Array, b: Array, c: Array, members: Array) -> list[Array]:
        _check_members(block, members, "a shuffle")
        lane, segment = block.lane.view(np.int32), c >> 8 & 31
        source, bound = source_lane(lane, b & 31, segment), lane & segment | c & 31 & ~segment
        valid = source >= bound if mode == "up" else source <= bound
        return [block.from_lane(value, np.where(valid, source, lane)), valid]

    return Meaning(shuffle, ("b32", "s32", "s32", "b32"))


@define("vote")
def _vote(instruction: Instruction) -> Meaning:
    instruction.ignore("sync")
    outcome = {
        "ballot": lambda ayes, members: ayes,
        "all": lambda ayes, members: ayes == members,
        "any": lambda ayes, members: ayes != 0,
        "uni": lambda ayes, members: (ayes == 0) | (ayes == members),
    }[instruction.pick(("ballot", "all", "any", "uni"))]

    def vote(block: Block, predicate: Array, members: Array) -> Array:
        _check_members(block, members, "a vote")
        return outcome(block.ballot(predicate).astype(np.uint32) & members, members)

    return Meaning(vote, ("pred", "b32"))


@define("activemask")
def _active_mask(instruction: Instruction) -> Meaning:
    return Meaning(lambda block: block.ballot(block.active).astype(np.uint32), ())


@define("elect")
def _elect(instruction: Instruction) -> Meaning:
    instruction.ignore("sync")

    def elect(block: Block, members: Array) -> list[Array]:
        _check_members(block, members, "an election")
        leader = (members[:, None] >> _LANES & 1).argmax(axis=1).astype(np.uint32)
        return [leader, leader == block.lane]

    return Meaning(elect, ("b32",))


@define("match")
def _match(instruction: Instruction) -> Meaning:
    instruction.ignore("sync")
    needs_all = instruction.pick(("any", "all")) == "all"

    def match(block: Block, value: Array, members: Array) -> list[Array]:
        _check_members(block, members, "a match")
        values, present = _whole_warp(block, value, members)
        equal = ((present & (values == value[:, None])) << _LANES).sum(axis=1, dtype=np.uint32)
        return [equal * (equal == members), equal == members] if needs_all else [equal]

    return Meaning(match, (instruction.type, "b32"))


@define("redux")
def _reduce(instruction: Instruction) -> Meaning:
    instruction.ignore("sync")
    operations = {**LOGIC, "add": np.add, "min": np.minimum, "max": np.maximum}
    if instruction.type == "f32":
        keeps_nan = instruction.has("NaN")
        extremes = {"min": floats.minimum, "max": floats.maximum}
        operations = {
            name: functools.partial(pick, propagate_nan=keeps_nan) for name, pick in extremes.items()
        }
    combine, absolute = operations[instruction.pick(operations)], instruction.has("abs")

    def reduce(block: Block, value: Array, members: Array) -> Array:
        _check_members(block, members, "a reduction")
        values, present = _whole_warp(block, np.abs(value) if absolute else value, members)
        while half := values.shape[1] // 2:
            low, high = values[:, :half], values[:, half:]
            has_low, has_high = present[:, :half], present[:, half:]
            values = np.where(has_low & has_high, combine(low, high), np.where(has_low, low, high))
            present = has_low | has_high
        return values[:, 0]

    return Meaning(reduce, (instruction.type, "b32"))


def _synchronize_lanes(block: Block, members: Array) -> None:
    _check_members(block, members, "a warp barrier")
    block.sync_warps()


@define("bar barrier")
def _barrier(instruction: Instruction) -> Meaning:
    aligned = instruction.has("aligned") or instruction.opcode == "bar"
    instruction.ignore("cta")
    waits = {"sync": True, "arrive": False}[instruction.pick(("sync", "arrive"))]
    if instruction.has("warp"):
        return Meaning(_synchronize_lanes, ("b32",), has_result=False)

    def barrier(block: Block, names: Array, counts: Array = None) -> Waiting:
        first = block.active.argmax()
        yield from block.barrier(
            int(names[first]), None if counts is None else int(counts[first]), aligned, waits
        )

    return Meaning(barrier, ("u32", "u32"), has_result=False)


@define("trap brkpt")
def _trap(instruction: Instruction) -> Meaning:
    def trap(block: Block) -> None:
        raise SimulationError(f"thread {block.active.argmax()} trapped")

    return Meaning(trap, (), has_result=False)


@define("setmaxnreg")
def _set_registers(instruction: Instruction) -> Meaning:
    instruction.ignore("sync", "aligned")
    grows = {"inc": True, "dec": False}[instruction.pick(("inc", "dec"))]

    def set_registers(block: Block, counts: Array) -> Waiting:
        warps, count = block.require_whole_warps("setmaxnreg"), int(counts[0])
        cluster, share = block.cluster, 65536 // block.cluster.block_threads
        at_entry = min(int(block.attributes.get("nvvm.maxnreg", min(share, 256))) + 7 & ~7, share & ~7)
        held = block.state.setdefault(_set_registers, np.full(block.threads // 32, at_entry))
        if (
            count % 8
            or not 24 <= count <= 256
            or ((held[warps] > count) if grows else (held[warps] < count)).any()
        ):
            change = "raise" if grows else "lower"
            raise SimulationError(f"setmaxnreg cannot {change} {held[warps[0]]} registers to {count}")
        pool = held[cluster.warps_of(int(cluster.rank[block.active.argmax()]))]

        def is_free() -> bool:
            return pool.sum() + (count - held[warps]).sum() <= at_entry * len(pool)

        if not is_free():
            yield Until(is_free, lambda: f"for ever for {count} registers each; all began with {at_entry}")
        held[warps] = count

    return Meaning(set_registers, ("u32",), has_result=False)
