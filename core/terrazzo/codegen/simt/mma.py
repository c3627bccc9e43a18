"""Fitting a dot to a warp's matrix instruction (MMA): which one, and which bits go to which threads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from terrazzo.codegen.simt.hardware import Fragment, Hardware, MatrixInstruction, Step
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.layout import Layout, axis_bits
from terrazzo.ir import DType, Op, record

#: The most multiply-adds in the body of the loop of a dot that has no matrix instruction.
_LOOP_BODY = 512


def choose_instruction(
    hardware: Hardware,
    dtypes: Sequence[DType],
    precision: str,
    sizes: Sequence[int],
    by_rows: bool = False,
    by_columns: bool = False,
) -> MatrixInstruction | None:
    """For a product of these (a, b, c) types and (m, n, k) sizes. Too few rows or columns are repeated.

    With `by_rows` or `by_columns`, the warps are to divide only that axis among them.
    """
    m, n, k = sizes
    usable = [
        each
        for each in hardware.matrix_instructions
        if (each.a_dtype, each.b_dtype, each.c_dtype) == tuple(dtypes)
        if each.precision in ("ieee", precision) and each.k <= k
    ]
    down, across = (hardware.num_warps if split else 1 for split in (by_rows, by_columns))
    fitting = (each for each in usable if each.m * down <= m and each.n * across <= n)
    filled = (each for each in fitting if each.m * each.n * hardware.num_warps <= m * n)
    return next(filled, min(usable, key=lambda each: each.m * each.n, default=None))


@record("operand")
@dataclass(frozen=True)
class Operand:
    """A layout, and the offset of each element of an instruction's fragment from the first."""

    layout: Layout
    elements: tuple[int, ...]

    @property
    def registers(self) -> tuple[int, ...]:
        """The bits that vary within a thread, with those that are packed together first."""
        return tuple(dict.fromkeys([*filter(None, self.elements), *gf2.bits(self.layout.register_mask)]))


@record("mma")
@dataclass(frozen=True)
class MatrixPlan:
    instruction: MatrixInstruction
    #: Whether the instruction computes the transpose: it is given `b` for its `a`, and `a` for its `b`.
    swapped: bool
    a: Operand
    b: Operand
    c: Operand
    #: The bits along which the instruction is repeated, each as its bit of (a, b, c). K comes last.
    repeats: tuple[tuple[int, int, int], ...]
    #: For a `dot_scaled`, the scales of `a` and of `b`.
    scales: tuple[Operand, ...] = ()


class Axes:
    """The bits of the batch, m, n and k, each as its bit in the index of (a, b, c)."""

    def __init__(self, dot: Op) -> None:
        a, b, c = (value.shape for value in dot.operands[:3])
        self.sizes = [value.type.size for value in dot.operands[:3]]
        self.m = [(x, 0, z) for x, z in zip(axis_bits(a, -2), axis_bits(c, -2), strict=True)]
        # In a `paired_dot`, the last bit of n chooses the block that has `b`.
        self.n = [
            (0, y, z) for y, z in itertools.zip_longest(axis_bits(b, -1), axis_bits(c, -1), fillvalue=0)
        ]
        # Beside a factor of fp8, one of fp4 lacks the lowest bit of K, which is within its bytes.
        along_k = itertools.zip_longest(axis_bits(a, -1)[::-1], axis_bits(b, -2)[::-1], fillvalue=0)
        self.k = [(x, y, 0) for x, y in along_k][::-1]
        a_step, b_step, c_step = (math.prod(shape[-2:]) for shape in (a, b, c))
        self.batch = [(a_step * i, b_step * i, c_step * i) for i in gf2.bits(math.prod(c[:-2]) - 1)]


Bit = tuple[int, int, int]
NO_BIT: Bit = (0, 0, 0)


def bit_at(step: Step, rows: Sequence[Bit], columns: Sequence[Bit]) -> Bit:
    along, position = (rows, gf2.log2(step[0])) if step[0] else (columns, gf2.log2(step[1]))
    return along[position] if 0 <= position < len(along) else NO_BIT


