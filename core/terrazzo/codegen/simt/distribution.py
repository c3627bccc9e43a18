"""Rebuild a function so that each value has one layout, and every move between threads is an op."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from terrazzo.codegen.simt import forms, gf2
from terrazzo.codegen.simt.alignment import analyse
from terrazzo.codegen.simt.allocation import allocate
from terrazzo.codegen.simt.assignment import CONTROL, Assignment
from terrazzo.codegen.simt.barriers import insert_barriers
from terrazzo.codegen.simt.boxes import forms as boxes
from terrazzo.codegen.simt.boxes.lowering import lower_boxes
from terrazzo.codegen.simt.boxes.producer import release_slots
from terrazzo.codegen.simt.coalescing import Coalescing, acts_once
from terrazzo.codegen.simt.conversion import staging, stopover
from terrazzo.codegen.simt.fences import insert_fences
from terrazzo.codegen.simt.forms import Program
from terrazzo.codegen.simt.groups import Factor, GroupPlan
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layout import Layout, SharedLayout, axis_mask
from terrazzo.codegen.simt.matrix import Operand, plan_scalar
from terrazzo.codegen.simt.overlap import await_products
from terrazzo.codegen.simt.reductions import folded
from terrazzo.codegen.simt.swizzle import row_major, swizzled
from terrazzo.codegen.simt.views import closing_up, view_of
from terrazzo.errors import Span
from terrazzo.ir import Block, Function, Op, OpKind, Value, ops, unbroadcast
from terrazzo.passes import ACCESSES, find_users
from terrazzo.passes.dce import sweep_dead_code

#: An operand that a loop does not change stays in registers, if with the loop's products it takes no more.
_RESIDENT_BYTES = 512


def distribute(
    function: Function, hardware: Hardware, passes: Iterable[Callable[[Program], None]] = ()
) -> Program:
    """Give a `prepare`d function its layouts, run `passes`, and give it shared memory and barriers."""
    program = _Distributor(function, hardware).program
    sweep_dead_code(program.function.body)
    for change in passes:
        change(program)
    lower_boxes(program)
    await_products(program)
    release_slots(program)
    allocate(program)
    insert_barriers(program)
    insert_fences(program)
    return program


class _Distributor:
    def __init__(self, function: Function, hardware: Hardware) -> None:
        self._hardware = hardware
        self._facts = analyse(function)
        self._coalescing = Coalescing(function, self._facts, hardware)
        self._assignment = Assignment(function, hardware, self._coalescing)
        self._scalar = self._assignment.plain(1)
        self._users = find_users(function.body)
        #: For each old value, its new ones by layout. The first was computed, and is what others convert.
        self._copies: dict[Value, dict[Layout, Value]] = {}
        self._buffers: dict[tuple[Value, SharedLayout], Value] = {}
        #: The old values that are in shared memory before they are in registers, and their buffers.
        self._boxed: dict[Value, Value] = {}
        self._blocks: dict[Value, Block] = {}
        #: The block being copied, and its copy.
        self._source, self._block = function.body, Block()
        self._span: Span | None = None
        self.program = Program(function, hardware)
        body = self._region(function.body, [self._scalar] * len(function.body.args), ())
        if self._boxed:
            sweep_dead_code(body)
        self.program.function = dataclasses.replace(function, body=body)

    def _add(
        self,
        kind: OpKind,
        operands: Iterable[Value],
        layouts: Iterable[Layout] = (),
        regions: Iterable[Block] = (),
        block: Block | None = None,
        /,
        **attrs: Any,
    ) -> Op:
        op, block = Op(kind, tuple(operands), attrs, tuple(regions), self._span), block or self._block
        block.ops.append(op)
        self._blocks.update(dict.fromkeys(op.results, block))
        self.program.layouts.update(zip(op.results, layouts, strict=False))
        return op

    def _bind(self, olds: Sequence[Value], news: Sequence[Value]) -> None:
        for old, new in zip(olds, news, strict=True):
            self._copies.setdefault(old, {})[self.program.layouts[new]] = new

    def _original(self, value: Value) -> Value:
        return next(iter(self._copies[value].values()))

    def _get(self, value: Value, layout: Layout) -> Value:
        """A conversion goes as late as it can in the value's own block, and so never into a loop."""
        copies = self._copies[value]
        if layout not in copies and value in self._boxed:
            copies[layout] = self._unbox(value, layout)
        elif layout not in copies:
            tile = self._original(value)
            between = stopover(self.program.layouts[tile], layout, tile.dtype.bytes, self._hardware)
            for step in filter(None, (between, layout)):
                tile = self._add(forms.convert, [tile], [step], (), self._blocks[tile], flip=0).result
            copies[layout] = tile
        return copies[layout]

    def _unbox(self, value: Value, layout: Layout) -> Value:
        buffer, order = self._boxed[value], tuple(gf2.bits(layout.register_mask))
        return self._add(forms.fetch, [buffer], [layout], (), self._blocks[buffer], order=order).result

    def _share(self, tile: Value, shared: SharedLayout) -> Value:
        if (tile, shared) not in self._buffers:
            buffer = self._buffers[tile, shared] = self._add(
                forms.share, [tile], (), (), self._blocks[tile]
            ).result
            self.program.buffers[buffer] = shared
        return self._buffers[tile, shared]

    def _share_for(self, tile: Value, reader: Layout, registers: Iterable[int]) -> Value:
        """What was loaded as a vector stays one, if the reader wants its first elements together too."""
        writer, order, loaded = self.program.layouts[tile], tuple(registers), self._loaded_vector(tile)
        whole = loaded if loaded[:1] == order[:1] and not self._hardware.loads_matrices else ()
        return self._share(tile, swizzled(writer, reader, order, tile.dtype.bytes, self._hardware, 0, whole))

    def _loaded_vector(self, tile: Value) -> tuple[int, ...]:
        if (view := tile.defined_by(ops.permute)) is None:
            return tuple(self.program.vectors.get(tile.op, ())) if tile.op else ()
        return tuple(1 << view_of(view).matrix.index(bit) for bit in self._loaded_vector(view.operands[0]))

    def _pass_through(self, tiles: Sequence[Value], layout: Layout) -> list[Value]:
        """All are written before any is read, so that one barrier serves."""
        order = tuple(gf2.bits(layout.register_mask))
        buffers = [self._share_for(tile, layout, order) for tile in tiles]
        return [self._add(forms.fetch, [buffer], [layout], order=order).result for buffer in buffers]

    def _region(self, old: Block, arg_layouts: Sequence[Layout], yields: Iterable[Layout]) -> Block:
        outer, source, span = self._block, self._source, self._span
        self._source = old
        block = self._block = Block(arg.type for arg in old.args)
        self._blocks.update(dict.fromkeys(block.args, block))
        self.program.layouts.update(zip(block.args, arg_layouts, strict=True))
        self._bind(old.args, block.args)
        for op in old.ops:
            self._span = op.span or span
            if op.kind in CONTROL:
                self._control(op)
            else:
                for layout in self._assignment.runs_in(op):
                    self._bind(op.results, self._copy(op, layout))
        block.results = list(map(self._get, old.results, yields))
        self._block, self._source, self._span = outer, source, span
        return block

    def _scalar_region(self, old: Block, inner: dict[Value, Value]) -> Block:
        """A copy of a region that each thread runs by itself."""
        block = Block(arg.type for arg in old.args)
        inner.update(zip(old.args, block.args, strict=True))

        def lookup(values: Iterable[Value]) -> tuple[Value, ...]:
            return tuple(inner.get(value) or self._get(value, self._scalar) for value in values)

        for op in old.ops:
            regions = tuple(self._scalar_region(region, inner) for region in op.regions)
            block.ops.append(Op(op.kind, lookup(op.operands), op.attrs, regions, op.span))
            inner.update(zip(op.results, block.ops[-1].results, strict=True))
        block.results = list(lookup(old.results))
        self.program.layouts.update((x, self._scalar) for op in block.ops for x in op.results)
        self.program.layouts.update(dict.fromkeys(block.args, self._scalar))
        return block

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
        if op.kind is ops.dot:
            return self._dot(op, layout)
        if op.kind in (ops.permute, ops.reshape) and (buffer := self._boxed.get(op.operands[0])):
            view = self._boxed[op.result] = self._add(op.kind, [buffer], **op.attrs).result
            self.program.buffers[view] = self.program.buffers[buffer].renamed(view_of(op).matrix)
            return [self._unbox(op.result, layout)]
        operands = list(map(self._get, op.operands, self._assignment.operand_layouts(op, layout)))
        if op.kind is boxes.load_box:
            tile = self._add(op.kind, operands, [layout], **op.attrs).result
            self._boxed[op.result] = self._share(tile, boxes.Box.of(tile.type).panels.shared)
            return [self._unbox(op.result, layout)]
        if op.kind is boxes.store_box:
            operands[1] = self._share(operands[1], boxes.Box.of(operands[1].type).panels.shared)
        if op.kind is ops.hint:
            return operands
        if op.kind is ops.reduce:
            return self._reduce(op, operands, layout)
        if op.kind is ops.gather:
            source = operands[0]
            operands[0] = self._share(source, row_major(source.type.size, source.dtype.bytes, self._hardware))
        own = op.kind is ops.histogram or any(x.type.size != layout.size for x in op.results)
        layouts = [self._assignment.home(x) if own else layout for x in op.results]
        regions = [self._scalar_region(region, {}) for region in op.regions]
        new = self._add(op.kind, operands, layouts, regions, **op.attrs)
        if op.kind in (ops.div, ops.rem) and self._facts[op.result].speculative:
            self.program.presumed.add(new)
        if op.kind.elementwise and len(op.results) == 1 and not regions:
            self.program.repeats[new] = self._facts[op.result].constant_bits
        if op.kind is ops.addptr and not unbroadcast(op.operands[0]).shape:
            doubtful = self._facts[op.result].usual.doubtful
            if layout.register_mask and not layout.register_mask & ~doubtful:
                self.program.scattered.add(new)
        if op.kind in ACCESSES:
            return self._finish_access(op, new, layout)
        return new.results

    def _finish_access(self, old: Op, new: Op, layout: Layout) -> Sequence[Value]:
        self._coalescing.record(old, new, self.program)
        if new.results and acts_once(new) and layout.copy_mask and self._users[old.result]:
            return self._pass_through(new.results, layout)
        return new.results

    def _reduce(self, op: Op, tiles: Sequence[Value], layout: Layout) -> Sequence[Value]:
        """Fold within each warp. Then every thread reads what all the warps found, and folds that."""

        def fold(tiles: Sequence[Value], layout: Layout, bits: int, last: bool) -> Sequence[Value]:
            left = folded(layout, bits, divides or not last)
            region, shape = (
                self._scalar_region(op.regions[0], {}),
                op.results[0].shape if last else (left.size,),
            )
            return self._add(forms.fold, tiles, [left] * len(tiles), [region], bits=bits, shape=shape).results

        divides = self._assignment.divides(op)
        axis = axis_mask(op.operands[0].shape, op.attrs["axis"])
        if across := axis & sum(layout.warps):
            tiles = fold(tiles, layout, axis & ~across, last=False)
            partial = folded(layout, axis & ~across, divides)
            axis = gf2.apply(closing_up(layout.size, axis & ~across), across)
            layout = dataclasses.replace(partial, warps=tuple(bit & ~axis for bit in partial.warps))
            tiles = self._pass_through(tiles, layout)
        return fold(tiles, layout, axis, last=True)

    def _dot(self, op: Op, layout: Layout) -> Sequence[Value]:
        (a, b, _), acc = op.operands, self._get(op.operands[2], layout)
        if (plan := self._assignment.plans.get(op)) is None:
            scalar = plan_scalar(op, layout)
            pairs = zip((a, b), (scalar.a, scalar.b), strict=True)
            operands = [
                self._boxed.get(x) or self._share_for(self._original(x), use.layout, use.elements)
                for x, use in pairs
            ]
        elif isinstance(plan, GroupPlan):
            first = self._get(a, plan.a.layout) if plan.a else self._share_factor(op, plan, 0)
            operands = [first, self._share_factor(op, plan, 1)]
        else:
            operands = self._fragments(op, (plan.a, plan.b))
        new = self._add(ops.dot, [*operands, acc], [layout], **op.attrs)
        if plan is not None:
            self.program.plans[new] = plan
        return new.results

    def _share_factor(self, dot: Op, plan: GroupPlan, which: int) -> Value:
        value, factor = dot.operands[which], Factor.of(dot, which)
        tile = self._original(value)
        if buffer := self._boxed.get(value):
            if factor.panels_in(self.program.buffers[buffer], plan.instruction):
                return buffer
            if not plan.instruction.transposes:
                tile = self._get(value, factor.turning_layout(self._hardware))
        return self._share(tile, factor.panels_for(self.program.layouts[tile], plan.instruction).shared)

    def _fragments(self, dot: Op, uses: Sequence[Operand]) -> list[Value]:
        """Both are shared before either is read, and a narrow one is widened only then."""
        stored, reads = self._assignment.stored_factors(dot), list(uses)
        widened = [k for k in (0, 1) if stored[k] is not dot.operands[k]]
        for k in widened:
            depth = axis_mask(stored[k].shape, -1 - k) & uses[k].layout.register_mask
            reads[k] = Operand(uses[k].layout, tuple(gf2.bits(depth)))
        tiles = list(map(self._fetch, stored, list(map(self._stage, stored, reads)), reads))
        for k in widened:
            cast = self._add(
                ops.cast, [tiles[k]], [uses[k].layout], dtype=dot.operands[k].dtype, rounding="rtne"
            )
            self.program.packings[cast.result], tiles[k] = uses[k].registers, cast.result
        return tiles

    def _stage(self, value: Value, use: Operand) -> Value:
        """An operand of a dot: in its fragments if it can get there within its warp, or else shared."""
        if value in self._boxed:
            return self._boxed[value]
        tile = self._original(value)
        source, unit = self.program.layouts[tile], tile.dtype.bytes
        if use.layout in self._copies[value] or not staging(source, use.layout, 0, unit, self._hardware):
            return self._get(value, use.layout)
        return self._share_for(tile, use.layout, use.registers)

    def _fetch(self, value: Value, staged: Value, use: Operand) -> Value:
        if staged not in self.program.buffers:
            return staged
        products = [plan.c.layout for op in self._source.ops if (plan := self._assignment.plans.get(op))]
        held = len(use.layout.offsets) * value.dtype.bytes + sum(4 * len(each.offsets) for each in products)
        resident = held <= _RESIDENT_BYTES
        block = self._blocks[staged] if resident else self._block
        fetch = self._add(forms.fetch, [staged], [use.layout], (), block, order=use.registers)
        if resident:
            self._copies[value][use.layout] = fetch.result
        return fetch.result
