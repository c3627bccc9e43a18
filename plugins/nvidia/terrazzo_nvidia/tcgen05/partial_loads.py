"""Sums that are used only in slices leave tensor memory slice by slice, each right before its first use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.views import RENAMINGS, View, view_of
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Value, ops
from terrazzo.ir.nodes import all_blocks, all_ops, used_values

from terrazzo_nvidia.tcgen05 import ops as tcgen05
from terrazzo_nvidia.tcgen05.layouts import RUN
from terrazzo_nvidia.tcgen05.residency import CROWDED

_VIEWS = RENAMINGS | {ops.slice_}
#: For each value, the positions in its block of the ops that use it. The block's end counts as one.
_Uses = dict[Value, list[int]]


def load_in_slices(program: Program) -> None:
    """Not where columns are short, since a region then lives until its last slice is loaded."""
    if CROWDED not in program.function.attrs:
        for block in all_blocks(program.function.body):
            if {tcgen05.load, ops.slice_} <= {op.kind for op in block.ops}:
                _split_loads(program, block)


def _split_loads(program: Program, block: Block) -> None:
    uses: _Uses = defaultdict(list)
    for position, used in enumerate([*map(used_values, block.ops), block.results]):
        for value in used:
            uses[value].append(position)
    loads: dict[int, list[Op]] = defaultdict(list)
    dropped = set[Op | None]()
    for position, load in enumerate(block.ops):
        if load.kind is not tcgen05.load:
            continue
        (region,), views = load.operands, list(_views(block, uses, load.result, tcgen05.view_of_load(load)))
        slices = [(value, view, use) for value, view, use in views if use is not None]
        meanwhile = all_ops(block.ops[position : max((use for *_, use in slices), default=0)])
        is_kept = not any(op.kind.writes and region in op.operands for op in meanwhile)
        if is_kept and all(_is_a_slice(view, region) for _, view, _ in slices):
            dropped.update(value.op for value, *_ in views)
            for value, view, use in slices:
                e = Editor(program, load.span)
                e.redefine(value, tcgen05.add_load(e, region, value, view))
                loads[use] += e.ops
    kept = ([*loads[k], op] if op not in dropped else loads[k] for k, op in enumerate(block.ops))
    block.ops = [*(op for run in kept for op in run), *loads[len(block.ops)]]


def _views(block: Block, uses: _Uses, value: Value, view: View) -> Iterator[tuple[Value, View, int | None]]:
    """`value` and its views, each as a view of the region, and with its first use by any other op."""
    renamed = [k for k in uses[value] if k < len(block.ops) and block.ops[k].kind in _VIEWS]
    yield value, view, next((k for k in uses[value] if k not in renamed), None)
    for op in (block.ops[k] for k in renamed):
        matrix, start, _ = view_of(op)
        inner = View(
            tuple(gf2.apply(view.matrix, bit) for bit in matrix), gf2.apply(view.matrix, start) | view.start
        )
        yield from _views(block, uses, op.result, inner)


def _is_a_slice(view: View, region: Value) -> bool:
    """Whether it leaves something out, but nothing of the runs that one instruction loads."""
    absent = region.type.size - 1 - sum(view.matrix)
    return absent > 0 == absent % RUN
