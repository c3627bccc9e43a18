"""Fitting a dot to instructions that a group of warps runs in the background, on shared operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from terrazzo.codegen.simt import gf2
from terrazzo.codegen.simt.coalescing import Coalescing
from terrazzo.codegen.simt.conversion import staging
from terrazzo.codegen.simt.hardware import Fragment, GroupInstruction, Hardware
from terrazzo.codegen.simt.layout import Layout, SharedLayout
from terrazzo.codegen.simt.matrix import NO_BIT, Axes, Bit, Operand, bit_at
from terrazzo.codegen.simt.panels import Panels
from terrazzo.codegen.simt.views import view_of
from terrazzo.ir import Function, Kind, Op, ops

#: The registers that a thread must have beside the sums of one instruction.
_OTHER_REGISTERS = 32


def _is_imprecise(instruction: GroupInstruction) -> bool:
    """Products of 8-bit floats are summed with fewer bits than f32 has, and so apart from the total."""
    return instruction.part.a_dtype.kind is Kind.FLOAT8


def _most_columns(instruction: GroupInstruction, hardware: Hardware) -> int:
    """An instruction's sums cannot be spilled, and imprecise ones must leave room for the total."""
    part = instruction.part
    column_words = part.m * part.c_dtype.bytes / 4 / hardware.warp_size * (1 + _is_imprecise(instruction))
    return min(int((hardware.registers - _OTHER_REGISTERS) / column_words), instruction.most_columns)


def choose_group_instruction(dot: Op, hardware: Hardware) -> GroupInstruction | None:
    a, b, c = dot.operands
    for each in hardware.group_instructions:
        part = each.part
        if (part.a_dtype, part.b_dtype, part.c_dtype) != (a.dtype, b.dtype, c.dtype):
            continue
        fills = c.shape[-2] >= part.m * each.warps and c.shape[-1] >= part.n and a.shape[-1] >= part.k
        exact_enough = not _is_imprecise(each) or dot.attrs["max_imprecise"] >= part.k
        allowed = exact_enough and part.precision in ("ieee", dot.attrs["precision"])
        fills = fills and _most_columns(each, hardware) >= part.n
        if fills and allowed and hardware.num_warps >= each.warps and math.prod(c.shape[:-2]) == 1:
            return each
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

    def choices(self, instruction: GroupInstruction) -> list[Panels]:
        """The ways in which the instruction can read it. The first has its rows along K."""
        found = [Panels.of(self.depth, self.breadth, self.unit)]
        if instruction.transposes and self.unit << len(self.breadth) >= 32:
            found.append(Panels.of(self.breadth, self.depth, self.unit))
        return found

    def panels_for(self, writer: Layout, instruction: GroupInstruction) -> Panels:
        """The one whose rows run the way that neighbouring lanes of `writer` do."""
        choices = self.choices(instruction)
        return choices[-1 if writer.lanes[0] in self.breadth else 0]

    def panels_in(self, shared: SharedLayout, instruction: GroupInstruction) -> Panels | None:
        return next((each for each in self.choices(instruction) if each.shared == shared), None)

    def turning_layout(self, hardware: Hardware) -> Layout:
        """For a tile that is read across K in whole sectors, and written along K without bank conflicts."""
        k, n = self.depth, self.breadth
        if self.unit == 4:
            order = [*n[:3], *k, *n[3:]]
        else:  # a thread reads words, and writes 16 bytes
            order = [*n[2:3], *k[4:6], *n[3:5], *k[6:], *n[5:], *k[3:1:-1]]
        return Layout.dealt(1 << len(k) + len(n), order, hardware.lane_bits, hardware.warp_bits)


def turned_loads(function: Function, coalescing: Coalescing, hardware: Hardware) -> dict[Op, Layout]:
    """The layouts of the loads that run across K, and whose products can only read along it."""
    layouts = {}
    for dot in function.body.walk() if hardware.group_instructions else ():
        instruction = choose_group_instruction(dot, hardware) if dot.kind is ops.dot else None
        for which in (0, 1) if instruction and not instruction.transposes else ():
            factor, source = Factor.of(dot, which), dot.operands[which].op
            layout, across = factor.turning_layout(hardware), factor.breadth[0]
            while source is not None and source.kind in (ops.permute, ops.reshape):
                matrix = view_of(source).matrix
                layout, across = layout.mapped(matrix, layout.size), gf2.apply(matrix, across)
                source = source.operands[0].op
            if (
                source is not None
                and source.kind is ops.load
                and coalescing.neighbours(source)[:1] == [across]
            ):
                layouts[source] = layout
    return layouts


@dataclass(frozen=True)
class GroupPlan:
    instruction: GroupInstruction
    #: The columns of one instruction.
    n: int
    #: Where `a` is, if it is in registers.
    a: Operand | None
    c: Operand
    #: What each bit of a group's number adds to the index of (a, b, c).
    groups: tuple[Bit, ...]
    #: The bits along which the instruction is repeated: over the result, and along K.
    repeats: tuple[Bit, ...]
    steps: tuple[Bit, ...]
    #: After how many steps the sum so far is added to the result at full precision. None is never.
    exact_every: int | None


def plan_group(dot: Op, hardware: Hardware, chained: bool, a_layout: Layout | None) -> GroupPlan | None:
    """`a` stays in registers if it comes from another product, in `a_layout`, and need not leave its warps.

    So that it need not, the groups of a `chained` product that has too few rows for them all repeat it.
    """
    if (instruction := choose_group_instruction(dot, hardware)) is None:
        return None
    part, axes, members = instruction.part, Axes(dot), gf2.log2(instruction.warps)
    rows, columns = axes.m[gf2.log2(part.m) :], axes.n[gf2.log2(part.n) :]
    warps = []
    for _ in range(hardware.warp_bits):
        splits = columns and not (chained and a_layout is None)
        warps.append(rows.pop(0) if rows else columns.pop() if splits else NO_BIT)
    widest = gf2.log2(_most_columns(instruction, hardware) // part.n)

    def operand(which: int, fragment: Fragment, across: Sequence[Bit], more: Sequence[Bit]) -> Operand:
        lanes = tuple(bit_at(step, axes.m, across)[which] for step in fragment.lanes)
        elements = [*(bit_at(step, axes.m, across) for step in fragment.elements), *more]
        layout = Layout(axes.sizes[which], lanes, tuple(bit[which] for bit in warps))
        return Operand(layout, tuple(bit[which] for bit in elements))

    a, c = operand(0, part.a, axes.k, ()), operand(2, part.c, axes.n, columns[:widest])
    held = a_layout is not None and not staging(a_layout, a.layout, 0, part.a_dtype.bytes, hardware)
    return GroupPlan(
        instruction,
        part.n << len(columns[:widest]),
        a if held else None,
        c,
        tuple(warps[members:]),
        (*columns[widest:], *rows),
        tuple(axes.k[gf2.log2(part.k) :]),
        dot.attrs["max_imprecise"] // part.k if _is_imprecise(instruction) else None,
    )
