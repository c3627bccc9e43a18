"""Scales in shared memory, from where `tcgen05.cp` copies them to tensor memory in step with the products.

A copy takes a *block* of 512 bytes: four scales along K for each of 128 rows. The scale `g` of the row
`32 * q + r` is at byte `16 * r + 4 * q + g`, which is how NVIDIA's libraries keep scales too.
"""

from __future__ import annotations

from typing import NamedTuple

from terrazzo.codegen.simt.analysis.coalescing import Coalescing
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, SharedLayout, axis_bits
from terrazzo.codegen.simt.layouts.views import before_views, renamed_from
from terrazzo.ir import Op, Value, ops
from terrazzo.ir.types import u8


class ScaleBlocks(NamedTuple):
    #: The index bits within a block, in the order of memory, and those that tell blocks apart.
    within: list[int]
    between: list[int]

    @staticmethod
    def of(scales: Value) -> ScaleBlocks:
        rows, groups = axis_bits(scales.shape, -2), axis_bits(scales.shape, -1)
        return ScaleBlocks([*groups[:2], *rows[5:7], *rows[:5]], [*groups[2:], *rows[7:]])

    @property
    def shared(self) -> SharedLayout:
        order = self.within + self.between
        return SharedLayout(tuple(1 << order.index(bit) for bit in sorted(order)), tuple(order[:4]), 128)

    def lie_in(self, shared: SharedLayout) -> bool:
        """Whole blocks may come in any order."""
        size = 1 << len(self.within)
        is_whole = [shared.position(bit) for bit in self.within] == gf2.bits(size - 1)
        return is_whole and not any(shared.position(bit) % size for bit in self.between)


def can_copy(dot: Op) -> bool:
    """Scales of e4m3 go through registers, where their signs are cleared."""
    scales = dot.operands[3:]
    return bool(scales) and all(x.dtype is u8 and x.shape[-2] >= 128 and x.shape[-1] >= 4 for x in scales)


def scale_loads(dot: Op, coalescing: Coalescing, hardware: Hardware) -> dict[Op, Layout]:
    """Each thread's vector ends where its bytes part ways in a block, so that `cp.async` can move it."""
    layouts = {}
    for scales in dot.operands[3:]:
        tile, path = renamed_from(scales)
        if load := tile.defined_by(ops.load):
            together, neighbours = (
                before_views(ScaleBlocks.of(scales).shared, path).vector,
                coalescing.neighbours(load),
            )
            vector = [bit for k, bit in enumerate(together) if neighbours[: k + 1] == [*together[: k + 1]]]
            order = (
                bit
                for bit in dict.fromkeys([*neighbours, *gf2.bits(tile.type.size - 1)])
                if bit not in vector
            )
            layouts[load] = Layout.dealt(tile.type.size, order, hardware.lane_bits, hardware.warp_bits)
    return layouts
