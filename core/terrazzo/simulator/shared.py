"""Shared memory that finds races by what orders accesses, so the order in which they ran here is irrelevant.

Each access has a time. `ordered[a, b]` is the time up to which warp `b`'s accesses are ordered before
whatever warp `a` does next. `ordered[a, a]` is for two lanes of one warp, which only a warp barrier orders.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from terrazzo.simulator.cluster import STARTED
from terrazzo.simulator.faults import RaceError, UninitializedReadError
from terrazzo.simulator.memory import Windows, check_inside
from terrazzo.simulator.values import Array

if TYPE_CHECKING:
    from terrazzo.simulator.block import Block

#: Two special values of `written_at`: for a byte that nothing has written, and one that a copy is writing.
_NEVER = 0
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
    """A chip with units that access shared memory in the background subclasses this: see `Chip`."""

    def __init__(self, block: Block, extra_clocks: int = 0) -> None:
        """`ordered` gets `extra_clocks` more columns. Barriers pass them on as they do the warps' own."""
        self.block, self.size, self.warp_size = block, block.cluster.shared_bytes, block.warp_size
        #: For each byte: its value, the times of its last write and read, and the thread that wrote it.
        self.data = Windows(np.zeros(self.size, np.uint8))
        self.written_at = Windows(np.zeros(self.size, np.int32))
        self.read_at = Windows(np.zeros(self.size, np.int32))
        self.writer = Windows(np.zeros(self.size, np.int16))
        self.warps = -(-block.threads // self.warp_size)
        self.ordered = np.zeros((self.warps, self.warps + extra_clocks), np.int32)
        self.time = STARTED
        #: The time of the last barrier of the whole program, and the accesses since.
        self._settled = 0
        self.writes: dict[int, _Access] = {}
        self._reads: dict[tuple[bytes, bytes, int], _Access] = {}
        self._copies: list[_Copy] = []
        self._committed = np.zeros(block.threads, np.int64)

    def check_background(self, threads: Array, offsets: Array, width: int, verb: str) -> None:
        """For a subclass to check that threads may make this access. `verb` is "reads" or "writes"."""

    def tick(self) -> int:
        """The time of an access to other memory, which the same barriers order."""
        self.time += 1
        return self.time

    def order_all(self) -> None:
        self._settled = self.ordered[:, : self.warps] = self.time
        self.writes.clear()
        self._reads.clear()

    def is_all_ordered(self) -> bool:
        return bool(self.ordered[:, : self.warps].min() >= self.time)

    def order_lanes(self, warps: Array) -> None:
        self.ordered[warps, warps] = self.time

    def release(self, warps: Array) -> Array:
        """The clock that synchronising with `warps` gives: all their accesses, and all ordered before."""
        known = self.ordered[warps].max(axis=0)
        known[warps] = self.time
        return known

    def acquire(self, warps: Array, released: Array) -> None:
        self.ordered[warps] = np.maximum(self.ordered[warps], released)

    def read(self, threads: Array, offsets: Array, width: int) -> Array:
        access = self.begin(threads, offsets, width)
        self._check_written(access)
        self.read_at.fill(access.offsets, width, access.time)
        self._reads[threads.tobytes(), offsets.tobytes(), width] = access
        return self.data.gather(access.offsets, width)

    def read_for_update(self, threads: Array, offsets: Array, width: int) -> Array:
        access = self.begin(threads, offsets, width, atomic=True)
        self._check_written(access)
        return self.data.gather(access.offsets, width)

    def write(self, threads: Array, offsets: Array, data: Array, atomic: bool = False) -> None:
        access = self.begin(threads, offsets, data.shape[1], atomic)
        self.check_not_read(access)
        self.check_background(threads, access.offsets, access.width, "writes")
        self._land(access, data)

    def start_copy(self, threads: Array, offsets: Array, data: Array) -> None:
        """Begin a write that lands when its thread waits for its group. Till then no one may touch it."""
        access = self.begin(threads, offsets, data.shape[1])
        self.check_not_read(access)
        self.check_background(threads, access.offsets, access.width, "writes")
        times = self.written_at.gather(access.offsets, access.width)
        if times.max() > self._settled:
            self._check_overwrite(access, times, data)
        self.written_at.fill(access.offsets, access.width, _IN_FLIGHT)
        self._copies.append(_Copy(threads, access.offsets, data, self._committed[threads], access.site))

    def commit_copies(self, active: Array) -> None:
        """Close the current group of each active thread."""
        self._committed += active

    def wait_for_copies(self, active: Array, pending_groups: int) -> bool:
        """Land the active threads' committed groups but the newest `pending_groups`, and say if any were."""
        before = self.time
        for copy in self._copies:
            due = active[copy.threads] & (copy.groups < self._committed[copy.threads] - pending_groups)
            if due.any():
                self.time += 1
                access = _Access(
                    self.time, copy.threads[due], copy.offsets[due], copy.data.shape[1], copy.site
                )
                self.written_at.fill(access.offsets, access.width, _NEVER)
                self._land(access, copy.data[due])
                copy.threads, copy.offsets = copy.threads[~due], copy.offsets[~due]
                copy.data, copy.groups = copy.data[~due], copy.groups[~due]
        self._copies = [copy for copy in self._copies if len(copy.threads)]
        return self.time > before

    def begin(self, threads: Array, offsets: Array, width: int, atomic: bool = False) -> _Access:
        check_inside("shared", threads, offsets, width, self.size)
        self.time += 1
        return _Access(self.time, threads, offsets.astype(np.intp), width, self.block.site, atomic)

    def _land(self, access: _Access, data: Array) -> None:
        offsets, width = access.offsets, access.width
        times = self.written_at.gather(offsets, width)
        writers = np.repeat(access.threads.astype(np.int16), width).reshape(-1, width)
        if times.max() > self._settled and not access.atomic:
            # Writing again what another thread wrote is harmless, and leaves the bytes with their writer.
            repeated = self._check_overwrite(access, times, data)
            writers = np.where(repeated, self.writer.gather(offsets, width), writers)
            self.written_at.scatter(offsets, np.where(repeated, times, np.int32(access.time)))
        else:
            self.written_at.fill(offsets, width, access.time)
        self.data.scatter(offsets, data)
        self.writer.scatter(offsets, writers)
        self.writes[access.time] = access
        if (landed := self.data.gather(offsets, width)).tobytes() != data.tobytes():
            row, byte = np.argwhere(landed != data)[0]
            other = self.writer.array[offsets[row] + byte]
            raise RaceError(
                f"race in shared memory: threads {access.threads[row]} and {other} write different values to "
                f"byte {offsets[row] + byte} with one instruction"
            )

    def unordered(self, threads: Array, earlier_threads: Array, times: Array | int) -> Array:
        limits = self.ordered[threads // self.warp_size, earlier_threads // self.warp_size]
        return (times > limits) & (threads != earlier_threads)

    def may_be_reading(self, writers: Array, readers: Array, times: Array | int) -> Array:
        """`unordered`, for a write after a read. A chip may have a cheaper way to order those."""
        return self.unordered(writers, readers, times)

    def check_no_copy(self, threads: Array, offsets: Array, times: Array, verb: str) -> None:
        if times.max() == _IN_FLIGHT:
            row, byte = np.argwhere(times == _IN_FLIGHT)[0]
            at = offsets[row] + byte
            copy = next(c for c in self._copies if _covers(c.offsets, c.data.shape[1], at).any())
            raise RaceError(
                f"race in shared memory: thread {threads[row]} {verb} byte {at} before the wait for "
                f"the asynchronous copy to it{self.block.place_of(copy.site)}"
            )

    def _unordered_writes(self, access: _Access, times: Array, verb: str) -> Array:
        self.check_no_copy(access.threads, access.offsets, times, verb)
        writers = self.writer.gather(access.offsets, access.width)
        return self.unordered(access.threads[:, None], writers, times)

    def _check_overwrite(self, access: _Access, times: Array, data: Array) -> Array:
        unordered = self._unordered_writes(access, times, "writes")
        if (clashes := unordered & (self.data.gather(access.offsets, access.width) != data)).any():
            row, byte = np.argwhere(clashes)[0]
            at = access.offsets[row] + byte
            self._report(
                access.threads[row], "writes", at, self.writer.array[at], "wrote", self._last_write(at)
            )
        return unordered

    def check_initialized(self, access: _Access, times: Array) -> None:
        if not times.all():
            row, byte = np.argwhere(times == _NEVER)[0]
            raise UninitializedReadError(
                f"thread {access.threads[row]} reads byte {access.offsets[row] + byte} of shared memory, "
                "which nothing has written"
            )

    def _check_written(self, access: _Access) -> None:
        times = self.written_at.gather(access.offsets, access.width)
        self.check_initialized(access, times)
        self.check_background(access.threads, access.offsets, access.width, "reads")
        if times.max() <= self._settled:
            return
        suspects = self._unordered_writes(access, times, "reads")
        if not suspects.any():
            return
        rows, columns = np.nonzero(suspects)
        readers, bytes, times = access.threads[rows], access.offsets[rows] + columns, times[rows, columns]
        # Several threads may have written the same value, and then it is enough to come after one of them.
        for write in reversed(self.writes.values()):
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
            readers[0], "reads", bytes[0], self.writer.array[bytes[0]], "wrote", self._last_write(bytes[0])
        )

    def check_not_read(self, access: _Access) -> None:
        if not self._reads or self.read_at.gather(access.offsets, access.width).max() <= self._settled:
            return
        # Where several threads write one byte, the lowest and the highest stand for them all.
        for order in (slice(None), slice(None, None, -1)):
            owners = Windows(np.full(self.size, -1, np.int16))
            threads = access.threads[order].astype(np.int16)
            owners.scatter(access.offsets[order], np.repeat(threads, access.width).reshape(-1, access.width))
            for read in self._reads.values():
                writers = owners.gather(read.offsets, read.width)
                if writers.max() < 0:
                    continue
                clashes = (writers >= 0) & self.may_be_reading(writers, read.threads[:, None], read.time)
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
        return self.writes[int(self.written_at.array[byte])]

    def _report(self, thread: int, does: str, byte: int, other: int, did: str, earlier: _Access) -> NoReturn:
        whose = " of the same warp" if thread // self.warp_size == other // self.warp_size else ""
        raise RaceError(
            f"race in shared memory: thread {thread} {does} byte {byte}, which thread {other}{whose} "
            f"{did}{self.block.place_of(earlier.site)}, with no barrier in between"
        )


def _covers(offsets: Array, width: int, byte: Array | int) -> Array:
    return (offsets <= byte) & (byte < offsets + width)
