"""The two ways to keep an allocation from an autotuner's trials: put it back, or give them another."""

from __future__ import annotations

import contextlib
import mmap
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from terrazzo.host.systems import system
from terrazzo.runtime.arguments.tensors import view_of
from terrazzo.runtime.arguments.views import HOST, Extent
from terrazzo.runtime.tuning.allocations import Allocation, Bytes

#: A device's chunks are larger, since each costs a launch.
_HOST_CHUNK, _DEVICE_CHUNK = 1 << 18, 1 << 24
#: A backup that is restored only once keeps this many bytes in memory, and the rest in a temporary file.
_SPOOLED = 1 << 22


class Backup:
    """Trials use the allocation itself, and its contents are put back.

    A chunk that repeats the one before it shares its copy, so that fresh and zeroed buffers cost nothing.
    What trials only write is put back once, and so can wait in a file.
    """

    def __init__(self, allocation: Allocation, is_read: bool) -> None:
        self.extent = allocation.extent
        self._bytes = allocation.bytes()
        self._is_on_host = allocation.location == HOST
        self._file = None if is_read else tempfile.SpooledTemporaryFile(_SPOOLED)  # noqa: SIM115
        #: For each chunk, a copy or a position in the file.
        self._saved: list[Any] = []
        try:
            self._save_all()
        except BaseException:
            self._discard()
            raise

    def _chunks(self) -> Iterator[Bytes]:
        step = _HOST_CHUNK if self._is_on_host else _DEVICE_CHUNK
        return (self._bytes[start : start + step] for start in range(0, len(self._bytes), step))

    def _save_all(self) -> None:
        room, previous = _room(), self._bytes[:0]
        with shortage_as_memory_error():
            for chunk in self._chunks():
                if len(chunk) != len(previous) or not (chunk == previous).all():
                    room -= len(chunk) * (self._is_on_host and self._file is None)
                    if room < 0:
                        raise MemoryError
                    self._saved.append(self._save(chunk))
                else:
                    self._saved.append(self._saved[-1])
                previous = chunk

    def _save(self, chunk: Bytes) -> Any:
        if self._file is None:
            return chunk.copy() if self._is_on_host else chunk.clone()
        position = self._file.tell()
        self._file.write(chunk if self._is_on_host else chunk.cpu().numpy())
        self._file.flush()  # a full disk must show now
        return position

    def _load(self, saved: Any, size: int) -> Bytes:
        if self._file is None:
            return saved
        self._file.seek(saved)
        array = np.frombuffer(bytearray(self._file.read(size)), np.uint8)
        return array if self._is_on_host else sys.modules["torch"].from_numpy(array)

    def reset(self) -> None:
        for chunk, saved in zip(self._chunks(), self._saved, strict=True):
            original = self._load(saved, len(chunk))
            # Pages that no trial wrote stay as they are: unmapped, shared or read-only.
            if not self._is_on_host or (chunk != original).any():
                chunk[:] = original

    def close(self) -> None:
        self.reset()
        self._discard()

    def _discard(self) -> None:
        self._saved.clear()
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()


class StandIn:
    """Trials use memory of their own in place of the allocation, which others may go on using meanwhile."""

    def __init__(self, allocation: Allocation, is_read: bool) -> None:
        self._original, size = allocation.bytes(), allocation.extent.size
        with shortage_as_memory_error():
            if allocation.location != HOST:
                self._bytes = self._original.new_empty(size)
            elif (size if is_read else allocation.shown) > _room():
                raise MemoryError
            else:  # pages that are not touched cost nothing, and addresses are aligned as the original's
                skipped = allocation.extent.start % mmap.PAGESIZE
                pages = mmap.mmap(-1, skipped + size, **system.private_mapping)
                self._bytes = np.frombuffer(pages, np.uint8, size, skipped)
        start = view_of(self._bytes).address
        self.extent = Extent(start, start + size)
        #: What replaces each argument, by that one's `id`.
        self.tensors = {id(tensor): allocation.moved(tensor, self._bytes) for tensor in allocation.tensors}

    def reset(self) -> None:
        self._bytes[:] = self._original

    def close(self) -> None:
        pass


def _room() -> float:
    """The system promises more memory than it has, and then ends a process that touches it."""
    return system.free_memory() / 2


@contextlib.contextmanager
def shortage_as_memory_error() -> Iterator[None]:
    """torch, `mmap` and files each have their own way to say that there is no room."""
    try:
        yield
    except OSError as error:
        raise MemoryError(str(error)) from None
    except RuntimeError as error:
        if "out of memory" not in str(error).lower() and "allocate memory" not in str(error):
            raise
        raise MemoryError(str(error)) from None
