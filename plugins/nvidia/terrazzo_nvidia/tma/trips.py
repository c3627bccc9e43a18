"""Scalars of a `for` as lines, `first + step * trip`, so that one test before the loop covers all its trips.

A line is computed in its scalar's own type, so it wraps exactly as the scalar does. Where the true magnitude
matters it must not wrap, and a comparison of two such lines then holds in every trip if it does in the first
and the last. `terrazzo.passes.affine` reasons in the same way about the elements of a tile.
"""

from __future__ import annotations

from typing import NamedTuple

from terrazzo.ir import Expr, Op, Value, constant_of, ops
from terrazzo.ir.types import i32, i64
from terrazzo.passes import Copier

#: With no more trips than this, a 64-bit line within the two bounds below cannot wrap.
MOST_TRIPS = 1 << 20
_LARGEST_FIRST, _LARGEST_STEP = 1 << 61, 1 << 40


class Irregular(Exception):
    """A scalar does not move by equal steps."""


class Line(NamedTuple):
    first: Expr
    step: Expr

    def at(self, trip: Expr) -> Expr:
        return self.first + self.step * trip


class Trips:
    """The trips of `loop` up to the i64 `last`. Its ops go where `copier` stands, which is before the loop.

    What it says is true only if all of `conditions` hold. Its methods may raise `Irregular`.
    """

    def __init__(self, copier: Copier, loop: Op, last: Expr) -> None:
        self._copier, self._last, body = copier, last, loop.regions[0]
        self.conditions: list[Expr] = []
        self._varying = {*body.args, *(value for op in body.ops for value in op.results)}
        self._initial = dict(zip(body.args[1:], loop.operands[3:], strict=True))
        self._following = dict(zip(body.args[1:], body.results, strict=True))
        self._lines = {body.args[0]: Line(self.fixed(loop.operands[0]), self.fixed(loop.operands[2]))}

    def fixed(self, value: Value) -> Expr:
        """A value that is the same in all trips."""
        if value in self._varying:
            raise Irregular
        return Expr(self._copier.b, *self._copier.lookup([value]))

    def require(self, condition: Value) -> None:
        """Add to `conditions` what makes `condition` true in every trip."""
        op = condition.op
        if condition not in self._varying:
            self.conditions.append(self.fixed(condition))
        elif op is not None and op.kind is ops.and_:
            for operand in op.operands:
                self.require(operand)
        elif op is not None and op.kind in (ops.lt, ops.le):
            lhs, rhs = map(self.exact, op.operands)
            self.conditions += [lhs.at(trip).apply(op.kind, rhs.at(trip)) for trip in self.ends]
        else:
            raise Irregular

    @property
    def ends(self) -> tuple[Expr, Expr]:
        return self._last.like(0), self._last

    def exact(self, value: Value) -> Line:
        """The same integers as an i64 line that does not wrap."""
        line = self._widened(value)
        if value.dtype is i64 and value in self._varying:
            for term, limit in ((line.first, _LARGEST_FIRST), (line.step, _LARGEST_STEP)):
                self.conditions.append((term >= -limit) & (term <= limit))
        return line

    def address(self, pointer: Value) -> tuple[Expr, Line]:
        """The pointer that `pointer` was moved from, and the elements by which it was."""
        if op := pointer.defined_by(ops.addptr):
            (origin, moved), more = self.address(op.operands[0]), self._widened(op.operands[1])
            return origin, Line(moved.first + more.first, moved.step + more.step)
        if pointer in self._initial:
            origin, moved = self.address(self._initial[pointer])
            return origin, Line(moved.first, self._advance(pointer))
        return self.fixed(pointer), Line(self._last.like(0), self._last.like(0))

    def _widened(self, value: Value) -> Line:
        wide = Line(*(term.cast(i64) for term in self._line(value)))
        if value.dtype is i32 and value in self._varying:
            final = wide.at(self._last)
            self.conditions.append(final.cast(i32).cast(i64).eq(final))
        return wide

    def _line(self, value: Value) -> Line:
        if value not in self._varying:
            return Line(first := self.fixed(value), first.like(0))
        if value.dtype not in (i32, i64):
            raise Irregular
        if value not in self._lines:
            self._lines[value] = self._derived(value)
        return self._lines[value]

    def _derived(self, value: Value) -> Line:
        if value in self._initial:
            return Line(self.fixed(self._initial[value]), self._advance(value))
        op = value.op
        assert op is not None
        if op.kind in (ops.add, ops.sub, ops.neg):
            terms = zip(*map(self._line, op.operands), strict=True)
            return Line(*(first.apply(op.kind, *rest) for first, *rest in terms))
        if op.kind is ops.mul:
            moving, factor = sorted(op.operands, key=lambda x: x not in self._varying)
            return Line(*(term * self.fixed(factor) for term in self._line(moving)))
        if op.kind is ops.cast:
            source = (self._widened if value.dtype is i64 else self._line)(op.operands[0])
            return Line(*(term.cast(value.dtype) for term in source))
        raise Irregular

    def _advance(self, carried: Value) -> Expr:
        """What each trip adds to a carried value. That of a pointer counts elements."""
        total = self._last.like(0).cast(i64 if carried.dtype.is_pointer else carried.dtype)
        value = self._following[carried]
        while value is not carried:
            if (op := value.op) is None or op.kind not in (ops.add, ops.addptr, ops.sub):
                raise Irregular
            value, amount = op.operands[:: -1 if op.kind is ops.add and op.operands[1] is carried else 1]
            total = total.apply(
                ops.sub if op.kind is ops.sub else ops.add, self.fixed(amount).cast(total.dtype)
            )
        return total


def constant_step(line: Line) -> int | None:
    step = constant_of(line.step.value)
    return None if step is None else int(step)
