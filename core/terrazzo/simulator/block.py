"""One running program of a launch: all that models can see and do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from terrazzo.errors import Span
from terrazzo.simulator import addresses
from terrazzo.simulator.addresses import GENERIC, GLOBAL, LOCAL, SHARED
from terrazzo.simulator.cluster import Cluster
from terrazzo.simulator.counts import Counts
from terrazzo.simulator.faults import DivergenceError, MisalignedAccessError
from terrazzo.simulator.memory import GlobalMemory, LocalMemory
from terrazzo.simulator.models import Chip, RaceChecker
from terrazzo.simulator.races import GlobalRaces
from terrazzo.simulator.shared import SharedMemory
from terrazzo.simulator.values import Array, reinterpret

T = TypeVar("T")

#: A model that waits yields a test, and is resumed when that is true.
Waiting = Generator[Callable[[], bool], None, Any]


@dataclass
class Until:
    """A test to yield that can say, if it never holds, what its threads wait for."""

    test: Callable[[], bool]
    reason: Callable[[], str]

    def __call__(self) -> bool:
        return self.test()


@dataclass(frozen=True)
class Launch:
    """What the programs of one launch share."""

    chip: Chip
    #: The threads of a program, its blocks, and the shared memory of each block.
    threads: int
    blocks: int
    shared_bytes: int
    grid: tuple[int, int, int]
    memory: GlobalMemory
    counts: tuple[Counts, ...]
    span: Callable[[str], Span | None]
    attributes: Mapping[str, str]


@dataclass
class _Barrier:
    """One round of a barrier."""

    site: str
    arrived: Array
    released: Array = 0
    complete: bool = False


class Block:
    """The threads of one program. Every array here, and every operand, has a row for each thread.

    If the program is a `cluster` of several blocks, these are the threads of them all.
    """

    def __init__(self, launch: Launch, program_id: tuple[int, int, int]) -> None:
        self.program_id = program_id
        self.grid = launch.grid
        self.threads = launch.threads
        self.warp_size = launch.chip.warp_size
        self.shared_bytes = launch.shared_bytes
        self.thread = np.arange(self.threads, dtype=np.uint32)
        self.warp, self.lane = np.divmod(self.thread, np.uint32(self.warp_size))
        #: The threads that run the current instruction.
        self.active = np.ones(self.threads, bool)
        self.exited = np.zeros(self.threads, bool)
        #: The current instruction's text.
        self.site = ""
        #: For models to keep what they like.
        self.state: dict[Any, Any] = {}
        #: Counts the accesses with which a program may be waiting for another. Enough of them yield its turn.
        self.polls = 0
        #: The sites of compare-and-swaps, which one update may have to repeat.
        self.swap_sites: set[str] = set()
        #: The kernel's string attributes in LLVM.
        self.attributes = launch.attributes
        #: What models want done when the last thread has ended, the latest first.
        self.at_end: list[Callable[[], None]] = []
        #: The place in the kernel's source that an instruction's text was made from.
        self.span_of = launch.span
        self._launch = launch
        #: By the rank of their block, and their name.
        self._barriers: dict[tuple[int, int], _Barrier] = {}

    @functools.cached_property
    def cluster(self) -> Cluster:
        return Cluster(self, self._launch.blocks)

    @functools.cached_property
    def shared(self) -> SharedMemory:
        return self.own(self._launch.chip.shared_memory)

    @functools.cached_property
    def local(self) -> LocalMemory:
        return LocalMemory(self.threads)

    @functools.cached_property
    def _race_checkers(self) -> list[RaceChecker]:
        return [self.own(kind) for kind in (GlobalRaces, *self._launch.chip.race_checkers)]

    @property
    def global_memory(self) -> GlobalMemory:
        return self._launch.memory

    @property
    def span(self) -> Span | None:
        return self.span_of(self.site)

    def place_of(self, site: str) -> str:
        """For a message, as in " at kernel.py:7": the kernel's own line, not that of a function it calls."""
        span = self.span_of(site)
        while span and span.caller:
            span = span.caller
        return f" at {span.file}:{span.line}" if span else ""

    def own(self, kind: Callable[[Block], T]) -> T:
        """The program's one `kind(block)`, which is made when first asked for."""
        if kind not in self.state:
            self.state[kind] = kind(self)
        return self.state[kind]

    def uniform(self, number: Any, dtype: Any = np.uint32) -> Array:
        return np.full(self.threads, number, dtype)

    def by_warp(self, value: Array) -> Array:
        """The value with its first axis split into warp and lane."""
        return value.reshape(-1, self.warp_size, *value.shape[1:])

    def from_lane(self, value: Array, lanes: Array) -> Array:
        """For each thread, what the given lane of its warp holds."""
        return value[self.thread - self.lane + lanes % self.warp_size]

    def ballot(self, predicate: Array) -> Array:
        """For each thread, a 64-bit mask of the active lanes of its warp for which the predicate holds."""
        bits = (predicate & self.active).astype(np.uint64) << self.lane.astype(np.uint64)
        return np.repeat(self.by_warp(bits).sum(axis=1), self.warp_size)

    def require_whole_warps(self, what: str, mask: Array | None = None) -> Array:
        """Check that each warp is active as a whole or not at all, and return those that are."""
        lanes = self.by_warp(self.active if mask is None else mask).sum(axis=1)
        if (partial := lanes % self.warp_size).any():
            warp = partial.argmax()
            raise DivergenceError(
                f"only {lanes[warp]} of the {self.warp_size} lanes of warp {warp} reach {what}"
            )
        return np.flatnonzero(lanes)

    def load(
        self,
        space: int,
        pointers: Array,
        width: int,
        mask: Array | None = None,
        align: int = 0,
        polling: bool = False,
    ) -> Array:
        """`width` bytes for each active thread in `mask`, and zeros for the rest, as rows of uint8.

        Addresses must be multiples of `align`, which defaults to the width. A `polling` load is volatile
        or atomic: it may be waiting for another thread, so in global memory it is no race.
        """
        self.polls += polling
        result = None
        for memory, threads, where in self._route(space, pointers, width, mask, align):
            data = memory.read(threads, where, width)
            if memory is self.global_memory and not polling:
                self._record("read", threads, where, width)
            if len(threads) == self.threads:
                return data
            result = np.zeros((self.threads, width), np.uint8) if result is None else result
            result[threads] = data
        return np.zeros((self.threads, width), np.uint8) if result is None else result

    def store(
        self, space: int, pointers: Array, value: Array, mask: Array | None = None, align: int = 0
    ) -> None:
        """Write the bytes of each thread's scalar or row."""
        data = reinterpret(value, np.uint8)
        for memory, threads, where in self._route(space, pointers, data.shape[1], mask, align):
            rows = data if len(threads) == self.threads else data[threads]
            memory.write(threads, where, rows)
            if memory is self.global_memory:
                self._record("write", threads, where, rows.shape[1], rows)

    def atomic(
        self,
        space: int,
        pointers: Array,
        update: Callable[..., Array],
        *operands: Array,
        mask: Array | None = None,
    ) -> Array:
        """Thread by thread, replace `old` by `update(old, *operands)`. Returns `old`, of their type."""
        self.polls += 1
        if len(operands) == 2:
            self.swap_sites.add(self.site)
        result = np.zeros_like(operands[0])
        width = result[:1].nbytes
        for memory, threads, where in self._route(space, pointers, width, mask, 0):
            _, first, cell = np.unique(addresses.untagged(where), return_index=True, return_inverse=True)
            cells = memory.read_for_update(threads, where, width)[first].view(result.dtype)
            cells = cells.reshape(-1, *result.shape[1:])
            for turn in _turns(cell):
                takers, taken = threads[turn], cell[turn]
                result[takers] = old = cells[taken]
                cells[taken] = update(old, *[operand[takers] for operand in operands])
            memory.write(threads[first], where[first], reinterpret(cells, np.uint8), atomic=True)
            if memory is self.global_memory:
                self._record("update", threads, where, width)
        return result

    def _record(self, kind: str, threads: Array, pointers: Array, width: int, data: Array = None) -> None:
        for checker in self._race_checkers:
            checker.record(kind, threads, pointers, width, data)

    def copy_async(self, offsets: Array, value: Array, mask: Array | None = None) -> None:
        """Begin a write to shared memory. See `shared.commit_copies` and `shared.wait_for_copies`."""
        data = reinterpret(value, np.uint8)
        for memory, threads, where in self._route(SHARED, offsets, data.shape[1], mask, 0):
            memory.start_copy(threads, where, data[threads])

    def end(self) -> None:
        self.site = ""
        for action in reversed(self.at_end):
            action()

    def count_global(self, threads: Array, pointers: Array, width: int) -> None:
        """Add an access to the counts. A model calls this if it goes to `global_memory` itself."""
        for counts in self._launch.counts:
            counts.add_global(self._launch.chip, threads, addresses.untagged(pointers), width)

    def peek(self, thread: int, pointer: int, width: int) -> bytes:
        """What one thread sees at a generic pointer, as a call such as `printf` reads it."""
        pointers = self.uniform(pointer, np.uint64)
        ((memory, threads, where),) = self._split(GENERIC, self.thread[[thread]], pointers[:1], width)
        return memory.read(threads, where, width).tobytes()

    def string(self, thread: int, pointer: int) -> str:
        """The text up to a zero byte at a generic pointer."""
        known = self.state.setdefault(Block.string, {})
        if pointer not in known:
            bytes = (self.peek(thread, at, 1) for at in range(pointer, 1 << 64))
            known[pointer] = b"".join(iter(bytes.__next__, b"\0")).decode(errors="replace")
        return known[pointer]

    def _route(
        self, space: int, pointers: Array, width: int, mask: Array | None, align: int
    ) -> Iterator[tuple[Any, Array, Array]]:
        threads = (self.active if mask is None else self.active & mask).nonzero()[0]
        if not len(threads):
            return
        if len(threads) < self.threads:
            pointers = pointers[threads]
        align = align or width & -width
        if int(np.bitwise_or.reduce(pointers)) & align - 1:
            culprit = np.argmax(pointers % align != 0)
            address = addresses.untagged(pointers)[culprit]
            raise MisalignedAccessError(
                f"thread {threads[culprit]} accesses {width} bytes at {address:#x}, "
                f"which is not a multiple of {align}"
            )
        for memory, chosen, where in self._split(space, threads, pointers, width):
            if memory is self.global_memory:
                self.count_global(chosen, where, width)
            elif isinstance(memory, SharedMemory):
                for counts in self._launch.counts:
                    counts.add_shared(self._launch.chip, chosen, where, width)
            yield memory, chosen, where

    def _split(
        self, space: int, threads: Array, pointers: Array, width: int
    ) -> list[tuple[Any, Array, Array]]:
        if space in (SHARED, self._launch.chip.cluster_space):
            return [(self.shared, threads, self.cluster.locate(threads, pointers, width))]
        if space == LOCAL:
            return [(self.local, threads, pointers)]
        if space != GENERIC:
            return [(self._launch.memory, threads, pointers.astype(np.uint64, copy=False))]
        shared, local = addresses.in_window(pointers, SHARED), addresses.in_window(pointers, LOCAL)
        parts = []
        for space, chosen in ((SHARED, shared), (LOCAL, local), (GLOBAL, ~(shared | local))):
            if chosen.any():
                inside = addresses.convert_pointers(pointers[chosen], GENERIC, space)
                parts += self._split(space, threads[chosen], inside, width)
        return parts

    def sync_warps(self) -> None:
        """Order the accesses of the lanes within each active warp."""
        self.shared.order_lanes(self.require_whole_warps("a warp barrier"))

    def barrier(
        self, name: int = 0, count: int | None = None, aligned: bool = True, wait: bool = True
    ) -> Waiting:
        """Arrive at a barrier for `count` threads or a block, and wait: `yield from block.barrier()`.

        All the threads must reach an `aligned` barrier of the whole block by the same instruction.
        """
        active, cluster = self.active, self.cluster
        key, needed = (int(cluster.rank[active.argmax()]), name), count or cluster.block_threads
        if key not in self._barriers and np.count_nonzero(active) == self.threads == needed:
            self._pass_barrier(by_all=True)
            return
        warps = self.require_whole_warps("a barrier")
        round = self._barriers.setdefault(key, _Barrier(self.site, np.zeros_like(active)))
        if aligned and count is None and round.site is not self.site:
            raise DivergenceError(f"warp {warps[0]} reaches a barrier while others wait at a different one")
        if (again := round.arrived & active).any():
            raise DivergenceError(
                f"thread {again.argmax()} arrives twice at barrier {name} before the others"
            )
        round.arrived = round.arrived | active
        round.released = np.maximum(round.released, self.shared.release(warps))
        if np.count_nonzero(round.arrived) >= needed:
            round.complete = True
            del self._barriers[key]
            self._pass_barrier(by_all=count is None and cluster.size == 1)
        if wait:
            yield lambda: round.complete
            self.shared.acquire(warps, round.released)

    def _pass_barrier(self, by_all: bool) -> None:
        if by_all:
            self.settle()
        for counts in self._launch.counts:
            counts.barriers += 1

    def settle(self) -> None:
        """Order all the program's accesses so far before all its later ones, and forget them."""
        self.shared.order_all()
        for checker in self._race_checkers:
            checker.pass_barrier()


def _turns(cells: Array) -> list[Array]:
    """Split the positions into turns, in each of which no cell comes twice."""
    order = np.argsort(cells, kind="stable")
    ranks = np.arange(len(cells)) - np.searchsorted(cells[order], cells[order])
    return [order[ranks == rank] for rank in range(ranks.max() + 1)]
