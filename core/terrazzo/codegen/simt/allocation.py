"""Placing buffers and scratch space in shared memory, by when they are live."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from terrazzo.codegen.simt import forms
from terrazzo.codegen.simt.conversion import aligned, scratch_bytes
from terrazzo.ir import Block, Op, ops

#: Up to this much is spent on keeping neighbours apart, which saves the barrier between their uses.
_AMPLE_BYTES = 32 * 1024
#: How many later buffers of its block a buffer is then kept apart from.
_NEIGHBOURS = 2


@dataclass
class _Range:
    op: Op
    size: int
    alignment: int
    block: Block
    #: The number of loops around the op.
    depth: int
    start: int
    end: int


def shared_bytes(op: Op, program: forms.Program) -> int:
    if op.kind is forms.share or op.kind is forms.ring:
        return program.buffers[op.result].size * op.result.dtype.bytes * op.attrs.get("slots", 1)
    return scratch_bytes(op, program)


def allocate(program: forms.Program) -> None:
    owners = (op for op in program.function.body.walk() if op.kind in (forms.share, forms.ring))
    program.buffer_bytes = sum(shared_bytes(op, program) for op in owners)
    ranges = _live_ranges(program)
    program.offsets, program.shared_bytes = _packed(ranges)
    siblings: dict[Block, list[_Range]] = {}
    for each in (x for x in ranges if x.op.kind is not forms.ring):
        for earlier in siblings.setdefault(each.block, [])[-_NEIGHBOURS:]:
            earlier.end = max(earlier.end, each.start)
        siblings[each.block].append(each)
    offsets, total = _packed(ranges)
    if total <= max(program.shared_bytes, _AMPLE_BYTES):
        program.offsets, program.shared_bytes = offsets, total


def _live_ranges(program: forms.Program) -> list[_Range]:
    ranges: dict[Op, _Range] = {}
    clock = itertools.count()

    def visit(block: Block, loops: list[list[_Range]]) -> None:
        for op in block.ops:
            now = next(clock)
            for buffer in (ranges[forms.owner(x)] for x in op.operands if x in program.buffers):
                buffer.end = now
                if buffer.depth < len(loops):
                    loops[buffer.depth].append(buffer)
            if size := shared_bytes(op, program):
                demands = [program.buffers[x].alignment for x in op.results if x in program.buffers]
                alignment = max([128 if size >= 128 else 16, *demands])
                ranges[op] = _Range(op, aligned(size), alignment, block, len(loops), now, now)
            needed_again: list[_Range] = []
            for region in op.regions:
                visit(region, [*loops, needed_again] if op.kind in (ops.for_, ops.while_) else loops)
            for buffer in needed_again:
                buffer.end = next(clock)

    visit(program.function.body, [])
    return list(ranges.values())


def _packed(ranges: list[_Range]) -> tuple[dict[Op, int], int]:
    """Each at the lowest free offset. One that fills rows of banks starts on a row."""
    offsets: dict[Op, int] = {}
    live: list[_Range] = []
    total = 0
    for each in ranges:
        live = sorted(
            (other for other in live if other.end >= each.start), key=lambda other: offsets[other.op]
        )
        offset, boundary = 0, each.alignment
        for other in live:
            if offset + each.size > offsets[other.op]:
                offset = max(offset, -(-(offsets[other.op] + other.size) // boundary) * boundary)
        offsets[each.op] = offset
        live.append(each)
        total = max(total, offset + each.size)
    return offsets, total
