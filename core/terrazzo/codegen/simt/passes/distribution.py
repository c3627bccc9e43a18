"""Rebuild a function so that each value has one layout, and every move between threads is an op."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.alignment import analyse, shared_quotients, steps_of_gap
from terrazzo.codegen.simt.analysis.coalescing import Coalescing, acts_once
from terrazzo.codegen.simt.editor import copy_region
from terrazzo.codegen.simt.hooks import DotPlan
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.conversion import staging, stopover
from terrazzo.codegen.simt.layouts.layout import Layout, Packed, SharedLayout, axis_mask
from terrazzo.codegen.simt.layouts.reductions import folded, gathered, spread
from terrazzo.codegen.simt.layouts.swizzle import row_major, swizzled
from terrazzo.codegen.simt.layouts.views import closing_up, view_of
from terrazzo.codegen.simt.mma import Operand, plan_scalar
from terrazzo.codegen.simt.passes.assignment import Assignment
from terrazzo.codegen.simt.program import Program
from terrazzo.errors import Span
from terrazzo.ir import Block, Op, OpKind, Placement, Value, ops, unbroadcast
from terrazzo.ir.nodes import used_values
from terrazzo.ir.types import i32, i64
from terrazzo.passes import ACCESSES, find_users
from terrazzo.passes.dce import sweep_dead_code

#: An operand that a loop does not change stays in registers, if with the loop's products it takes no more.
_RESIDENT_BYTES = 512
_COMPARISONS = (ops.lt, ops.le, ops.eq, ops.ne)
#: The gap between the sides of a comparison costs a few instructions, which eight elements repay.
_LEAST_STEPS = 3


def assign_layouts(program: Program) -> None:
    """Gives the program a new function, and leaves the old one as it was, so that a `Retry` can reuse it."""
    body = _Distributor(program).body
    sweep_dead_code(body)
    program.function = dataclasses.replace(program.function, body=body)
    program.set_attrs(distributed=True)


class _Distributor:
    def __init__(self, program: Program) -> None:
        function, hardware = program.function, program.hardware
        self._hardware, self._layout = hardware, program.layout
        self._facts = analyse(function, hardware.max_grid)
        self._coalescing = Coalescing(function, self._facts, hardware)
        self._assignment = Assignment(function, hardware, self._coalescing)
        self._scalar = hardware.scalar_layout
        #: Kernels promise runs that `% n` breaks, which does no harm as long as only vectors rely on them.
        self._has_promised_runs = any(op.attrs.get("fact") == "contiguity" for op in function.body.walk())
        self._users = find_users(function.body)
        self._has_short_buffers = "short_buffers" in function.attrs
        #: For each old value, its new ones by layout. The first was computed, and is what others convert.
        self._copies: dict[Value, dict[Layout, Value]] = {}
        self._buffers: dict[tuple[Value, SharedLayout], Value] = {}
        #: The old values that a `BulkCopy` loads into shared memory, and their buffers.
        self._loaded: dict[Value, Value] = {}
        self._blocks: dict[Value, Block] = {}
        #: The block being copied, and its copy.
        self._source, self._block = function.body, Block()
        self._span: Span | None = None
        self.body = self._region(function.body, [self._scalar] * len(function.body.args), ())

    def _add(
        self,
        kind: OpKind,
        operands: Iterable[Value],
        placements: Iterable[Placement] = (),
        regions: Iterable[Block] = (),
        block: Block | None = None,
        /,
        notes: Mapping[str, Any] | None = None,
        **attrs: Any,
    ) -> Op:
        placed = [each.placement() if isinstance(each, Layout) else each for each in placements]
        op = Op(kind, tuple(operands), attrs, tuple(regions), self._span, placed, notes or {})
        block = block or self._block
        block.ops.append(op)
        self._blocks.update(dict.fromkeys(op.results, block))
        return op

    def _bind(self, olds: Sequence[Value], news: Sequence[Value]) -> None:
        for old, new in zip(olds, news, strict=True):
            self._copies.setdefault(old, {})[self._layout(new)] = new

    def _original(self, value: Value) -> Value:
        return next(iter(self._copies[value].values()))

    def _get(self, value: Value, layout: Layout) -> Value:
        """`value` in `layout`. A conversion goes into the value's own block, and so never into a loop."""
        copies = self._copies[value]
        if layout not in copies and value in self._loaded:
            copies[layout] = self._fetch_loaded(value, layout)
        elif layout not in copies and (cast := self._loaded_then_widened(value)):
            narrow, block = self._get(cast.operands[0], layout), self._blocks[self._original(value)]
            copies[layout] = self._add(ops.cast, [narrow], [layout], (), block, **cast.attrs).result
        elif layout not in copies:
            tile = self._original(value)
            between = stopover(self._layout(tile), layout, tile.dtype.bytes, self._hardware)
            for step in filter(None, (between, layout)):
                tile = self._add(simt.convert, [tile], [step], (), self._blocks[tile], flip=0).result
            copies[layout] = tile
        return copies[layout]

    def _loaded_then_widened(self, value: Value) -> Op | None:
        """The cast that `value` is, if its operand is cheaper to convert."""
        cast = value.defined_by(ops.cast)
        is_loaded = cast is not None and cast.operands[0].defined_by(ops.load)
        return cast if cast and is_loaded and cast.operands[0].dtype.bytes < value.dtype.bytes else None

    def _fetch_loaded(self, value: Value, layout: Layout) -> Value:
        buffer, order = self._loaded[value], tuple(gf2.bits(layout.register_mask))
        return self._add(simt.fetch, [buffer], [layout], (), self._blocks[buffer], order=order).result

    def _share(self, tile: Value, shared: SharedLayout) -> Value:
        """One buffer serves all of a tile's uses, unless there is no room to keep it between them."""
        if self._has_short_buffers:
            return self._add(simt.share, [tile], [shared]).result
        if (tile, shared) not in self._buffers:
            self._buffers[tile, shared] = self._add(
                simt.share, [tile], [shared], (), self._blocks[tile]
            ).result
        return self._buffers[tile, shared]

    def _share_for(self, tile: Value, reader: Layout, registers: Iterable[int]) -> Value:
        """A buffer for `reader`. A loaded vector stays together, if the reader's vectors start alike."""
        writer, order, loaded = self._layout(tile), tuple(registers), self._loaded_vector(tile)
        whole = loaded if loaded[:1] == order[:1] and not self._hardware.loads_matrices else ()
        return self._share(tile, swizzled(writer, reader, order, tile.dtype.bytes, self._hardware, 0, whole))

    def _loaded_vector(self, tile: Value) -> tuple[int, ...]:
        if (view := tile.defined_by(ops.permute)) is None:
            return tile.op.notes.get("vector", ()) if tile.op else ()
        return tuple(1 << view_of(view).matrix.index(bit) for bit in self._loaded_vector(view.operands[0]))

    def _pass_through(self, tiles: Sequence[Value], layout: Layout) -> list[Value]:
        """Move tiles to `layout` through buffers. All are written before any is read, for one barrier."""
        order = tuple(gf2.bits(layout.register_mask))
        buffers = [self._share_for(tile, layout, order) for tile in tiles]
        return [self._add(simt.fetch, [buffer], [layout], order=order).result for buffer in buffers]

    def _region(self, old: Block, arg_layouts: Sequence[Layout], yields: Iterable[Layout]) -> Block:
        outer, source, span = self._block, self._source, self._span
        self._source = old
        block = self._block = Block(
            arg.type.placed(layout.placement()) for arg, layout in zip(old.args, arg_layouts, strict=True)
        )
        self._blocks.update(dict.fromkeys(block.args, block))
        self._bind(old.args, block.args)
        for op in old.ops:
            self._span = op.span or span
            if op.kind in ops.CONTROL:
                self._control(op)
            else:
                for layout in self._assignment.runs_in(op):
                    self._bind(op.results, self._copy(op, layout))
        block.results = list(map(self._get, old.results, yields))
        self._block, self._source, self._span = outer, source, span
        return block

    def _scalar_regions(self, op: Op) -> list[Block]:
        """Copies of regions that each thread runs by itself, on scalars."""
        around = itertools.islice(used_values(op), len(op.operands), None) if op.regions else ()
        copies = {value: self._get(value, self._scalar) for value in around if value in self._copies}
        return [copy_region(region, copies) for region in op.regions]

    def _control(self, op: Op) -> None:
        carried, scalar = self._assignment.carried(op), self._scalar
        if op.kind is ops.if_:
            operands, regions = [scalar], [self._region(region, (), carried) for region in op.regions]
        elif op.kind is ops.for_:
            operands, regions = (
                [scalar] * 3 + carried,
                [self._region(op.regions[0], [scalar, *carried], carried)],
            )
        else:
            condition, body = op.regions
            operands = carried
            regions = [self._region(condition, carried, [scalar]), self._region(body, carried, carried)]
        new = self._add(op.kind, map(self._get, op.operands, operands), carried, regions, **op.attrs)
        self._bind(op.results, new.results)

    def _copy(self, op: Op, layout: Layout) -> Sequence[Value]:
        if op.kind in simt.PRODUCTS:
            return self._dot(op, layout)
        if op.kind in (ops.permute, ops.reshape) and (buffer := self._loaded.get(op.operands[0])):
            shared = simt.buffer_layout(buffer).renamed(view_of(op).matrix)
            self._loaded[op.result] = self._add(op.kind, [buffer], [shared], **op.attrs).result
            return [self._fetch_loaded(op.result, layout)]
        operands = list(map(self._get, op.operands, self._assignment.operand_layouts(op, layout)))
        unit = self._hardware.bulk_copy(op)
        if unit and op.kind is unit.load:
            tile = self._add(op.kind, operands, [layout], **op.attrs).result
            self._loaded[op.result] = self._share(tile, unit.buffer_layout(op))
            return [self._fetch_loaded(op.result, layout)]
        if unit:
            operands[1] = self._share(operands[1], unit.buffer_layout(op))
        if op.kind is ops.hint:
            return operands
        if op.kind is ops.reduce:
            return self._reduce(op, operands, layout)
        if op.kind is ops.gather:
            source = operands[0]
            operands[0] = self._share(source, row_major(source.type.size, source.dtype.bytes, self._hardware))
        own = op.kind is ops.histogram or any(x.type.size != layout.size for x in op.results)
        layouts = [self._assignment.home(x) if own else layout for x in op.results]
        regions = self._scalar_regions(op)
        new = self._add(
            op.kind, operands, layouts, regions, notes=self._notes(op, operands, layout), **op.attrs
        )
        if (
            op.kind in ACCESSES
            and op.results
            and acts_once(op)
            and layout.copy_mask
            and self._users[op.result]
        ):
            return self._pass_through(new.results, layout)  # to the threads that hold copies
        return new.results

    def _notes(self, op: Op, operands: Sequence[Value], layout: Layout) -> dict[str, Any]:
        notes = self._coalescing.notes(op, operands, layout) if op.kind in ACCESSES else {}
        if op.kind in (ops.div, ops.rem) and self._facts[op.result].speculative:
            notes["presumed"] = True
            if bits := shared_quotients(op, self._facts[op.operands[0]]) & layout.register_mask:
                notes["alike"] = bits
        is_simple = op.kind.elementwise and len(op.results) == 1 and not op.regions
        if is_simple and (repeats := self._facts[op.result].constant_bits):
            notes["repeats"] = repeats
        if is_simple and not self._has_promised_runs and (steps := self._steps(op, layout.register_mask)):
            notes["steps"] = steps
        if op.kind is ops.addptr and not unbroadcast(op.operands[0]).shape:
            doubtful = self._facts[op.result].usual.doubtful
            if layout.register_mask and not layout.register_mask & ~doubtful:
                notes["scattered"] = True
        return notes

    def _steps(self, op: Op, held: int) -> tuple[tuple[int, int], ...]:
        if op.kind is ops.addptr:
            return self._facts[op.result].proven().steps_of(held)
        if op.kind in _COMPARISONS and op.operands[0].dtype in (i32, i64):
            steps = steps_of_gap(
                self._facts[op.operands[0]],
                self._facts[op.operands[1]],
                held & ~self._facts[op.result].constant_bits,
            )
            return steps if len(steps) >= _LEAST_STEPS else ()
        return ()

    def _reduce(self, op: Op, tiles: Sequence[Value], layout: Layout) -> Sequence[Value]:
        """Fold within each warp. Then every warp reads what all the warps found, and folds that."""

        def fold(tiles: Sequence[Value], layout: Layout, bits: int, last: bool) -> Sequence[Value]:
            left = folded(layout, bits, divides or not last)
            regions, shape = self._scalar_regions(op), op.results[0].shape if last else (left.size,)
            return self._add(simt.fold, tiles, [left] * len(tiles), regions, bits=bits, shape=shape).results

        divides = self._assignment.divides(op)
        axis = axis_mask(op.operands[0].shape, op.attrs["axis"])
        if across := axis & sum(layout.warps):
            tiles = fold(tiles, layout, axis & ~across, last=False)
            partial = folded(layout, axis & ~across, divides)
            axis = gf2.apply(closing_up(layout.size, axis & ~across), across)
            layout = spread(gathered(partial, axis, divides), axis, divides, op)
            tiles = self._pass_through(tiles, layout)
        return fold(tiles, layout, axis, last=True)

    def _dot(self, op: Op, layout: Layout) -> Sequence[Value]:
        (a, b, *_), acc = op.operands, self._get(op.operands[2], layout)
        if (plan := self._assignment.plans.get(op)) is None:
            scalar = plan_scalar(op, layout)
            pairs = zip((a, b), (scalar.a, scalar.b), strict=True)
            operands = [
                self._loaded.get(x) or self._share_for(self._original(x), use.layout, use.elements)
                for x, use in pairs
            ]
        elif isinstance(plan, DotPlan):
            operands = [self._planned_operand(op, plan, which) for which in (0, 1)]
        else:
            operands = self._fragments(op, (plan.a, plan.b))
        if isinstance(plan, DotPlan):
            scales = [self._planned_operand(op, plan, which) for which in range(3, len(op.operands))]
        else:
            scales = list(map(self._get, op.operands[3:], self._assignment.operand_layouts(op, layout)[3:]))
        return self._add(
            op.kind, [*operands, acc, *scales], [layout], notes={"plan": plan} if plan else {}, **op.attrs
        ).results

    def _planned_operand(self, dot: Op, plan: DotPlan, which: int) -> Value:
        value = dot.operands[which]
        if layout := plan.register_layout(which):
            return self._get(value, layout)
        tile = self._original(value)
        if buffer := self._loaded.get(value):
            if plan.can_read(dot, which, simt.buffer_layout(buffer)):
                return buffer
            if layout := plan.staging_layout(dot, which, self._hardware):
                tile = self._get(value, layout)
        return self._share(tile, plan.buffer_layout(dot, which, self._layout(tile)))

    def _fragments(self, dot: Op, uses: Sequence[Operand]) -> list[Value]:
        """The factors in their fragments. Both are shared before either is read, if there is room."""
        stored, reads = self._assignment.stored_factors(dot), list(uses)
        widened = [k for k in (0, 1) if stored[k] is not dot.operands[k]]
        for k in widened:
            depth = axis_mask(stored[k].shape, -1 - k) & uses[k].layout.register_mask
            reads[k] = Operand(uses[k].layout, tuple(gf2.bits(depth)))
        staged = map(self._stage, stored, reads)  # lazily, so that short buffers can take turns in one place
        tiles = list(map(self._fetch, stored, staged if self._has_short_buffers else list(staged), reads))
        for k in widened:
            packed, dtype = Packed(uses[k].layout, uses[k].registers), dot.operands[k].dtype
            tiles[k] = self._add(ops.cast, [tiles[k]], [packed], dtype=dtype, rounding="rtne").result
        return tiles

    def _stage(self, value: Value, use: Operand) -> Value:
        """An operand of a dot: in its fragments if it can get there within its warp, or else shared."""
        if value in self._loaded:
            return self._loaded[value]
        tile = self._original(value)
        source, unit = self._layout(tile), tile.dtype.bytes
        if use.layout in self._copies[value] or not staging(source, use.layout, 0, unit, self._hardware):
            return self._get(value, use.layout)
        return self._share_for(tile, use.layout, use.registers)

    def _fetch(self, value: Value, staged: Value, use: Operand) -> Value:
        if not simt.is_buffer(staged):
            return staged
        products = [
            self._assignment.home(op.result) for op in self._source.ops if op in self._assignment.plans
        ]
        held = len(use.layout.offsets) * value.dtype.bytes + sum(4 * len(each.offsets) for each in products)
        resident = held <= _RESIDENT_BYTES and not self._has_short_buffers
        block = self._blocks[staged] if resident else self._block
        fetch = self._add(simt.fetch, [staged], [use.layout], (), block, order=use.registers)
        if resident:
            self._copies[value][use.layout] = fetch.result
        return fetch.result
