"""Buffer loads and stores, for the accesses whose addresses are proven to lie close together.

A buffer instruction adds a lane's 32-bit offset to a base in scalar registers, and skips a lane whose offset
is out of range, so a mask needs no branch. The base here is not the tensor's, which may be of any size, but
the lowest address of the wave's own *window*: the elements that are a known distance from its first.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import cast

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import Program
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.alignment import analyse
from terrazzo.codegen.simt.analysis.facts import Facts
from terrazzo.codegen.simt.analysis.speculation import has_short_formula
from terrazzo.codegen.simt.emitter import memory, narrow
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.ir import Op, OpKind, Value, constant_of, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.ir.types import i32

from terrazzo_amd.memory import BufferAddress, MemoryInstructions

#: The most bytes in a window. The offset of a masked lane is beyond twice this, and stays so in any sum.
_WIDEST = 1 << 30
#: Each window takes four scalar registers, of a hundred.
_MOST_WINDOWS = 4


def find_windows(program: Program) -> None:
    """Give accesses the note `window`: index bits, each with the bytes by which it moves an address."""
    facts = analyse(program.function, program.hardware.max_grid)

    def noted(op: Op) -> Op:
        is_plain = op.kind in (ops.load, ops.store, simt.copy) and not op.attrs.get("volatile")
        window = is_plain and _window(program, op, facts[op.operands[0]].proven())
        return op.noted(window=window) if window else op

    for block in all_blocks(program.function.body):
        block.ops = list(map(noted, block.ops))


def _window(program: Program, access: Op, pointers: Facts) -> tuple[tuple[int, int], ...]:
    """It has all the lanes, and the registers whose steps are known. Others start windows of their own."""
    layout = program.layout(access.operands[0])
    lanes, known = sum(layout.lanes), pointers.bits_with(lambda _: True)
    if lanes & ~known or not pointers.steps_of(lanes) or "speculative" in access.notes:
        return ()
    vectors = layout.register_mask & ~sum(access.notes["vector"])
    gains = vectors & known or not constant_of(access.operands[-1])  # fewer addresses, or a cheaper mask
    if not gains or 1 << (vectors & ~known).bit_count() > _MOST_WINDOWS:
        return ()
    window = tuple((bit, pointers.steps[gf2.log2(bit)] or 0) for bit in gf2.bits(lanes | vectors & known))
    return window if sum(abs(step) for _, step in window) < _WIDEST and has_short_formula(access) else ()


class _FirstLane(narrow.Elements):
    """The elements of the wave's first lane, by scalar instructions wherever they have a formula."""

    def _compute(self, value: Value, bits: tuple[int, ...], first: int) -> Reg:
        notes = value.op.notes if value.op else {}
        first &= ~notes.get("repeats", 0)
        if any(bit & first for bit, _ in notes.get("steps", ())) and first in self._context.tiles[value]:
            return self._held(value, bits, first)  # its operands were not worked out there
        return super()._compute(value, bits, first)

    def _index(self, value: Value, bits: tuple[int, ...], first: int) -> Reg:
        context, layout = self._context, self._context.layout(value)
        own = context.linear([0] * len(layout.lanes) + [*layout.warps], self._counter)
        return context.w.op(ops.add, own, first)

    def _held(self, value: Value, bits: tuple[int, ...], first: int) -> Reg:
        context, held = self._context, self._context.tiles[value][first]
        is_uniform = not any(context.layout(value).lanes)
        return held if is_uniform else cast(MemoryInstructions, context.w).of_first_lane(held)


class Windows:
    """The addresses of an access that has the note `window`."""

    def __init__(self, context: Context, access: Op) -> None:
        self._context, self._w = context, cast(MemoryInstructions, context.w)
        self._pointers, self._steps = access.operands[0], dict(access.notes["window"])
        self._layout, self._first_lane = context.layout(self._pointers), _FirstLane(context, self._w.wave)
        self._lowest = sum(min(step, 0) for step in self._steps.values())
        self._resources: dict[int, str] = {}

    def address(self, index: int, threads: Sequence[int]) -> BufferAddress:
        """Of the element `index`, into whose lanes' bits each bit of the thread's number xors `threads`."""
        context, w, lanes = self._context, self._w, sum(self._layout.lanes)
        if (start := index & ~sum(self._steps)) not in self._resources:
            first = self._first_lane.of(self._pointers, (), start)
            self._resources[start] = w.buffer_resource(first, self._lowest)
        own = context.of_thread([bit & lanes for bit in threads])
        steps = tuple((bit, step) for bit, step in self._steps.items() if bit & lanes)
        key = own, index & lanes, steps
        offset = w.remember(key, lambda: self._distance(w.op(ops.xor, own, index & lanes), steps))
        registers = ((bit, step) for bit, step in self._steps.items() if not bit & lanes)
        further = sum(step * bool(bit & index) - min(step, 0) for bit, step in registers)
        return BufferAddress(self._resources[start], offset, further)

    def _distance(self, index: Reg, steps: Sequence[tuple[int, int]]) -> Reg:
        """From the lowest address. Bits whose steps are in proportion, as along an axis, share a product."""
        w, masks = self._w, defaultdict[Fraction, int](int)
        for bit, step in steps:
            masks[Fraction(step, bit)] |= bit
        total = constant(-sum(min(step, 0) for _, step in steps), i32)
        for ratio, mask in masks.items():
            count = w.op(ops.shr, w.op(ops.and_, index, mask), gf2.log2(ratio.denominator))
            total = w.op(ops.add, total, w.op(ops.mul, count, ratio.numerator))
        return total


def _access(emit: Emitter, context: Context, op: Op) -> Sequence[Tile] | None:
    """The core's own code for the access, with the writer told where each of its pointers is."""
    if "window" not in op.notes:
        return emit(context, op)
    w, windows = cast(MemoryInstructions, context.w), Windows(context, op)
    lanes, within = context.layout(op.operands[0]).lanes, sum(op.notes["vector"])
    vectors = (pair for pair in context.tiles[op.operands[0]].items() if not pair[0] & within)
    w.in_buffers = {pointer: windows.address(index, lanes) for index, pointer in vectors}
    results = emit(context, op)
    w.in_buffers = {}
    return results


EMITTERS: dict[OpKind, Emitter] = {
    kind: functools.partial(_access, memory.EMITTERS[kind]) for kind in (ops.load, ops.store)
}
