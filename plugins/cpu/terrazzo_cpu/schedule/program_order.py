"""Whether a kernel's programs should start in increasing order.

They do if one may wait for an earlier one, by any means. Then neighbours run on different threads, and pass
cache lines back and forth. A lock is spared that, since its holder is running whatever the order.
"""

from __future__ import annotations

from terrazzo.ir import Function, Op, constant_of, ops


def starts_in_order(function: Function) -> bool:
    every = list(function.body.walk())
    loops = (op for op in every if op.kind is ops.while_)
    reads = (op for loop in loops for region in loop.regions for op in region.walk() if op.kind.reads)
    return not all(_takes_a_lock(read, every) for read in reads)


def _takes_a_lock(read: Op, every: list[Op]) -> bool:
    """Whether it swaps a constant into a place in which the kernel also puts another constant."""
    if read.kind is not ops.atomic_cas and read.attrs.get("update") != "xchg":
        return False
    *expected, taken = map(constant_of, read.operands[1:-1])
    if None in (*expected, taken) or taken in expected:
        return False
    writes = (op for op in every if op.kind is ops.store or op.attrs.get("update") == "xchg")
    return any(
        op.operands[0] is read.operands[0] and constant_of(op.operands[1]) not in (None, taken)
        for op in writes
    )
