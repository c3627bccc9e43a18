"""Moving data between the lanes of a wave."""

from __future__ import annotations

import numpy as np
from terrazzo.simulator import Array, Block, Call, Model, Models, UnsupportedError, choose

from terrazzo_amd.chips import Chip


def _dpp_sources(control: int, chip: Chip) -> Array:
    """For each lane the one that it reads, or -1. A row is 16 lanes."""
    lane = np.arange(chip.warp_size)
    row, within = lane & ~15, lane & 15
    group, count = control & ~15, control & 15
    if control < 0x100:  # quad_perm
        return lane & ~3 | control >> 2 * (lane & 3) & 3
    sources = {
        0x100: np.where(within + count < 16, lane + count, -1),  # row_shl
        0x110: np.where(within >= count, lane - count, -1),  # row_shr
        0x120: row + (within - count) % 16,  # row_ror
        0x150: row + count,  # row_share, which CDNA calls row_newbcast
    }.get(group)
    exact = {0x140: row + 15 - within, 0x141: lane & ~7 | 7 - lane % 8}  # row_mirror, row_half_mirror
    if chip.is_cdna:
        exact[0x142] = np.where(lane >= 16, row - 1, -1)  # row_bcast:15
        exact[0x143] = np.where(lane >= 32, 31, -1)  # row_bcast:31
    elif group == 0x160:  # row_xmask
        sources = lane ^ count
    if (sources := exact.get(control, sources)) is None:
        raise UnsupportedError(f"{chip.name} has no DPP control {control:#x} that the simulator knows")
    return sources


def first_active_lane(block: Block, value: Array) -> Array:
    """v_readfirstlane."""
    return block.from_lane(value, block.by_warp(block.active).argmax(axis=1)[block.warp])


def _pull(block: Block, value: Array, lanes: Array) -> Array:
    """A lane that is not active gives zero."""
    return choose(block.from_lane(block.active, lanes), block.from_lane(value, lanes), np.zeros_like(value))


def register(models: Models, chip: Chip) -> None:
    @models.factory(r"llvm\.amdgcn\.update\.dpp\..*")
    def dpp(call: Call) -> Model:
        control, row_mask, bank_mask, zero_if_absent = call.constants[2:]
        sources, lane = _dpp_sources(control, chip), np.arange(chip.warp_size)
        enabled = (row_mask >> lane // 16 & bank_mask >> lane // 4 % 4 & 1).astype(bool)

        def model(block: Block, old: Array, value: Array, *immediates: Array) -> Array:
            lanes = sources[block.lane]
            present = (lanes >= 0) & block.from_lane(block.active, lanes)
            moved = choose(
                present, block.from_lane(value, lanes), np.zeros_like(old) if zero_if_absent else old
            )
            return choose(enabled[block.lane], moved, old)

        return model

    @models.model(r"llvm\.amdgcn\.ds\.bpermute")
    def backward_permute(block: Block, address: Array, value: Array) -> Array:
        return _pull(block, value, address >> 2)

    @models.factory(r"llvm\.amdgcn\.ds\.swizzle")
    def swizzle(call: Call) -> Model | None:
        pattern, lane = call.constants[1], np.arange(chip.warp_size)
        if pattern >= 0xC000:
            return None
        # Bits 0-4, 5-9 and 10-14 are masks to and, or and xor with: 0x041F makes lane 6 read lane 7.
        by_masks = lane & 32 | (lane & pattern & 31 | pattern >> 5 & 31) ^ pattern >> 10 & 31
        sources = _dpp_sources(pattern & 0xFF, chip) if pattern & 0x8000 else by_masks
        return lambda block, value, _: _pull(block, value, sources[block.lane])

    @models.factory(r"llvm\.amdgcn\.permlane(x?)16(?:\.[if]\d+)?")
    def permute_rows(call: Call, across: str) -> Model | None:
        def model(block: Block, old: Array, value: Array, low: Array, high: Array, *flags: Array) -> Array:
            picks = np.where(block.lane & 8, high, low) >> 4 * (block.lane & 7) & 15
            lanes = (block.lane & 48 ^ 16 * bool(across)) + picks
            present = block.from_lane(block.active, lanes) | flags[0]
            return choose(present, block.from_lane(value, lanes), choose(flags[1], np.zeros_like(old), old))

        return None if chip.is_cdna else model

    @models.factory(r"llvm\.amdgcn\.permlane(16|32)\.swap")
    def swap_rows(call: Call, width: str) -> Model:
        """The odd rows of the first operand change places with the even rows of the second."""

        def model(block: Block, first: Array, second: Array, *flags: Array) -> tuple[Array, Array]:
            is_odd, partner = block.lane & int(width) != 0, block.lane ^ int(width)
            return (
                choose(is_odd, block.from_lane(second, partner), first),
                choose(is_odd, second, block.from_lane(first, partner)),
            )

        return model

    @models.model(r"llvm\.amdgcn\.readlane\..*")
    def read_lane(block: Block, value: Array, lane: Array) -> Array:
        return block.from_lane(value, lane)

    models.model(r"llvm\.amdgcn\.readfirstlane\..*")(first_active_lane)

    @models.factory(r"llvm\.amdgcn\.ballot\..*")
    def ballot(call: Call) -> Model:
        return lambda block, predicate: block.ballot(predicate).astype(call.result.dtype)

    @models.factory(r"llvm\.amdgcn\.mbcnt\.(lo|hi)")
    def count_lower_lanes(call: Call, half: str) -> Model:
        bit = np.arange(32, dtype=np.uint32)

        def model(block: Block, mask: Array, base: Array) -> Array:
            is_lower = bit + 32 * (half == "hi") < block.lane[:, None]
            return base + (mask[:, None] >> bit & is_lower).sum(axis=1, dtype=np.uint32)

        return model
