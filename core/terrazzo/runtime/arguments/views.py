"""Where a tensor's memory is, whichever library made the tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

#: A device as torch names it, and its index.
Location = tuple[str, int]
HOST: Location = ("cpu", 0)
#: The place of a tensor that has a type but no memory. Kernels compile for one, but do not run.
NOWHERE: Location = ("meta", 0)


class Extent(NamedTuple):
    """Consecutive bytes. Addresses are unified, so that two devices' extents never overlap."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def holds(self, other: Extent) -> bool:
        return self.start <= other.start and other.stop <= self.stop

    def overlaps(self, other: Extent) -> bool:
        return self.start < other.stop and other.start < self.stop


class View(NamedTuple):
    """What is known of a tensor's memory. `strides` count bytes."""

    address: int
    dtype: Any
    location: Location | None = None
    read_only: bool = False
    shape: Sequence[int] | None = None
    strides: Sequence[int] = ()
    item_bytes: int = 0

    @property
    def extent(self) -> Extent | None:
        """From the lowest byte to the highest, if the shape is known."""
        if self.shape is None:
            return None
        if 0 in self.shape:
            return Extent(int(self.address), int(self.address))
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return Extent(self.address + below, self.address + above + self.item_bytes)

    @property
    def own_bytes(self) -> int:
        """How many bytes the elements take up. If some may overlap, this is a lower bound.

        An axis counts only if its stride passes all that the smaller strides reach, as in any slice of a
        dense tensor. Four-byte elements with shape (3, 5) and strides (0, 4) take up 20 bytes.
        """
        if self.shape is None or 0 in self.shape:
            return 0
        count = span = self.item_bytes
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if stride >= span:
                count, span = count * size, span + (size - 1) * stride
        return count
