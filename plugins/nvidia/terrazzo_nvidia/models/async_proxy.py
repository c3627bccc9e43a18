"""Shared memory as TMA and the tensor cores access it: through the async proxy, in chunks of 16 bytes.

An async read lasts until its warps have waited for it. An async write is ordered before a warp only once that
warp has acquired the write's mbarrier. Both see an ordinary write only through `fence.proxy.async`. All this
is kept in more columns of a warp's row of `SharedMemory.ordered`, so that barriers pass it on:

    [0, warps)              the time up to which that warp's accesses are ordered before this one's
    [warps, 2 * warps)      the time up to which that warp's writes come before this one's async accesses
    [2 * warps, 3 * warps)  the same, for that warp's writes to global memory
    [3 * warps, 4 * warps)  the time up to which that warp's reads are over, as a relaxed arrival shows
    the rest                the time up to which the writes on that mbarrier are known to have landed,
                            or the work in that thread's queue of `tcgen05` products to have ended
"""

from __future__ import annotations

from typing import NoReturn

import numpy as np
from terrazzo.simulator import Array, Block, RaceError, SharedMemory, UnsupportedError

CHUNK_BYTES = 16
_MAX_MBARRIERS = 256
#: The `written_at` of a byte whose last write was async. `_Chunks` has the real time.
_ASYNC = -1


class _Chunks:
    """The last async write of each chunk, and each warp's async reads of it."""

    def __init__(self, warps: int, count: int) -> None:
        self.written_at, self.column = np.zeros((2, count), np.int32)
        self.reading, self.read_at = np.zeros((2, warps, count), np.int32)
        #: The last read by a `tcgen05` product, and the column of its queue.
        self.queued_at, self.queue = np.zeros((2, count), np.int32)
        self.write_site, self.read_site = np.full((2, count), "", object)


