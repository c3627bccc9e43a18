"""Look up a table of a few registers with permutations, which take a tenth of a gather's time."""

from __future__ import annotations

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import DType, Value, constant_of, ops
from terrazzo.ir.types import i32, i64, integer, u32

from terrazzo_cpu.emit.vectors import VectorWriter

_MOST_REGISTERS = 4
_DEEPEST_INDEX = 6
_SMALLEST_PAGE = 4096


def can_look_up(w: VectorWriter, dtype: DType, entries: int, lanes: int) -> bool:
    native = w.native_lanes(i32)
    fits = dtype.bits in (8, 16, 32) and entries <= _MOST_REGISTERS * native
    return bool(w.chip.permutation) and fits and lanes % native == 0


def look_up(w: VectorWriter, table: Reg, entries: int, indices: Reg) -> Reg:
    """It reads whole registers of the table. An index beyond them gives rubbish."""
    native = w.native_lanes(i32)
    rows = [w.load(w.offset(table, start), native) for start in range(0, entries, native)]
    dtype, bits = rows[0].dtype, integer(rows[0].dtype.bits, signed=False)
    words = [w.cast(w.op(ops.bitcast, row, dtype=bits), u32) for row in rows]
    return w.op(ops.bitcast, w.cast(_permuted(w, words, w.cast(indices, u32)), bits), dtype=dtype)


def _permuted(w: VectorWriter, rows: list[Reg], indices: Reg) -> Reg:
    native = rows[0].lanes
    if indices.lanes > native:
        low, high = (_permuted(w, rows, half) for half in w.halves(indices))
        return w.shuffle(low, range(indices.lanes), high)
    result, *others = (w.call(f"llvm.{w.chip.permutation}", u32, native, row, indices) for row in rows)
    for number, picked in enumerate(others, 1):
        result = w.op(ops.select, w.op(ops.lt, w.cast(indices, i32), number * native), result, picked)
    return result


def lies_in_one_page(w: VectorWriter, table: Reg, entries: int) -> Reg:
    """Then all that `look_up` reads is there if any entry is, even of a table that is shorter."""
    assert table.dtype.pointee is not None
    size = (entries + -entries % w.native_lanes(i32)) * table.dtype.pointee.bytes
    start = w.op(ops.and_, w.op(ops.bitcast, table, dtype=i64), _SMALLEST_PAGE - 1)
    return w.op(ops.le, start, _SMALLEST_PAGE - size)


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
