"""Fitting a dot to `wgmma`.

The four warps of a warpgroup lie one below another. Each holds the fragments of an `mma.sync` of the same
types, repeated along a row, so one instruction covers 64 rows and up to 256 columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from terrazzo.codegen.simt.analysis.coalescing import Coalescing
from terrazzo.codegen.simt.hardware import Fragment, Hardware, MatrixInstruction
from terrazzo.codegen.simt.hooks import DotPlan, DotPlanner
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.conversion import staging
from terrazzo.codegen.simt.layouts.layout import Layout, SharedLayout
from terrazzo.codegen.simt.layouts.views import view_of
from terrazzo.codegen.simt.mma import NO_BIT, Axes, Bit, Operand, bit_at
from terrazzo.ir import Function, Kind, Op, ops, record
from terrazzo.ir.types import f64

from terrazzo_nvidia.swizzle_modes import Panels

WARPGROUP_WARPS, WARPGROUP_ROWS = 4, 64
_MOST_COLUMNS = 256
#: The registers that a thread must have beside the sums of one instruction.
_OTHER_REGISTERS = 32
#: From this `max_imprecise` on, which is Triton's default, the tensor cores keep the whole sum of a loop.
_WHOLE_SUM = 1 << 30


def can_transpose(mma: MatrixInstruction) -> bool:
    """Whether a factor in shared memory may have its rows across K, as well as along it."""
    return mma.a_dtype.bytes == 2


def _sums_apart(dot: Op) -> bool:
    """Products of 8-bit floats are summed with fewer bits than f32 has, and so apart from the total."""
    return dot.operands[0].dtype.kind is Kind.FLOAT8 and dot.attrs["max_imprecise"] < _WHOLE_SUM


def _most_columns(dot: Op, mma: MatrixInstruction, hardware: Hardware) -> int:
    """An instruction's sums cannot be spilled, and those that are kept apart need room beside the total."""
    column_words = mma.m * mma.c_dtype.bytes / 4 / hardware.warp_size * (1 + _sums_apart(dot))
    return min(int((hardware.registers - _OTHER_REGISTERS) / column_words), _MOST_COLUMNS)


def choose_mma(dot: Op, hardware: Hardware) -> MatrixInstruction | None:
    """The `mma.sync` whose types and fragments the dot's `wgmma` has, if it can have one."""
    a, b, c = dot.operands
    if a.dtype is f64 or hardware.num_warps < WARPGROUP_WARPS or math.prod(c.shape[:-2]) > 1:
        return None
    for mma in hardware.matrix_instructions:
        if (mma.a_dtype, mma.b_dtype, mma.c_dtype) != (a.dtype, b.dtype, c.dtype):
            continue
        columns = min(c.shape[-1], _most_columns(dot, mma, hardware))
        fills = c.shape[-2] >= mma.m * WARPGROUP_WARPS and columns >= mma.n and a.shape[-1] >= mma.k
        exact_enough = not _sums_apart(dot) or dot.attrs["max_imprecise"] >= mma.k
        if fills and exact_enough and mma.precision in ("ieee", dot.attrs["precision"]):
            return mma
    return None