def plan_matrix(
    dot: Op, hardware: Hardware, by_rows: bool, a_layout: Layout | None, stored_bytes: int
) -> MatrixPlan | None:
    """`by_rows` gives each warp whole rows, so that one product can feed the next without leaving it.

    If `a` comes from such a product, K is ordered so that it is already in place in `a_layout`.
    `stored_bytes` is the size in shared memory of the narrower factor's elements.
    """
    a, b, c, *scales = dot.operands
    axes, precision = Axes(dot), dot.attrs.get("precision", "ieee")
    sizes = (*c.shape[-2:], 1 << len(axes.k))
    instruction = choose_instruction(hardware, (a.dtype, b.dtype, c.dtype), precision, sizes, by_rows)
    if instruction is None:
        return None
    # A thread should hold neighbours in a row of the result, which is how both stores and dots want them.
    mirror = choose_instruction(
        hardware, (b.dtype, a.dtype, c.dtype), precision, (sizes[1], sizes[0], sizes[2]), False, by_rows
    )
    swapped = mirror is not None and all(rows for rows, _ in mirror.c.elements)
    m, n, fragments = instruction.m, instruction.n, (instruction.a, instruction.b, instruction.c)
    if mirror is not None and swapped:
        instruction, m, n = mirror, mirror.n, mirror.m
        fragments = (mirror.b.transposed(), mirror.a.transposed(), mirror.c.transposed())

    as_matrices = hardware.loads_matrices and stored_bytes == a.dtype.bytes
    if scales:  # a scale is for neighbours, so K keeps its order
        k = axes.k
    else:
        k = _order_k(axes, fragments[0], instruction.k, a_layout, 0 if as_matrices else stored_bytes)
    batch, rows, columns = axes.batch[:], axes.m[gf2.log2(m) :], axes.n[gf2.log2(n) :]
    warps = []
    for _ in range(hardware.warp_bits):
        taller = by_rows or m << len(rows) >= n << len(columns)
        longest = batch or (rows if taller else columns) or rows or columns
        warps.append(longest.pop(0) if longest else NO_BIT)

    def operand(which: int, down: Sequence[Bit], across: Sequence[Bit]) -> Operand:
        lanes = tuple(bit_at(step, down, across)[which] for step in fragments[which].lanes)
        elements = tuple(bit_at(step, down, across)[which] for step in fragments[which].elements)
        return Operand(Layout(axes.sizes[which], lanes, tuple(bit[which] for bit in warps)), elements)

    operands = operand(0, axes.m, k), operand(1, k, axes.n), operand(2, axes.m, axes.n)
    return MatrixPlan(
        instruction, swapped, *operands, (*columns, *rows, *batch, *k[gf2.log2(instruction.k) :])
    )


def plan_scaled(dot: Op, hardware: Hardware, by_rows: bool = False) -> MatrixPlan | None:
    """`plan_matrix` for a `dot_scaled`. Each warp holds the scales of the rows and columns that it has."""
    scale, axes = dot.operands[3], Axes(dot)
    usable = tuple(
        each
        for each in hardware.scaled_instructions
        if each.scaling and each.scaling.dtype is scale.dtype
        if each.k * scale.shape[-1] == each.scaling.groups << len(axes.k)
    )
    plan = plan_matrix(dot, replace(hardware, matrix_instructions=usable), by_rows, None, 1)
    if plan is None or (scaling := plan.instruction.scaling) is None:
        return None

    def operand(which: int, fragment: Fragment) -> Operand:
        matrix, groups = scale_bits(dot, which), axes.k[len(axes.k) - gf2.log2(scale.shape[-1]) :]
        lanes, elements = (
            tuple(gf2.apply(matrix, bit_at(step, (axes.m, axes.n)[which], groups)[which]) for step in steps)
            for steps in (fragment.lanes, fragment.elements)
        )
        warps = tuple(gf2.apply(matrix, bit) for bit in (plan.a, plan.b)[which].layout.warps)
        return Operand(Layout(dot.operands[3 + which].type.size, lanes, warps), elements)

    fragments = (scaling.b, scaling.a) if plan.swapped else (scaling.a, scaling.b)
    return replace(plan, scales=tuple(map(operand, (0, 1), fragments)))


