"""A kernel's LLVM IR, ready to launch on this process's memory."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from terrazzo.errors import OutOfResources, TerrazzoError
from terrazzo.simulator import counts, values
from terrazzo.simulator.block import Block, Launch
from terrazzo.simulator.code import Frame, Registers
from terrazzo.simulator.faults import SimulationError, UnsupportedError
from terrazzo.simulator.instructions import computation
from terrazzo.simulator.memory import Extent, GlobalMemory
from terrazzo.simulator.models import Chip
from terrazzo.simulator.operands import Constants
from terrazzo.simulator.scheduler import Scheduler
from terrazzo.simulator.syntax import Module
from terrazzo.simulator.values import Array, Type

#: How many programs may have started and not ended. Only those that seem to wait let later ones start.
_MAX_RESIDENT = 1024
#: What text or instructions that are not understood lead to.
_ACCIDENTS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Kernel:
    """`Kernel(llir, chip, num_warps, shared)` is a plugin's `Launcher`: `kernel(grid, stream, args)`.

    `shared` is the size of the shared variable that the module declares without one. All the programs of a
    `cooperative` kernel may wait for each other. A program is a cluster of `blocks`, each of `num_warps`.
    """

    def __init__(
        self,
        llir: str,
        chip: Chip,
        num_warps: int,
        shared: int = 0,
        cooperative: bool = False,
        blocks: int = 1,
    ) -> None:
        if blocks > chip.max_cluster_size:
            raise OutOfResources(
                blocks, chip.max_cluster_size, "blocks in a cluster", "Use a smaller num_ctas."
            )
        self._blocks = blocks
        self._chip, self._max_resident = chip, math.inf if cooperative else _MAX_RESIDENT
        try:
            self._read(llir, chip, num_warps, shared)
        except TerrazzoError:
            raise
        except (*_ACCIDENTS, RecursionError, StopIteration) as error:
            raise UnsupportedError(f"the simulator cannot read the LLVM module: {error!r}") from error

    def _read(self, llir: str, chip: Chip, num_warps: int, shared: int) -> None:
        self._module = module = Module(llir)
        self._constants = Constants(module, num_warps * chip.warp_size, self._blocks, computation)
        static = self._constants.static_shared_bytes
        has_dynamic = any("[0 x" in text and "addrspace(3)" in text for text in module.globals.values())
        self._shared_bytes = static + shared if has_dynamic else max(static, shared)
        if self._shared_bytes > chip.max_shared_bytes:
            raise OutOfResources(self._shared_bytes, chip.max_shared_bytes, "shared memory")
        self._frame = Frame(module.functions[module.kernel()], self._constants, chip)
        self._parameters = self._frame.parameters()
        self._attributes = module.attributes(module.kernel())

    def __call__(
        self,
        grid: Sequence[int],
        stream: int,
        args: Sequence[Any],
        extents: Sequence[Extent | None] = (),
        names: Sequence[str] = (),
    ) -> None:
        """Run the programs in order. Parameters beyond `args` are zero; a NumPy scalar stands for its bits.

        A pointer must stay within its argument's extent, if it has one. `names` are for messages.
        An argument that is `bytes` is passed as the address of a copy, and one that is None is left out.
        """
        x, y, z = (*grid, 1, 1)[:3]
        memory = GlobalMemory([*map(repr, names), *map(str, range(len(names), len(args)))], extents)
        given = [
            memory.place(arg) if isinstance(arg, bytes) else memory.tagged(position, arg)
            for position, arg in enumerate(args)
            if arg is not None
        ]
        if len(given) > len(self._parameters):
            raise TypeError(f"the kernel takes {len(self._parameters)} arguments, not {len(given)}")
        threads, span = self._constants.threads, self._module.span
        launch = Launch(
            self._chip,
            threads,
            self._blocks,
            self._shared_bytes,
            (x, y, z),
            memory,
            counts.active.get(),
            span,
            self._attributes,
        )
        with np.errstate(all="ignore"):
            numbers = itertools.chain(given, itertools.repeat(0))
            arguments = {key: _argument(next(numbers), type, threads) for type, key in self._parameters}
            resident: collections.deque[Scheduler] = collections.deque()
            for k, j, i in ((k, j, i) for k in range(z) for j in range(y) for i in range(x)):
                registers = Registers(Block(launch, (i, j, k)), self._constants)
                registers.update(arguments)
                _take_turn(resident, Scheduler(self._frame.entry(), registers))
                while len(resident) >= self._max_resident:
                    _take_turn(resident, resident.popleft())
                if resident:
                    _take_turn(resident, resident.popleft())
            while resident:
                _take_turn(resident, resident.popleft())


def _take_turn(resident: collections.deque[Scheduler], program: Scheduler) -> None:
    block = program.block
    try:
        if not program.run():
            resident.append(program)
        else:
            block.end()
    except SimulationError as error:
        raise type(error)(f"in program {block.program_id}: {error.message}", block.span) from None
    except TerrazzoError:
        raise
    except _ACCIDENTS as error:
        problem = f"the simulator failed at or after `{block.site}`: {error!r}"
        raise UnsupportedError(problem, block.span) from error


def _argument(number: Any, type: Type, threads: int) -> Array:
    if isinstance(number, np.generic) and number.itemsize == type.stored_bytes:
        return np.full(threads, number).view(type.dtype)
    if type.kind == "float":
        return np.full(threads, number, type.dtype)
    return np.full(threads, int(number) % (1 << type.bits), values.integer(type.bits).dtype)
