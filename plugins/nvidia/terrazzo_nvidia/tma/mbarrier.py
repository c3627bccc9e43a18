"""The `mbarrier`: a word of shared memory that counts arrivals and bytes, in one *phase* after another."""

from __future__ import annotations

from typing import TYPE_CHECKING

from terrazzo.codegen.llvm import Reg
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter
from terrazzo.codegen.simt.layouts.layout import SharedLayout
from terrazzo.ir import BufferEffect, Op, OpKind, Trait, Type, Value, define, ops
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import no_results
from terrazzo.ir.types import u64

from terrazzo_nvidia.assembly import as_leader, writer_of
from terrazzo_nvidia.proxy_fences import AsyncEffect

if TYPE_CHECKING:
    from terrazzo_nvidia.writer import PTXWriter

MBARRIER_BYTES = 8
_WAIT = """{
.reg .pred done;
again:
mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
@!done bra.uni again;
}"""


@define(no_results, Trait.WRITES, name="nvidia.mbarrier_init", buffers=BufferEffect("write", "write"))
def init(mbarriers: Array, *, arrivals: int) -> None:
    """Each slot of this ring becomes an mbarrier, whose phase ends after so many arrivals and their bytes."""


@define(no_results, Trait.WRITES, name="nvidia.mbarrier_inval", buffers=BufferEffect("write", "write"))
def invalidate(mbarriers: Array) -> None:
    """End the mbarriers of this ring, so that its memory may be put to other uses."""


@define(no_results, Trait.WRITES, name="nvidia.mbarrier_wait", buffers=AsyncEffect("read", "read"))
def wait(mbarrier: Array, phase: Array, *rings: Array) -> None:
    """Wait until the phase with this parity has ended, which fills a slot of each of `rings`."""


def new_ring(e: Editor, slots: int, arrivals: int) -> Value:
    ring = e.ring(Type(u64), SharedLayout(()), slots)
    e.add(init, [ring], arrivals=arrivals)
    return ring


def arrive_expecting(w: PTXWriter, address: str, size: Reg) -> None:
    w.perform("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "r,r", address, size)


def arrive_as_warp(w: PTXWriter, address: str) -> None:
    """One arrival, after all that the warp's lanes have done."""
    w.sync_warp()
    w.perform("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", "r,b", address, w.op(ops.eq, w.lane_id(), 0))


def await_phase(w: PTXWriter, address: str, parity: Reg) -> None:
    w.perform(_WAIT, "r,r", address, parity)


def _on_each(context: Context, op: Op, instruction: str) -> None:
    w, ring = writer_of(context), op.operands[0]
    with as_leader(context):
        for slot in range(ring.shape[0]):
            w.perform(instruction, "r", Buffer.of(context, ring).address(slot * MBARRIER_BYTES))


def _wait(context: Context, op: Op) -> None:
    mbarrier, phase = op.operands[:2]
    await_phase(writer_of(context), Buffer.of(context, mbarrier).address(), context.tiles[phase][0])


EMITTERS: dict[OpKind, Emitter] = {
    init: lambda context, op: _on_each(
        context, op, f"mbarrier.init.shared::cta.b64 [$0], {op.attrs['arrivals']};"
    ),
    invalidate: lambda context, op: _on_each(context, op, "mbarrier.inval.shared::cta.b64 [$0];"),
    wait: _wait,
}
