"""Nests that store to memory.

A load is a snapshot, so one that shares a nest with the store must not see what the store wrote a few vectors
earlier. The nest tests the two ranges at run time. If they interfere, it writes to scratch, and stores after.
"""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import Op, ops
from terrazzo.ir.types import i64
from terrazzo.passes import MaskBounds, Strided

from terrazzo_cpu.emit.context import Context, Index
from terrazzo_cpu.emit.evaluate import Assumptions, Evaluator
from terrazzo_cpu.emit.nest import NestEmitter
from terrazzo_cpu.emit.vectors import TRUE, index
from terrazzo_cpu.schedule.steps import Nest


class StoreEmitter(NestEmitter):
    def __init__(self, context: Context, nest: Nest) -> None:
        super().__init__(context, nest)
        self._pointer, self._value, self._mask = nest.inputs
        self._independent = TRUE
        self._extents = [index(size) for size in nest.shape]

    def accesses(self) -> Sequence[Op]:
        assert self.nest.action is not None
        return [*self.loads, self.nest.action] if self.nest.shape else ()

    def needs_tail(self) -> bool:
        return bool(self.nest.keeps)

    def rows_along(self, axis: int) -> Reg:
        return self._extents[axis]

    def may_be_fast(self) -> Reg:
        return self._independent

    def begin(self) -> None:
        stored = self._live_extents(self.nest.action)
        if not self.nest.keeps:
            self._extents = stored
        if self.nest.staging:
            self._independent = self.w.both(*(self._is_independent(load, stored) for load in self.loads))

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        if evaluator.masked_out:
            return
        value = evaluator.get(self._value, at)
        mask = self.w.both(evaluator.get(self._mask, at), evaluator.valid)
        target, staging = Strided.of(self._pointer), self.nest.staging
        if fast or staging is None or target is None:
            evaluator.store(self._pointer, at, value, mask)
            return
        with self.w.when(self._independent, likely=True) as otherwise:
            assumed = Assumptions({target.guard} if target.guard else set())
            Evaluator(self.context, evaluator.lanes, assumed=assumed).store(self._pointer, at, value, mask)
            otherwise()
            self.context.write(self.context.place(staging, at), value, evaluator.lanes, evaluator.valid)

    def end(self) -> None:
        if self.nest.staging:
            with self.w.when(self.w.op(ops.xor, self._independent, True), likely=False):
                _StagedStoreEmitter(self.context, self.nest).emit()

    def _live_extents(self, access: Op | None) -> list[Reg]:
        assert access is not None
        extents = [index(size) for size in self.nest.shape]
        for bound in MaskBounds.of(access.operands[-1]).bounds:
            stop = self.stop_of(bound, self.nest.shape[bound.axis])
            extents[bound.axis] = self.w.op(ops.minimum, extents[bound.axis], stop)
        return extents

    def _is_independent(self, load: Op, stored: list[Reg]) -> Reg:
        """Whether the load and the store touch different memory, or each element is updated on its own."""
        w, scalars = self.w, self.context.scalars
        source, target = Strided.of(load.operands[0]), Strided.of(self._pointer)
        assert source is not None and target is not None
        loaded = self._live_extents(load)
        source_start, source_end = self._byte_range(source, loaded)
        target_start, target_end = self._byte_range(target, stored)
        safe = w.op(ops.or_, w.op(ops.le, source_end, target_start), w.op(ops.le, target_end, source_start))
        if load.result.dtype.bytes == self._value.dtype.bytes:
            pairs = zip((source.base, *source.strides), (target.base, *target.strides), strict=True)
            same = w.both(*(w.op(ops.eq, scalars[a], scalars[b]) for a, b in pairs if a is not b))
            extents = [w.op(ops.maximum, *pair) for pair in zip(loaded, stored, strict=True)]
            safe = w.op(ops.or_, safe, w.both(same, self._has_distinct_elements(target, extents)))
        return w.both(safe, *(scalars[pointer.guard] for pointer in (source, target) if pointer.guard))

    def _byte_range(self, pointer: Strided, extents: list[Reg]) -> tuple[Reg, Reg]:
        w, lowest, highest = self.w, index(0), index(1)
        for stride, extent in zip(pointer.strides, extents, strict=True):
            reach = w.op(ops.mul, self.context.scalars[stride], w.op(ops.sub, extent, 1))
            lowest = w.op(ops.add, lowest, w.op(ops.minimum, reach, 0))
            highest = w.op(ops.add, highest, w.op(ops.maximum, reach, 0))
        base = self.context.scalars[pointer.base]
        start, end = (w.op(ops.bitcast, w.offset(base, offset), dtype=i64) for offset in (lowest, highest))
        return start, end

    def _has_distinct_elements(self, pointer: Strided, extents: list[Reg]) -> Reg:
        """True if each axis steps over all that the later ones span."""
        w, distinct, span = self.w, TRUE, index(1)
        for stride, extent, size in reversed(
            list(zip(pointer.strides, extents, self.nest.shape, strict=True))
        ):
            if size > 1:
                step = self.context.scalars[stride]
                distinct = w.both(distinct, w.op(ops.le, span, step))
                span = w.op(ops.add, span, w.op(ops.mul, step, w.op(ops.sub, extent, 1)))
        return distinct


class _StagedStoreEmitter(NestEmitter):
    """Stores what a `StoreEmitter` left in scratch."""

    def __init__(self, context: Context, first: Nest) -> None:
        nest = Nest(
            position=first.position,
            block=first.block,
            shape=first.shape,
            inputs=first.inputs,
            bound=first.bound,
        )
        super().__init__(context, nest)
        self.has_fast_body = False
        self._staging = first.staging

    def act(self, evaluator: Evaluator, at: Index, fast: bool) -> None:
        assert self._staging is not None
        pointer, _, mask = self.nest.inputs
        value = self.context.read(self._staging, self.context.place(self._staging, at), evaluator.lanes)
        evaluator.store(pointer, at, value, self.w.both(evaluator.get(mask, at), evaluator.valid))
