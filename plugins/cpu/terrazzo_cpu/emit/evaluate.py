"""Evaluate tiles at one index of a loop nest, a vector at a time.

What is the same in every lane stays a scalar, so the row part of an address or a mask costs no vector work.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.ir import Op, Value, ops
from terrazzo.ir.types import f32, i1, i32, i64, u8, u32, u64
from terrazzo.passes import source_axes

from terrazzo_cpu.emit.context import ORIGIN, Context, Coord, Index
from terrazzo_cpu.emit.division import divide_by_scalar
from terrazzo_cpu.emit.vectors import TRUE, index
from terrazzo_cpu.schedule.steps import dense_strides


class _Addresses(NamedTuple):
    """A scalar pointer, and in each lane an offset from it, if there is one."""

    base: Reg
    offsets: Reg | None = None
    #: The distance from each lane to the next, where that is known without looking at the offsets.
    step: Reg | None = None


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
        self._assumed = assumed or Assumptions()
        self.masked_out = self._assumed.masked_out
        self._known: dict[tuple[Value, Index], Reg] = {}

    def get(self, value: Value, at: Index = ()) -> Reg:
        if not value.shape:
            return constant(1, value.dtype) if value in self._assumed.scalars else self.context.scalars[value]
        reg = self._known.get((value, at))
        if reg is None:
            if not value.dtype.is_pointer and (run := self._assumed.runs.get((value, at))):
                reg = self.w.ramp(*run, self.lanes)
            elif value.op and self._is_evaluated_here(value):
                reg = self.compute(value.op, at)
            else:
                reg = self._read(value, at, value)
            self._known[value, at] = reg
        return reg

    def define(self, value: Value, at: Index, reg: Reg) -> None:
        self._known[value, at] = reg

    def _is_evaluated_here(self, value: Value) -> bool:
        return value in self._computed or value in self.context.schedule.recomputed

    def _read(self, stored: Value, at: Index, seen_as: Value) -> Reg:
        buffer = self.context.schedule.buffers[stored]
        return self.context.read(
            buffer, self.context.place(buffer, at, seen_as.shape), self.lanes, self.valid
        )

    def compute(self, op: Op, at: Index) -> Reg:
        w, kind = self.w, op.kind
        if (view := self.look_through(op, at)) is not None:
            return self.get(*view)
        if kind is ops.reshape:
            return self._read(op.operands[0], at, op.result)
        if kind is ops.iota:
            return self._position(at[0])
        if kind is ops.interval:
            if (op.operands[0], op.operands[1], at[0]) in self._assumed.intervals:
                return TRUE
            start, stop, position = self.get(op.operands[0]), self.get(op.operands[1]), self._position(at[0])
            return w.both(
                TRUE if start.known == 0 else w.op(ops.le, start, position), w.op(ops.lt, position, stop)
            )
        if kind is ops.strided:
            return self._pointers(self._strided(op, at))
        if kind is ops.gather:
            return self._gather(op, at)
        if kind is ops.load:
            return self._load(op, at)
        operands = []
        for operand in op.operands:
            operands.append(self.get(operand, at))
        if kind is ops.div and self._assumed.waits_for_divider:
            dividend, divisor = operands
            if dividend.dtype is f32 and divisor.lanes == 1 < dividend.lanes:
                return divide_by_scalar(w, dividend, divisor)
        return self.context.apply(op, operands, self.valid)

    def _position(self, coord: Coord) -> Reg:
        return self.w.ramp(self.w.cast(coord.first, i32), coord.step, self.lanes)

    def look_through(self, op: Op, at: Index) -> tuple[Value, Index] | None:
        """If `op` only rearranges or chooses, the element of its operand that it gives."""
        if op.kind is ops.guarded:
            guard, structured, general = op.operands
            return structured if guard in self._assumed.scalars else general, at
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
        offsets = w.op(ops.mul, w.cast(picked, i32), dense_strides(source.shape)[axis])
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

    def _strided(self, op: Op, at: Index) -> _Addresses:
        w, (base, *strides) = self.w, (self.get(operand) for operand in op.operands)
        offset = step = index(0)
        for coord, stride in zip(at, strides, strict=True):
            offset = w.op(ops.add, offset, w.op(ops.mul, coord.first, stride))
            step = w.op(ops.add, step, w.op(ops.mul, stride, coord.step))
        return self._stepping(w.offset(base, offset), step)

    def _stepping(self, first: Reg, step: Reg) -> _Addresses:
        if step.known == 0 or self.lanes == 1:
            return _Addresses(first)
        return _Addresses(first, self.w.op(ops.mul, self.w.ramp(index(0), 1, self.lanes), step), step)

    def first_address(self, pointer: Value, at: Index) -> Reg:
        """Of a pointer that is known to step evenly here."""
        return self._addresses(pointer, at).base

    def _addresses(self, pointer: Value, at: Index) -> _Addresses:
        """Keeps the offsets narrow and apart from the base, so that testing them is cheap."""
        w, op = self.w, pointer.op
        if run := self._assumed.runs.get((pointer, at)):
            return self._stepping(run[0], index(run[1]))
        if op is not None and pointer.shape and self._is_evaluated_here(pointer):
            if op.kind is ops.strided:
                return self._strided(op, at)
            if (view := self.look_through(op, at)) is not None:
                return self._addresses(*view)
            if op.kind is ops.addptr:
                addresses, offset = self._addresses(op.operands[0], at), self.get(op.operands[1], at)
                if offset.lanes == 1:
                    return addresses._replace(base=w.offset(addresses.base, offset))
                if addresses.offsets is not None:
                    offset = w.op(ops.add, w.cast(addresses.offsets, i64), w.cast(offset, i64))
                return _Addresses(addresses.base, offset if offset.dtype.bits >= 32 else w.cast(offset, i32))
        return _Addresses(self.get(pointer, at))

    def _pointers(self, addresses: _Addresses) -> Reg:
        return (
            addresses.base if addresses.offsets is None else self.w.offset(addresses.base, addresses.offsets)
        )

    def as_row(self, pointer: Value, at: Index) -> tuple[Reg, Reg]:
        return self._as_row(self._addresses(pointer, at))

    def _as_row(self, addresses: _Addresses) -> tuple[Reg, Reg]:
        """Whether the lanes' addresses are consecutive, and the first of them."""
        w, (base, offsets, step) = self.w, addresses
        if step is not None:
            return w.op(ops.eq, step, 1), base
        if offsets is None or base.lanes > 1:
            pointers = w.splat(self._pointers(addresses), self.lanes)
            first = w.lane(pointers, 0)
            return w.all_of(w.op(ops.eq, pointers, w.offset(first, w.ramp(index(0), 1, self.lanes)))), first
        start = w.lane(offsets, 0)
        in_step = w.all_of(w.op(ops.eq, offsets, w.ramp(start, 1, self.lanes)))
        return w.both(in_step, w.op(ops.le, start, start.dtype.highest - self.lanes)), w.offset(base, start)

    def _is_better_looped(self, pointer: Value, at: Index) -> bool:
        """A loop is shorter than a gather's expansion, and will do for a pointer that is mostly strided."""
        guarded, element = pointer.defined_by(ops.guarded), pointer.dtype.pointee
        has_instruction = element is not None and self.w.has_scatter(element)
        assumed = guarded is None or guarded.operands[0] in self._assumed.scalars
        return not (has_instruction or assumed or (pointer, at) in self._assumed.runs)

    def _load(self, op: Op, at: Index) -> Reg:
        w, pointer, volatile = self.w, op.operands[0], op.attrs["volatile"]
        if self.masked_out:
            return self.get(op.operands[1], at)
        other, mask = self.get(op.operands[1], at), w.both(self.get(op.operands[2], at), self.valid)
        addresses = self._addresses(pointer, at)
        if addresses.offsets is None and addresses.base.lanes == 1:
            loaded = w.load_row(addresses.base, 1, w.any_of(mask), w.lane(other, 0), volatile)
            return loaded if mask.lanes == other.lanes == 1 else w.op(ops.select, mask, loaded, other)
        step = None if volatile or addresses.step is None else addresses.step.known
        if mask.known and step in (-1, 2):
            return w.load_spaced(addresses.base, self.lanes, int(step))
        if step in (2, 3, 4) and w.has_masked_access(other.dtype):
            return w.load_masked_spaced(addresses.base, int(step), w.splat(mask, self.lanes), other)
        consecutive, first = self._as_row(addresses)
        if consecutive.known:
            return w.load_row(first, self.lanes, mask, other, volatile)
        result = w.variable(other.dtype, self.lanes)
        with w.when(consecutive) as otherwise:
            result.set(w.load_row(first, self.lanes, mask, other, volatile))
            otherwise()
            if volatile or self._is_better_looped(pointer, at):
                result.set(w.gather_compactly(self._pointers(addresses), mask, other, volatile))
            elif mask.known and addresses.step:
                result.set(w.load_strided(addresses.base, self.lanes, addresses.step))
            else:
                result.set(w.gather(self._pointers(addresses), mask, other))
        return result.get()

    def store(self, pointer: Value, at: Index, value: Reg, mask: Reg) -> None:
        w, addresses = self.w, self._addresses(pointer, at)
        if self.lanes == 1:
            w.store_row(addresses.base, value, mask)
            return
        value, (consecutive, first) = w.splat(value, self.lanes), self._as_row(addresses)
        if consecutive.known:
            w.store_row(first, value, mask)
            return
        with w.when(consecutive) as otherwise:
            w.store_row(first, value, mask)
            otherwise()
            scatter = w.scatter_compactly if self._is_better_looped(pointer, at) else w.scatter
            scatter(w.splat(self._pointers(addresses), self.lanes), value, mask)
