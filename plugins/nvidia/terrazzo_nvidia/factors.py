"""A dot's factor in shared memory, as `wgmma` and `tcgen05.mma` read it through a matrix descriptor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.coalescing import Coalescing
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, SharedLayout
from terrazzo.codegen.simt.layouts.views import view_of
from terrazzo.codegen.simt.mma import Axes
from terrazzo.ir import Function, Op, ops
from terrazzo.ir.types import i32, i64, u32

from terrazzo_nvidia.swizzle_modes import CHUNK_BYTES, Panels

if TYPE_CHECKING:
    from terrazzo_nvidia.writer import PTXWriter

#: A matrix descriptor's code for the swizzle of rows of so many bytes.
_SWIZZLES = {16: 0, 128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class Factor:
    """The index bits of `a` or `b`: along K, and along its other axis."""

    depth: tuple[int, ...]
    breadth: tuple[int, ...]
    unit: int
    #: Whether the instruction takes rows that run across K, as well as along it.
    transposes: bool

    @staticmethod
    def of(dot: Op, which: int, transposes: bool) -> Factor:
        axes = Axes(dot)
        depth, breadth = (
            tuple(bit[which] for bit in axis if bit[which]) for axis in (axes.k, (axes.m, axes.n)[which])
        )
        return Factor(depth, breadth, dot.operands[which].dtype.bytes, transposes)

    def choices(self) -> list[Panels]:
        """The layouts in which the factor can be read. The first has its rows along K."""
        found = [Panels.of(self.depth, self.breadth, self.unit)]
        if self.transposes and self.unit << len(self.breadth) >= 32:
            found.append(Panels.of(self.breadth, self.depth, self.unit))
        return found

    def panels_for(self, writer: Layout) -> Panels:
        """The choice whose rows run the way that the writer's neighbouring elements do."""
        holds_chunks = self.unit << writer.held_run(self.depth) >= CHUNK_BYTES
        is_across = writer.lanes[0] in self.breadth and not holds_chunks
        return self.choices()[-1 if is_across else 0]

    def panels_in(self, shared: SharedLayout) -> Panels | None:
        return next((each for each in self.choices() if each.shared == shared), None)

    def parts(self, buffer: Buffer, breadth: int) -> Callable[[int], SharedMatrix]:
        """For each index, the part that starts there, for an instruction of that many rows or columns."""
        panels, offset = self.panels_in(buffer.shared), buffer.moved or buffer.context.w.zero()
        assert panels is not None
        transposed, covered = panels.row[0] in self.breadth, self.breadth[: gf2.log2(breadth)]
        panel = (
            panels.offset(covered[len(panels.row)]) if transposed and len(covered) > len(panels.row) else 0
        )
        return lambda k: SharedMatrix(
            offset, buffer.start + panels.offset(k), panels.row_bytes, panel, transposed
        )

    def transposing_layout(self, hardware: Hardware) -> Layout:
        """For a factor that is contiguous across K in memory, where the product needs rows along K.

        Threads must read whole 32-byte sectors along n, and write along k without bank conflicts. `order`
        gives index bits to the five lane bits, then to the warps; what is left stays in registers. Writing
        n0 for bit 0 of n, a tile of bytes with 128 along both axes, on four warps, gets:

            registers  n0 n1        four neighbours along n: one word, which is read at once
                       k0 k1 k2 k3  16 neighbours along k: one chunk, which is written at once
            lanes      n2 k4 k5     the eight lanes that are served together write eight different chunks
                       n3 n4        with n0 to n2, the warp reads 32 neighbours along n: a whole sector
            warps      k6 n5        then n6, for more warps, and only as a last resort k3 and k2

        With 4-byte elements, the lanes n0 n1 n2 read a sector, and k0 k1 fill a chunk.
        """
        k, n = self.depth, self.breadth
        if self.unit == 4:
            order = [*n[:3], *k, *n[3:]]
        else:
            order = [*n[2:3], *k[4:6], *n[3:5], *k[6:], *n[5:], *k[3:1:-1]]
        return Layout.dealt(1 << len(k) + len(n), order, hardware.lane_bits, hardware.warp_bits)


def transposing_loads(
    function: Function, coalescing: Coalescing, hardware: Hardware, reads_along_k: Callable[[Op], bool]
) -> dict[Op, Layout]:
    """A load that runs across K, for a product that can only read along it, transposes as it goes."""
    layouts = {}
    for dot in function.body.walk():
        for which in (0, 1) if dot.kind in simt.PRODUCTS and reads_along_k(dot) else ():
            factor, source = Factor.of(dot, which, transposes=False), dot.operands[which].op
            layout, across = factor.transposing_layout(hardware), factor.breadth[0]
            while source is not None and source.kind in (ops.permute, ops.reshape):
                matrix = view_of(source).matrix
                layout, across = layout.mapped(matrix, layout.size), gf2.apply(matrix, across)
                source = source.operands[0].op
            if source and source.kind is ops.load and coalescing.neighbours(source)[:1] == [across]:
                layouts[source] = layout
    return layouts


class SharedMatrix(NamedTuple):
    """One instruction's part of a factor that is laid out as `Panels`."""

    #: Its first byte before the swizzle is `offset + plus`. All the lanes of a warp have the same offset.
    offset: Reg
    plus: int
    row_bytes: int
    #: The distance to the next panel, or zero if the instruction stays within one.
    panel_bytes: int
    #: Whether K runs down the panels, and not along their rows.
    transposed: bool

    def descriptor(self, w: PTXWriter) -> Reg:
        """In units of 16 bytes it has the address, at bit 16 the step to the next panel, and at bit 32 the
        step to the next eight rows. The swizzle is at bit 62, and `tcgen05` wants bit 46 set.

        For one panel of 128-byte rows at address 0x2000, `wgmma`'s is 0x40000040_00000200.
        """

        def start() -> Reg:
            address = w.emit(i32, 1, f"ptrtoint {w.shared_address(self.offset)} to i32")
            return w.op(ops.and_, w.instruction("lshr", address, constant(4, i32)), 0x3FFF)

        low = w.remember(("descriptor", self.offset), start)
        low = w.op(ops.add, low, self.plus >> 4 | self.panel_bytes >> 4 << 16)
        high = 8 * self.row_bytes >> 4 | w.chip.has_tensor_memory << 14 | _SWIZZLES[self.row_bytes] << 30
        # Left to LLVM, this becomes sums of 64 bits, which take two instructions each.
        text = f"mov.b64 $0, {{$1, {high:#x}}};"
        return w.assemble(text, "=l,r", [i64], [Reg(u32, 1, low.ref)], "")[0]
