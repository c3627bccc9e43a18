"""Load or store one vector of a tile, in the cheapest way that what is known of its addresses allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import Op, Value, constant_of, ops
from terrazzo.ir.types import i32, i64
from terrazzo.passes import Strided

from terrazzo_cpu.emit.context import Index
from terrazzo_cpu.emit.tables import Table, largest_index
from terrazzo_cpu.emit.vectors import index
from terrazzo_cpu.schedule.lane_strides import is_piecewise

if TYPE_CHECKING:
    from terrazzo_cpu.emit.evaluate import Evaluator


class _Addresses(NamedTuple):
    """A scalar pointer, and in each lane an offset from it, if there is one."""

    base: Reg
    offsets: Reg | None = None
    #: The distance from each lane to the next, where that is known without looking at the offsets.
    step: Reg | None = None


class Access:
    """To the elements that `pointer` has at one index."""

    def __init__(self, evaluator: Evaluator, pointer: Value, at: Index) -> None:
        self._evaluator, self._w, self._lanes = evaluator, evaluator.w, evaluator.lanes
        self._pointer, self._at = pointer, at

    def pointers(self) -> Reg:
        return self._pointers(self._addresses(self._pointer, self._at))

    def first_address(self) -> Reg:
        """Of a pointer that is known to step evenly here."""
        return self._addresses(self._pointer, self._at).base

    def as_row(self) -> tuple[Reg, Reg]:
        """Whether the lanes' addresses are consecutive, and the first of them."""
        return self._as_row(self._addresses(self._pointer, self._at))

    def load(self, mask: Reg, other: Reg, volatile: bool) -> Reg:
        w, lanes = self._w, self._lanes
        if guarded := self._guarded_row():
            result = w.variable(other.dtype, lanes)
            self._by_guard(
                guarded,
                lambda first: result.set(w.load_row(first, lanes, mask, other, volatile)),
                lambda pointers: result.set(w.gather_compactly(pointers, mask, other, volatile)),
            )
            return result.get()
        addresses = self._addresses(self._pointer, self._at)
        if addresses.offsets is None and addresses.base.lanes == 1:
            loaded = w.load_row(addresses.base, 1, w.any_of(mask), w.lane(other, 0), volatile)
            return loaded if mask.lanes == other.lanes == 1 else w.op(ops.select, mask, loaded, other)
        step = None if volatile or addresses.step is None else addresses.step.known
        if mask.known and step in (-1, 2):
            return w.load_spaced(addresses.base, lanes, int(step))
        if step in (2, 3, 4) and w.has_masked_access(other.dtype):
            return w.load_masked_spaced(addresses.base, int(step), w.splat(mask, lanes), other)
        if not volatile and (table := self._small_table(addresses)):
            return table.load(
                w, mask, other, lambda: w.gather_compactly(self._pointers(addresses), mask, other)
            )
        consecutive, first = self._as_row(addresses)
        if consecutive.known:
            return w.load_row(first, lanes, mask, other, volatile)
        result = w.variable(other.dtype, lanes)
        with w.when(consecutive) as otherwise:
            result.set(w.load_row(first, lanes, mask, other, volatile))
            otherwise()
            result.set(self._load_scattered(addresses, mask, other, volatile))
        return result.get()

    def _load_scattered(self, addresses: _Addresses, mask: Reg, other: Reg, volatile: bool) -> Reg:
        w, (base, offsets, step) = self._w, addresses
        if volatile or self._is_better_looped():
            return w.gather_compactly(self._pointers(addresses), mask, other, volatile)
        if mask.known and step:
            return w.load_strided(base, self._lanes, step)

        def gather() -> Reg:
            return w.gather(self._pointers(addresses), mask, other)

        table = Table.around(w, base, offsets) if offsets and base.lanes == 1 and not step else None
        return table.load(w, mask, other, gather) if table else gather()

    def _small_table(self, addresses: _Addresses) -> Table | None:
        """If the pointer is one address plus small indices, such as the codes of a quantised weight."""
        (base, indices, step), op = addresses, self._pointer.defined_by(ops.addptr)
        if not (op and indices) or step or (largest := largest_index(op.operands[1])) is None:
            return None
        is_one_table = base.lanes == 1 and self._addresses(op.operands[0], self._at).offsets is None
        table = Table(base, largest + 1, indices)
        return table if is_one_table and table.fits(self._w) else None

    def store(self, value: Reg, mask: Reg) -> None:
        w, value = self._w, self._w.splat(value, self._lanes)
        if guarded := self._guarded_row():
            return self._by_guard(
                guarded,
                lambda first: w.store_row(first, value, mask),
                lambda pointers: w.scatter_compactly(pointers, value, mask),
            )
        addresses = self._addresses(self._pointer, self._at)
        if self._lanes == 1:
            return w.store_row(addresses.base, value, mask)
        consecutive, first = self._as_row(addresses)
        if consecutive.known:
            return w.store_row(first, value, mask)
        with w.when(consecutive) as otherwise:
            w.store_row(first, value, mask)
            otherwise()
            scatter = w.scatter_compactly if self._is_better_looped() else w.scatter
            scatter(w.splat(self._pointers(addresses), self._lanes), value, mask)

    def _doubtful_guard(self) -> Op | None:
        guarded = self._pointer.defined_by(ops.guarded)
        return guarded if guarded and guarded.operands[0] not in self._evaluator.assumed.scalars else None

    def _guarded_row(self) -> Op | None:
        """The pointer's `guarded` op, if its lanes are consecutive here unless an index wraps."""
        pointer, recomputed = self._pointer, self._evaluator.context.schedule.recomputed
        if (
            self._lanes == 1
            or not (guarded := self._doubtful_guard())
            or not (strided := Strided.of(pointer))
        ):
            return None
        steps = [
            (at.step, constant_of(stride))
            for at, stride in zip(self._at, strided.strides, strict=True)
            if at.step
        ]
        return (
            guarded
            if steps == [(1, 1)] and pointer in recomputed and not is_piecewise(pointer, recomputed)
            else None
        )

    def _by_guard(
        self, guarded: Op, on_row: Callable[[Reg], None], on_pointers: Callable[[Reg], None]
    ) -> None:
        w, evaluator, (guard, structured, general) = self._w, self._evaluator, guarded.operands
        with w.when(evaluator.get(guard), likely=True) as otherwise:
            on_row(Access(evaluator.for_branch(), structured, self._at).first_address())
            otherwise()
            on_pointers(w.splat(evaluator.for_branch().get(general, self._at), self._lanes))

    def _is_better_looped(self) -> bool:
        """A loop is shorter than a gather's expansion, and will do for a pointer that is mostly strided."""
        element, is_run = (
            self._pointer.dtype.pointee,
            (self._pointer, self._at) in self._evaluator.assumed.runs,
        )
        has_instruction = element is not None and self._w.has_scatter(element)
        return bool(self._doubtful_guard()) and not (has_instruction or is_run)

    def _addresses(self, pointer: Value, at: Index) -> _Addresses:
        """Keeps the offsets narrow and apart from the base, so that testing them is cheap."""
        w, evaluator, op = self._w, self._evaluator, pointer.op
        if run := evaluator.assumed.runs.get((pointer, at)):
            return self._stepping(run[0], index(run[1]))
        if op is not None and pointer.shape and evaluator.evaluates(pointer):
            if op.kind is ops.strided:
                return self._strided(op, at)
            if (view := evaluator.look_through(op, at)) is not None:
                return self._addresses(*view)
            if op.kind is ops.addptr:
                addresses, offset = self._addresses(op.operands[0], at), evaluator.get(op.operands[1], at)
                if offset.lanes == 1:
                    return addresses._replace(base=w.offset(addresses.base, offset))
                if addresses.offsets is not None:
                    offset = w.op(ops.add, w.cast(addresses.offsets, i64), w.cast(offset, i64))
                return _Addresses(addresses.base, offset if offset.dtype.bits >= 32 else w.cast(offset, i32))
        return _Addresses(evaluator.get(pointer, at))

    def _strided(self, op: Op, at: Index) -> _Addresses:
        w, (base, *strides) = self._w, map(self._evaluator.get, op.operands)
        offset = step = index(0)
        for coord, stride in zip(at, strides, strict=True):
            offset = w.op(ops.add, offset, w.op(ops.mul, coord.first, stride))
            step = w.op(ops.add, step, w.op(ops.mul, stride, coord.step))
        return self._stepping(w.offset(base, offset), step)

    def _stepping(self, first: Reg, step: Reg) -> _Addresses:
        if step.known == 0 or self._lanes == 1:
            return _Addresses(first)
        return _Addresses(first, self._w.op(ops.mul, self._w.ramp(index(0), 1, self._lanes), step), step)

    def _pointers(self, addresses: _Addresses) -> Reg:
        base, offsets, _ = addresses
        return base if offsets is None else self._w.offset(base, offsets)

    def _as_row(self, addresses: _Addresses) -> tuple[Reg, Reg]:
        w, lanes, (base, offsets, step) = self._w, self._lanes, addresses
        if step is not None:
            return w.op(ops.eq, step, 1), base
        if offsets is None or base.lanes > 1:
            pointers = w.splat(self._pointers(addresses), lanes)
            first = w.lane(pointers, 0)
            return w.all_of(w.op(ops.eq, pointers, w.offset(first, w.ramp(index(0), 1, lanes)))), first
        start = w.lane(offsets, 0)
        in_step = w.all_of(w.op(ops.eq, offsets, w.ramp(start, 1, lanes)))
        return w.both(in_step, w.op(ops.le, start, start.dtype.highest - lanes)), w.offset(base, start)
