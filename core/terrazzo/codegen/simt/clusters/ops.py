"""The ops of a block in a cluster. The interpreter runs whole programs, so it cannot run these."""

from __future__ import annotations

from typing import NoReturn

from terrazzo.errors import CompilationError, Span
from terrazzo.ir import BufferEffect, Op, Trait, Type, define, ops
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import no_results
from terrazzo.ir.types import i32


def _refuse(op: Op) -> NoReturn:
    raise CompilationError("the interpreter cannot run one block of a cluster", op.span)


@define(lambda op: Type(i32), name="simt.block_rank")
def block_rank(*, op: Op, machine: object) -> Array:
    """The number of this block in its cluster."""
    _refuse(op)


@define(
    lambda op: [Type(x.dtype, (op.attrs["blocks"], *x.shape)) for x in op.operands],
    Trait.READS | Trait.WRITES,
    name="simt.all_gather",
)
def all_gather(first: Array, *rest: Array, blocks: int, op: Op) -> list[Array]:
    """Each operand as the first so many `blocks` have it, along a new first axis. All blocks take part."""
    _refuse(op)


@define(no_results, Trait.WRITES, name="simt.lent", buffers=BufferEffect())
def lent(*buffers: Array) -> None:
    """Up to here other blocks may be reading these buffers, so their memory is put to no other use."""


def cluster_barrier(span: Span | None, orders: str = "all") -> Op:
    """A barrier for the threads of all blocks. To the passes that know no clusters, it is a barrier.

    Between blocks it `orders` "all" accesses, or only those of each block to its own "shared" memory.
    """
    return Op(ops.barrier, (), {}, (), span, notes={"cluster": orders})


def is_cluster_barrier(op: Op) -> bool:
    return op.kind is ops.barrier and "cluster" in op.notes
