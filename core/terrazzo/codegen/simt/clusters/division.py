"""Rewriting a program as that of one block of its cluster, which holds a part of each tile."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.clusters.ops import all_gather, block_rank
from terrazzo.codegen.simt.clusters.ordering import meetings
from terrazzo.codegen.simt.clusters.parts import Axis, part_shape
from terrazzo.codegen.simt.clusters.plan import Part, Plan, best_plan, is_once
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Builder, Expr, Op, Shape, Type, Value, ops
from terrazzo.ir.nodes import used_values
from terrazzo.ir.types import i64
from terrazzo.passes import Copier, remove_dead_code


def divide(program: Program, blocks: int, may_pair: bool = False) -> None:
    """Run the program on a cluster of so many blocks, unless that would save its blocks no work.

    `may_pair` says that a `DotPlanner` would take each dot as a `simt.paired_dot`. All become one, or none.
    """
    function, threads = program.function, program.hardware.threads
    if "one_block" in function.attrs or not (plan := best_plan(function, blocks, threads, may_pair)):
        return
    body = Block(arg.type for arg in function.body.args)
    divider = _Divider(Builder(body), plan, meetings(function.body, plan))
    divider.inline(function.body, [(arg, None) for arg in function.body.args], body.args)
    program.function = remove_dead_code(dataclasses.replace(function, body=body))
    # A cluster barrier waits for all warps, and those with a role would never come.
    program.set_attrs(cluster_size=blocks, no_roles=True)


class _Divider:
    def __init__(self, builder: Builder, plan: Plan, meetings: set[Op]) -> None:
        self.b, self._plan, self._meetings = builder, plan, meetings
        self._parts: dict[Part, Value] = {}
        # The mask tells the analysis of alignments that the rank is small.
        self._rank = Expr(builder, builder.emit(block_rank)) & plan.blocks - 1

    def inline(self, block: Block, parts: Sequence[Part], args: Sequence[Value]) -> None:
        self._parts.update(zip(parts, args, strict=True))
        outer_span = self.b.span
        for op in block.ops:
            self.b.span = op.span or outer_span
            if op in self._meetings:
                self.b.create(ops.barrier, ())
            if op.kind in ops.CONTROL:
                self._control(op)
            elif op.results or is_once(op):
                self._compute(op)
            elif not any(x.shape for x in op.operands):  # a barrier, or a promise about a scalar
                self.b.create(op.kind, self._lookup((x, None) for x in op.operands), **op.attrs)
        self.b.span = outer_span

    def _lookup(self, parts: Iterable[Part]) -> list[Value]:
        return [self._parts[part] for part in parts]

    def _shape(self, shape: Shape, axis: Axis) -> Shape:
        return part_shape(shape, axis, self._plan.blocks)

    def _control(self, op: Op) -> None:
        """Each part of a result is a result of its own."""
        count = len(op.results)
        carriers = zip(
            op.results, *(r.args[len(r.args) - count :] for r in op.regions if r.args), strict=True
        )
        carried = [(k, axis) for k, values in enumerate(carriers) for axis in self._plan.wanted(*values)]

        def parts(values: Sequence[Value], has_carried: bool) -> list[Part]:
            scalars = len(values) - count * has_carried
            following = [(values[scalars + k], axis) for k, axis in carried if has_carried]
            return [(x, None) for x in values[:scalars]] + following

        def copy(region: Block) -> Block:
            args = parts(region.args, op.kind in ops.LOOPS)
            is_condition = op.kind is ops.while_ and region is op.regions[0]

            def fill(*new: Value) -> list[Value]:
                self.inline(region, args, new)
                return self._lookup(parts(region.results, not is_condition))

            return self.b.region([Type(x.dtype, self._shape(x.shape, axis)) for x, axis in args], fill)

        operands = self._lookup(parts(op.operands, op.kind in ops.LOOPS))
        results = self.b.create(op.kind, operands, [copy(region) for region in op.regions], **op.attrs)
        self._parts.update(zip(parts(op.results, True), results, strict=True))

    def _compute(self, op: Op) -> None:
        plan, done = self._plan, self._act_once(op) if is_once(op) else None
        for axis in plan.wanted(*op.results):
            if plan.is_cut(op, axis):
                assert axis is not None
                results: Sequence[Value] = [self._cut(self._parts[x, None], axis) for x in op.results]
            elif done is not None:
                results = self._joined(done, plan.own_axis(op)) if axis is None else done
            elif axis is None and plan.is_exchanged(op):
                results = self._reduce_across(op)
            else:
                results = self._copy(op, axis, self._lookup(plan.operands(op, axis)))
            self._parts.update(zip([(x, axis) for x in op.results], results, strict=True))

    def _copy(self, op: Op, axis: Axis, operands: list[Value]) -> Sequence[Value]:
        b, attrs, copier = self.b, dict(op.attrs), Copier(self.b)
        copier.copies = {x: self._parts[x, None] for x in used_values(op) if (x, None) in self._parts}
        if axis is not None and op.results:
            shape = self._shape(op.results[0].shape, axis)
            if "shape" in attrs:
                attrs["shape"] = shape
            if op.kind in (ops.iota, ops.interval):
                attrs["size"] = shape[0]
            if op.kind is ops.iota:
                return [(Expr(b, b.emit(ops.iota, **attrs)) + self._rank * shape[0]).value]
            self._move_to_part(op, axis, shape[axis], operands, attrs)
        kind = simt.paired_dot if self._plan.pairs and op.kind is ops.dot else op.kind
        return b.create(kind, operands, [copier.copy_region(region) for region in op.regions], **attrs)

    def _move_to_part(
        self, op: Op, axis: int, size: int, operands: list[Value], attrs: dict[str, Any]
    ) -> None:
        """Change the operands and attributes that speak of a tile's first element, or of its runs."""
        b, first = self.b, self._rank * size
        if op.kind is ops.interval:
            operands[:] = [(Expr(b, edge) - first).maximum(0).minimum(size).value for edge in operands]
        elif op.kind is ops.strided:
            operands[0] = b.emit(ops.addptr, operands[0], (first.cast(i64) * operands[1 + axis]).value)
        elif op.kind is simt.window and not operands[corner := axis - len(op.result.shape)].shape:
            operands[corner] = (first.cast(i64) + operands[corner]).value
        elif op.kind is ops.hint:
            # A part may start within a run, at a multiple of its own size. Divisibility holds for all axes.
            per_axis, is_general = enumerate(attrs["per_axis"]), attrs["fact"] == "divisibility"
            attrs["per_axis"] = tuple(
                math.gcd(n, size) if n and (is_general or k == axis) else n for k, n in per_axis
            )

    def _act_once(self, op: Op) -> Sequence[Value]:
        axis, attrs = self._plan.own_axis(op), dict(op.attrs)
        *operands, mask = self._lookup(self._plan.operands(op, axis))
        if axis is None:
            if window := operands[0].defined_by(simt.window):  # whose unit would take no notice of the mask
                operands[0] = window.operands[0]
            mask = (Expr(self.b, mask) & self.b.broadcast(self._rank.eq(0).value, mask.shape)).value
        if attrs.get("scope") == "cta":  # which means the program, and that is more than one block now
            attrs["scope"] = "gpu"
        return self.b.create(op.kind, [*operands, mask], **attrs)

    def _reduce_across(self, op: Op) -> Sequence[Value]:
        """Each block folds its part. Then all fold what the blocks have found, in the same order."""
        axis, along = self._plan.own_axis(op), op.attrs["axis"]
        assert axis is not None
        partial = self._copy(op, None, self._lookup(self._plan.operands(op, None)))
        if axis != along:
            return self._joined(partial, axis - (axis > along))
        gathered = self.b.create(all_gather, partial, blocks=self._plan.blocks)
        return self._copy(Op(op.kind, gathered, {"axis": 0}, op.regions), None, list(gathered))

    def _joined(self, parts: Sequence[Value], axis: Axis) -> list[Value]:
        """Whole tiles from the blocks' parts, or with no `axis` from the first block."""
        b, shape = self.b, parts[0].shape
        if axis is None:
            return [b.reshape(tile, shape) for tile in b.create(all_gather, parts, blocks=1)]
        tiles = b.create(all_gather, parts, blocks=self._plan.blocks)
        order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1))
        whole = (*shape[:axis], shape[axis] * self._plan.blocks, *shape[axis + 1 :])
        return [b.reshape(b.emit(ops.permute, tile, order=order), whole) for tile in tiles]

    def _cut(self, whole: Value, axis: int) -> Value:
        b, blocks = self.b, self._plan.blocks
        size = whole.shape[axis] // blocks
        part, *others = (
            b.emit(ops.slice_, whole, axis=axis, start=k * size, size=size) for k in range(blocks)
        )
        for rank, other in enumerate(others, 1):
            part = b.emit(ops.select, b.broadcast(self._rank.eq(rank).value, part.shape), other, part)
        return part
