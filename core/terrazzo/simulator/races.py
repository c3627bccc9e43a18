"""Races in global memory between the threads of one program, found by the barriers that order accesses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from terrazzo.simulator import addresses
from terrazzo.simulator.faults import RaceError
from terrazzo.simulator.values import Array

if TYPE_CHECKING:
    from terrazzo.simulator.block import Block

_PAGE_SHIFT = 10
#: What a message says of an access as it is made, and afterwards.
_VERBS = {"read": ("reads", "read"), "write": ("writes", "wrote"), "update": ("updates", "updated")}


class _Access(NamedTuple):
    kind: str
    time: int
    threads: Array
    starts: Array
    width: int
    #: The line of LLVM that made it.
    site: str
    data: Array | None


class GlobalRaces:
    """The accesses since the last barrier of the whole program. Shared memory's clocks order them too."""

    def __init__(self, block: Block) -> None:
        self._block, self._clock = block, block.shared
        #: By kind and page. An access replaces an earlier one by the same threads to the same bytes.
        self._accesses: dict[tuple[str, int], dict[Hashable, _Access]] = defaultdict(dict)

    def pass_barrier(self) -> None:
        self._accesses.clear()

    def record(self, kind: str, threads: Array, pointers: Array, width: int, data: Array | None) -> None:
        starts = addresses.untagged(pointers).view(np.int64)
        access = _Access(kind, self._clock.tick(), threads, starts, width, self._block.site, data)
        rivals = ["write", "update"] if kind == "read" else ["read", "write"]
        # An untagged pointer is to no argument but to a counter of the report buffer, where order is free.
        if kind == "write" or (kind == "update" and int(pointers[0]) != int(starts[0])):
            rivals.append("update")
        pages = set((starts >> _PAGE_SHIFT).tolist())
        near = (self._accesses.get((rival, page)) for rival in rivals for page in pages)
        for earlier in {x.time: x for each in near if each for x in each.values()}.values():
            self._check(earlier, access)
        key = threads.tobytes(), starts.tobytes(), width
        for page in pages:
            self._accesses[kind, page][key] = access

    def _check(self, earlier: _Access, later: _Access) -> None:
        distances = later.starts[:, None] - earlier.starts
        rows, columns = np.nonzero((distances > -later.width) & (distances < earlier.width))
        racing = self._clock.unordered(later.threads[rows], earlier.threads[columns], earlier.time)
        if not racing.any() or self._is_one_operation(earlier, later):
            return
        for row, column in zip(rows[racing].tolist(), columns[racing].tolist(), strict=True):
            if not _write_the_same(earlier, column, later, row):
                does, did = _VERBS[later.kind][0], _VERBS[earlier.kind][1]
                raise RaceError(
                    f"race in global memory: thread {later.threads[row]} {does} "
                    f"{max(later.starts[row], earlier.starts[column]):#x}, which thread "
                    f"{earlier.threads[column]} {did}{self._block.place_of(earlier.site)}, "
                    "with no barrier in between"
                )

    def _is_one_operation(self, earlier: _Access, later: _Access) -> bool:
        """The elements of one store or atomic take several instructions, and may take effect in any order."""
        is_next_trip = earlier.site is later.site and later.site not in self._block.swap_sites
        if earlier.kind != later.kind or is_next_trip:
            return False
        return self._block.span_of(earlier.site) == self._block.span_of(later.site)


def _write_the_same(one: _Access, row: int, other: _Access, other_row: int) -> bool:
    if one.data is None or other.data is None:
        return False
    shift = int(other.starts[other_row] - one.starts[row])
    ours, theirs = one.data[row, max(shift, 0) :], other.data[other_row, max(-shift, 0) :]
    return ours[: len(theirs)].tobytes() == theirs[: len(ours)].tobytes()