def scale_bits(dot: Op, which: int) -> list[int]:
    """For each index bit of a factor, the bit that it sets in the index of its scale, or zero."""
    axes, scales = Axes(dot), dot.operands[3 + which]
    groups = axes.k[len(axes.k) - gf2.log2(scales.shape[-1]) :]
    places = {bit[which]: 1 << k for k, bit in enumerate([*groups, *(axes.m, axes.n)[which], *axes.batch])}
    return [places.get(bit, 0) for bit in gf2.bits(axes.sizes[which] - 1)]


def _order_k(
    axes: Axes, fragment: Fragment, depth: int, held: Layout | None, element_bytes: int
) -> list[Bit]:
    """The tile's bits of K, in the order that the instruction takes them. Any order gives the same sum."""
    lanes = {lane: gf2.log2(k) for lane, (_, k) in enumerate(fragment.lanes) if k}
    by_a_bit = {bit[0]: bit for bit in axes.k}
    if held is not None and all(held.lanes[lane] in by_a_bit for lane in lanes):
        fixed = {position: by_a_bit[held.lanes[lane]] for lane, position in lanes.items()}
    elif element_bytes and lanes:
        # Give each lane up to 16 neighbouring bytes, to read at once for several instructions.
        first = max(
            gf2.log2(depth) - len(lanes), min(gf2.log2(16 // element_bytes), len(axes.k) - len(lanes))
        )
        fixed = dict(zip(sorted(lanes.values()), axes.k[first:], strict=False))
    else:
        return axes.k
    rest = (bit for bit in axes.k if bit not in fixed.values())
    return [fixed.get(position) or next(rest) for position in range(len(axes.k))]


def scalar_layout(dot: Op, hardware: Hardware) -> Layout:
    """For a dot by multiply-adds: each thread has a block of the result that is as square as can be."""
    axes = Axes(dot)
    rows, columns = [bit[2] for bit in axes.m], [bit[2] for bit in axes.n]
    spare = len(rows + columns + axes.batch) - hardware.lane_bits - hardware.warp_bits
    held_columns = min(max((spare + 1) // 2, 0), len(columns))
    # Up to four neighbouring columns stay together, for one wide access.
    columns = columns[min(held_columns, 2) :][: len(columns) - held_columns]
    order = [*columns[:3], *rows[:2], *columns[3:], *(bit[2] for bit in axes.batch), *rows[2:]]
    return Layout.dealt(axes.sizes[2], order, hardware.lane_bits, hardware.warp_bits)


@dataclass(frozen=True)
class ScalarPlan:
    """A loop over K. `elements` has the bits of an operand that one trip reads."""

    a: Operand
    b: Operand
    #: As in `MatrixPlan`, for one trip.
    repeats: tuple[Bit, ...]
    #: The bits of K that count trips.
    trips: tuple[Bit, ...]


def plan_scalar(dot: Op, layout: Layout) -> ScalarPlan:
    axes = Axes(dot)
    by_c_bit = {bit[2]: bit for bit in (*axes.n, *axes.m, *axes.batch)}
    held = [by_c_bit[bit] for bit in gf2.bits(layout.register_mask)]
    unrolled = min(max(gf2.log2(_LOOP_BODY) - len(held), 0), 3)
    repeats = (*held, *axes.k[:unrolled])

    def operand(which: int) -> Operand:
        matrix = [by_c_bit[bit][which] for bit in gf2.bits(layout.size - 1)]
        return Operand(
            layout.mapped(matrix, axes.sizes[which]), tuple(sorted(filter(None, (x[which] for x in repeats))))
        )

    return ScalarPlan(operand(0), operand(1), repeats, tuple(axes.k[unrolled:]))
