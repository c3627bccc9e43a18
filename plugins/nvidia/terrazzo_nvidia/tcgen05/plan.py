"""Fitting a dot to `tcgen05.mma`, which covers 64 or 128 rows, up to 256 columns, and 32 bytes of K."""

from __future__ import annotations

import math
from dataclasses import dataclass

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.coalescing import Coalescing
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.hooks import DotPlan, DotPlanner
from terrazzo.codegen.simt.layouts.conversion import staging
from terrazzo.codegen.simt.layouts.layout import Layout, SharedLayout
from terrazzo.ir import Function, Kind, Op, ops, record
from terrazzo.ir.types import f32, f64, u8

from terrazzo_nvidia.factors import Factor, transposing_loads
from terrazzo_nvidia.tcgen05.layouts import QUARTER_BITS, TensorLayout
from terrazzo_nvidia.tcgen05.scales import ScaleBlocks, can_copy, scale_loads

DEPTH_BYTES, MOST_ROWS, MOST_COLUMNS = 32, 128, 256


def kind_of(dot: Op) -> str:
    """The instruction's family of types."""
    dtype = dot.operands[0].dtype
    if dot.kind is ops.dot_scaled:
        has_groups_of_16 = 2 * dot.operands[0].shape[-1] == 16 * dot.operands[3].shape[-1]
        return "mxf8f6f4" if dtype is not u8 else "mxf4nvf4" if has_groups_of_16 else "mxf4"
    return (
        "i8"
        if dtype.is_integer
        else "f8f6f4"
        if dtype.kind is Kind.FLOAT8
        else "tf32"
        if dtype is f32
        else "f16"
    )


def can_transpose(kind: str) -> bool:
    """tf32 would need a swizzle of its own."""
    return kind in ("f16", "f8f6f4", "mxf8f6f4", "i8")


@record("nvidia.tcgen05")
@dataclass(frozen=True)
class Tcgen05Plan(DotPlan):
    trips_in_flight = 1

    kind: str
    num_warps: int
    #: For each operand, where it is in tensor memory. None is shared memory.
    operands: tuple[TensorLayout | None, ...]
    #: Whether the scales get there from shared memory, and not from registers.
    copies_scales: bool = False

    def factor(self, dot: Op, which: int) -> Factor:
        return Factor.of(dot, which, can_transpose(self.kind))

    def register_layout(self, which: int) -> Layout | None:
        layout = None if which > 2 and self.copies_scales else self.operands[which]
        return layout.in_registers(self.num_warps) if layout else None

    def buffer_layout(self, dot: Op, which: int, writer: Layout) -> SharedLayout:
        if which > 2:
            return ScaleBlocks.of(dot.operands[which]).shared
        return self.factor(dot, which).panels_for(writer).shared

    def can_read(self, dot: Op, which: int, shared: SharedLayout) -> bool:
        if which > 2:
            return ScaleBlocks.of(dot.operands[which]).lie_in(shared)
        return self.factor(dot, which).panels_in(shared) is not None

    def staging_layout(self, dot: Op, which: int, hardware: Hardware) -> Layout | None:
        return (
            None
            if which > 2 or can_transpose(self.kind)
            else self.factor(dot, which).transposing_layout(hardware)
        )


@dataclass(frozen=True)
class Tcgen05Planner(DotPlanner):
    has_integers: bool

    def fits(self, dot: Op, hardware: Hardware) -> bool:
        (a, b, c, *scales), warps = dot.operands, hardware.num_warps
        if scales:
            group = a.shape[-1] * (1 + (a.dtype is u8)) // scales[0].shape[-1]
            has_types = c.shape[-2] >= MOST_ROWS and (group == 32 or a.dtype is u8)
        else:
            exact = {(x.a_dtype, x.b_dtype, x.c_dtype): x.precision for x in hardware.matrix_instructions}
            has_types = exact.get((a.dtype, b.dtype, c.dtype)) in ("ieee", dot.attrs["precision"])
        has_types &= a.dtype is not f64 and (self.has_integers or kind_of(dot) != "i8")
        (*batch, m, n), depth = c.shape, a.shape[-1] * a.dtype.bytes
        has_shape = math.prod(batch) == 1 and m >= 64 and n >= 8 and depth >= DEPTH_BYTES
        return has_types and has_shape and _occupies(TensorLayout.of_matrix(c.type, 1), warps)

    def takes_scaled(self, dot: Op, hardware: Hardware) -> bool:
        return self.fits(dot, hardware)

    def plan(self, dot: Op, hardware: Hardware, chained: bool, a_layout: Layout | None) -> Tcgen05Plan | None:
        """`a` goes to tensor memory if another product made it, and it need not leave its warps for that."""
        if not self.fits(dot, hardware):
            return None
        (a, _, c, *scales), warps, held = dot.operands, hardware.num_warps, None
        if a_layout is not None:
            layout = TensorLayout.of_matrix(a.type, 4 // a.dtype.bytes)
            if _occupies(layout, warps):
                held = (
                    None
                    if staging(a_layout, layout.in_registers(warps), 0, a.dtype.bytes, hardware)
                    else layout
                )
        operands = (
            held,
            None,
            TensorLayout.of_matrix(c.type, 1),
            *(TensorLayout.of_scales(x.type) for x in scales),
        )
        return Tcgen05Plan(kind_of(dot), warps, operands, can_copy(dot))

    def load_layouts(
        self, function: Function, coalescing: Coalescing, hardware: Hardware
    ) -> dict[Op, Layout]:
        def reads_along_k(dot: Op) -> bool:
            return self.fits(dot, hardware) and not can_transpose(kind_of(dot))

        layouts = transposing_loads(function, coalescing, hardware, reads_along_k)
        for dot in function.body.walk():
            if dot.kind is ops.dot_scaled and can_copy(dot) and self.fits(dot, hardware):
                layouts |= scale_loads(dot, coalescing, hardware)
        return layouts


def _occupies(layout: TensorLayout, num_warps: int) -> bool:
    """Whether each warp has its own part of the tile."""
    return layout.warpgroups(num_warps) << QUARTER_BITS == num_warps


def uses_tcgen05(op: Op, hardware: Hardware) -> bool:
    """For an op that has no plan yet."""
    planners = (each for each in hardware.dot_planners if isinstance(each, Tcgen05Planner))
    return op.kind in simt.PRODUCTS and any(each.fits(op, hardware) for each in planners)
