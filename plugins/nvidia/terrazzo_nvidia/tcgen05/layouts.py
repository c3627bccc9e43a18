"""Where a tile is in tensor memory, and in the registers of the threads that can reach it there."""

from __future__ import annotations

from dataclasses import dataclass

from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, axis_bits
from terrazzo.ir import Placement, Type, Value, record

#: Four warps share the 128 lanes. The fifth reaches the first's again, and so on.
QUARTER_BITS = 2
#: The most columns that one load or store moves. It needs as many registers in a row.
RUN = 32


@record("nvidia.tensor_memory")
@dataclass(frozen=True)
class TensorLayout(Placement):
    """Each bit of a lane's number, and of a *position* along the lane, sets one bit of the index or none.

    A sum of 256 x 64 has `lanes=(64, ..., 4096)` for its first 128 rows, and `positions=(1, ..., 32, 8192)`:
    the other rows lie beside those, from column 64 on.
    """

    space = "tensor"

    size: int
    lanes: tuple[int, ...]
    positions: tuple[int, ...]
    #: How many positions a column of 32 bits has.
    per_column: int = 1
    #: Whether only the first 16 of a warp's lanes are used, as by a product of 64 rows.
    is_sparse: bool = False

    @staticmethod
    def of_matrix(tile: Type, per_column: int) -> TensorLayout:
        rows, columns = axis_bits(tile.shape, -2), axis_bits(tile.shape, -1)
        if len(rows) < 7:
            return TensorLayout(tile.size, (*rows[:4], 0, *rows[4:]), tuple(columns), per_column, True)
        return TensorLayout(tile.size, tuple(rows[:7]), (*columns, *rows[7:]), per_column)

    @staticmethod
    def of_scales(tile: Type) -> TensorLayout:
        """Each warp has a copy. A column has four scales along K, and the next is for 32 rows further on."""
        rows, groups = axis_bits(tile.shape, -2), axis_bits(tile.shape, -1)
        rows, groups = rows + [0] * (7 - len(rows)), groups + [0] * (2 - len(groups))
        return TensorLayout(tile.size, (*rows[:5], 0, 0), (*groups[:2], *rows[5:], *groups[2:]), 4)

    @property
    def has_scales(self) -> bool:
        return not self.lanes[-1]

    @property
    def columns(self) -> int:
        return (1 << len(self.positions)) // self.per_column

    def position(self, index: int) -> int:
        return sum(1 << k for k, bit in enumerate(self.positions) if bit & index)

    def column(self, index: int) -> int:
        return self.position(index) // self.per_column

    def warpgroups(self, num_warps: int) -> int:
        """How many sets of four warps divide the columns among them. Any more have nothing to do."""
        return min(num_warps >> QUARTER_BITS, self.columns >> self.is_sparse)

    def dealt(self, num_warps: int) -> list[int]:
        """The bits of a position that tell apart the halves of a warp, if it is sparse, and the warpgroups.

        They divide any rows that lie side by side, so that a thread has whole rows. Then they take turns at
        runs of columns, so that a slice of a wide tile stays with the same threads.
        """
        bits, count = (
            gf2.bits(self.columns * self.per_column - 1),
            gf2.log2(self.warpgroups(num_warps)) + self.is_sparse,
        )
        last = count if self.has_scales else min(count, sum(bit > self.lanes[0] for bit in self.positions))
        first = min(gf2.log2(RUN), len(bits) - count)
        return bits[first : first + count - last] + bits[len(bits) - last :]

    def in_registers(self, num_warps: int) -> Layout:
        lanes, rest = list(self.lanes), [gf2.apply(self.positions, bit) for bit in self.dealt(num_warps)]
        if self.is_sparse:
            lanes[4] = rest.pop(0)
        return Layout.dealt(self.size, [*lanes, *rest], 5, gf2.log2(num_warps))

    def runs(self, num_warps: int, absent: int = 0) -> list[range]:
        """The first thread's positions without the index bits `absent`, in a run for each instruction."""
        held = self.columns * self.per_column - 1 - sum(self.dealt(num_warps)) - self.position(absent)
        length = min(~held & held + 1, RUN * self.per_column)
        return [range(first, first + length) for first in gf2.span(gf2.bits(held & -length))]


def is_in_tensor_memory(value: Value) -> bool:
    return isinstance(value.type.placement, TensorLayout)


def tensor_layout(value: Value) -> TensorLayout:
    assert isinstance(value.type.placement, TensorLayout)
    return value.type.placement
