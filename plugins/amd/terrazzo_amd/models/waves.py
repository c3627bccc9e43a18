"""Where a wave is in the launch, and how it waits and ends."""

from __future__ import annotations

import time

import numpy as np
from terrazzo.simulator import Array, Block, Call, Model, Models, SimulationError, Waiting

from terrazzo_amd.chips import Chip

_GET_REALTIME = 0x83


def register(models: Models, chip: Chip) -> None:
    @models.factory(r"llvm\.amdgcn\.workitem\.id\.([xyz])")
    def thread_id(call: Call, axis: str) -> Model:
        return lambda block: block.thread if axis == "x" else block.uniform(0)

    @models.factory(r"llvm\.amdgcn\.workgroup\.id\.([xyz])")
    def program_id(call: Call, axis: str) -> Model:
        def read(block: Block) -> Array:
            x, y, z = block.program_id
            # gfx12 has Y and Z in one register, which LLVM reads whole if the kernel never asks for Z.
            if chip.name.startswith("gfx12") and "amdgpu-no-workgroup-id-z" in block.attributes:
                y |= z << 16
            return block.uniform((x, y, z)["xyz".index(axis)])

        return read

    @models.model(r"llvm\.amdgcn\.wave\.id")
    def wave_id(block: Block) -> Array:
        return block.warp

    @models.model(r"llvm\.amdgcn\.implicitarg\.ptr")
    def hidden_arguments(block: Block) -> Array:
        """They start with the grid in programs, and then the workgroup's size in 16-bit numbers."""
        words = np.zeros(64, np.uint32)
        words[:5] = *block.grid, block.threads | 1 << 16, 1
        return block.uniform(block.state.setdefault(hidden_arguments, words).ctypes.data, np.uint64)

    @models.model(r"llvm\.amdgcn\.s\.barrier(?:\.wait)?")
    def barrier(block: Block, *number: Array) -> Waiting:
        """Where signalling and waiting are apart, a wave is taken to arrive when it waits.

        The chip only counts arrivals, so waves may meet at different instructions.
        """
        yield from block.barrier(aligned=False)

    @models.model(r"llvm\.amdgcn\.wave\.barrier")
    def wave_barrier(block: Block) -> None:
        """It only keeps the compiler from reordering, so it may be reached by some lanes alone."""
        if not (block.by_warp(block.active).sum(axis=1) % block.warp_size).any():
            block.sync_warps()

    @models.model(r"llvm\.amdgcn\.(?:s\.barrier\.signal|s\.setprio|sched\..*|iglp\.opt|s\.wait\.dscnt)")
    def scheduling(block: Block, *operands: Array) -> None:
        return None

    @models.model(r"llvm\.amdgcn\.endpgm")
    def end(block: Block) -> None:
        raise SimulationError("a wave ended before the kernel did")

    @models.factory(r"llvm\.amdgcn\.s\.(?:memrealtime|sendmsg\.rtn\.i64)")
    def clock(call: Call) -> Model | None:
        if call.constants not in ((), (_GET_REALTIME,)):
            return None
        return lambda block, *message: block.uniform(time.monotonic_ns() // 10, np.uint64)

    @models.model(r"llvm\.amdgcn\.s\.getreg")
    def hardware_register(block: Block, field: Array) -> Array:
        """Every program runs on the first compute unit."""
        return block.uniform(0)
