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
from terrazzo.codegen.simt.mma import NO_BIT, Axes, Bit, Operand, bit_at
from terrazzo.ir import Function, Kind, Op, record
from terrazzo.ir.types import f64

from terrazzo_nvidia.factors import Factor, transposing_loads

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

    def factor(self, dot: Op, which: int) -> Factor:
        return Factor.of(dot, which, can_transpose(self.mma))

    def register_layout(self, which: int) -> Layout | None:
        operand = (self.a, None, self.c)[which]
        return operand.layout if operand else None

    def buffer_layout(self, dot: Op, which: int, writer: Layout) -> SharedLayout:
        return self.factor(dot, which).panels_for(writer).shared

    def can_read(self, dot: Op, which: int, shared: SharedLayout) -> bool:
        return self.factor(dot, which).panels_in(shared) is not None

    def staging_layout(self, dot: Op, which: int, hardware: Hardware) -> Layout | None:
        return None if can_transpose(self.mma) else self.factor(dot, which).transposing_layout(hardware)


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
        def reads_along_k(dot: Op) -> bool:
            return (mma := choose_mma(dot, hardware)) is not None and not can_transpose(mma)

        return transposing_loads(function, coalescing, hardware, reads_along_k)
