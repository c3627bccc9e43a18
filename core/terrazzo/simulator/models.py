"""What a plugin gives the simulator: a `Chip`, with models of its intrinsics and inline instructions."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from terrazzo.simulator.shared import SharedMemory
from terrazzo.simulator.values import Array, Type

if TYPE_CHECKING:
    from terrazzo.simulator.block import Block

#: `model(block, *operands)` returns the call's value, for every thread at once. It must not change its
#: operands, and they hold junk for threads that are not in `block.active`. A model that may have to wait for
#: other threads is a generator function: see `Block.barrier`.
Model = Callable[..., Any]


@dataclass(frozen=True)
class Call:
    """One place that calls an intrinsic, an undefined function or inline assembly."""

    #: The function's name, or the assembly's text.
    name: str
    result: Type
    parameters: tuple[Type, ...]
    #: For each operand, its value if that is a constant integer (unsigned) or a metadata string, else None.
    constants: tuple[Any, ...]
    #: The constraints of inline assembly, such as "=r,r".
    constraints: str | None = None


class Models:
    """Models by the pattern of their function's name.

    models = Models()

    @models.factory(r"llvm\\.acme\\.thread\\.id\\.([xyz])")
    def thread_id(call, axis):
        return lambda block: block.thread if axis == "x" else block.uniform(0)

    @models.model(r"llvm\\.acme\\.barrier")
    def barrier(block):
        yield from block.barrier()
    """

    def __init__(self) -> None:
        self._factories: list[tuple[re.Pattern[str], Callable[..., Model | None]]] = []

    def factory(self, pattern: str) -> Callable[[Any], Any]:
        """The function is given each `Call` whose whole name matches, and the pattern's groups. It returns
        the model, or None to decline."""

        def register(function: Any) -> Any:
            self._factories.append((re.compile(pattern), function))
            return function

        return register

    def model(self, pattern: str) -> Callable[[Any], Any]:
        """The function is the model itself."""

        def register(function: Any) -> Any:
            self.factory(pattern)(lambda call, *groups: function)
            return function

        return register

    def find(self, call: Call) -> Model | None:
        for pattern, factory in self._factories:
            if (match := pattern.fullmatch(call.name)) and (model := factory(call, *match.groups())):
                return model
        return None


class Limits(NamedTuple):
    """The largest launch of one kernel that a chip takes."""

    #: Threads in a program.
    threads: int = 1024
    #: Programs along each axis.
    grid: tuple[int, int, int] = (2**31 - 1,) * 3
    #: Programs that run at once on the largest device, which bounds a cooperative grid. None if unknown.
    resident: int | None = None


class RaceChecker(Protocol):
    """Is told what a program's threads do in global memory, and raises `RaceError`."""

    def record(self, kind: str, threads: Array, pointers: Array, width: int, data: Array | None) -> None:
        """`kind` is "read", "write", which has `data`, or "update" for an atomic."""

    def pass_barrier(self) -> None:
        """All the program's threads have passed one."""


@dataclass(frozen=True)
class Chip:
    """All that the simulator knows of a GPU."""

    warp_size: int
    #: Asked before the engine's own models of `llvm.*`, and before the functions that a module defines.
    models: Models
    #: Makes the model of a piece of inline assembly, or raises `UnsupportedError`.
    inline_assembly: Callable[[Call], Model] | None = None
    max_shared_bytes: int = 64 * 1024
    registers: int = 64 * 1024
    #: Shared memory has this many banks of four bytes, and global memory moves in sectors of this size.
    banks: int = 32
    sector_bytes: int = 32
    #: `arguments(metadata, grid, numbers)` does what the driver would to a launch's numbers. A kernel that
    #: prints or asserts through a buffer is given that buffer after them.
    arguments: Callable[[Any, Sequence[int], list[Any]], list[Any]] = lambda metadata, grid, numbers: numbers
    #: `limits(metadata)` is the largest launch of that kernel.
    limits: Callable[[Any], Limits] = lambda metadata: Limits()
    #: For units that access memory in the background. `Block.own` makes one of each for a program.
    shared_memory: Callable[[Block], SharedMemory] = SharedMemory
    race_checkers: Sequence[Callable[[Block], RaceChecker]] = ()
    #: The most blocks in a cluster, and LLVM's address space for the shared memory of them all.
    max_cluster_size: int = 1
    cluster_space: int | None = None
