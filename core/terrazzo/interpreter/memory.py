"""Checked access to this process's memory by address."""

from __future__ import annotations

import mmap
from collections.abc import Sequence

import numpy as np

from terrazzo.errors import LocatedError, Span
from terrazzo.host.memory import bytes_at
from terrazzo.host.systems import system
from terrazzo.interpreter.pointers import origin_of
from terrazzo.ir.numerics import Array

#: The first byte address that an argument may reach, and the one after its last.
Extent = tuple[int, int]


class OutOfBoundsError(LocatedError, IndexError):
    """A kernel accessed memory outside the argument that the pointer came from."""

    @classmethod
    def _at(
        cls, access: str, program_id: tuple[int, ...], lane: tuple[int, ...], problem: str, span: Span | None
    ) -> OutOfBoundsError:
        where = f"program {program_id}" + (f", lane {list(lane)}" if lane else "")
        return cls(f"{access} out of bounds in {where}: {problem}", span)

    @staticmethod
    def _describe(address: int, name: str, extent: Extent | None, width: int, writing: bool) -> str:
        """`name` is empty for a pointer that came from no argument."""
        if extent is None:
            source = f"derived from {name!r}" if name else "loaded or made from an integer"
            access = "writable" if writing else "readable"
            return f"the address {address:#x}, {source}, is not in {access} memory"
        first, end = extent
        distance = (address - first + 2**63) % 2**64 - 2**63
        count = (end - first) // width
        return f"element {distance // width} is outside the argument {name!r}, which spans {count} elements"


class Fault(Exception):
    """A bad access, to which the machine adds the program and the line."""

    def __init__(self, lane: tuple[int, ...], problem: str) -> None:
        super().__init__(lane, problem)
        self.lane = lane
        self.problem = problem


class Memory:
    """A pointer must stay inside its argument's extent. One without an extent must hit mapped pages."""

    def __init__(self, names: Sequence[str], extents: Sequence[Extent | None]) -> None:
        self._names = ["", *names]
        self._extents = [None, *extents]
        self._probed_pages: dict[bool, set[int]] = {False: set(), True: set()}

    def read(self, pointers: Array, mask: Array, dtype: np.dtype) -> Array:
        window, offsets = self._locate(pointers, mask, dtype.itemsize, writing=False)
        return window[offsets].view(dtype)

    def write(self, pointers: Array, mask: Array, values: Array) -> None:
        values = np.asarray(values)
        window, offsets = self._locate(pointers, mask, values.itemsize, writing=True)
        window[offsets] = values[mask].view(window.dtype)

    def check(self, pointers: Array, mask: Array, width: int, writing: bool) -> None:
        self._locate(pointers, mask, width, writing)

    def _locate(self, pointers: Array, mask: Array, width: int, writing: bool) -> tuple[Array, Array]:
        """A view of the bytes accessed, and each live lane's index in it.

        The view's elements overlap, one starting at every byte, so that addresses need not be aligned.
        """
        live = np.asarray(pointers)[mask]
        if not live.size:
            return np.empty(0, f"u{width}"), live
        first, last = int(live.min()), int(live.max())
        origin = origin_of(pointers)
        extent = self._extents[origin] if isinstance(origin, int) else None
        if extent is None or first < extent[0] or last + width > extent[1]:
            self._check_lanes(pointers, mask, width, writing)
        stretch = bytes_at(first, last + width - first)
        window = np.ndarray((last - first + 1,), f"u{width}", stretch, strides=(1,))
        return window, (live - np.uint64(first)).view(np.int64)

    def _check_lanes(self, pointers: Array, mask: Array, width: int, writing: bool) -> None:
        live = np.asarray(pointers)[mask]
        origins = np.broadcast_to(origin_of(pointers), np.shape(mask))[mask]
        bad = np.zeros(live.shape, bool)
        for origin in np.unique(origins):
            chosen, extent = origins == origin, self._extents[origin]
            if extent is None:
                bad[chosen] = self._unmapped(live[chosen], writing)
                bad[chosen] |= ~bad[chosen] & self._unmapped(live[chosen] + np.uint64(width - 1), writing)
            else:
                bad[chosen] = (live[chosen] < extent[0]) | (live[chosen] >= max(extent[1] - width + 1, 0))
        if bad.any():
            culprit = int(np.argmax(bad))
            lane = tuple(np.argwhere(mask)[culprit].tolist())
            name, extent = self._names[origins[culprit]], self._extents[origins[culprit]]
            raise Fault(lane, OutOfBoundsError._describe(int(live[culprit]), name, extent, width, writing))

    def _unmapped(self, addresses: Array, writing: bool) -> Array:
        known = self._probed_pages[writing]
        pages, samples, inverse = np.unique(addresses // np.uint64(mmap.PAGESIZE), True, True)
        for page, address in zip(pages.tolist(), addresses[samples].tolist(), strict=True):
            if page not in known and system.accessible(address, writing):
                known.add(page)
        return np.array([page not in known for page in pages.tolist()])[inverse]
