"""AMD's intrinsics for the simulator. They share no table with the compiler, so each checks the other."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from terrazzo import simulator
from terrazzo.plugin.reports import Reports

from terrazzo_amd.chips import Chip, grid_limits
from terrazzo_amd.models import arithmetic, lanes, matrix, memory, waves


@functools.cache
def simulated(chip: Chip) -> simulator.Chip:
    models = simulator.Models()
    for module in (waves, lanes, memory, arithmetic, matrix):
        module.register(models, chip)
    return simulator.Chip(
        chip.warp_size,
        models,
        max_shared_bytes=chip.shared_bytes,
        registers=128 * 1024,
        banks=chip.shared_banks,
        sector_bytes=64,
        around_launch=_with_reports,
        limits=functools.partial(_limits, chip),
    )


def _limits(chip: Chip, metadata: Any) -> simulator.Limits:
    """LLVM keeps to the registers that the workgroup's size allows."""
    return simulator.Limits(
        grid=grid_limits(metadata.num_warps * chip.warp_size),
        resident=chip.resident_programs(metadata.num_warps, metadata.shared),
    )


@contextlib.contextmanager
def _with_reports(metadata: Any) -> Iterator[list[int]]:
    if not (metadata.print_formats or metadata.assertions):
        yield []
        return
    reports = Reports(metadata._asdict())
    buffer = np.zeros(reports.words, np.uint64)
    try:
        yield [buffer.ctypes.data]
    finally:
        reports.deliver(lambda size: buffer[: size // 8].tobytes())
