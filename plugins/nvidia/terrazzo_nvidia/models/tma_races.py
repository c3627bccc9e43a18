"""Races in global memory between a program's TMA copies and its threads, or its other TMA copies.

A TMA store is ordered before whatever follows the wait for it. A thread's write is ordered before a TMA copy
only by `fence.proxy.async` for global memory, and a thread's read by a barrier.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from terrazzo.simulator import Array, Block, RaceError, untagged

from terrazzo_nvidia.models.async_proxy import AsyncSharedMemory


@dataclass(eq=False)
class Access:
    #: Empty for a read. Otherwise "write", or the name of a reduction.
    update: str
    #: The line of LLVM that made it.
    site: str
    threads: Array
    pointers: Array
    width: int
    #: When it was made. For a TMA store, when it was waited for, and zero until then.
    time: int = 0

    @functools.cached_property
    def starts(self) -> Array:
        return untagged(self.pointers).view(np.int64)

    @functools.cached_property
    def _ascending(self) -> Array:
        return np.sort(self.starts)

    def threads_touching(self, other: Access) -> Array:
        ours, theirs = self._ascending, other._ascending
        if ours[-1] + self.width <= theirs[0] or theirs[-1] + other.width <= ours[0]:
            return self.threads[:0]
        below = np.searchsorted(theirs, self.starts + self.width) - 1
        return self.threads[(below >= 0) & (theirs[below] + other.width > self.starts)]


class TMARaces:
    """A `RaceChecker`."""

    def __init__(self, block: Block) -> None:
        self._block, self._clock = block, block.own(AsyncSharedMemory)
        self._reads: list[Access] = []
        self._writes: list[Access] = []
        self._stores: list[Access] = []
        #: Since the last barrier. Those of one line of the source are one store, whose rows may repeat.
        self._scatters: set[Access] = set()

    def pass_barrier(self) -> None:
        self._reads.clear()
        self._scatters.clear()
        self._stores = [store for store in self._stores if not store.time]

    def record(self, kind: str, threads: Array, pointers: Array, width: int, data: Array | None) -> None:
        update = "" if kind == "read" else "write"
        access = Access(update, self._block.site, threads, pointers, width, self._clock.tick())
        self._check_stores(access)
        (self._writes if access.update else self._reads).append(access)

    def record_copy(self, access: Access, is_scatter: bool = False) -> None:
        """A store is in flight until `complete`."""
        if is_scatter:
            self._scatters.add(access)
        self._check_stores(access)
        thread, clock = access.threads[:1], self._clock
        for earlier in self._writes:
            writers = earlier.threads_touching(access)
            if len(writers) and clock.unfenced(thread, writers, earlier.time).any():
                self._report(access, earlier, "proxy fence and barrier")
        for earlier in self._reads if access.update else ():
            if clock.unordered(thread, earlier.threads_touching(access), earlier.time).any():
                self._report(access, earlier, "barrier")
        if access.update:
            self._stores.append(access)

    def complete(self, store: Access) -> None:
        store.time = self._clock.tick()

    def _check_stores(self, access: Access) -> None:
        for store in self._stores:
            commutes = store.update == access.update != "write"
            if commutes or not len(threads := access.threads_touching(store)):
                continue
            if {store, access} <= self._scatters and self._block.span_of(store.site) == self._block.span_of(
                access.site
            ):
                continue
            if not store.time:
                self._report(access, store, "wait for that asynchronous store")
            if self._clock.unordered(threads, store.threads[:1], store.time).any():
                self._report(access, store, "barrier after the wait for that asynchronous store")

    def _report(self, later: Access, earlier: Access, lacking: str) -> None:
        does, did = "writes" if later.update else "reads", "written" if earlier.update else "read"
        raise RaceError(
            f"race in global memory: this {does} what was {did}{self._block.place_of(earlier.site)}, "
            f"with no {lacking} in between"
        )
