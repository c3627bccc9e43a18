"""AMD's intrinsics for the simulator. They share no table with the compiler, so each checks the other."""

from __future__ import annotations

import functools
from typing import Any

from terrazzo import simulator
from terrazzo.plugin import Target

from terrazzo_amd.chips import Chip, chip_for, grid_limits
from terrazzo_amd.models import arithmetic, lanes, matrix, memory, waves


@functools.cache
def simulated_chip(target: Target) -> simulator.Chip:
    chip, models = chip_for(target.arch), simulator.Models()
    for module in (waves, lanes, memory, arithmetic, matrix):
        module.register(models, chip)
    return simulator.Chip(
        chip.warp_size,
        models,
        max_shared_bytes=chip.shared_bytes,
        registers=128 * 1024,
        banks=chip.shared_banks,
        sector_bytes=64,
        limits=functools.partial(_limits, chip),
    )


def _limits(chip: Chip, metadata: Any) -> simulator.Limits:
    """Registers limit no workgroup's size, since LLVM keeps to as many as that size allows."""
    return simulator.Limits(
        grid=grid_limits(metadata.num_warps * chip.warp_size),
        resident=chip.resident_programs(metadata.num_warps, metadata.shared),
    )
