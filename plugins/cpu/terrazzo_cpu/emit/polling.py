"""Long loops ask now and then whether to stop, for Ctrl-C or because another program has failed.

They ask the function `int32 (void)` in the object's weak variable `POLL`, which is null unless the loader
sets it. A result other than zero ends the program with that status. A loop that may be waiting for another
program calls `int32 (int64 *mark)` in `WAIT` too, and far more often: see `pool/helpers.py`.
"""

from __future__ import annotations

import math

from terrazzo.codegen.llvm import ArithmeticWriter, Reg, Variable, constant, quoted
from terrazzo.ir import Block, Op, constant_of, ops
from terrazzo.ir.types import i1, i32, i64, pointer_to, u8
from terrazzo.passes import may_wait

from terrazzo_cpu.pool.abi import POLL, WAIT

#: Operations on elements between two polls: from a fraction of a millisecond's work to tens of them.
_BUDGET = 1 << 22
#: The trips that a waiting loop makes between two calls: some microseconds of spinning.
_SPINS = 512


class Poller:
    """Make it at the start of the function. All loops draw on one budget, which stays in a register."""

    def __init__(self, w: ArithmeticWriter) -> None:
        self._w = w
        self._budget = w.variable(i64, initial=constant(_BUDGET, i64))
        self._hooks: dict[str, None] = {}
        #: The budget and the mark of each loop that may wait.
        self._waits: dict[Op, tuple[Variable, Variable]] = {}

    @property
    def definitions(self) -> str:
        """What the module must define besides the function."""
        return "".join(f"@{quoted(hook)} = weak global ptr null\n" for hook in self._hooks)

    def enter(self, loop: Op) -> None:
        """Write this before each `while_`."""
        if may_wait(loop):
            budget, mark = (self._w.variable(i64, initial=constant(start, i64)) for start in (_BUDGET, 0))
            self._waits[loop] = budget, mark

    def count_trip(self, loop: Op) -> None:
        """Write this in the body of each `for_` and `while_`."""
        work = _trip_work(loop)
        if _brief_trips(loop, work) is None:
            self._spend(self._budget, work, POLL)
        if loop in self._waits:
            budget, mark = self._waits[loop]
            self._spend(budget, _BUDGET // _SPINS, WAIT, mark.address)

    def _spend(self, budget: Variable, work: int, hook: str, *arguments: Reg) -> None:
        w, self._hooks[hook] = self._w, None
        budget.set(left := w.op(ops.sub, budget.get(), work))
        with w.when(w.op(ops.lt, left, 0), likely=False):
            budget.set(constant(_BUDGET, i64))
            function = w.emit(pointer_to(u8), 1, f"load ptr, ptr @{quoted(hook)}")
            with w.when(w.emit(i1, 1, f"icmp ne {function}, null")):
                status = w.emit(i32, 1, f"call i32 {function.ref}({', '.join(map(str, arguments))}) cold")
                with w.when(w.op(ops.ne, status, 0)):
                    w.leave(status)


def _trip_work(loop: Op) -> int:
    return 1 + sum(map(_block_work, loop.regions))


def _brief_trips(loop: Op, trip_work: int) -> int | None:
    """The number of trips, if the loop is known to end within the budget. Such a loop does not poll."""
    bounds = [constant_of(value) for value in loop.operands[:3]] if loop.kind is ops.for_ else [None]
    if None in bounds:
        return None
    start, stop, step = (int(bound or 0) for bound in bounds)
    trips = max(-((start - stop) // step), 0) if step else 0
    return trips if trips * trip_work < _BUDGET else None


def _block_work(block: Block) -> int:
    work = 0
    for op in block.ops:
        if op.kind in ops.LOOPS:
            each = _trip_work(op)
            work += each * (_brief_trips(op, each) or 0)
        else:
            work += max((math.prod(value.shape) for value in (*op.operands, *op.results)), default=1)
            work += sum(map(_block_work, op.regions))
    return work
