"""Evaluate tiles at one index of a loop nest, a vector at a time.

What is the same in every lane stays a scalar, so the row part of an address or a mask costs no vector work.
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import dataclass, field

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.ir import Op, Value, ops
from terrazzo.ir.types import f32, i1, i32, u8, u32, u64
from terrazzo.passes import source_axes

from terrazzo_cpu.emit.accesses import Access
from terrazzo_cpu.emit.context import ORIGIN, Context, Coord, Index
from terrazzo_cpu.emit.division import divide_by_scalar
from terrazzo_cpu.emit.tables import Table
from terrazzo_cpu.emit.vectors import TRUE
from terrazzo_cpu.own_ops import unpaired
from terrazzo_cpu.schedule.steps import Buffer, dense_strides


@dataclass(eq=False, repr=False)
class Assumptions:
    """What is true throughout one part of a row."""

    #: The conditions that hold, and the strides that are 1.
    scalars: set[Value] = field(default_factory=set)
    #: The start and stop of an interval, and the coordinate that lies in it.
    intervals: set[tuple[Value, Value, Coord]] = field(default_factory=set)
    #: For a pointer or an integer at an index, the first lane and the step to the next.
    runs: dict[tuple[Value, Index], tuple[Reg, int]] = field(default_factory=dict)
    #: Whether no access of the nest has a live lane.
    masked_out: bool = False
    #: Whether the divider would keep the rest of the work waiting.
    waits_for_divider: bool = False


class Evaluator:
    """One pass through a loop's body. Ask for values outside any branch: they are remembered."""

    def __init__(
        self,
        context: Context,
        lanes: int = 1,
        computed: Collection[Value] = (),
        valid: Reg = TRUE,
        assumed: Assumptions | None = None,
    ) -> None:
        self.context = context
        self.w = context.w
        self.lanes = lanes
        #: Which lanes are inside the tile.
        self.valid = valid
        self._computed = computed
        self.assumed = assumed or Assumptions()
        self.masked_out = self.assumed.masked_out
        self._known: dict[tuple[Value, Index], Reg] = {}
        self._divisions: dict[tuple[Reg, Reg], tuple[Reg, Reg]] = {}

    def get(self, value: Value, at: Index = ()) -> Reg:
        if not value.shape:
            return constant(1, value.dtype) if value in self.assumed.scalars else self.context.scalars[value]
        reg = self._known.get((value, at))
        if reg is None:
            if not value.dtype.is_pointer and (run := self.assumed.runs.get((value, at))):
                reg = self.w.ramp(*run, self.lanes)
            elif value.op and self.evaluates(value):
                reg = self.compute(value.op, at)
            else:
                reg = self._read(value, at, value)
            self._known[value, at] = reg
        return reg

    def define(self, value: Value, at: Index, reg: Reg) -> None:
        self._known[value, at] = reg

    def for_branch(self) -> Evaluator:
        """One that knows what this does, and whose findings this does not learn."""
        branch = copy.copy(self)
        branch._known, branch._divisions = dict(self._known), dict(self._divisions)
        return branch

    def evaluates(self, value: Value) -> bool:
        """Or else reads it from its buffer."""
        return value in self._computed or value in self.context.schedule.recomputed

    def _read(self, stored: Value, at: Index, seen_as: Value) -> Reg:
        buffer = self.context.schedule.buffers[stored]
        if seen_as.dtype is not stored.dtype:
            buffer = Buffer(seen_as.type, buffer.owner, home=buffer)
        return self.context.read(
            buffer, self.context.place(buffer, at, seen_as.shape), self.lanes, self.valid
        )

    def compute(self, op: Op, at: Index) -> Reg:
        w, kind = self.w, op.kind
        if (view := self.look_through(op, at)) is not None:
            return self.get(*view)
        if kind is ops.reshape or kind is unpaired:
            return self._read(op.operands[0], at, op.result)
        if kind is ops.iota:
            return self._position(at[0])
        if kind is ops.interval:
            if (op.operands[0], op.operands[1], at[0]) in self.assumed.intervals:
                return TRUE
            start, stop, position = self.get(op.operands[0]), self.get(op.operands[1]), self._position(at[0])
            return w.both(
                TRUE if start.known == 0 else w.op(ops.le, start, position), w.op(ops.lt, position, stop)
            )
        if kind is ops.strided:
            return Access(self, op.result, at).pointers()
        if kind is ops.gather:
            return self._gather(op, at)
        if kind is ops.load:
            return self._load(op, at)
        operands = []
        for operand in op.operands:
            operands.append(self.get(operand, at))
        if kind in (ops.div, ops.rem) and operands[1].lanes == 1 < operands[0].lanes:
            dividend, divisor = operands
            if dividend.dtype is f32 and self.assumed.waits_for_divider:
                return divide_by_scalar(w, dividend, divisor)
            if not dividend.dtype.is_float and divisor.known is None:
                if (dividend, divisor) not in self._divisions:
                    self._divisions[dividend, divisor] = w.divide_all_by(dividend, divisor)
                return self._divisions[dividend, divisor][kind is ops.rem]
        return self.context.apply(op, operands, self.valid)

    def _position(self, coord: Coord) -> Reg:
        return self.w.ramp(self.w.cast(coord.first, i32), coord.step, self.lanes)

    def look_through(self, op: Op, at: Index) -> tuple[Value, Index] | None:
        """If `op` only rearranges or chooses, the element of its operand that it gives."""
        if op.kind is ops.guarded:
            guard, structured, general = op.operands
            return structured if guard in self.assumed.scalars else general, at
        if op.kind is ops.slice_:
            axis, step = op.attrs["axis"], op.attrs["step"]
            first = self.w.op(ops.add, self.w.op(ops.mul, at[axis].first, step), op.attrs["start"])
            return op.operands[0], (*at[:axis], Coord(first, at[axis].step * step), *at[axis + 1 :])
        if (axes := source_axes(op)) is None:
            return None
        (source,) = op.operands
        return source, tuple(
            ORIGIN if size == 1 else at[axis] for axis, size in zip(axes, source.shape, strict=True)
        )

    def _gather(self, op: Op, at: Index) -> Reg:
        w, (source, indices), axis = self.w, op.operands, op.attrs["axis"]
        buffer, picked = self.context.schedule.buffers[source], self.get(indices, at)
        if picked.dtype.bits < 32:
            picked = w.cast(picked, i32)
        unsigned = w.cast(picked, u64 if picked.dtype.bits == 64 else u32)
        inside = w.both(w.op(ops.lt, unsigned, source.shape[axis]), self.valid)
        row = self.context.place(buffer, (*at[:axis], ORIGIN, *at[axis + 1 :]))
        stride, table = dense_strides(source.shape)[axis], Table(row.pointer, source.shape[axis], picked)
        if (row.step, stride) == (0, 1) and source.dtype is not i1 and table.fits(w):
            return w.op(ops.select, inside, table.look_up(w), constant(0, source.dtype))
        offsets = w.op(ops.mul, w.cast(picked, i32), stride)
        offsets = w.op(ops.add, offsets, w.ramp(constant(0, i32), row.step, self.lanes))
        pointers, zero = (
            w.offset(row.pointer, offsets),
            constant(0, u8 if source.dtype is i1 else source.dtype),
        )
        if self.lanes == 1:
            loaded = w.load_row(pointers, 1, inside, zero)
        else:
            loaded = w.gather(w.splat(pointers, self.lanes), inside, zero)
        return w.op(ops.ne, loaded, 0) if source.dtype is i1 else loaded

    def _load(self, op: Op, at: Index) -> Reg:
        pointer, other, mask = op.operands
        filler = self.get(other, at)
        if self.masked_out:
            return filler
        live = self.w.both(self.get(mask, at), self.valid)
        return Access(self, pointer, at).load(live, filler, op.attrs["volatile"])
