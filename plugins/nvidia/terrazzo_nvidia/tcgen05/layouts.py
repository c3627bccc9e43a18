"""Where a tile is in tensor memory, and in the registers of the threads that can reach it there."""

from __future__ import annotations

from dataclasses import dataclass

from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, axis_bits
from terrazzo.ir import Placement, Type, Value, record

#: Four warps share the 128 lanes. The fifth reaches the first's again, and so on.
QUARTER_BITS = 2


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

    def held(self, num_warps: int) -> tuple[int, ...]:
        """The bits of the positions that one thread has. The halves of a warp divide a sparse tile's."""
        return self.positions[: len(self.positions) - gf2.log2(self.warpgroups(num_warps)) - self.is_sparse]

    def in_registers(self, num_warps: int) -> Layout:
        lanes, rest = list(self.lanes), list(self.positions[len(self.held(num_warps)) :])
        if self.is_sparse:
            lanes[4] = rest.pop(0)
        return Layout.dealt(self.size, [*lanes, *rest], 5, gf2.log2(num_warps))


def is_in_tensor_memory(value: Value) -> bool:
    return isinstance(value.type.placement, TensorLayout)


def tensor_layout(value: Value) -> TensorLayout:
    assert isinstance(value.type.placement, TensorLayout)
    return value.type.placement
