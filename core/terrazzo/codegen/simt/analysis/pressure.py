"""An estimate of register pressure: the words of floats that a thread keeps while a dot runs.

Addresses and masks are left out, since an assembler computes most of them again where it needs them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.layouts.views import RENAMINGS
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Value, ops
from terrazzo.ir.nodes import defined_within, used_values


def words_at_dots(program: Program) -> dict[Op, float]:
    """For each dot, what is needed after it, its own result included."""
    found = {}

    def words(value: Value) -> float:
        return len(program.layout(value).offsets) * value.dtype.bytes / 4

    def visit(block: Block, later: set[Value]) -> None:
        live = later | _held(block.results)
        for op in reversed(block.ops):
            if op.kind is ops.dot:
                found[op] = sum(map(words, live))
            live -= {*op.results}
            if op.kind in ops.CONTROL:
                outer = _held(itertools.islice(used_values(op), len(op.operands), None)) - defined_within(op)
                for region in op.regions:
                    visit(region, live | outer if op.kind in ops.LOOPS else live)
                live |= outer
            live |= _held(op.operands)

    visit(program.function.body, set())
    return found


def _held(values: Iterable[Value]) -> set[Value]:
    """The tiles of floats whose registers these values are."""
    held = set()
    for value in values:
        while value.op is not None and (value.op.kind is ops.broadcast or value.op.kind in RENAMINGS):
            value = value.op.operands[0]
        if value.shape and value.dtype.is_float and not simt.is_buffer(value):
            held.add(value)
    return held
