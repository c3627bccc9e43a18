"""NVIDIA's GPUs for the simulator: PTX instructions as the PTX ISA defines them, and NVVM's intrinsics."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from terrazzo import simulator
from terrazzo.plugin import Target

from terrazzo_nvidia.chips import WARP_SIZE, Chip, chip_for, largest_grid, most_threads
from terrazzo_nvidia.models.assembly import inline_assembly
from terrazzo_nvidia.models.async_proxy import AsyncSharedMemory
from terrazzo_nvidia.models.nvvm import MODELS
from terrazzo_nvidia.models.tma import encode
from terrazzo_nvidia.models.tma_races import TMARaces
from terrazzo_nvidia.tensor_maps import MAP_KEYS, map_parameters, with_maps

#: NVPTX's address space for `shared::cluster`.
_SHARED_CLUSTER = 7


def simulated_chip(target: Target) -> simulator.Chip:
    real = chip_for(target.arch)
    limits = functools.partial(_limits, real)
    return simulator.Chip(
        WARP_SIZE,
        MODELS,
        inline_assembly,
        real.shared_bytes,
        arguments=_arguments,
        limits=limits,
        shared_memory=AsyncSharedMemory,  # every chip has mbarriers
        race_checkers=[TMARaces] if real.capability >= 90 else [],
        max_cluster_size=real.max_cluster_size,
        cluster_space=_SHARED_CLUSTER,
    )


def _blocks(metadata: Any) -> int:
    return getattr(metadata, "cluster_size", 1)


def _limits(chip: Chip, metadata: Any) -> simulator.Limits:
    registers = getattr(metadata, "n_regs", 1)  # only ptxas knows, and macOS has none
    resident = chip.resident_programs(registers, metadata.num_warps, metadata.shared)
    return simulator.Limits(most_threads(registers), largest_grid(_blocks(metadata)), resident)


def _arguments(metadata: Any, grid: Sequence[int], numbers: list[Any]) -> list[Any]:
    """What the launcher does on a device: it makes tensor maps, and gives the blocks their scratch."""
    parameters = map_parameters({key: getattr(metadata, key, ()) for key in MAP_KEYS})
    arguments = with_maps(numbers, parameters, [encode(x, x.tensor(x.numbers(numbers))) for x in parameters])
    scratch = b"\xcd" * getattr(metadata, "global_scratch_size", 0) * math.prod(grid) * _blocks(metadata)
    return [*arguments, scratch or 0]
