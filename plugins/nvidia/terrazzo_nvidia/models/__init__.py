"""NVIDIA's GPUs for the simulator: PTX instructions as the PTX ISA defines them, and NVVM's intrinsics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from terrazzo import simulator
from terrazzo.plugin import Target

from terrazzo_nvidia.chips import WARP_SIZE, chip_for
from terrazzo_nvidia.models.assembly import inline_assembly
from terrazzo_nvidia.models.bulk import encode
from terrazzo_nvidia.models.nvvm import MODELS
from terrazzo_nvidia.tensor_maps import map_parameters


def chip(target: Target) -> simulator.Chip:
    shared_bytes = chip_for(target.arch).shared_bytes
    return simulator.Chip(WARP_SIZE, MODELS, inline_assembly, shared_bytes, arguments=_arguments)


def _arguments(metadata: Any, grid: Sequence[int], numbers: list[Any]) -> list[Any]:
    """What the launcher does on a device: it makes tensor maps, and gives the programs their scratch."""
    arguments = list(numbers)
    for parameter in map_parameters(getattr(metadata, "tensordesc_meta", None)):
        arguments[parameter.position] = encode(parameter, parameter.tensor(numbers[parameter.span]))
        arguments[parameter.padding_position] = None
    if scratch_bytes := getattr(metadata, "global_scratch_size", 0):
        arguments.append(b"\xcd" * scratch_bytes * math.prod(grid))
    return arguments
