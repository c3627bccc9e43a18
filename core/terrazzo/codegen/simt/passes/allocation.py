"""Placing buffers and scratch space in shared memory, by when they are live."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.layouts.conversion import ScanBits, aligned, staging_of
from terrazzo.codegen.simt.layouts.layout import axis_bits
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, ops

#: Up to this much is spent on keeping neighbours apart, which saves the barrier between their uses.
_AMPLE_BYTES = 32 * 1024
#: How many later buffers of its block a buffer is then kept apart from.
_NEIGHBOURS = 2


class Demand(NamedTuple):
    size: int
    alignment: int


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


def shared_bytes(op: Op, program: Program) -> int:
    if op.kind is simt.share or op.kind is simt.ring:
        return simt.buffer_layout(op.result).size * op.result.dtype.bytes * op.attrs.get("slots", 1)
    return _scratch_bytes(op, program)


def _scratch_bytes(op: Op, program: Program) -> int:
    """The shared memory that an op writes and, after a barrier of its own, reads back."""
    if op.kind is ops.histogram:
        return 4 * op.attrs["bins"]
    if op.kind is simt.convert:
        shared = staging_of(op, program)
        return shared.size * op.result.dtype.bytes if shared else 0
    if op.kind is ops.scan:
        layout = program.layout(op.results[0])
        bits = ScanBits.of(layout, axis_bits(op.results[0].shape, op.attrs["axis"]))
        if bits and bits.warps:
            units = [value.dtype.bytes for value in op.results]
            return sum(aligned(bits.totals(layout, unit, program.hardware).size * unit) for unit in units)
    return 0


def allocate(program: Program) -> None:
    """Give each op that needs shared memory its note `offset`, and the function its `shared_bytes`."""
    body = program.function.body
    owners = (op for op in body.walk() if op.kind in (simt.share, simt.ring))
    program.set_attrs(buffer_bytes=sum(shared_bytes(op, program) for op in owners))
    ranges = live_ranges(body, functools.partial(_demand, program), simt.owners)
    tight = packed(ranges)
    siblings: dict[Block, list[_Range]] = {}
    for each in (x for x in ranges if x.op.kind is not simt.ring):
        for earlier in siblings.setdefault(each.block, [])[-_NEIGHBOURS:]:
            earlier.end = max(earlier.end, each.start)
        siblings[each.block].append(each)
    roomy = packed(ranges)
    offsets, total = roomy if roomy[1] <= max(tight[1], _AMPLE_BYTES) else tight
    for block in {each.block for each in ranges}:
        block.ops = [op.noted(offset=offsets[op]) if op in offsets else op for op in block.ops]
    program.set_attrs(shared_bytes=total)


def _demand(program: Program, op: Op) -> Demand | None:
    if not (size := shared_bytes(op, program)):
        return None
    alignments = [simt.buffer_layout(x).alignment for x in op.results if simt.is_buffer(x)]
    return Demand(aligned(size), max([128 if size >= 128 else 16, *alignments]))


def live_ranges(
    body: Block, demand_of: Callable[[Op], Demand | None], owners: Callable[[Op], Iterable[Op]]
) -> list[_Range]:
    """For any kind of memory. `owners` gives the ops that reserved what an op uses."""
    ranges: dict[Op, _Range] = {}
    clock = itertools.count()

    def visit(block: Block, loops: list[list[_Range]]) -> None:
        for op in block.ops:
            now = next(clock)
            for buffer in (ranges[owner] for owner in owners(op)):
                buffer.end = now
                if buffer.depth < len(loops):
                    loops[buffer.depth].append(buffer)
            if demand := demand_of(op):
                ranges[op] = _Range(op, *demand, block, len(loops), now, now)
            needed_again: list[_Range] = []
            for region in op.regions:
                visit(region, [*loops, needed_again] if op.kind in ops.LOOPS else loops)
            for buffer in needed_again:
                buffer.end = next(clock)

    visit(body, [])
    return list(ranges.values())


def overlap(start: int, size: int, other_start: int, other_size: int) -> bool:
    return start < other_start + other_size and other_start < start + size


def packed(ranges: list[_Range]) -> tuple[dict[Op, int], int]:
    """Put each range at the lowest free offset. Returns the offsets, and the total size."""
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
