"""An atomic add to scattered addresses, whose result is unused: each address gets the sum of its lanes.

Lanes often share addresses, as in a histogram. The sums wait in a direct-mapped table, so an address that
is not at hand has been fetched by the time of its atomic. Floats that turn out to lie in a row do not wait.
"""

from __future__ import annotations

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.ir import ops
from terrazzo.ir.types import i64

from terrazzo_cpu.emit.atomics import AtomicEmitter, update
from terrazzo_cpu.emit.context import Index
from terrazzo_cpu.emit.vectors import TRUE, as_pointer_to, index


class ScatteredSumsEmitter(AtomicEmitter):
    """The table's rows have each slot's address or 0, each slot's sum, and the slots that are in use."""

    def begin(self) -> None:
        w, table = self.w, self.action.staging
        assert table is not None
        start, self._slots = self.context.start_of(table), table.type.shape[1]
        self._addresses, sums, self._used = (w.offset(start, row * self._slots) for row in range(3))
        self._sums = as_pointer_to(sums, self.action.inputs[1].dtype)
        self._count, lanes = w.variable(i64, initial=index(0)), min(w.native_lanes(i64), self._slots)
        with w.count(0, self._slots, lanes) as slot:
            w.store(w.offset(self._addresses, slot), constant(0, i64, lanes))

    def update_one(self, pointer: Reg, *values: Reg) -> Reg:
        """What it returns is unused."""
        w, (value,), address = self.w, values, self.w.op(ops.bitcast, pointer, dtype=i64)
        slot = w.op(ops.and_, w.op(ops.shr, address, value.dtype.bytes.bit_length() - 1), self._slots - 1)
        total, holder = w.offset(self._sums, slot), w.load(w.offset(self._addresses, slot))
        with w.when(w.op(ops.eq, holder, address)) as otherwise:
            w.store(total, w.op(ops.add, w.load(total), value))
            otherwise()
            self._vacate(slot, holder)
            w.store(w.offset(self._addresses, slot), address)
            w.store(total, value)
            w.prefetch(pointer, level=1)
        return value

    def set_result(self, at: Index, reg: Reg, valid: Reg = TRUE) -> None: ...

    def _vacate(self, slot: Reg, holder: Reg) -> None:
        w = self.w
        with w.when(w.op(ops.eq, holder, 0)) as otherwise:
            w.store(w.offset(self._used, count := self._count.get()), slot)
            self._count.set(w.op(ops.add, count, 1))
            otherwise()
            self._add(slot)

    def end(self) -> None:
        with self.w.count(0, self._count.get()) as number:
            self._add(self.w.load(self.w.offset(self._used, number)))

    def _add(self, slot: Reg) -> None:
        w = self.w
        pointer = w.op(ops.bitcast, w.load(w.offset(self._addresses, slot)), dtype=self._sums.dtype)
        update(self.context, self.op, pointer, w.load(w.offset(self._sums, slot)))
