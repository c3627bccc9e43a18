"""NVIDIA's GPUs for the simulator: PTX instructions as the PTX ISA defines them, and NVVM's intrinsics."""

from __future__ import annotations

from terrazzo import simulator
from terrazzo.plugin import Target

from terrazzo_nvidia.chips import WARP_SIZE, chip_for
from terrazzo_nvidia.models.assembly import inline_assembly
from terrazzo_nvidia.models.nvvm import MODELS


def chip(target: Target) -> simulator.Chip:
    return simulator.Chip(WARP_SIZE, MODELS, inline_assembly, chip_for(target.arch).shared_bytes)
