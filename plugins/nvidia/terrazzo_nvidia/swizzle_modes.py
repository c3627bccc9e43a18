"""PTX's 32-, 64- and 128-byte swizzle modes, in which the tensor cores and TMA address shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import SharedLayout

CHUNK_BYTES, _LINE_BYTES = 16, 128
#: The swizzle repeats after this many rows.
PERIOD = 8


class Panels(NamedTuple):
    """A tile cut into panels with rows of 16 to 128 bytes, which lie one after another.

    The 16-byte chunks of a row are then swizzled: their number is xored with that of the 128-byte line
    that the row is in. The hardware does that to addresses, so a buffer starts on a whole period.

    A 64 x 128 tile of f16 is two panels of 64 rows of 128 bytes. Element (3, 8) is in chunk 1 of row 3, at
    byte 3 * 128 + 16 before the swizzle. That is line 3, so it moves to chunk 1 ^ 3, at byte 3 * 128 + 32.
    """

    #: The index bits in the order of memory, before the swizzle: along a row, down a panel, across panels.
    order: tuple[int, ...]
    row_bytes: int
    unit: int

    @staticmethod
    def of(along: Sequence[int], down: Sequence[int], unit: int) -> Panels:
        """With the longest rows that run `along` these index bits."""
        width = min(len(along), gf2.log2(_LINE_BYTES // unit))
        return Panels((*along[:width], *down, *along[width:]), unit << width, unit)

    @property
    def row(self) -> tuple[int, ...]:
        return self.order[: gf2.log2(self.row_bytes // self.unit)]

    def offset(self, index: int) -> int:
        """An element's offset in bytes before the swizzle, which is how a descriptor gives a start."""
        return sum(self.unit << k for k, bit in enumerate(self.order) if bit & index)

    @property
    def shared(self) -> SharedLayout:
        def position(bit: int) -> int:
            offset = self.offset(bit)
            return (offset ^ offset // _LINE_BYTES * CHUNK_BYTES % self.row_bytes) // self.unit

        vector = self.order[: gf2.log2(CHUNK_BYTES // self.unit)]
        return SharedLayout(tuple(map(position, sorted(self.order))), vector, PERIOD * self.row_bytes)
