"""Kernels under TERRAZZO_SIMULATE=1: a GPU target's final LLVM IR, run on the host's memory."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from terrazzo import ir, simulator
from terrazzo.errors import OutOfResources, TargetError
from terrazzo.ir import numerics
from terrazzo.plugin import Grid
from terrazzo.plugin.gpu.launcher import COOPERATIVE_GRID_HINT, grid_error
from terrazzo.plugin.gpu.reports import Reports
from terrazzo.runtime.driver import simulated_chip

if TYPE_CHECKING:
    from terrazzo.runtime.kernel import CompiledKernel

_FLOATS = {dtype.name: dtype for dtype in (ir.types.f16, ir.types.bf16, ir.types.f32, ir.types.f64)}


class SimulatedLauncher:
    def __init__(self, kernel: CompiledKernel) -> None:
        metadata = kernel.metadata
        chip = simulated_chip(metadata.target)
        self._name, self._limits = kernel.name, chip.limits(metadata)
        if (threads := metadata.num_warps * chip.warp_size) > self._limits.threads:
            raise OutOfResources(threads, self._limits.threads, "threads")
        self._is_cooperative = bool(metadata.launch_cooperative_grid)
        blocks = getattr(metadata, "cluster_size", 1)
        self._kernel = simulator.Kernel(
            kernel.asm["llir"], chip, metadata.num_warps, metadata.shared, self._is_cooperative, blocks
        )
        self._reports = Reports.of(metadata._asdict())
        self._arguments = functools.partial(chip.arguments, metadata)
        self._floats = [_FLOATS.get(name) for name in metadata.parameters]

    def __call__(
        self,
        grid: Grid,
        stream: int,
        values: Sequence[Any],
        extents: Sequence[Any] = (),
        names: Sequence[str] = (),
    ) -> None:
        self._check_grid(grid)
        numbers = [
            numerics.to_array(value, dtype)[()] if dtype else value
            for value, dtype in zip(values, self._floats, strict=True)
        ]
        arguments = self._arguments(grid, numbers)
        if self._reports is None:
            self._kernel(grid, stream, arguments, extents, names)
            return
        buffer = np.zeros(self._reports.words, np.uint64)
        try:
            self._kernel(grid, stream, [*arguments, buffer.ctypes.data], extents, names)
        finally:
            self._reports.deliver(lambda size: buffer[: size // 8].tobytes())

    def _check_grid(self, grid: Grid) -> None:
        limits = self._limits
        if any(map(operator.gt, grid, limits.grid)):
            raise grid_error(self._name, grid, limits.grid)
        if self._is_cooperative and limits.resident is not None and math.prod(grid) > limits.resident:
            raise TargetError(
                f"cannot launch {self._name} on the grid {tuple(grid)}: no device with this chip runs more "
                f"than {limits.resident} of its programs together. {COOPERATIVE_GRID_HINT}"
            )
