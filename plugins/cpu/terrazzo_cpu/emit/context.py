"""What every part of the emitter shares: the writer, the schedule, and the registers of scalars."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.errors import CompilationError
from terrazzo.ir import Block, Op, Shape, Value, ops
from terrazzo.ir.types import i1, i32, i64, pointer_to, u8
from terrazzo.passes import Bound
from terrazzo.plugin import DebugSites

from terrazzo_cpu.emit.vectors import TRUE, VectorWriter, as_pointer_to, index
from terrazzo_cpu.schedule.steps import PANEL_COLUMNS, Buffer, Dot, Extent, Schedule, Step, dense_strides

SCRATCH = Reg(pointer_to(u8), 1, "%scratch")


class Coord(NamedTuple):
    """An index along one axis: `first` in lane 0, and `step` more in each lane after it."""

    first: Reg
    step: int = 0


Index = tuple[Coord, ...]
ORIGIN = Coord(index(0))
#: In elements. No vector runs along an axis whose stride is a register.
Strides = Sequence[int | Reg]
#: A step that stops short of a row's end goes on to a multiple of this, so that no panel is part rubbish.
_COLUMN_MULTIPLE = 64


class Place(NamedTuple):
    """Elements of a buffer: the first one's address, and the distance from each lane to the next."""

    pointer: Reg
    step: int


