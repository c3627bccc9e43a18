"""Keeping denormals in a product of bf16 tiles, whose instruction takes and gives them as zero."""

from __future__ import annotations

import functools

from terrazzo.codegen.llvm import Reg, constant, type_suffix
from terrazzo.ir import ops
from terrazzo.ir.types import f32, i32, u16

from terrazzo_cpu.emit.context import ORIGIN, Context, Coord, Index
from terrazzo_cpu.emit.vectors import TRUE, VectorWriter, as_pointer_to, index
from terrazzo_cpu.schedule.steps import Dot

_FRACTION_BITS, _BIAS = 7, 127
#: If two exponent fields sum to this, the product is a multiple of 2^-126, and so is any sum of such.
_SAFE_EXPONENTS = 2 * (_BIAS + _FRACTION_BITS) - 126
_UNROLLING = 8


def may_meet_denormals(context: Context, dot: Dot, matrix: Index) -> Reg:
    """Whether a factor, a product or a sum of products could be denormal, going by the least magnitudes."""
    w, (left, right, _) = context.w, dot.op.operands

    (rows, columns), panel = right.shape[-2:], dot.panels.panel
    *_, wanted_rows, wanted_columns = context.extents(dot, dot.op.result.shape)
    first, second = _Least(w), _Least(w)
    with w.count(0, wanted_rows) as row:
        first.scan(context.place(dot.left, (*matrix, Coord(row), ORIGIN)).pointer, left.shape[-1])
    whole = columns - columns % panel
    with w.count(0, w.op(ops.minimum, wanted_columns, whole), panel) as column:
        second.scan(context.place(dot.panels, (*matrix, ORIGIN, Coord(column))).pointer, 2 * rows * panel)
    if whole < columns:  # the rest of the last panel holds rubbish
        with w.count(0, rows) as row:
            start = context.place(dot.panels, (*matrix, Coord(row), Coord(index(whole)))).pointer
            second.scan(start, 2 * (columns - whole))
    ours, its = first.exponent(), second.exponent()
    has_denormal = w.op(ops.eq, w.op(ops.minimum, ours, its), 0)
    return w.op(ops.or_, has_denormal, w.op(ops.lt, w.op(ops.add, ours, its), _SAFE_EXPONENTS))


class _Least:
    """The least magnitude but zero among bf16 numbers."""

    def __init__(self, w: VectorWriter) -> None:
        self._w, self._lanes = w, w.native_lanes(u16)
        self._least = w.variable(u16, self._lanes, constant(0xFFFF, u16))

    def scan(self, start: Reg, count: int) -> None:
        w, start, step = self._w, as_pointer_to(start, u16), _UNROLLING * self._lanes
        if whole := count - count % step:
            with w.count(0, whole, step) as at:
                self._take(w.offset(start, at), step)
        self._take(w.offset(start, whole), count - whole)

    def _take(self, start: Reg, count: int) -> None:
        w, lanes, keys = self._w, self._lanes, []
        for at in range(0, count, lanes):
            inside = TRUE if at + lanes <= count else w.below(index(at), index(count), lanes)
            bits = w.load_row(w.offset(start, at), lanes, inside, constant(0, u16))
            # Doubling drops the sign, and the subtraction makes zero the greatest.
            keys.append(w.op(ops.sub, w.op(ops.add, bits, bits), 1))
        keys.append(self._least.get())
        self._least.set(functools.reduce(functools.partial(w.op, ops.minimum), keys))

    def exponent(self) -> Reg:
        """The exponent field of that magnitude, or one less."""
        w, name = self._w, f"llvm.vector.reduce.umin.{type_suffix(u16, self._lanes)}"
        return w.op(ops.shr, w.cast(w.call(name, u16, 1, self._least.get()), i32), _FRACTION_BITS + 1)


def multiply_widened(w: VectorWriter, left: Reg, right: Reg, total: Reg) -> Reg:
    """What `vdpbf16ps` does to lanes of two bf16 each, but in f32, which keeps denormals."""
    for kind, operand in (ops.and_, -1 << 16), (ops.shl, 16):
        ours, its = (w.op(ops.bitcast, w.op(kind, pairs, operand), dtype=f32) for pairs in (left, right))
        total = w.multiply_add(ours, its, total)
    return total
