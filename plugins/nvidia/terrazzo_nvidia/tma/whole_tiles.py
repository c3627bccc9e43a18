"""The schedule `tma`: plain pointers load the factors of dots by TMA, in the trips whose tiles are whole.

A loop becomes two. The first has the leading trips in which no mask cuts a tile and no offset wraps, and
the second is the loop as it was, for the rest. A test before them finds how many trips the first may take:
none, if TMA cannot reach the tiles. So TMA needs no bounds and no fallback, and its tensor is simply all the
rows that follow a pointer, which the launcher can describe.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from terrazzo import passes
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Builder, Expr, Op, Type, Value, constant_of, ops, types
from terrazzo.ir.nodes import reachable
from terrazzo.ir.types import i1, i32, i64, u32
from terrazzo.passes import Copier, MaskBounds, Strided, copy_function
from terrazzo.passes.dce import must_run

from terrazzo_nvidia.tensor_maps import ALIGNMENT
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.pointer_walks import EDGES, LONGEST, asks_for_producer, unclamped
from terrazzo_nvidia.tma.selection import fits_a_box
from terrazzo_nvidia.tma.trips import MOST_TRIPS, Irregular, Line, Trips, constant_step

#: The attribute of a function that is too large for shared memory with its loops split.
NO_ROOM = "no_whole_tiles"
#: What may stand between a load and its dot.
_ON_THE_WAY = frozenset({ops.permute, ops.reshape, ops.cast, ops.bitcast})


def split_loops(program: Program) -> None:
    function = program.function
    if NO_ROOM in function.attrs or not any(_factors(op, program.num_stages) for op in function.body.walk()):
        return
    function = passes.recover_accesses(passes.carry_offsets(function))
    function = passes.hoist_invariants(passes.remove_dead_code(function))
    function = passes.remove_dead_code(copy_function(function, lambda b: _Splitter(b, program.num_stages)))
    if any(op.kind is tma.vetted for op in function.body.walk()):
        program.function = function
        program.mark_applied("tma")


def _factors(loop: Op, stages: int) -> list[Op]:
    """The loads that are factors of dots, if `loop` is pipelined, counts upwards and only reads."""
    if loop.kind is not ops.for_ or dict(loop.attrs["hints"]).get("num_stages", stages) < 2:
        return []
    body, step = loop.regions[0], loop.operands[2]
    if step.dtype not in (i32, i64) or not 0 < (constant_of(step) or 0) <= i32.highest:
        return []
    if any(must_run(op) or op.kind in ops.LOOPS for op in body.walk()):
        return []
    factors = reachable(
        (value for op in body.ops if op.kind in simt.PRODUCTS for value in op.operands[:2]),
        lambda x: x.op.operands if x.op and x.op.kind in _ON_THE_WAY else (),
    )
    return [op for op in body.ops if op.kind is ops.load and op.result in factors]


class _Walk(NamedTuple):
    """The boxes that a load takes from the matrix at `base`, trip by trip."""

    #: The axes of the load's tile, with the contiguous one last.
    order: tuple[int, ...]
    base: Expr
    stride: Expr
    row: Line
    column: Line
    #: Each is the elements that a mask leaves along an axis, less the tile's. None may be negative.
    margins: list[Line]


def _walk(load: Op, trips: Trips) -> _Walk:
    """Adds to the conditions of `trips` all that makes the walk true, and fit for TMA."""
    pointer, shape = Strided.of(load.operands[0]), load.result.shape
    if pointer is None or len(shape) != 2 or 1 not in (units := list(map(constant_of, pointer.strides))):
        raise Irregular
    order = (0, 1) if units[1] == 1 else (1, 0)
    rows, columns = (shape[axis] for axis in order)
    if not fits_a_box(Type(load.result.dtype, (rows, columns))):
        raise Irregular
    if pointer.guard:
        trips.require(pointer.guard)
    (base, offset), stride = trips.address(pointer.base), trips.fixed(pointer.strides[order[0]])
    first_row, first_column = _divided(offset.first, stride)
    # A constant step is taken to be along a row, which saves a division.
    is_along = constant_step(offset) is not None and constant_of(stride.value) is None
    row_step, column_step = (stride.like(0), offset.step) if is_along else _divided(offset.step, stride)
    row, column, last = Line(first_row, row_step), Line(first_column, column_step), trips.ends[1]
    in_row = (stride | column.first | column.step) * load.result.dtype.bytes
    trips.conditions += [
        ((offset.first | offset.step) >> 32).eq(0),
        ((base.bitcast(i64) | in_row) & ALIGNMENT - 1).eq(0),
        (row.at(last) + rows <= LONGEST) & (column.at(last) + columns <= stride) & (stride <= LONGEST),
    ]
    return _Walk(order, base, stride, row, column, _margins(load.operands[2], trips))


def _divided(offset: Expr, stride: Expr) -> tuple[Expr, Expr]:
    """In 32 bits, where a division is short."""
    offset, stride = offset.cast(u32), stride.cast(u32)
    return (offset / stride).cast(i64), (offset % stride).cast(i64)


def _margins(mask: Value, trips: Trips) -> list[Line]:
    found, margins = MaskBounds.of(mask), []
    if not found.complete:
        raise Irregular
    for condition in (*found.conditions, *filter(None, (bound.guard for bound in found.bounds))):
        trips.require(condition)
    for bound in found.bounds:
        size = mask.shape[bound.axis]
        start, stop = (trips.exact(unclamped(edge, size)) for edge in (bound.start, bound.stop))
        trips.conditions += [(start.at(trip) <= 0) & (stop.at(trip) >= size) for trip in trips.ends]
        margins.append(Line(stop.first - size, stop.step))
    return margins


class _Splitter(Copier):
    def __init__(self, builder: Builder, stages: int) -> None:
        super().__init__(builder)
        self._stages = stages
        #: Whether a loop around the op being copied asks for a producer.
        self._has_producer = False
        #: While a first loop's body is copied, the walk and the corner of each of its boxes.
        self._boxes: dict[Op, tuple[_Walk, Sequence[Value]]] = {}

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op in self._boxes:
            return [self._load(op, *self._boxes[op])]
        outer, self._has_producer = self._has_producer, self._has_producer or asks_for_producer(op)
        loads = _factors(op, self._stages)
        results = self._split(op, loads) if loads else None
        results = super().copy_op(op) if results is None else results
        self._has_producer = outer
        return results

    def _regular(self, loop: Op, loads: Sequence[Op], last: Expr) -> Iterator[tuple[Op, _Walk]]:
        for load in loads:
            with contextlib.suppress(Irregular):
                yield load, _walk(load, Trips(self, loop, last))

    def _split(self, loop: Op, loads: Sequence[Op]) -> Sequence[Value] | None:
        b, (start, stop, step, *initial) = self.b, self.lookup(loop.operands)
        unsigned = types.integer(start.dtype.bits, signed=False)
        span, stride = (Expr(b, stop) - start).cast(unsigned), Expr(b, step).cast(unsigned)
        total = ((span - 1) / stride).minimum(MOST_TRIPS - 1).cast(i64) + 1
        if not (walks := dict(self._regular(loop, loads, total - 1))):
            return None
        # Masks that close in give a guess at the number of whole trips, and the test is then made for those.
        count = total
        for margin in (each for walk in walks.values() for each in walk.margins):
            if (constant_step(margin) or 0) < 0:
                count = count.minimum(margin.first.maximum(0) / -margin.step + 1)
        count = count.maximum(1).minimum(total)
        trips = Trips(self, loop, count - 1)
        walks = {load: _walk(load, trips) for load in walks}
        holds = functools.reduce(operator.and_, trips.conditions, Expr(b, start) < stop)
        if constant_of(holds.value) is False:
            return None
        passed = holds.where(count, 0) * stride.cast(i64)
        ends = passed.cast(types.u64) >= span.cast(types.u64)
        middle = ends.where(stop, passed.cast(start.dtype) + start).value
        carried = self._whole_trips(loop, walks, [start, middle, step, *initial])
        return self._other_trips(loop, [middle, stop, step, *carried])

    def _other_trips(self, loop: Op, operands: Sequence[Value]) -> Sequence[Value]:
        """The second loop, in a branch so that a program that skips it makes none of its pointers."""
        b, (start, stop, _, *carried) = self.b, operands
        # A producer lends its buffers to no other loop, so this one gets as few as it can.
        hints = dict(loop.attrs["hints"]) | {EDGES: 1} | ({"num_stages": 1} if self._has_producer else {})
        hints.pop("warp_specialize", None)

        def run() -> Sequence[Value]:
            return b.create(ops.for_, operands, [self.copy_region(loop.regions[0])], hints=(*hints.items(),))

        return b.create(
            ops.if_, [b.emit(ops.lt, start, stop)], [b.region((), run), b.region((), lambda: carried)]
        )

    def _whole_trips(self, loop: Op, walks: dict[Op, _Walk], operands: Sequence[Value]) -> Sequence[Value]:
        """The first loop. After the values that `loop` carries, it carries each box's row and column."""
        b, body = self.b, loop.regions[0]
        lines = [Line(*(x.cast(i32) for x in line)) for w in walks.values() for line in (w.row, w.column)]

        def trip(*args: Value) -> list[Value]:
            own, corners = args[: len(body.args)], args[len(body.args) :]
            pairs = zip(corners[::2], corners[1::2], strict=True)
            self._boxes = {load: (walks[load], pair) for load, pair in zip(walks, pairs, strict=True)}
            results, self._boxes = self.inline(body, own), {}
            return [*results, *((line.step + x).value for line, x in zip(lines, corners, strict=True))]

        region = b.region([*(arg.type for arg in body.args), *[Type(i32)] * len(lines)], trip)
        operands = [*operands, *(line.first.value for line in lines)]
        return b.create(ops.for_, operands, [region], **loop.attrs)[: len(loop.results)]

    def _load(self, load: Op, walk: _Walk, corner: Sequence[Value]) -> Value:
        b = self.b
        pointers, other, mask = (b.emit(ops.permute, x, order=walk.order) for x in self.lookup(load.operands))
        sizes, strides = (
            (b.const(LONGEST, i32), walk.stride.cast(i32).value),
            (walk.stride.value, b.const(1, i64)),
        )
        fields = walk.base.value, b.const(False, i1), *sizes, *strides, *(b.cast(x, i64) for x in corner)
        window = b.emit(simt.window, b.emit(tma.vetted, pointers), *fields)
        return b.emit(ops.permute, b.emit(ops.load, window, other, mask, **load.attrs), order=walk.order)
