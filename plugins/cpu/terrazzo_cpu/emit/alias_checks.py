"""Run-time alias checks: whether the loads and stores of one nest may be interleaved."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import TYPE_CHECKING

from terrazzo.codegen.llvm import Reg
from terrazzo.ir import Op, Value, constant_of, ops
from terrazzo.ir.types import i1, i64
from terrazzo.passes import MaskBounds, Strided

from terrazzo_cpu.emit.run_lengths import measure_runs
from terrazzo_cpu.emit.vectors import TRUE, VectorWriter, get_all, index, set_all

if TYPE_CHECKING:
    from terrazzo_cpu.emit.nest import NestEmitter

#: The least range of addresses that holds all the live elements of an access.
_Hull = tuple[Reg, Reg]


def are_independent(loops: NestEmitter) -> Reg:
    """Whether no store touches what another access does, other than at the same index."""
    stores = [store.op for store in loops.nest.stores]
    accesses, alike = [*loops.nest.loads, *stores], defaultdict(list)
    hulls: dict[Op, _Hull] = {}
    for access in accesses:
        if access.operands[0] in loops.run_strides or Strided.of(access.operands[0]) is None:
            alike[frozenset(MaskBounds.of(access.operands[-1]).bounds)].append(access)
    for group in alike.values():
        found = _hulls(loops, [access.operands[0] for access in group], loops.live_extents(group[0]))
        hulls.update(zip(group, found, strict=True))
    footprints = {access: _Footprint(loops, access, hulls.get(access)) for access in accesses}
    tests = [footprint.is_known for footprint in footprints.values()]
    tests += [footprints[store].is_independent_of(footprints[other]) for other, store in loops.nest.hazards]
    return loops.w.both(*tests)


def _spanned(w: VectorWriter, first: Reg, strides: list[Reg], extents: list[Reg]) -> _Hull:
    lowest, highest = index(0), index(1)
    for stride, extent in zip(strides, extents, strict=True):
        reach = w.op(ops.mul, stride, w.op(ops.sub, extent, 1))
        if stride.known is None or stride.known < 0:
            lowest, reach = w.op(ops.add, lowest, w.op(ops.minimum, reach, 0)), w.op(ops.maximum, reach, 0)
        highest = w.op(ops.add, highest, reach)
    start, end = (w.op(ops.bitcast, w.offset(first, offset), dtype=i64) for offset in (lowest, highest))
    return start, end


def _strided_hull(loops: NestEmitter, strided: Strided, extents: list[Reg]) -> _Hull:
    scalars = loops.context.scalars
    return _spanned(loops.w, scalars[strided.base], [scalars[stride] for stride in strided.strides], extents)


def _hulls(loops: NestEmitter, pointers: list[Value], extents: list[Reg]) -> list[_Hull]:
    """Of pointers that are made of runs. Those that have guards may turn out to be strided."""
    w, strided = loops.w, [each for each in map(Strided.of, pointers) if each]
    if len(strided) < len(pointers):
        return _hulls_of_runs(loops, pointers, extents)
    ends = [w.variable(i64) for _ in 2 * pointers]
    with w.when(w.both(*(loops.context.scalars[each.guard] for each in strided if each.guard))) as otherwise:
        set_all(ends, itertools.chain(*(_strided_hull(loops, each, extents) for each in strided)))
        otherwise()
        set_all(ends, itertools.chain(*_hulls_of_runs(loops, pointers, extents)))
    return list(zip(get_all(ends[::2]), get_all(ends[1::2]), strict=True))


def _hulls_of_runs(loops: NestEmitter, pointers: list[Value], extents: list[Reg]) -> list[_Hull]:
    w = loops.w
    hulls = [(w.spill(index(i64.highest)), w.spill(index(i64.lowest))) for _ in pointers]
    with loops.rows(extents) as row:
        column, stop = w.variable(i64, initial=index(0)), extents[loops.axis]
        with w.repeat_rotated(lambda: w.op(ops.lt, column.get(), stop)):
            current = column.get()
            firsts, length = measure_runs(loops.context, pointers, loops.at(row, current, 2))
            length = w.op(ops.minimum, length, w.op(ops.sub, stop, current))
            for pointer, first, (start, end) in zip(pointers, firsts, hulls, strict=True):
                low, high = _spanned(w, first, [index(loops.run_strides[pointer])], [length])
                start.set(w.op(ops.minimum, start.get(), low))
                end.set(w.op(ops.maximum, end.get(), high))
            column.set(w.op(ops.add, current, length))
    return [(start.get(), end.get()) for start, end in hulls]


class _Footprint:
    """The live elements of one access."""

    def __init__(self, loops: NestEmitter, access: Op, hull: _Hull | None) -> None:
        self._loops, self._w, self._scalars = loops, loops.w, loops.context.scalars
        self._pointer, self._extents = access.operands[0], loops.live_extents(access)
        self._strided = Strided.of(self._pointer)
        assert self._pointer.dtype.pointee is not None
        self._bytes = self._pointer.dtype.pointee.bytes
        guard = self._strided.guard if self._strided else None
        self._is_strided = self._scalars[guard] if guard else TRUE
        self.is_known = TRUE if self._pointer in loops.run_strides else self._is_strided
        if hull is None:
            assert self._strided is not None
            hull = _strided_hull(loops, self._strided, self._extents)
        self._start, self._end = hull

    def is_independent_of(self, other: _Footprint) -> Reg:
        w = self._w
        apart = w.op(ops.or_, w.op(ops.le, self._end, other._start), w.op(ops.le, other._end, self._start))
        if self._strided is None or other._strided is None or self._bytes != other._bytes:
            return apart
        result = w.variable(i1, initial=apart)
        with w.when(w.op(ops.xor, apart, True)):
            pairs = list(zip(self._strided.strides, other._strided.strides, strict=True))
            strides = [self._scalars[stride] for stride, _ in pairs]
            alike = [w.op(ops.eq, self._scalars[a], self._scalars[b]) for a, b in pairs if a is not b]
            extents = [w.op(ops.maximum, *pair) for pair in zip(self._extents, other._extents, strict=True)]
            bases = (
                w.op(ops.bitcast, self._scalars[s.base], dtype=i64) for s in (self._strided, other._strided)
            )
            distance = w.op(ops.sub, *bases)
            safe = w.both(w.op(ops.eq, distance, 0), self._has_distinct_elements(strides, extents))
            if (
                self._strided.base is not other._strided.base
                and self._strided.strides == other._strided.strides
            ):
                safe = w.op(ops.or_, safe, self._interleaves(distance, strides, extents))
            result.set(w.both(safe, self._is_strided, other._is_strided, *alike))
        return result.get()

    def _has_distinct_elements(self, strides: list[Reg], extents: list[Reg]) -> Reg:
        """True if each axis steps over all that the later ones span."""
        w, distinct, span = self._w, TRUE, index(1)
        for step, extent, size in reversed(list(zip(strides, extents, self._pointer.shape, strict=True))):
            if size > 1:
                distinct = w.both(distinct, w.op(ops.le, span, step))
                span = w.op(ops.add, span, w.op(ops.mul, step, w.op(ops.sub, extent, 1)))
        return distinct

    def _interleaves(self, distance: Reg, strides: list[Reg], extents: list[Reg]) -> Reg:
        """Whether the same pattern, `distance` bytes on, lies between this one's rows or lanes."""
        assert self._strided is not None
        w, axis, span = self._w, self._loops.axis, index(1)
        steps = [stride for stride, size in zip(strides, self._pointer.shape, strict=True) if size > 1]
        if constant_of(self._strided.strides[axis]) == 1:
            steps, span = steps[:-1], extents[axis]
        if not steps:
            return w.op(ops.xor, TRUE, True)
        period, span = w.op(ops.mul, steps[-1], self._bytes), w.op(ops.mul, span, self._bytes)
        phase = w.op(ops.rem, w.op(ops.abs_, distance), period)
        multiples = (w.op(ops.eq, w.op(ops.rem, step, steps[-1]), 0) for step in steps[:-1])
        return w.both(w.op(ops.le, span, phase), w.op(ops.le, w.op(ops.add, phase, span), period), *multiples)
