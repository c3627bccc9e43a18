"""Shared memory that finds races by what orders accesses, so the order in which they ran here is irrelevant.

Each access has a time. `_ordered[a, b]` is the time up to which warp `b`'s accesses are ordered before
whatever warp `a` does next. It holds for two lanes of one warp too, which only a warp barrier orders.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from terrazzo.errors import Span
from terrazzo.simulator.faults import RaceError, UninitializedReadError
from terrazzo.simulator.memory import Windows, check_inside
from terrazzo.simulator.values import Array

_NEVER = 0
#: The time of a byte that was last written in bulk, which is followed elsewhere.
IN_BULK = -1
_IN_FLIGHT = np.iinfo(np.int32).max


class _Access(NamedTuple):
    time: int
    threads: Array
    offsets: Array
    width: int
    #: The line of LLVM that made it.
    site: str
    atomic: bool = False


@dataclass
class _Copy:
    """An asynchronous write, and for each of its threads the group that it belongs to."""

    threads: Array
    offsets: Array
    data: Array
    groups: Array
    site: str


class SharedMemory:
    def __init__(
        self,
        size: int,
        threads: int,
        warp_size: int,
        site: Callable[[], str],
        span: Callable[[str], Span | None],
    ) -> None:
        self._size, self._warp_size, self._site, self._span = size, warp_size, site, span
        self._data = Windows(np.zeros(size, np.uint8))
        self._written_at = Windows(np.zeros(size, np.int32))
        self._read_at = Windows(np.zeros(size, np.int32))
        self._writer = Windows(np.zeros(size, np.int16))
        self._warps = warps = -(-threads // warp_size)
        self._ordered = np.zeros((warps, self._clock_columns(warps)), np.int32)
        self._time = 0
        #: The time of the last barrier of the whole program, and the accesses since.
        self._settled = 0
        self._writes: dict[int, _Access] = {}
        self._reads: dict[tuple[bytes, bytes, int], _Access] = {}
        self._copies: list[_Copy] = []
        self._committed = np.zeros(threads, np.int64)

    def _clock_columns(self, warps: int) -> int:
        return warps

    def _check_bulk(self, threads: Array, offsets: Array, width: int, verb: str) -> None:
        """Check an access against those that are not made by threads."""

    def tick(self) -> int:
        """The time of an access to other memory, which the same barriers order."""
        self._time += 1
        return self._time

    def order_all(self) -> None:
        self._settled = self._ordered[:, : self._warps] = self._time
        self._writes.clear()
        self._reads.clear()

    def order_lanes(self, warps: Array) -> None:
        self._ordered[warps, warps] = self._time

    def release(self, warps: Array) -> Array:
        """What a warp learns by synchronising with these: all that they have done, and all that they know."""
        known = self._ordered[warps].max(axis=0)
        known[warps] = self._time
        return known

    def acquire(self, warps: Array, released: Array) -> None:
        self._ordered[warps] = np.maximum(self._ordered[warps], released)

    def read(self, threads: Array, offsets: Array, width: int) -> Array:
        access = self._begin(threads, offsets, width)
        self._check_written(access)
        self._read_at.fill(access.offsets, width, access.time)
        self._reads[threads.tobytes(), offsets.tobytes(), width] = access
        return self._data.gather(access.offsets, width)

    def read_for_update(self, threads: Array, offsets: Array, width: int) -> Array:
        access = self._begin(threads, offsets, width, atomic=True)
        self._check_written(access)
        return self._data.gather(access.offsets, width)

    def write(self, threads: Array, offsets: Array, data: Array, atomic: bool = False) -> None:
        access = self._begin(threads, offsets, data.shape[1], atomic)
        self._check_not_read(access)
        self._check_bulk(threads, access.offsets, access.width, "writes")
        self._land(access, data)

    def start_copy(self, threads: Array, offsets: Array, data: Array) -> None:
        """Begin a write that lands when its thread waits for its group. Till then no one may touch it."""
        access = self._begin(threads, offsets, data.shape[1])
        self._check_not_read(access)
        self._check_bulk(threads, access.offsets, access.width, "writes")
        times = self._written_at.gather(access.offsets, access.width)
        if times.max() > self._settled:
            self._check_overwrite(access, times, data)
        self._written_at.fill(access.offsets, access.width, _IN_FLIGHT)
        self._copies.append(_Copy(threads, access.offsets, data, self._committed[threads], access.site))

    def commit_copies(self, active: Array) -> None:
        """Close the current group of each active thread."""
        self._committed += active

    def wait_for_copies(self, active: Array, pending_groups: int) -> bool:
        """Land the active threads' committed groups but the newest `pending_groups`, and say if any were."""
        before = self._time
        for copy in self._copies:
            due = active[copy.threads] & (copy.groups < self._committed[copy.threads] - pending_groups)
            if due.any():
                self._time += 1
                access = _Access(
                    self._time, copy.threads[due], copy.offsets[due], copy.data.shape[1], copy.site
                )
                self._written_at.fill(access.offsets, access.width, _NEVER)
                self._land(access, copy.data[due])
                copy.threads, copy.offsets = copy.threads[~due], copy.offsets[~due]
                copy.data, copy.groups = copy.data[~due], copy.groups[~due]
        self._copies = [copy for copy in self._copies if len(copy.threads)]
        return self._time > before

    def land_copies(self, active: Array) -> None:
        """Land all that the active threads have begun to copy, committed or not."""
        self.wait_for_copies(active, -1)

    def _begin(self, threads: Array, offsets: Array, width: int, atomic: bool = False) -> _Access:
        check_inside("shared", threads, offsets, width, self._size)
        self._time += 1
        return _Access(self._time, threads, offsets.astype(np.intp), width, self._site(), atomic)

    def _land(self, access: _Access, data: Array) -> None:
        offsets, width = access.offsets, access.width
        times = self._written_at.gather(offsets, width)
        writers = np.repeat(access.threads.astype(np.int16), width).reshape(-1, width)
        if times.max() > self._settled and not access.atomic:
            # Writing again what another thread wrote is harmless, and leaves the bytes with their writer.
            repeated = self._check_overwrite(access, times, data)
            writers = np.where(repeated, self._writer.gather(offsets, width), writers)
            self._written_at.scatter(offsets, np.where(repeated, times, np.int32(access.time)))
        else:
            self._written_at.fill(offsets, width, access.time)
        self._data.scatter(offsets, data)
        self._writer.scatter(offsets, writers)
        self._writes[access.time] = access
        if (landed := self._data.gather(offsets, width)).tobytes() != data.tobytes():
            row, byte = np.argwhere(landed != data)[0]
            other = self._writer.array[offsets[row] + byte]
            raise RaceError(
                f"race in shared memory: threads {access.threads[row]} and {other} write different values to "
                f"byte {offsets[row] + byte} with one instruction"
            )

    def unordered(self, threads: Array, earlier_threads: Array, times: Array | int) -> Array:
        limits = self._ordered[threads // self._warp_size, earlier_threads // self._warp_size]
        return (times > limits) & (threads != earlier_threads)

    def _check_no_copy(self, threads: Array, offsets: Array, times: Array, verb: str) -> None:
        if times.max() == _IN_FLIGHT:
            row, byte = np.argwhere(times == _IN_FLIGHT)[0]
            at = offsets[row] + byte
            copy = next(c for c in self._copies if _covers(c.offsets, c.data.shape[1], at).any())
            raise RaceError(
                f"race in shared memory: thread {threads[row]} {verb} byte {at} before the wait for "
                f"the asynchronous copy to it{self._place(copy.site)}"
            )

    def _unordered_writes(self, access: _Access, times: Array, verb: str) -> Array:
        self._check_no_copy(access.threads, access.offsets, times, verb)
        writers = self._writer.gather(access.offsets, access.width)
        return self.unordered(access.threads[:, None], writers, times)

    def _check_overwrite(self, access: _Access, times: Array, data: Array) -> Array:
        unordered = self._unordered_writes(access, times, "writes")
        if (clashes := unordered & (self._data.gather(access.offsets, access.width) != data)).any():
            row, byte = np.argwhere(clashes)[0]
            at = access.offsets[row] + byte
            self._report(
                access.threads[row], "writes", at, self._writer.array[at], "wrote", self._last_write(at)
            )
        return unordered

    def _check_initialized(self, access: _Access, times: Array) -> None:
        if not times.all():
            row, byte = np.argwhere(times == _NEVER)[0]
            raise UninitializedReadError(
                f"thread {access.threads[row]} reads byte {access.offsets[row] + byte} of shared memory, "
                "which nothing has written"
            )

    def _check_written(self, access: _Access) -> None:
        times = self._written_at.gather(access.offsets, access.width)
        self._check_initialized(access, times)
        self._check_bulk(access.threads, access.offsets, access.width, "reads")
        if times.max() <= self._settled:
            return
        suspects = self._unordered_writes(access, times, "reads")
        if not suspects.any():
            return
        rows, columns = np.nonzero(suspects)
        readers, bytes, times = access.threads[rows], access.offsets[rows] + columns, times[rows, columns]
        # Several threads may have written the same value, and then it is enough to come after one of them.
        for write in reversed(self._writes.values()):
            if access.atomic and write.atomic:
                cleared = times == write.time
            else:
                ordered = ~self.unordered(readers[:, None], write.threads, write.time)
                covering = _covers(write.offsets, write.width, bytes[:, None])
                cleared = (ordered & covering).any(axis=1) & (times <= write.time)
            readers, bytes, times = readers[~cleared], bytes[~cleared], times[~cleared]
            if not len(readers):
                return
        self._report(
            readers[0], "reads", bytes[0], self._writer.array[bytes[0]], "wrote", self._last_write(bytes[0])
        )

    def _check_not_read(self, access: _Access) -> None:
        if not self._reads or self._read_at.gather(access.offsets, access.width).max() <= self._settled:
            return
        # Where several threads write one byte, the lowest and the highest stand for them all.
        for order in (slice(None), slice(None, None, -1)):
            owners = Windows(np.full(self._size, -1, np.int16))
            threads = access.threads[order].astype(np.int16)
            owners.scatter(access.offsets[order], np.repeat(threads, access.width).reshape(-1, access.width))
            for read in self._reads.values():
                writers = owners.gather(read.offsets, read.width)
                if writers.max() < 0:
                    continue
                clashes = (writers >= 0) & self.unordered(writers, read.threads[:, None], read.time)
                if clashes.any():
                    row, byte = np.argwhere(clashes)[0]
                    self._report(
                        writers[row, byte],
                        "writes",
                        read.offsets[row] + byte,
                        read.threads[row],
                        "read",
                        read,
                    )

    def _last_write(self, byte: int) -> _Access:
        return self._writes[int(self._written_at.array[byte])]

    def _report(self, thread: int, does: str, byte: int, other: int, did: str, earlier: _Access) -> NoReturn:
        whose = " of the same warp" if thread // self._warp_size == other // self._warp_size else ""
        raise RaceError(
            f"race in shared memory: thread {thread} {does} byte {byte}, which thread {other}{whose} "
            f"{did}{self._place(earlier.site)}, with no barrier in between"
        )

    def _place(self, site: str) -> str:
        return place_of(self._span(site))


def place_of(span: Span | None) -> str:
    """The kernel's own line, for a message."""
    while span and span.caller:
        span = span.caller
    return f" at {span.file}:{span.line}" if span else ""


def _covers(offsets: Array, width: int, byte: Array | int) -> Array:
    return (offsets <= byte) & (byte < offsets + width)
