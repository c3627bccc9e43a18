"""The asynchronous copy that threads make themselves, one vector at a time: `cp.async` on NVIDIA."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.speculation import has_short_formula
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.hooks import AsyncCopy, Channel
from terrazzo.codegen.simt.layouts.layout import SharedLayout
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Op, Value, ops

#: From so many vectors for each thread on, a loop is shorter than its trips written out.
_ROLLED_VECTORS = 8


class ThreadCopy(AsyncCopy):
    """Each thread copies the vectors that it would have loaded, with `ThreadWriter.copy_async`."""

    needs_barrier = refills_alone = True

    def accepts(self, program: Program, load: Op, shared: SharedLayout) -> bool:
        if load.kind is not ops.load or "ragged" in load.notes:
            return False
        vector = tuple(load.notes["vector"])
        fits = load.result.dtype.bytes << len(vector) in program.hardware.async_copy_bytes
        return fits and shared.vector[: len(vector)] == vector

    def start(self, e: Editor, channel: Channel, loads: Sequence[Op], slot: Value, live: Value) -> None:
        for load, ring in zip(loads, channel.rings, strict=True):
            pointers, _, mask = load.operands
            hints = {name: load.attrs[name] for name in ("cache", "eviction")}
            if not hints["cache"] and _leaves_gaps(e.program, load):
                hints["cache"] = ".ca"
            e.span = load.span
            e.add(simt.copy, [pointers, e.slot(ring, slot), e.masked(mask, live)], notes=load.notes, **hints)
        e.add(simt.commit, ())

    def wait(self, e: Editor, channel: Channel, slot: Value, phase: Value, pending: int) -> None:
        e.add(simt.wait, channel.rings, pending=pending)

    def refill(self, e: Editor, channel: Channel, loads: Sequence[Op], slot: Value, live: Value) -> None:
        self.close(e, channel)  # the first `start` may still be writing its zeros
        self.start(e, channel, [_shortened(e.program, load) for load in loads], slot, live)
        self.close(e, channel)

    def close(self, e: Editor, channel: Channel) -> None:
        e.add(simt.wait, channel.rings, pending=0)


def _leaves_gaps(program: Program, load: Op) -> bool:
    """Whether a thread's next vector follows its last, so that two instructions read each sector."""
    vector, layout = load.notes["vector"], program.layout(load.result)
    return bool(vector) and layout.lanes[0] != 2 * vector[-1] and bool(2 * vector[-1] & layout.register_mask)


def _shortened(program: Program, load: Op) -> Op:
    """A refill is seldom run, so a long one becomes a loop."""
    vectors = len(program.layout(load.result).offsets) >> len(load.notes["vector"])
    rolls = vectors >= _ROLLED_VECTORS and "speculative" not in load.notes and has_short_formula(load)
    return load.noted(rolled=True) if rolls else load