class AsyncSharedMemory(SharedMemory):
    """An mbarrier goes by its offset."""

    def __init__(self, block: Block) -> None:
        self._most_mbarriers = _MAX_MBARRIERS * block.cluster.size
        super().__init__(block, extra_clocks=3 * block.threads // block.warp_size + self._most_mbarriers)
        self._chunks: _Chunks | None = None  # until the first async access, as most kernels make none
        self._columns: dict[int, int] = {}
        #: For each lane of each warp, when it last read anything but an mbarrier.
        self._data_read_at = np.zeros((self.warps, self.warp_size), np.int32)
        block.at_end.append(self._check_idle)

    def _column(self, mbarrier: int) -> int:
        if mbarrier not in self._columns and len(self._columns) == self._most_mbarriers:
            raise UnsupportedError(f"the simulator follows at most {_MAX_MBARRIERS} mbarriers a block")
        return self._columns.setdefault(mbarrier, 4 * self.warps + len(self._columns))

    def queue_of(self, thread: int) -> int:
        """The column for the `tcgen05` work that this thread starts."""
        return self._column(~thread)

    def drained(self, thread: int) -> Array:
        """What a warp acquires when it learns that the thread's work so far has ended."""
        clock = self.landed(~thread)
        awaited = slice(4 * self.warps, None)
        clock[awaited] = np.maximum(clock[awaited], self.ordered[thread // self.warp_size, awaited])
        return clock

    def _tables(self) -> _Chunks:
        if self._chunks is None:
            self._chunks = _Chunks(self.warps, -(-self.size // CHUNK_BYTES))
        return self._chunks

    def read(self, threads: Array, offsets: Array, width: int) -> Array:
        data = super().read(threads, offsets, width)
        self._data_read_at.flat[threads] = self.time
        return data

    def read_mbarrier(self, threads: Array, offsets: Array, width: int) -> Array:
        return super().read(threads, offsets, width)

    def release_by(self, threads: Array) -> Array:
        """`release` by some lanes, which covers the other lanes' reads only up to the warp's last barrier."""
        others = self._data_read_at.copy()
        others.flat[threads] = 0
        known = self.release(warps := np.unique(threads // self.warp_size))
        behind = warps[others[warps].max(axis=1) > self.ordered[warps, warps]]
        known[behind] = self.ordered[behind, behind]
        return known

    def release_reads(self, warps: Array) -> Array:
        """`release`, but only of what is over in shared memory: reads, proxy fences and landed copies."""
        clock, count = self.release(warps), self.warps
        clock[3 * count : 4 * count] = np.maximum(clock[3 * count : 4 * count], clock[:count])
        clock[:count] = clock[2 * count : 3 * count] = 0
        return clock

    def _reads_known(self, warps: Array, readers: Array) -> Array:
        return np.maximum(self.ordered[warps, readers], self.ordered[warps, 3 * self.warps + readers])

    def may_be_reading(self, writers: Array, readers: Array, times: Array | int) -> Array:
        known = self._reads_known(writers // self.warp_size, readers // self.warp_size)
        return (times > known) & (writers != readers)

    def order_all(self) -> None:
        super().order_all()
        if self._chunks:
            self.ordered[:, self.warps :] = self.ordered[:, self.warps :].max(axis=0)

    def fence(self, warps: Array, is_global: bool) -> None:
        """`fence.proxy.async`: later async accesses see these warps' writes, and those ordered before."""
        self._tables()
        count, clocks = self.warps, self.ordered
        first = count * (1 + is_global)
        columns = slice(first, first + count)
        clocks[warps, columns] = np.maximum(clocks[warps, columns], clocks[warps, :count])
        clocks[warps, first + warps] = self.time

    def unfenced(self, threads: Array, writers: Array, time: int) -> Array:
        """Whether the async accesses of `threads` may miss what `writers` wrote to global memory then."""
        return time > self.ordered[threads // self.warp_size, 2 * self.warps + writers // self.warp_size]

    def has_landed(self, thread: int, mbarrier: int, time: int) -> bool:
        """Whether the thread knows that the writes started on this mbarrier up to `time` have landed."""
        return bool(time <= self.ordered[thread // self.warp_size, self._column(mbarrier)])

    def landed(self, mbarrier: int) -> Array:
        """What a warp acquires when it learns that all the writes on this mbarrier have landed."""
        clock = np.zeros_like(self.ordered[0])
        clock[self._column(mbarrier)] = self.time
        return clock

    def _in_block(self, warp: int, offsets: Array, rank: int | None = None) -> Array:
        """A matrix descriptor has no room for the rank in an address, and a bulk store no use for it."""
        cluster, threads = self.block.cluster, np.broadcast_to(warp * self.warp_size, offsets.shape)
        if cluster.size == 1 or not len(offsets):
            return offsets
        ranks = cluster.rank[threads] if rank is None else np.array(rank)
        return cluster.locate(threads, cluster.in_block(offsets, ranks), CHUNK_BYTES)

    def start_read(self, threads: Array, offsets: Array) -> Array:
        """The chunks at `offsets`. `threads` has one of each warp that reads them all until `end_read`."""
        chunks, data = self._read_chunks(threads, offsets, CHUNK_BYTES)
        self._tables().reading[threads[:, None] // self.warp_size, chunks] += 1
        return data

    def read_in_queue(self, thread: int, offsets: Array, width: int, rank: int) -> Array:
        """The first bytes of a block's chunks, which no warp may write before it acquires `drained`."""
        tables, (chunks, data) = self._tables(), self._read_chunks(np.array([thread]), offsets, width, rank)
        tables.queued_at[chunks], tables.queue[chunks] = self.time, self.queue_of(thread)
        return data

    def _read_chunks(
        self, threads: Array, offsets: Array, width: int, rank: int | None = None
    ) -> tuple[Array, Array]:
        offsets = self._in_block(threads[0] // self.warp_size, offsets, rank)
        tables, chunks = self._tables(), offsets // CHUNK_BYTES
        access = self.begin(np.broadcast_to(threads[0], offsets.shape), offsets, width)
        self._check_landed(threads[:, None], chunks, "reads")
        times = self.written_at.gather(access.offsets, width)
        self.check_initialized(access, times)
        self._check_fenced(threads, access.offsets, times, "reads")
        tables.read_site[chunks] = access.site
        return chunks, self.data.gather(access.offsets, width)

    def end_read(self, warps: Array, offsets: Array) -> None:
        tables, index = self._tables(), (warps[:, None], self._in_block(warps[0], offsets) // CHUNK_BYTES)
        self.time += 1
        tables.reading[index] -= 1
        tables.read_at[index] = self.time

    def start_write(self, thread: int, offsets: Array, data: Array, mbarrier: int) -> None:
        """Write chunks, which no warp may touch until it has acquired `landed(mbarrier)`."""
        tables, chunks, threads = self._tables(), offsets // CHUNK_BYTES, np.full(len(offsets), thread)
        access = self.begin(threads, offsets, CHUNK_BYTES)
        self.check_not_read(access)
        self.check_background(access.threads, access.offsets, CHUNK_BYTES, "writes")
        times = self.written_at.gather(access.offsets, CHUNK_BYTES)
        self._check_fenced(threads[:1], access.offsets, times, "writes")
        self._check_reads_fenced(thread, access.offsets)
        self.data.scatter(access.offsets, data)
        self.written_at.fill(access.offsets, CHUNK_BYTES, _ASYNC)
        tables.written_at[chunks], tables.column[chunks] = access.time, self._column(mbarrier)
        tables.write_site[chunks] = access.site

    def _check_idle(self) -> None:
        """When a block ends, its shared memory goes to another."""
        if not (tables := self._chunks):
            return
        cluster, unawaited = self.block.cluster, np.zeros(len(tables.column), bool)
        for rank in range(cluster.size):
            own, known = cluster.bytes_of(rank), self.ordered[cluster.warps_of(rank)].max(axis=0)
            chunks = slice(own.start // CHUNK_BYTES, own.stop // CHUNK_BYTES)
            unawaited[chunks] = tables.written_at[chunks] > known[tables.column[chunks]]
        for busy, sites, what in (
            (unawaited, tables.write_site, "copy to"),
            (tables.reading.any(axis=0), tables.read_site, "read of"),
        ):
            if busy.any():
                raise RaceError(
                    f"race in shared memory: the program ends before the wait for the asynchronous {what} "
                    f"byte {busy.argmax() * CHUNK_BYTES}{self.block.place_of(sites[busy.argmax()])}"
                )

    def check_background(self, threads: Array, offsets: Array, width: int, verb: str) -> None:
        if not (tables := self._chunks):
            return
        for start in range(0, width, CHUNK_BYTES):
            chunks = (offsets + start) // CHUNK_BYTES
            self._check_landed(threads, chunks, verb)
            if verb == "reads":
                continue
            warps, readers = threads // self.warp_size, np.arange(self.warps)[:, None]
            unordered = (tables.read_at[:, chunks] > self._reads_known(warps, readers)) & (warps != readers)
            is_queued = tables.queued_at[chunks] > self.ordered[warps, tables.queue[chunks]]
            for clashes, problem in (
                (is_queued[None], "before the commit and the wait for the product that reads it{1}"),
                (tables.reading[:, chunks], "before warp {}'s wait for the asynchronous read of it{}"),
                (unordered, "with no barrier after warp {}'s wait for the asynchronous read of it{}"),
            ):
                if clashes.any():
                    reader, row = np.argwhere(clashes)[0]
                    problem = problem.format(reader, self.block.place_of(tables.read_site[chunks[row]]))
                    _report(threads[row], verb, chunks[row] * CHUNK_BYTES, problem)

    def _check_landed(self, threads: Array, chunks: Array, verb: str) -> None:
        tables = self._tables()
        early = tables.written_at[chunks] > self.ordered[threads // self.warp_size, tables.column[chunks]]
        if early.any():
            thread, chunk = (np.broadcast_to(x, early.shape)[early][0] for x in (threads, chunks))
            place = self.block.place_of(tables.write_site[chunk])
            problem = f"before the wait for the asynchronous copy to it{place}"
            _report(thread, verb, chunk * CHUNK_BYTES, problem)

    def _check_reads_fenced(self, thread: int, offsets: Array) -> None:
        """Which thread read a byte is not kept, so any warp's fence after the read will do."""
        fenced = self.ordered[thread // self.warp_size, self.warps : 2 * self.warps].max()
        if (late := self.read_at.gather(offsets, CHUNK_BYTES) > fenced).any():
            row, byte = np.argwhere(late)[0]
            _report(
                thread, "writes", offsets[row] + byte, "asynchronously, with no proxy fence since its read"
            )

    def _check_fenced(self, threads: Array, offsets: Array, times: Array, verb: str) -> None:
        count, warps = self.warps, threads // self.warp_size
        fenced = self.ordered[warps, count : 2 * count]
        if times.max() <= fenced.min():
            return
        self.check_no_copy(np.broadcast_to(threads[0], offsets.shape), offsets, times, verb)
        writers = self.writer.gather(offsets, times.shape[1])
        if (unfenced := times > fenced.min(axis=0)[writers // self.warp_size]).any():
            row, byte = np.argwhere(unfenced)[0]
            writer, time = writers[row, byte], times[row, byte]
            thread = threads[fenced[:, writer // self.warp_size].argmin()]
            warp, other = thread // self.warp_size, writer // self.warp_size
            lacking = "proxy fence" if warp == other or time <= self.ordered[warp, other] else "barrier"
            place = self.block.place_of(self.writes[time].site) if time in self.writes else ""
            problem = f"asynchronously, which thread {writer} wrote{place}, with no {lacking} in between"
            _report(thread, verb, offsets[row] + byte, problem)


def _report(thread: int, verb: str, byte: int, problem: str) -> NoReturn:
    raise RaceError(f"race in shared memory: thread {thread} {verb} byte {byte} {problem}")
