"""Finding the loops in which a program may be waiting for another."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.ir import Function, Op, Value, constant_of, ops
from terrazzo.ir.nodes import used_values
from terrazzo.ir.types import i1
from terrazzo.passes.rewrite import Copier, copy_function


def may_wait(loop: Op) -> bool:
    """Whether `loop` is a `while` that watches memory, and so may end only when another program has run.

    A machine that runs few programs at a time must start more if all of its own stay in such loops.
    """
    if loop.kind is not ops.while_:
        return False
    used = set(used_values(loop))
    reads = (op for region in loop.regions for op in region.walk() if op.kind.reads)
    return any(not used.isdisjoint(read.results) and _is_poll(read) for read in reads)


def make_spins_volatile(function: Function) -> Function:
    """Keep a loop that spins on a plain load from being dropped as dead, or from loading only once."""
    spins = [op for op in function.body.walk() if op.kind is ops.while_ and _only_watches(op)]
    loads = {op for spin in spins for region in spin.regions for op in region.walk() if op.kind is ops.load}
    loads = {load for load in loads if not load.attrs["volatile"]}

    class Rewriter(Copier):
        def copy_op(self, op: Op) -> Sequence[Value]:
            if op not in loads:
                return super().copy_op(op)
            return self.b.create(ops.load, self.lookup(op.operands), **op.attrs | {"volatile": True})

    return copy_function(function, Rewriter) if loads else function


def _is_poll(read: Op) -> bool:
    """Whether `read` is how programs poll: a volatile load, or any atomic but one that adds to a counter."""
    if read.attrs.get("update") == "add":
        return constant_of(read.operands[1]) == 0
    return read.kind is not ops.load or read.attrs["volatile"]


def _only_watches(loop: Op) -> bool:
    """Whether an iteration changes nothing by itself: it neither writes, nor counts, nor chases a pointer."""
    inside = (op.kind for region in loop.regions for op in region.walk())
    if any(kind.writes and kind not in (ops.barrier, ops.fence) for kind in inside):
        return False
    body = loop.regions[1]
    changing = [(old, new) for old, new in zip(body.args, body.results, strict=True) if new is not old]
    derived = {old for old, _ in changing if old.dtype is not i1}  # a flag only says when to stop
    for op in body.ops:
        if not derived.isdisjoint(used_values(op)):
            derived.update(op.results)
    return derived.isdisjoint(new for _, new in changing)
