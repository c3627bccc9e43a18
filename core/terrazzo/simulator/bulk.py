"""Shared memory that copy engines and matrix units also access, in the background and 16 bytes at a time.

Such a read lasts until its warps say that it has ended. Such a write is ordered before a warp only once the
warp has acquired its signal. Both see an ordinary write only through a fence. All of it is kept in the clocks
of `SharedMemory`, which have more columns for it, so barriers pass it on:

    [0, warps)              the time up to which that warp's accesses are ordered before this one's
    [warps, 2 * warps)      the time up to which that warp's writes come before this one's bulk accesses
    [2 * warps, 3 * warps)  the same, for its writes to global memory
    the rest                the time up to which the writes of that signal are known to have landed
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NoReturn

import numpy as np

from terrazzo.simulator.faults import RaceError, UnsupportedError
from terrazzo.simulator.shared import IN_BULK, SharedMemory
from terrazzo.simulator.values import Array

CHUNK_BYTES = 16
_MAX_SIGNALS = 256


class _Chunks:
    """The last bulk write of each chunk, and each warp's bulk reads of it."""

    def __init__(self, warps: int, count: int) -> None:
        self.written_at, self.signal = np.zeros((2, count), np.int32)
        self.reading, self.read_at = np.zeros((2, warps, count), np.int32)
        self.write_site, self.read_site = np.full((2, count), "", object)