@dataclass(frozen=True)
class Factor:
    """The index bits of `a` or `b`: along K, and along its other axis."""

    depth: tuple[int, ...]
    breadth: tuple[int, ...]
    unit: int

    @staticmethod
    def of(dot: Op, which: int) -> Factor:
        axes = Axes(dot)
        depth, breadth = (tuple(bit[which] for bit in axis) for axis in (axes.k, (axes.m, axes.n)[which]))
        return Factor(depth, breadth, dot.operands[which].dtype.bytes)

    def choices(self, mma: MatrixInstruction) -> list[Panels]:
        """The layouts in which `wgmma` can read the factor. The first has its rows along K."""
        found = [Panels.of(self.depth, self.breadth, self.unit)]
        if can_transpose(mma) and self.unit << len(self.breadth) >= 32:
            found.append(Panels.of(self.breadth, self.depth, self.unit))
        return found

    def panels_for(self, writer: Layout, mma: MatrixInstruction) -> Panels:
        """The choice whose rows run the way that neighbouring lanes of `writer` do."""
        choices = self.choices(mma)
        return choices[-1 if writer.lanes[0] in self.breadth else 0]

    def panels_in(self, shared: SharedLayout, mma: MatrixInstruction) -> Panels | None:
        return next((each for each in self.choices(mma) if each.shared == shared), None)

    def transposing_layout(self, hardware: Hardware) -> Layout:
        """For a factor that is contiguous across K in memory, where `wgmma` needs rows along K.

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


@record("nvidia.wgmma")
@dataclass(frozen=True)
class WgmmaPlan(DotPlan):
    trips_in_flight = 1

    mma: MatrixInstruction
    #: The columns of one instruction.
    n: int
    #: Where `a` is, if it is in registers.
    a: Operand | None
    c: Operand
    #: What each bit of a warpgroup's number adds to the index of (a, b, c).
    warpgroups: tuple[Bit, ...]
    #: The bits along which the instruction is repeated: over the result, and along K.
    repeats: tuple[Bit, ...]
    steps: tuple[Bit, ...]
    #: After how many steps the sum so far is added to the result at full precision. None is never.
    exact_every: int | None

    @property
    def is_asynchronous(self) -> bool:
        return self.exact_every is None

    def piecemeal(self) -> WgmmaPlan:
        """Each instruction's sums are awaited before the next starts, so work on them can free registers."""
        return replace(self, exact_every=self.exact_every or 1 << len(self.steps))

    def register_layout(self, which: int) -> Layout | None:
        operand = (self.a, None, self.c)[which]
        return operand.layout if operand else None

    def buffer_layout(self, dot: Op, which: int, writer: Layout) -> SharedLayout:
        return Factor.of(dot, which).panels_for(writer, self.mma).shared

    def can_read(self, dot: Op, which: int, shared: SharedLayout) -> bool:
        return Factor.of(dot, which).panels_in(shared, self.mma) is not None

    def staging_layout(self, dot: Op, which: int, hardware: Hardware) -> Layout | None:
        return None if can_transpose(self.mma) else Factor.of(dot, which).transposing_layout(hardware)


@dataclass(frozen=True)
class WgmmaPlanner(DotPlanner):
    def plan(self, dot: Op, hardware: Hardware, chained: bool, a_layout: Layout | None) -> WgmmaPlan | None:
        """`a` stays in registers if another product made it, and it need not leave its warps.

        To that end, where the first of two chained products has too few rows, its warpgroups repeat the work.
        """
        if (mma := choose_mma(dot, hardware)) is None:
            return None
        axes = Axes(dot)
        rows, columns = axes.m[gf2.log2(mma.m) :], axes.n[gf2.log2(mma.n) :]
        warps = []
        for _ in range(hardware.warp_bits):
            splits = columns and not (chained and a_layout is None)
            warps.append(rows.pop(0) if rows else columns.pop() if splits else NO_BIT)
        widest = gf2.log2(_most_columns(dot, mma, hardware) // mma.n)

        def operand(which: int, fragment: Fragment, across: Sequence[Bit], more: Sequence[Bit]) -> Operand:
            lanes = tuple(bit_at(step, axes.m, across)[which] for step in fragment.lanes)
            elements = [*(bit_at(step, axes.m, across) for step in fragment.elements), *more]
            layout = Layout(axes.sizes[which], lanes, tuple(bit[which] for bit in warps))
            return Operand(layout, tuple(bit[which] for bit in elements))

        a, c = operand(0, mma.a, axes.k, ()), operand(2, mma.c, axes.n, columns[:widest])
        held = a_layout is not None and not staging(a_layout, a.layout, 0, mma.a_dtype.bytes, hardware)
        return WgmmaPlan(
            mma,
            mma.n << len(columns[:widest]),
            a if held else None,
            c,
            tuple(warps[gf2.log2(WARPGROUP_WARPS) :]),
            (*columns[widest:], *rows),
            tuple(axes.k[gf2.log2(mma.k) :]),
            dot.attrs["max_imprecise"] // mma.k if _sums_apart(dot) else None,
        )

    def load_layouts(
        self, function: Function, coalescing: Coalescing, hardware: Hardware
    ) -> dict[Op, Layout]:
        """A load that runs across K, for a product that can only read along it, transposes as it goes."""
        layouts = {}
        for dot in function.body.walk():
            mma = choose_mma(dot, hardware) if dot.kind is ops.dot else None
            for which in (0, 1) if mma and not can_transpose(mma) else ():
                factor, source = Factor.of(dot, which), dot.operands[which].op
                layout, across = factor.transposing_layout(hardware), factor.breadth[0]
                while source is not None and source.kind in (ops.permute, ops.reshape):
                    matrix = view_of(source).matrix
                    layout, across = layout.mapped(matrix, layout.size), gf2.apply(matrix, across)
                    source = source.operands[0].op
                if source and source.kind is ops.load and coalescing.neighbours(source)[:1] == [across]:
                    layouts[source] = layout
        return layouts
