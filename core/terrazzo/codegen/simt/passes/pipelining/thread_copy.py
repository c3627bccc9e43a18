"""The asynchronous copy that threads make themselves, one vector at a time: `cp.async` on NVIDIA."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.hooks import AsyncCopy, Channel
from terrazzo.codegen.simt.layouts.layout import SharedLayout
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Op, Value, ops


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
            e.span = load.span
            e.add(simt.copy, [pointers, e.slot(ring, slot), e.masked(mask, live)], notes=load.notes, **hints)
        e.add(simt.commit, ())

    def wait(self, e: Editor, channel: Channel, slot: Value, phase: Value, pending: int) -> None:
        e.add(simt.wait, channel.rings, pending=pending)

    def refill(self, e: Editor, channel: Channel, loads: Sequence[Op], slot: Value, live: Value) -> None:
        self.close(e, channel)  # the first `start` may still be writing its zeros
        self.start(e, channel, loads, slot, live)
        self.close(e, channel)

    def close(self, e: Editor, channel: Channel) -> None:
        e.add(simt.wait, channel.rings, pending=0)


def is_zero(tile: Value) -> bool:
    """Whether every bit of every element is known to be zero."""
    while tile.op is not None and tile.op.kind in (ops.broadcast, ops.reshape, simt.convert):
        tile = tile.op.operands[0]
    const = tile.defined_by(ops.const)
    return const is not None and repr(float(const.attrs["value"])) == "0.0"
