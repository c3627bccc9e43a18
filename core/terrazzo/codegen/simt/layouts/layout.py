"""Where the elements of a tile are: linear maps over GF(2) between hardware and tile indices.

Every size is a power of two, so the row-major position of an element, its *index*, is its coordinates
written one after another in binary. A layout says what each bit of a thread's number does to that index.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from terrazzo.codegen.simt.layouts import gf2
from terrazzo.ir import Placement, Shape, record


def axis_bits(shape: Shape, axis: int) -> list[int]:
    """The bits of an index that hold the coordinate along `axis`, lowest first."""
    return gf2.bits(axis_mask(shape, axis))


def axis_mask(shape: Shape, axis: int) -> int:
    return (shape[axis] - 1) * axis_stride(shape, axis)


def axis_stride(shape: Shape, axis: int) -> int:
    return math.prod(shape[axis % len(shape) + 1 :])


@record("registers")
@dataclass(frozen=True)
class Layout(Placement):
    """A tile of `size` elements in registers.

    Each bit of the lane and of the warp number sets one bit of the index, or none, in which case the threads
    that differ in it hold copies. A thread's registers run over all the other bits. In a 4 x 8 tile with
    `lanes=(2, 4, 8)` and `warps=(0,)`, lane 5 of either warp starts at index 2 + 8, and holds the elements
    at the offsets 0, 1, 16 and 17 from there. Registers are named by these offsets and have no order.
    """

    space = "registers"

    size: int
    lanes: tuple[int, ...]
    warps: tuple[int, ...]
    #: The same for the number of a block in its cluster. The verifier refuses these: `clusters` divides
    #: tiles before they have layouts.
    blocks: tuple[int, ...] = ()

    @staticmethod
    def dealt(size: int, order: Iterable[int], lane_bits: int, warp_bits: int) -> Layout:
        """Give the index bits in `order` to the lanes and then to the warps, for as long as both last."""
        threads = (*order, *[0] * (lane_bits + warp_bits))
        return Layout(size, threads[:lane_bits], threads[lane_bits : lane_bits + warp_bits])

    @property
    def threads(self) -> tuple[int, ...]:
        return self.lanes + self.warps

    @functools.cached_property
    def register_mask(self) -> int:
        """The bits of the index that vary within a thread."""
        return self.size - 1 - sum(self.threads) - sum(self.blocks)

    @functools.cached_property
    def offsets(self) -> list[int]:
        """What a thread adds to its first index to get each of its elements, in increasing order."""
        return gf2.span(gf2.bits(self.register_mask))

    @property
    def copy_mask(self) -> int:
        """The bits of a thread's number that make no difference to what it holds."""
        return sum(1 << k for k, bit in enumerate(self.threads) if not bit)

    def mapped(self, matrix: Sequence[int], size: int) -> Layout:
        """The layout of another tile, in which bit `k` of this one's index is `matrix[k]`, or is absent."""
        owners = self.lanes, self.warps, self.blocks
        return Layout(size, *(tuple(bit and matrix[gf2.log2(bit)] for bit in bits) for bits in owners))

    def placement(self, packing: Sequence[int] | None = None) -> Placement | None:
        """What a type says of this layout. For a single element, which every thread holds, it is nothing."""
        return None if self.size == 1 else self if packing is None else Packed(self, tuple(packing))

    def held_run(self, bits: Sequence[int]) -> int:
        """How many of `bits`, from the first on, vary within a thread."""
        return next((k for k, bit in enumerate(bits) if not bit & self.register_mask), len(bits))


@record("packed")
@dataclass(frozen=True)
class Packed(Placement):
    """A tile in registers whose narrow elements stay together in 32-bit words, as they were loaded."""

    space = "registers"

    layout: Layout
    #: The index bits that lie within a vector, lowest first.
    bits: tuple[int, ...]


@record("shared")
@dataclass(frozen=True)
class SharedLayout(Placement):
    """A tile in shared memory: bit `k` of the index adds `positions[k]`, by xor, to an element's position."""

    space = "shared"

    positions: tuple[int, ...]
    #: The index bits that alone decide the lowest bits of the position: a wide access may cover them.
    vector: tuple[int, ...] = ()
    #: What must divide the buffer's address, in bytes, where the hardware reads or fills it by itself.
    alignment: int = 16

    @property
    def size(self) -> int:
        return 1 << max(self.positions, default=0).bit_length()

    def position(self, index: int) -> int:
        return gf2.apply(self.positions, index)

    def renamed(self, matrix: Sequence[int]) -> SharedLayout:
        """The same memory, for a tile whose index has `matrix[k]` of this one's as its bit `k`."""
        vector = tuple(1 << matrix.index(bit) for bit in self.vector)
        return SharedLayout(tuple(map(self.position, matrix)), vector, self.alignment)
