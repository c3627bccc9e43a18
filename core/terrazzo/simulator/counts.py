"""Counting what simulated kernels ask of the memory system."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from terrazzo.simulator.models import Chip
from terrazzo.simulator.values import Array


@dataclass
class Counts:
    """Totals over launches. A request is one memory instruction of one warp."""

    global_requests: int = 0
    #: The distinct sectors of each global request.
    sectors: int = 0
    shared_requests: int = 0
    #: The extra passes that shared requests take because lanes want different words of one bank.
    bank_conflicts: int = 0
    #: One for each block and each time that it passes a barrier.
    barriers: int = 0

    def add_global(self, chip: Chip, threads: Array, addresses: Array, width: int) -> None:
        warps = threads // chip.warp_size
        self.global_requests += len(np.unique(warps))
        self.sectors += len(_distinct_units(warps, addresses, width, chip.sector_bytes))

    def add_shared(self, chip: Chip, threads: Array, offsets: Array, width: int) -> None:
        self.shared_requests += len(np.unique(threads // chip.warp_size))
        # One pass serves as many consecutive lanes as could fill every bank once.
        lanes = min(4 * chip.banks >> max((width - 1).bit_length(), 2), chip.warp_size)
        wanted = _distinct_units(threads // lanes, offsets, width, 4)
        passes, words = wanted >> _GROUP_SHIFT, wanted & (1 << _GROUP_SHIFT) - 1
        size = (int(passes[-1]) + 1) * chip.banks
        depths = np.bincount(passes * chip.banks + words % chip.banks, minlength=size)
        self.bank_conflicts += int(np.maximum(depths.reshape(-1, chip.banks).max(axis=1) - 1, 0).sum())


_GROUP_SHIFT = 48


def _distinct_units(groups: Array, addresses: Array, width: int, unit: int) -> Array:
    """Each group of threads with each unit of memory that it touches, packed into one number."""
    touched = addresses.astype(np.int64)[:, None] + [*range(0, width, unit), width - 1]
    return np.unique(
        groups.astype(np.int64)[:, None] << _GROUP_SHIFT | touched // unit & (1 << _GROUP_SHIFT) - 1
    )


active: contextvars.ContextVar[tuple[Counts, ...]] = contextvars.ContextVar("counts", default=())


@contextlib.contextmanager
def count() -> Iterator[Counts]:
    """Count the traffic of the kernels that this thread simulates inside the `with` block."""
    counts = Counts()
    token = active.set((*active.get(), counts))
    try:
        yield counts
    finally:
        active.reset(token)
