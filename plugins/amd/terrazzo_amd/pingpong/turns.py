"""The ops that waves take turns by, and their code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from terrazzo.codegen.llvm import constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.context import Context, Emitter
from terrazzo.codegen.simt.mma import MatrixPlan
from terrazzo.ir import Op, OpKind, Trait, define, ops
from terrazzo.ir.ops.rules import no_results
from terrazzo.ir.types import i16

from terrazzo_amd.memory import MemoryInstructions


@define(no_results, Trait.WRITES, name="amd.priority")
def priority(*, level: int) -> None:
    """`s_setprio`. No instruction is scheduled across it."""


@define(no_results, Trait.WRITES, name="amd.stagger")
def stagger(*, half: int) -> None:
    """A barrier for only the first half of the waves, or the second. The rest meet it at their next."""


def _op(kind: OpKind, near: Op, **attrs: int) -> Op:
    return Op(kind, (), attrs, (), near.span)


def with_priority(some: Sequence[Op]) -> list[Op]:
    return [_op(priority, some[0], level=1), *some, _op(priority, some[-1], level=0)]


def turn(some: Sequence[Op]) -> list[Op]:
    return [_op(ops.barrier, some[0]), *with_priority(some), _op(ops.barrier, some[-1])]


def staggered(loop: Op) -> list[Op]:
    return [_op(ops.barrier, loop), _op(stagger, loop, half=1), loop, _op(stagger, loop, half=0)]


def is_matrix_product(op: Op) -> bool:
    return isinstance(op.notes.get("plan"), MatrixPlan)


def touches_memory(op: Op) -> bool:
    """To give a buffer another name is not to touch it."""
    if op.kind is not simt.share and any(map(simt.is_buffer, op.results)):
        return False
    return bool(op.kind.reads or op.kind.writes or "offset" in op.notes or simt.owners(op))


def _priority(context: Context, op: Op) -> None:
    context.w.call_void("llvm.amdgcn.sched.barrier", context.w.zero())
    context.w.call_void("llvm.amdgcn.s.setprio", constant(op.attrs["level"], i16))
    context.w.call_void("llvm.amdgcn.sched.barrier", context.w.zero())


def _stagger(context: Context, op: Op) -> None:
    w = cast(MemoryInstructions, context.w)
    with w.when(w.op(ops.eq, w.op(ops.div, w.wave, context.hardware.threads // 2), op.attrs["half"])):
        w.barrier()


EMITTERS: dict[OpKind, Emitter] = {priority: _priority, stagger: _stagger}