@dataclass(eq=False, repr=False)
class Context:
    w: VectorWriter
    schedule: Schedule
    #: Emits a region over scalars, and returns what it yields.
    run_region: Callable[[Block, Sequence[Reg]], list[Reg]]
    #: The kernel returns the number of the assertion that failed.
    sites: DebugSites
    scalars: dict[Value, Reg] = field(default_factory=dict)
    #: Where the tile of each borrowed buffer starts, and its strides.
    borrowed: dict[Buffer, tuple[Reg, Strides]] = field(default_factory=dict)

    def stop_of(self, bound: Bound, size: int) -> Reg:
        """The index from which the mask is surely false."""
        stop = self.w.cast(self.scalars[bound.stop], i64)
        return self.w.op(ops.select, self.scalars[bound.guard], stop, size) if bound.guard else stop

    def extent(self, bounds: Extent, size: int, multiple: int = 1) -> Reg:
        """The greatest of these bounds, rounded up to a multiple of a power of two."""
        if not bounds or size <= multiple:
            return index(size)
        w = self.w
        stop = w.op(ops.add, w.greatest(self.stop_of(bound, size) for bound in bounds), multiple - 1)
        return w.op(ops.minimum, w.op(ops.and_, stop, -multiple), size)

    def extents(self, step: Step, shape: Shape) -> list[Reg]:
        """How far along each axis a step must go."""
        extents = []
        for axis, bounds in enumerate(step.wanted or [None] * len(shape)):
            are_columns = axis == len(shape) - 1 or any(bound.axis == PANEL_COLUMNS for bound in bounds or ())
            extents.append(self.extent(bounds, shape[axis], _COLUMN_MULTIPLE if are_columns else 1))
        return extents

    def layout_of(self, buffer: Buffer) -> tuple[Reg, Strides]:
        return self.borrowed.get(buffer) or (self.start_of(buffer), dense_strides(buffer.type.shape))

    def left_layout(self, dot: Dot) -> tuple[Reg, Strides]:
        start, strides = self.layout_of(dot.left)
        return start, [strides[axis] for axis in dot.left_order]

    def start_of(self, buffer: Buffer) -> Reg:
        return as_pointer_to(self.w.offset(SCRATCH, buffer.root.offset), buffer.type.dtype)

    def locate(self, pointer: Reg, strides: Strides, at: Index) -> Place:
        w, constant_part, step = self.w, 0, 0
        for (first, lane_step), stride in zip(at, strides, strict=True):
            if isinstance(stride, int):
                first, number = w.terms(first)
                constant_part, step = constant_part + number * stride, step + lane_step * stride
            if first.known != 0:
                pointer = w.offset(pointer, first if stride == 1 else w.op(ops.mul, first, stride))
        return Place(w.offset(pointer, constant_part), step)

    def place(self, buffer: Buffer, at: Index, shape: Shape | None = None) -> Place:
        """Where an element is. `shape` reads the buffer as if it had that one."""
        if buffer in self.borrowed:
            return self.locate(*self.borrowed[buffer], at)
        shape = buffer.type.shape if shape is None else shape
        if not buffer.panel:
            return self.locate(self.start_of(buffer), dense_strides(shape), at)
        column, width = at[-1], buffer.panel
        panel = Coord(self.w.instruction("udiv", column.first, index(width)))
        within = Coord(self.w.instruction("urem", column.first, index(width)), column.step)
        strides = dense_strides((*shape[:-2], math.ceil(shape[-1] / width), shape[-2], width))
        return self.locate(self.start_of(buffer), strides, (*at[:-2], panel, at[-2], within))

    def read(self, buffer: Buffer, place: Place, lanes: int, valid: Reg = TRUE) -> Reg:
        """Lanes that are not `valid` hold rubbish."""
        w, (pointer, step) = self.w, place
        if step in (0, 1) or lanes == 1:
            loaded = w.load(pointer, lanes if step else 1)
        elif valid.known and -1 <= step <= 4:
            lowest = min(step * (lanes - 1), 0)
            around = w.load(w.offset(pointer, lowest), lanes * abs(step))
            loaded = w.shuffle(around, [lane * step - lowest for lane in range(lanes)])
        else:
            pointers = w.offset(pointer, w.ramp(constant(0, i32), step, lanes))
            loaded = w.gather(
                pointers, valid, constant(0, u8 if buffer.type.dtype is i1 else buffer.type.dtype)
            )
        return w.op(ops.ne, loaded, 0) if buffer.type.dtype is i1 else loaded

    def write(self, place: Place, value: Reg, lanes: int, valid: Reg = TRUE) -> None:
        w, (pointer, step) = self.w, place
        value = w.splat(w.cast(value, u8) if value.dtype is i1 else value, lanes)
        if step == 1 or lanes == 1:
            w.store_row(pointer, value, valid)
        else:
            w.scatter(w.offset(pointer, w.ramp(constant(0, i32), step, lanes)), value, valid)

    def apply(self, op: Op, operands: Sequence[Reg], valid: Reg = TRUE) -> Reg:
        """An elementwise op or a constant, on scalars or vectors."""
        if op.kind is ops.const:
            return constant(op.attrs["value"], op.result.dtype)
        if op.kind is ops.patch:
            return self._patch(op, operands, valid)
        if not self.w.supports(op.kind):
            raise CompilationError(f"the CPU back end has no code for `{op.kind.name}`", op.span)
        return self.w.op(op.kind, *operands, **op.attrs)

    def _patch(self, op: Op, operands: Sequence[Reg], valid: Reg) -> Reg:
        w, (value, needed, *inputs) = self.w, operands
        lanes = max(reg.lanes for reg in (*operands, valid))
        needed, result = w.splat(w.both(needed, valid), lanes), w.variable(value.dtype, lanes, value)
        with w.when(w.any_of(needed), likely=False):
            patched, spilled = w.spill(result.get()), [w.spill(reg) for reg in inputs]
            with w.each_lane(needed) as lane:
                (replacement,) = self.run_region(op.regions[0], [w.pick(each, lane) for each in spilled])
                w.store(w.offset(patched.address, lane), replacement)
            result.set(patched.get())
        return result.get()

    def combine(self, op: Op, earlier: Sequence[Reg], later: Sequence[Reg]) -> list[Reg]:
        """Apply the region of a `reduce` or a `scan` to vectors."""
        (region,) = op.regions
        local = dict(zip(region.args, (*earlier, *later), strict=True))
        for inner in region.ops:
            local[inner.result] = self.apply(inner, [local.get(v) or self.scalars[v] for v in inner.operands])
        lanes = max(reg.lanes for reg in (*earlier, *later))
        return [self.w.splat(local.get(value) or self.scalars[value], lanes) for value in region.results]
