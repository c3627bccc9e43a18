"""The code of a direct copy. Each lane works out the address of the vector that belongs in its place."""

from __future__ import annotations

from typing import cast

from terrazzo.codegen.llvm import Reg
from terrazzo.codegen.simt import Layout
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter import narrow
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.ir import Op, OpKind, Value, ops

from terrazzo_amd.memory import MemoryInstructions
from terrazzo_amd.windows import Windows


class _SwizzledElements(narrow.Elements):
    """The elements of other lanes of the wave: each bit of the thread's number xors `bits` into the index."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, context.thread)
        #: What must hold of the divisions so far, if the access is speculative.
        self.tests: list[Reg] = []

    def _compute(self, value: Value, bits: tuple[int, ...], first: int) -> Reg:
        if (op := value.op) and "presumed" in op.notes and value.shape:
            w, (dividend, divisor) = self._context.w, (self.of(x, bits, first) for x in op.operands)
            self.tests += [w.op(ops.le, 0, dividend), w.op(ops.ne, divisor, 0)]
        return super()._compute(value, bits, first)

    def _index(self, value: Value, bits: tuple[int, ...], first: int) -> Reg:
        context, threads = self._context, self._context.layout(value).threads
        own = context.of_thread([own ^ flip for own, flip in zip(threads, bits, strict=True)])
        flipped = first & sum(threads)
        return context.w.op(ops.add, context.w.op(ops.xor, own, flipped), first - flipped)

    def _held(self, value: Value, bits: tuple[int, ...], first: int) -> Reg:
        """A tile that has no formula, such as one that was loaded, comes from the lane that holds it."""
        context, w, layout = self._context, self._context.w, self._context.layout(value)
        held = context.tiles[value][first & layout.register_mask]
        flips, flip = [_lane_of(layout, bit) for bit in bits], _lane_of(layout, first)
        if not flip and not any(flips):
            return held
        own = [1 << k for k in range(len(layout.lanes))] + [0] * len(layout.warps)
        lane = w.op(ops.xor, context.of_thread([x ^ y for x, y in zip(own, flips, strict=True)]), flip)
        return context.shuffled([held], lambda word: w.read_lane(word, lane))[0]


def _lane_of(layout: Layout, index: int) -> int:
    return sum(1 << k for k, bit in enumerate(layout.lanes) if bit & index)


def _copy(context: Context, op: Op) -> None:
    w, (pointers, slot, masks) = cast(MemoryInstructions, context.w), op.operands
    layout, buffer, vector = context.layout(pointers), Buffer.of(context, slot), op.notes["vector"]
    shared, unit = buffer.shared, buffer.dtype.bytes
    indices, reach = gf2.invert(shared.positions), w.hardware.warp_size << len(vector)

    def start_of(index: int) -> int:
        """The first position of the instruction that copies an element."""
        return shared.position(index) & -reach

    sources = [gf2.apply(indices, 1 << len(vector) + k) for k in range(len(layout.lanes))]
    sources += [gf2.apply(indices, start_of(bit)) for bit in layout.warps]
    flips = tuple(own ^ source for own, source in zip(layout.threads, sources, strict=True))
    starts = [start_of(k) for k in gf2.span(gf2.bits(layout.register_mask & ~sum(vector)))]
    at, windows = _SwizzledElements(context), Windows(context, op) if "window" in op.notes else None
    vectors = [
        (windows.address(k, sources) if windows else at.of(pointers, flips, k), at.of(masks, flips, k))
        for k in (gf2.apply(indices, start) for start in starts)
    ]
    own = context.linear([0] * len(layout.lanes) + [start_of(bit) * unit for bit in layout.warps], w.wave)
    own = w.op(ops.add, own, buffer.moved or 0)

    def directly() -> list[Reg]:
        for start, (pointer, mask) in zip(starts, vectors, strict=True):
            w.copy_to_lds(
                w.shared_address(own, buffer.start + start * unit), pointer, unit << len(vector), mask
            )
        return []

    def by_elements() -> list[Reg]:
        narrow.copy(context, op)
        w.await_loads(0)  # later waits count on instructions that this wave has not issued
        return []

    def copy() -> list[Reg]:
        if "speculative" not in op.notes or not at.tests:
            return directly()
        return w.choose(w.in_all_lanes(context.all_of(at.tests)), directly, by_elements, likely=True)

    if layout.copy_mask:
        w.choose(w.op(ops.eq, w.op(ops.and_, w.wave, layout.copy_mask), 0), copy, list)
    else:
        copy()


def _wait(context: Context, op: Op) -> None:
    cast(MemoryInstructions, context.w).await_loads(op.notes["vmcnt"])


EMITTERS: dict[OpKind, Emitter] = {simt.copy: _copy, simt.wait: _wait}
