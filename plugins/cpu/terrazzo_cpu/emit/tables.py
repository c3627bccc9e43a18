"""Look up a table of a few registers with permutations, which take a fraction of a gather's time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import DType, Value, constant_of, ops
from terrazzo.ir.types import i32, i64, integer, u32

from terrazzo_cpu.emit.vectors import TRUE, VectorWriter

_MOST_REGISTERS = 4
_DEEPEST_INDEX = 6
_SMALLEST_PAGE = 4096


class Table(NamedTuple):
    """Consecutive entries in memory, and the one that each lane wants."""

    start: Reg
    entries: int
    indices: Reg
    #: Whether every index is that of an entry.
    holds_all: Reg = TRUE

    @staticmethod
    def around(w: VectorWriter, base: Reg, offsets: Reg) -> Table | None:
        """Two registers near the first lane's element. They hold all of `offsets // 2` or `offsets ^ 1`."""
        native = w.native_lanes(i32)
        if not Table(base, 2 * native, offsets).fits(w):
            return None
        first = w.op(ops.and_, w.lane(offsets, 0), -native)
        indices = w.op(ops.sub, offsets, first)
        is_near = w.all_of(w.op(ops.eq, w.op(ops.and_, indices, -2 * native), 0))
        has_not_wrapped = w.op(ops.le, first, first.dtype.highest - 2 * native)
        return Table(w.offset(base, first), 2 * native, indices, w.both(is_near, has_not_wrapped))

    @property
    def _dtype(self) -> DType:
        assert self.start.dtype.pointee is not None
        return self.start.dtype.pointee

    def fits(self, w: VectorWriter) -> bool:
        native = w.native_lanes(i32)
        is_small = self._dtype.bits in (8, 16, 32) and self.entries <= _MOST_REGISTERS * native
        return bool(w.chip.permutation) and is_small and self.indices.lanes % native == 0

    def look_up(self, w: VectorWriter) -> Reg:
        """It reads whole registers. An index beyond them gives rubbish."""
        native, bits = w.native_lanes(i32), integer(self._dtype.bits, signed=False)
        rows = (w.load(w.offset(self.start, first), native) for first in range(0, self.entries, native))
        words = [w.cast(w.op(ops.bitcast, row, dtype=bits), u32) for row in rows]
        picked = _permuted(w, words, w.cast(self.indices, u32))
        return w.op(ops.bitcast, w.cast(picked, bits), dtype=self._dtype)

    def load(self, w: VectorWriter, mask: Reg, other: Reg, gather: Callable[[], Reg]) -> Reg:
        """Of a kernel's own memory, only the wanted entries are sure to exist, and so their page is."""
        size = (self.entries + -self.entries % w.native_lanes(i32)) * self._dtype.bytes
        position = w.op(ops.and_, w.op(ops.bitcast, self.start, dtype=i64), _SMALLEST_PAGE - 1)
        is_readable = w.both(w.op(ops.le, position, _SMALLEST_PAGE - size), w.any_of(mask))
        result = w.variable(other.dtype, self.indices.lanes)
        with w.when(w.both(self.holds_all, is_readable)) as otherwise:
            result.set(w.op(ops.select, mask, self.look_up(w), other))
            otherwise()
            result.set(gather())
        return result.get()


def _permuted(w: VectorWriter, rows: list[Reg], indices: Reg) -> Reg:
    native = rows[0].lanes
    if indices.lanes > native:
        low, high = (_permuted(w, rows, half) for half in w.halves(indices))
        return w.shuffle(low, range(indices.lanes), high)
    result, *others = (w.call(f"llvm.{w.chip.permutation}", u32, native, row, indices) for row in rows)
    for number, picked in enumerate(others, 1):
        result = w.op(ops.select, w.op(ops.lt, w.cast(indices, i32), number * native), result, picked)
    return result


def largest_index(value: Value, depth: int = _DEEPEST_INDEX) -> int | None:
    """A bound of these integers, if they are known not to be negative."""
    op, widest = value.op, None if value.dtype.is_signed else int(value.dtype.highest)
    if (number := constant_of(value)) is not None:
        return int(number) if number >= 0 else None
    if op is None or not depth or not all(operand.dtype.is_integer for operand in op.operands[-2:]):
        return widest
    bounds = [largest_index(operand, depth - 1) for operand in op.operands[-2:]]
    known = [bound for bound in bounds if bound is not None]
    if op.kind is ops.and_:
        return min(known, default=None)
    if len(known) < len(bounds):
        return widest
    if op.kind is ops.shr and (distance := constant_of(op.operands[1])) is not None:
        return known[0] >> int(distance) if distance < value.dtype.bits else widest
    keeps = op.kind in (ops.cast, ops.select, ops.broadcast, ops.reshape)
    return max(known) if keeps and max(known) <= value.dtype.highest else widest
