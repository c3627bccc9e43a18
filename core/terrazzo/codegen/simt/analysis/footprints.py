"""The addresses that a loop may touch, as scalars that can be compared before it starts.

Arguments may overlap, so only a test at run time can show that a loop's accesses need no ordering. The
bounds come from interval arithmetic on the addresses' formulas, and take no notice of masks.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.analysis.aliasing import Origins, Roots
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layouts.views import VIEWS
from terrazzo.ir import Block, Builder, Expr, Op, Value, constant_of, ops, types
from terrazzo.ir.nodes import defined_within
from terrazzo.ir.types import i1, i32, i64, u32, u64

#: The test fails unless factors and results stay below these, so its own arithmetic cannot overflow.
_FACTOR_LIMIT, _RESULT_LIMIT = 1 << 31, 1 << 44
_DEEPEST = 100


class _Unbounded(Exception):
    """A value depends on data, or on arithmetic that has no rule here."""


class _Range(NamedTuple):
    """In trip `t`, each element is `low + t * step` plus at most `extent`, wrapped to its type.

    All three are i64. Pointers count bytes.
    """

    low: Expr
    step: Expr
    extent: Expr


class Footprints:
    """Builds the tests for one innermost `for`. A test is None where the addresses cannot be bounded."""

    def __init__(self, loop: Op, origins: Origins, hardware: Hardware) -> None:
        self._hardware = hardware
        self._loop, self._body, self._block = loop, loop.regions[0], Block()
        self._b = Builder(self._block, loop.span)
        self._zero = Expr(self._b, self._b.const(0, i64))
        #: The values that a test cannot name, since they are not in scope before the loop.
        self._local = defined_within(loop)
        self._accesses: dict[Roots, list[Op]] = defaultdict(list)
        for op in filter(hardware.accesses_memory, self._body.walk()):
            if "unwritten" not in op.notes:
                self._accesses[origins.roots(op.operands[0])].append(op)
        self._ranges: dict[Value, _Range | None] = {}
        self._scalars: dict[Value, Value | None] = {}
        self._choices: dict[tuple[Value, Value], _Range] = {}
        self._hulls: dict[Roots, tuple[Expr, Expr]] = {}
        #: What the bounds rely on: conditions, and for each limit the magnitudes that must be below it.
        self._conditions: list[Value] = []
        self._magnitudes: dict[int, list[Value]] = defaultdict(list)

    def apart(self, one: Roots, other: Roots) -> Value | None:
        """Whether no access from these roots, in any trip, touches a byte that one from the others does."""
        try:
            (low, end), (other_low, other_end) = self._hull(one), self._hull(other)
        except _Unbounded:
            return None
        return ((end <= other_low) | (other_end <= low)).value

    def advances(self, pointers: Value) -> Value | None:
        """Whether no two trips touch the same byte through `pointers`."""
        try:
            _, step, extent = self._range(pointers)
        except _Unbounded:
            return None
        return (step.maximum(-step) >= extent + _pointee_bytes(pointers)).value

    def finish(self, tests: Iterable[Value]) -> tuple[list[Op], Value]:
        """The ops that go before the loop, and their verdict on all of `tests`."""
        terms = [Expr(self._b, x) for x in dict.fromkeys([*tests, *self._conditions])]
        for limit, magnitudes in self._magnitudes.items():
            union = functools.reduce(operator.or_, (Expr(self._b, x) for x in dict.fromkeys(magnitudes)))
            terms.append(union.cast(u64) < limit)
        verdict = functools.reduce(operator.and_, terms).value
        needed, kept = {verdict}, []
        for op in reversed(self._block.ops):
            if op.result in needed:
                needed.update(op.operands)
                kept.append(op)
        return kept[::-1], verdict

    def _hull(self, roots: Roots) -> tuple[Expr, Expr]:
        """The first address, and the one after the last."""
        if roots not in self._hulls:
            if not (bounds := list(map(self._bounds, self._accesses[roots]))):
                raise _Unbounded
            self._hulls[roots] = self._joined(bounds) if len(bounds) > 1 else bounds[0]
        return self._hulls[roots]

    def _joined(self, bounds: Sequence[tuple[Expr, Expr]]) -> tuple[Expr, Expr]:
        lows, ends = zip(*bounds, strict=True)
        return functools.reduce(Expr.minimum, lows), functools.reduce(Expr.maximum, ends)

    def _bounds(self, access: Op) -> tuple[Expr, Expr]:
        if (unit := self._hardware.bulk_copy(access)) is None:
            low, high = self._extremes(self._range(access.operands[0]))
            return low, high + _pointee_bytes(access.operands[0])
        if access.operands[0] in self._local or (reach := unit.extent(self._b, access)) is None:
            raise _Unbounded
        self._conditions.append(reach[2].value)
        return reach[:2]

    @functools.cached_property
    def _last_trip(self) -> Expr:
        """The number of the loop's last trip, from 0. Any number will do for a loop that does not run."""
        start, stop, step = (Expr(self._b, x) for x in self._loop.operands[:3])
        up, unsigned = step > 0, types.integer(step.dtype.bits, signed=False)
        distance, stride = (up.where(x, 0 - x).cast(unsigned) for x in (stop - start, step))
        return self._natural(((distance - 1) / stride).cast(i64))

    def _natural(self, number: Expr) -> Expr:
        """The test fails if it is negative. The mask tells LLVM so, which saves all work on signs."""
        self._magnitudes[_FACTOR_LIMIT].append(number.value)
        return number & _FACTOR_LIMIT - 1

    def _below(self, limit: int, number: Expr) -> Expr:
        self._magnitudes[limit].append(number.maximum(-number).value)
        return number

    def _product(self, one: Expr, other: Expr) -> Expr:
        if constant_of(one.value) == 0:
            return one
        return self._below(_RESULT_LIMIT, self._below(_FACTOR_LIMIT, one) * self._below(_FACTOR_LIMIT, other))

    def _extremes(self, range_: _Range) -> tuple[Expr, Expr]:
        low, step, extent = range_
        drift = self._zero if constant_of(step.value) == 0 else self._product(step, self._last_trip)
        return low + drift.minimum(0), low + extent + drift.maximum(0)

    def _between(self, low: Expr, high: Expr) -> _Range:
        return _Range(low, self._zero, self._below(_RESULT_LIMIT, high - low))

    def _unwrapped(self, value: Value, depth: int) -> _Range:
        """The range of `value`, for uses that depend on its magnitude."""
        range_, dtype = self._range(value, depth), value.dtype
        if not dtype.is_pointer and (self._scalar(value) is None or dtype.bits == 64):
            low, high = self._extremes(range_)
            least, most = max(dtype.lowest, -_RESULT_LIMIT), min(dtype.highest, _RESULT_LIMIT)
            self._conditions.append(((least <= low) & (low <= high) & (high <= most)).value)
        return range_

    def _widened(self, value: Value, depth: int) -> _Range:
        return self._range(value, depth) if value.dtype.bits == 64 else self._unwrapped(value, depth)

    def _scalar(self, value: Value, depth: int = 0) -> Value | None:
        """The number in all of `value`, computed before the loop, if it is the same in every trip."""
        if value not in self._scalars:
            op, found = value.op, None
            if not value.shape and value not in self._local:
                found = value
            elif op is not None and len(op.results) == 1 and not op.regions and depth < _DEEPEST:
                operands = [self._scalar(x, depth + 1) for x in op.operands if not op.kind.reads]
                known = [x for x in operands if x is not None]
                if op.kind in (ops.broadcast, ops.reshape):
                    found = operands[0]
                elif _is_arithmetic(op) and len(known) == len(op.operands):
                    found = self._b.emit(op.kind, *known, **op.attrs)
            self._scalars[value] = found
        return self._scalars[value]

    def _range(self, value: Value, depth: int = 0) -> _Range:
        if value not in self._ranges:
            self._ranges[value] = None  # which stays if there is none, or if `value` depends on itself
            if depth < _DEEPEST and not value.dtype.is_float and value.dtype is not i1:
                self._ranges[value] = self._compute(value, depth + 1)
        if (range_ := self._ranges[value]) is None:
            raise _Unbounded
        return range_

    def _compute(self, value: Value, depth: int) -> _Range:
        op, zero = value.op, self._zero
        if (scalar := self._scalar(value)) is not None:
            number = Expr(self._b, scalar)
            return _Range(number.bitcast(i64) if value.dtype.is_pointer else number.cast(i64), zero, zero)
        if value in self._body.args:
            return self._induction(value, depth)
        if op is None:
            raise _Unbounded
        if op.kind is ops.iota:
            return _Range(zero, zero, zero + (op.attrs["size"] - 1))
        if op.kind in (*VIEWS, simt.convert, ops.bitcast) and op.kind is not ops.concat:
            return self._range(op.operands[0], depth)
        if op.kind is ops.cast:
            widens = value.dtype.bits > op.operands[0].dtype.bits
            return (self._unwrapped if widens else self._range)(op.operands[0], depth)
        if op.kind in _SUMS:
            return self._sum(self._range(op.operands[0], depth), self._term(op, depth))
        if op.kind is ops.mul:
            one, other = sorted((self._range(x, depth) for x in op.operands), key=_is_scalar)
            if _is_scalar(other):
                is_constant = constant_of(other.low.value) is not None
                return self._scaled(one, other.low if is_constant else self._natural(other.low))
        return self._nonlinear(value, op, depth)

    def _sum(self, one: _Range, other: _Range) -> _Range:
        step, extent = (self._below(_RESULT_LIMIT, x + y) for x, y in zip(one[1:], other[1:], strict=True))
        return _Range(one.low + other.low, step, extent)

    def _scaled(self, range_: _Range, factor: Expr) -> _Range:
        reach = self._product(range_.extent, factor)
        step = self._product(range_.step, factor)
        return _Range(range_.low * factor + reach.minimum(0), step, reach.maximum(-reach))

    def _term(self, op: Op, depth: int) -> _Range:
        """What one of `_SUMS` adds to its first operand."""
        if op.kind is ops.addptr:
            return self._scaled(self._widened(op.operands[1], depth), self._zero + _pointee_bytes(op.result))
        term = self._range(op.operands[1], depth)
        return self._scaled(term, self._zero - 1) if op.kind is ops.sub else term

    def _induction(self, value: Value, depth: int) -> _Range:
        """The index, or a carried value that each trip adds to."""
        position, operands = self._body.args.index(value), self._loop.operands
        if position:
            initial, added = (
                operands[position + 2],
                self._added(value, self._body.results[position - 1], depth),
            )
        else:
            initial, added = operands[0], self._range(operands[2], depth)
        if _is_scalar(added):
            return self._range(initial, depth)._replace(step=self._below(_RESULT_LIMIT, added.low))
        least, most = (self._product(x, self._last_trip) for x in self._extremes(added))
        return self._sum(self._range(initial, depth), self._between(least.minimum(0), most.maximum(0)))

    def _added(self, start: Value, value: Value, depth: int) -> _Range:
        """What one trip adds to the carried value `start` to get `value`."""
        if value is start:
            return _Range(self._zero, self._zero, self._zero)
        if (op := value.op) is None or value not in self._local or depth >= _DEEPEST:
            raise _Unbounded
        if op.kind in _SUMS:
            return self._sum(self._added(start, op.operands[0], depth + 1), self._term(op, depth))
        if (start, value) not in self._choices:
            self._choices[start, value] = self._either(
                self._added(start, x, depth + 1) for x in self._options(value)
            )
        return self._choices[start, value]

    def _options(self, value: Value) -> Sequence[Value]:
        """The two values that a `select` or a branch chooses between."""
        if choice := value.defined_by(ops.select):
            return choice.operands[1:]
        if branch := value.defined_by(ops.if_):
            self._local |= defined_within(branch)  # it may stand before the loop
            return [region.results[branch.results.index(value)] for region in branch.regions]
        raise _Unbounded

    def _either(self, ranges: Iterable[_Range]) -> _Range:
        (low, high), (least, most) = map(self._extremes, ranges)
        return self._between(low.minimum(least), high.maximum(most))

    def _nonlinear(self, value: Value, op: Op, depth: int) -> _Range:
        """The range of a value that does not move by a fixed step: one interval for all the trips."""
        if op.kind is ops.and_ and (mask := constant_of(op.operands[1])) is not None and mask >= 0:
            return self._between(self._zero, self._zero + int(mask))
        if op.kind not in (ops.minimum, ops.maximum, ops.div, ops.rem):
            return self._either(self._unwrapped(x, depth) for x in self._options(value))
        (low, high), (least, most) = (self._extremes(self._unwrapped(x, depth)) for x in op.operands)
        if op.kind in (ops.minimum, ops.maximum):
            return self._between(low.apply(op.kind, least), high.apply(op.kind, most))
        self._conditions.append(((low >= 0) & (least > 0)).value)
        if op.kind is ops.rem:
            return self._between(self._zero, high.minimum(most - 1))
        narrow = types.integer(value.dtype.bits, signed=False)
        pairs = (low, most), (high, least)
        return self._between(*((x.cast(narrow) / y.cast(narrow)).cast(i64) for x, y in pairs))