class BulkSharedMemory(SharedMemory):
    _chunks: _Chunks | None = None

    def _clock_columns(self, warps: int) -> int:
        return 3 * warps + _MAX_SIGNALS

    @functools.cached_property
    def _signals(self) -> dict[Hashable, int]:
        return {}

    def _column(self, signal: Hashable) -> int:
        if signal not in self._signals and len(self._signals) == _MAX_SIGNALS:
            raise UnsupportedError(f"the simulator follows at most {_MAX_SIGNALS} barriers in shared memory")
        return self._signals.setdefault(signal, 3 * self._warps + len(self._signals))

    def _tables(self) -> _Chunks:
        if self._chunks is None:
            self._chunks = _Chunks(self._warps, -(-self._size // CHUNK_BYTES))
        return self._chunks

    @functools.cached_property
    def _data_read_at(self) -> Array:
        """For each lane of each warp, when it last read anything but a signal."""
        return np.zeros((self._warps, self._warp_size), np.int32)

    def read(self, threads: Array, offsets: Array, width: int) -> Array:
        data = super().read(threads, offsets, width)
        self._data_read_at.flat[threads] = self._time
        return data

    def read_signal(self, threads: Array, offsets: Array, width: int) -> Array:
        return super().read(threads, offsets, width)

    def release_by(self, threads: Array) -> Array:
        """`release` for some lanes. They speak for the others' reads only up to the warp's last barrier."""
        others = self._data_read_at.copy()
        others.flat[threads] = 0
        known = self.release(warps := np.unique(threads // self._warp_size))
        behind = warps[others[warps].max(axis=1) > self._ordered[warps, warps]]
        known[behind] = self._ordered[behind, behind]
        return known

    def order_all(self) -> None:
        super().order_all()
        if self._chunks:
            self._ordered[:, self._warps :] = self._ordered[:, self._warps :].max(axis=0)

    def fence(self, warps: Array, is_global: bool) -> None:
        """Let later bulk accesses see the writes of these warps, and those that are ordered before them."""
        self._tables()
        count, clocks = self._warps, self._ordered
        first = count * (1 + is_global)
        columns = slice(first, first + count)
        clocks[warps, columns] = np.maximum(clocks[warps, columns], clocks[warps, :count])
        clocks[warps, first + warps] = self._time

    def unfenced(self, threads: Array, writers: Array, time: int) -> Array:
        """Whether the bulk accesses of `threads` may miss what `writers` wrote to global memory then."""
        return time > self._ordered[threads // self._warp_size, 2 * self._warps + writers // self._warp_size]

    def has_landed(self, thread: int, signal: Hashable, time: int) -> bool:
        """Whether the thread knows that of the writes that had been started with this signal by then."""
        return bool(time <= self._ordered[thread // self._warp_size, self._column(signal)])

    def landed(self, signal: Hashable) -> Array:
        """What a warp acquires when it learns that all the writes with this signal have landed."""
        clock = np.zeros_like(self._ordered[0])
        clock[self._column(signal)] = self._time
        return clock

    def start_read(self, threads: Array, offsets: Array) -> Array:
        """The chunks at `offsets`. `threads` has one of each warp that reads them all until `end_read`."""
        tables, chunks, warps = self._tables(), offsets // CHUNK_BYTES, threads // self._warp_size
        access = self._begin(np.broadcast_to(threads[0], offsets.shape), offsets, CHUNK_BYTES)
        self._check_landed(threads[:, None], chunks, "reads")
        times = self._written_at.gather(access.offsets, CHUNK_BYTES)
        self._check_initialized(access, times)
        self._check_fenced(threads, access.offsets, times, "reads")
        tables.reading[warps[:, None], chunks] += 1
        tables.read_site[chunks] = access.site
        return self._data.gather(access.offsets, CHUNK_BYTES)

    def end_read(self, warps: Array, offsets: Array) -> None:
        tables, index = self._tables(), (warps[:, None], offsets // CHUNK_BYTES)
        self._time += 1
        tables.reading[index] -= 1
        tables.read_at[index] = self._time

    def start_write(self, thread: int, offsets: Array, data: Array, signal: Hashable) -> None:
        """Write chunks, which no warp may touch until it has acquired `landed(signal)`."""
        tables, chunks, threads = self._tables(), offsets // CHUNK_BYTES, np.full(len(offsets), thread)
        access = self._begin(threads, offsets, CHUNK_BYTES)
        self._check_not_read(access)
        self._check_bulk(access.threads, access.offsets, CHUNK_BYTES, "writes")
        times = self._written_at.gather(access.offsets, CHUNK_BYTES)
        self._check_fenced(threads[:1], access.offsets, times, "writes")
        self._check_reads_fenced(thread, access.offsets)
        self._data.scatter(access.offsets, data)
        self._written_at.fill(access.offsets, CHUNK_BYTES, IN_BULK)
        tables.written_at[chunks], tables.signal[chunks] = access.time, self._column(signal)
        tables.write_site[chunks] = access.site

    def check_idle(self) -> None:
        """When a program ends, its shared memory goes to another."""
        if not (tables := self._chunks):
            return
        unawaited = tables.written_at > self._ordered.max(axis=0)[tables.signal]
        for busy, sites, what in (
            (unawaited, tables.write_site, "copy to"),
            (tables.reading.any(axis=0), tables.read_site, "read of"),
        ):
            if busy.any():
                raise RaceError(
                    f"race in shared memory: the program ends before the wait for the asynchronous {what} "
                    f"byte {busy.argmax() * CHUNK_BYTES}{self._place(sites[busy.argmax()])}"
                )

    def _check_bulk(self, threads: Array, offsets: Array, width: int, verb: str) -> None:
        if not (tables := self._chunks):
            return
        for start in range(0, width, CHUNK_BYTES):
            chunks = (offsets + start) // CHUNK_BYTES
            self._check_landed(threads, chunks, verb)
            if verb == "reads":
                continue
            warps, readers = threads // self._warp_size, np.arange(self._warps)[:, None]
            unordered = (tables.read_at[:, chunks] > self._ordered[warps, readers]) & (warps != readers)
            for clashes, problem in (
                (tables.reading[:, chunks], "before warp {}'s wait for the asynchronous read of it{}"),
                (unordered, "with no barrier after warp {}'s wait for the asynchronous read of it{}"),
            ):
                if clashes.any():
                    reader, row = np.argwhere(clashes)[0]
                    problem = problem.format(reader, self._place(tables.read_site[chunks[row]]))
                    _report(threads[row], verb, chunks[row] * CHUNK_BYTES, problem)

    def _check_landed(self, threads: Array, chunks: Array, verb: str) -> None:
        tables = self._tables()
        early = tables.written_at[chunks] > self._ordered[threads // self._warp_size, tables.signal[chunks]]
        if early.any():
            thread, chunk = (np.broadcast_to(x, early.shape)[early][0] for x in (threads, chunks))
            problem = (
                f"before the wait for the asynchronous copy to it{self._place(tables.write_site[chunk])}"
            )
            _report(thread, verb, chunk * CHUNK_BYTES, problem)

    def _check_reads_fenced(self, thread: int, offsets: Array) -> None:
        """Who read a byte is not kept, so any fence after the read will do."""
        fenced = self._ordered[thread // self._warp_size, self._warps : 2 * self._warps].max()
        if (late := self._read_at.gather(offsets, CHUNK_BYTES) > fenced).any():
            row, byte = np.argwhere(late)[0]
            _report(
                thread, "writes", offsets[row] + byte, "asynchronously, with no proxy fence since its read"
            )

    def _check_fenced(self, threads: Array, offsets: Array, times: Array, verb: str) -> None:
        count, warps = self._warps, threads // self._warp_size
        fenced = self._ordered[warps, count : 2 * count]
        if times.max() <= fenced.min():
            return
        self._check_no_copy(np.broadcast_to(threads[0], offsets.shape), offsets, times, verb)
        writers = self._writer.gather(offsets, CHUNK_BYTES)
        if (unfenced := times > fenced.min(axis=0)[writers // self._warp_size]).any():
            row, byte = np.argwhere(unfenced)[0]
            writer, time = writers[row, byte], times[row, byte]
            thread = threads[fenced[:, writer // self._warp_size].argmin()]
            warp, other = thread // self._warp_size, writer // self._warp_size
            lacking = "proxy fence" if warp == other or time <= self._ordered[warp, other] else "barrier"
            place = self._place(self._writes[time].site) if time in self._writes else ""
            problem = f"asynchronously, which thread {writer} wrote{place}, with no {lacking} in between"
            _report(thread, verb, offsets[row] + byte, problem)


def _report(thread: int, verb: str, byte: int, problem: str) -> NoReturn:
    raise RaceError(f"race in shared memory: thread {thread} {verb} byte {byte} {problem}")
