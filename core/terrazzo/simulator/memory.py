"""Global and local memory. Like shared memory, each is given only the threads that take part in an access."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from terrazzo.host.memory import bytes_at
from terrazzo.host.systems import system
from terrazzo.simulator import addresses
from terrazzo.simulator.faults import OutOfBoundsError
from terrazzo.simulator.values import UNDEFINED_BYTE, Array, round_up

#: The first byte address that an argument may reach, and the one after its last.
Extent = tuple[int, int]
_ALIGNMENT = 256


class Windows(dict[int, Any]):
    """For each width, a view of an array with one opaque element of that many items at every position."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __missing__(self, width: int) -> Array:
        size = self.array.itemsize
        count = max(len(self.array) - width + 1, 0)
        self[width] = np.ndarray((count,), f"V{width * size}", self.array, strides=(size,))
        return self[width]

    def gather(self, offsets: Array, width: int) -> Array:
        return self[width][offsets].view(self.array.dtype).reshape(-1, width)

    def scatter(self, offsets: Array, rows: Array) -> None:
        window = self[rows.shape[1]]
        window[offsets] = np.ascontiguousarray(rows).view(window.dtype)[:, 0]

    def fill(self, offsets: Array, width: int, number: int) -> None:
        window = self[width]
        window[offsets] = np.full(width, number, self.array.dtype).view(window.dtype)


class GlobalMemory:
    """This process's memory. A tagged pointer must stay in its argument, and others must hit mapped pages."""

    def __init__(self, names: Sequence[str], extents: Sequence[Extent | None]) -> None:
        self._names = list(names)
        self._regions: dict[int, tuple[int, int, Windows]] = {}
        self._probed_pages: dict[bool, set[int]] = {False: set(), True: set()}
        for tag, extent in enumerate(extents[: addresses.MAX_TAG - 1], 1):
            if extent is not None:
                first, end = (address + (tag << addresses.TAG_SHIFT) for address in extent)
                self._regions[tag] = first, end, Windows(bytes_at(extent[0], end - first))

    def tagged(self, position: int, address: int) -> int:
        """The pointer that a kernel is given for its argument at `position`."""
        return address + (position + 1 << addresses.TAG_SHIFT) if position + 1 in self._regions else address

    def place(self, content: bytes) -> int:
        """A pointer to a copy of these bytes, which is aligned as a GPU's allocator would."""
        storage = np.zeros(len(content) + _ALIGNMENT, np.uint8)
        copy = storage[-storage.ctypes.data % _ALIGNMENT :][: len(content)]
        copy[:] = np.frombuffer(content, np.uint8)
        self._names.append("that the launcher made")
        first = copy.ctypes.data + (len(self._names) << addresses.TAG_SHIFT)
        self._regions[len(self._names)] = first, first + len(copy), Windows(copy)
        return first

    def retagged(self, address: int) -> int:
        """The address as a pointer into the argument that holds it and reaches furthest, if there is one."""
        reaches = {}
        for tag, (first, end, _) in self._regions.items():
            if first <= (pointer := address + (tag << addresses.TAG_SHIFT)) < end:
                reaches[end - pointer] = pointer
        return reaches[max(reaches)] if reaches else address

    def read(self, threads: Array, pointers: Array, width: int) -> Array:
        windows, offsets = self._locate(threads, pointers, width, writing=False)
        return windows.gather(offsets, width)

    def write(self, threads: Array, pointers: Array, data: Array, atomic: bool = False) -> None:
        windows, offsets = self._locate(threads, pointers, data.shape[1], writing=True)
        windows.scatter(offsets, data)

    read_for_update = read

    def _locate(self, threads: Array, pointers: Array, width: int, writing: bool) -> tuple[Windows, Array]:
        low, high = int(np.minimum.reduce(pointers)), int(np.maximum.reduce(pointers))
        region = self._regions.get(low >> addresses.TAG_SHIFT)
        if region and region[0] <= low and high + width <= region[1]:
            return region[2], (pointers - np.uint64(region[0])).view(np.int64)
        for thread, pointer in zip(threads.tolist(), pointers.tolist(), strict=True):
            if problem := self._problem(pointer, width, writing):
                access = "writes" if writing else "reads"
                raise OutOfBoundsError(f"thread {thread} {access} {width} bytes {problem}")
        plain = addresses.untagged(pointers).view(np.int64)
        low = int(plain.min())
        return Windows(bytes_at(low, int(plain.max()) + width - low)), plain - low

    def _problem(self, pointer: int, width: int, writing: bool) -> str | None:
        tag = pointer + (1 << addresses.TAG_SHIFT - 1) >> addresses.TAG_SHIFT
        if tag in self._regions:
            first, end, _ = self._regions[tag]
            if first <= pointer <= end - width:
                return None
            return (
                f"at byte {pointer - first} of the argument {self._names[tag - 1]}, which has {end - first}"
            )
        known = self._probed_pages[writing]
        for address in (pointer, pointer + width - 1):
            if (page := address // mmap.PAGESIZE) not in known:
                if not system.accessible(address, writing):
                    return f"at {pointer:#x}, which is not in {'writable' if writing else 'readable'} memory"
                known.add(page)
        return None


class LocalMemory:
    """What each thread has to itself, and `alloca` hands out."""

    def __init__(self, threads: int) -> None:
        self._rows = np.empty((threads, 0), np.uint8)
        self._offsets: dict[object, int] = {}

    def allocate(self, owner: object, size: int, alignment: int) -> int:
        if owner not in self._offsets:
            used = self._rows.shape[1]
            self._offsets[owner] = offset = round_up(used, alignment)
            growth = ((0, 0), (0, offset + size - used))
            self._rows = np.pad(self._rows, growth, constant_values=UNDEFINED_BYTE)
        return self._offsets[owner]

    def read(self, threads: Array, offsets: Array, width: int) -> Array:
        return self._rows[self._index(threads, offsets, width)]

    def write(self, threads: Array, offsets: Array, data: Array, atomic: bool = False) -> None:
        self._rows[self._index(threads, offsets, data.shape[1])] = data

    read_for_update = read

    def _index(self, threads: Array, offsets: Array, width: int) -> tuple[Array, Array]:
        check_inside("local", threads, offsets, width, self._rows.shape[1])
        return threads[:, None], offsets.astype(np.intp)[:, None] + np.arange(width)


def check_inside(space: str, threads: Array, offsets: Array, width: int, size: int) -> None:
    if int(np.maximum.reduce(offsets)) + width > size:
        culprit = offsets.argmax()
        offset = offsets[culprit].astype(f"i{offsets.itemsize}")
        raise OutOfBoundsError(
            f"thread {threads[culprit]} accesses {width} bytes at byte {offset} of {space} memory, "
            f"which has {size}"
        )