class ModularFootprints(Footprints):
    """Compares addresses modulo 2^32, which takes half the instructions, and lets int32 offsets wrap.

    Ranges that are apart modulo 2^32 are apart. The converse fails about once in 2^32 / their size, so this
    is for tests whose failure costs little.
    """

    def apart(self, one: Roots, other: Roots) -> Value | None:
        try:
            hulls = self._hull(one), self._hull(other)
        except _Unbounded:
            return None
        (low, size), (other_low, other_size) = ((x.cast(u32), self._size(x, end)) for x, end in hulls)
        return ((size <= other_low - low) & (other_size <= low - other_low)).value

    def advances(self, pointers: Value) -> Value | None:
        if (test := super().advances(pointers)) is not None:
            self._size(*self._extremes(self._range(pointers)))
        return test

    def _size(self, low: Expr, end: Expr) -> Expr:
        return self._natural(end - low).cast(u32)

    def _joined(self, bounds: Sequence[tuple[Expr, Expr]]) -> tuple[Expr, Expr]:
        first = bounds[0][0]
        starts = [self._zero, *((low - first).cast(i32).cast(i64) for low, _ in bounds[1:])]
        low, end = super()._joined(
            [(start, start + self._size(*each).cast(i64)) for start, each in zip(starts, bounds, strict=True)]
        )
        return first + low, first + end

    def _widened(self, value: Value, depth: int) -> _Range:
        return self._range(value, depth) if value.dtype.bits == 32 else super()._widened(value, depth)

    def _compute(self, value: Value, depth: int) -> _Range:
        cast = value.defined_by(ops.bitcast)
        if cast and cast.operands[0].dtype.is_pointer > value.dtype.is_pointer and not self._scalar(value):
            raise _Unbounded  # an integer's range must be right in all its bits
        return super()._compute(value, depth)


_SUMS = (ops.add, ops.sub, ops.addptr)


def _is_scalar(range_: _Range) -> bool:
    return constant_of(range_.step.value) == 0 == constant_of(range_.extent.value)


def _is_arithmetic(op: Op) -> bool:
    is_pure = op.kind.elementwise and not (op.kind.reads or op.kind.writes or op.kind.needs_machine)
    return is_pure or op.kind in (ops.const, ops.program_id, ops.num_programs)


def _pointee_bytes(pointers: Value) -> int:
    assert pointers.dtype.pointee is not None
    return pointers.dtype.pointee.bytes
