"""Follow where each NaN came from, and stop a kernel before it stores one that it has made.

Each float gets a *shadow*, a tile of its shape that is zero wherever the float is a number. A NaN is
*excused* if it was loaded, was passed as an argument, or was written as a constant by the kernel's author.
So is one that any excused NaN went into, since it would be a NaN whatever else did. Other NaNs are *fresh*.

An integer has a shadow too if it holds a float's bits. Since most do not, it marks only the fresh NaNs.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence

from terrazzo import passes
from terrazzo.errors import Span
from terrazzo.ir import Builder, DType, Expr, Function, Kind, Op, OpKind, Type, Value, constant_of, ops
from terrazzo.ir.types import f8e4b15, f32, i1
from terrazzo.passes import shadows

#: The message of the assertion that fails.
STORES_A_NAN = "the kernel stores a NaN that did not come from its inputs"

_LIBRARY = os.path.join("terrazzo", "language", "")
#: These may give a number for a NaN.
_MAY_DROP_NANS = (ops.minimum, ops.maximum, ops.pow_, ops.patch, ops.extern, ops.inline_asm)


def authors_span(span: Span | None) -> Span | None:
    """The call in the author's code that led into the language's own functions, or else `span` itself."""
    while span and span.caller and _LIBRARY in span.file:
        span = span.caller
    return span


def is_nan(b: Builder, value: Value) -> Expr:
    number = Expr(b, b.cast(value, f32) if value.dtype.kind is Kind.FLOAT8 else value)
    return number.ne(number)


def operation_of(op: Op) -> OpKind:
    """For a reduction or a scan by a single op, that op's kind."""
    combiner = passes.single_combiner(op) if op.kind in (ops.reduce, ops.scan) else None
    return (combiner or op).kind


def is_made_within_call(value: Value, op: Op) -> bool:
    """Whether `value` comes from the same call of a function of the language as `op` does."""
    span, call = value.op.span if value.op else None, authors_span(op.span)
    return span != call and authors_span(span) == call


def library_arguments(op: Op) -> list[Value]:
    """The floats from which a function of the language, such as `acos`, computes each element of `op`."""
    pending = list(op.operands[::-1])
    found: list[Value] = []
    seen = set(pending)
    while pending:
        value = pending.pop()
        maker = value.op
        if maker and (
            maker.kind is ops.broadcast or (maker.kind.elementwise and is_made_within_call(value, op))
        ):
            pending += [x for x in maker.operands[::-1] if x not in seen]
            seen.update(maker.operands)
        elif value.dtype.is_float and constant_of(value) is None:
            found.append(value)
    return list(dict.fromkeys(found))


def stop_at_fresh_nans(function: Function) -> Function:
    return follow_nans(function, Excuses)


def follow_nans(function: Function, make_marks: Callable[[Builder], Excuses]) -> Function:
    function = shadows.without_scalar_regions(function)
    return passes.remove_dead_code(
        passes.copy_function(function, lambda b: _Follower(make_marks(b), function))
    )


class Excuses:
    """What a shadow holds. Here it is the cheapest thing that will do: whether the NaN is excused."""

    dtype: DType = i1
    #: The op that gives the shadow of a NaN that two values went into.
    merge: OpKind = ops.or_
    #: Whether `settle` has a use for `given`.
    names_calls = False

    def __init__(self, b: Builder) -> None:
        self.b = b

    def excuse(self, nans: Expr) -> Expr:
        return nans

    def settle(
        self, op: Op, result: Value, inherited: Expr, operands: Sequence[Value], given: Sequence[Value]
    ) -> Expr:
        """The shadow of what `op` makes of `operands`. `given` is its `library_arguments`, if it has some."""
        kind = operation_of(op)
        may_drop = kind in _MAY_DROP_NANS or kind is ops.select or result.dtype is f8e4b15
        return inherited & is_nan(self.b, result) if may_drop else inherited

    def into_bits(self, number: Value, shadow: Expr) -> Expr:
        return is_nan(self.b, number) & ~shadow

    def out_of_bits(self, number: Value, shadow: Expr) -> Expr:
        return is_nan(self.b, number) & ~shadow

    def forbid(self, access: Op, number: Value, shadow: Expr, mask: Value) -> None:
        fresh = is_nan(self.b, number) & ~shadow & mask
        self.b.create(ops.assert_, [(~fresh).value], message=STORES_A_NAN)


class _Follower(shadows.ShadowingCopier):
    def __init__(self, marks: Excuses, function: Function) -> None:
        super().__init__(marks.b)
        self._marks = marks
        self._follows_bits = any(map(_takes_bits, function.body.walk()))
        #: By the values of the old function. One that has no entry has a shadow of zeros.
        self._shadows: dict[Value, Value] = {}
        for old, new in zip(function.body.args, self.b.block.args, strict=True):
            if old.dtype.is_float:
                self._shadows[old] = self._excused(new).value

    def _is_followed(self, value: Value) -> bool:
        return value.dtype.is_float or (self._follows_bits and value.dtype.is_integer)

    def shadows_of(self, values: Sequence[Value]) -> list[Value]:
        return [self._shadow(value).value for value in values if self._is_followed(value)]

    def receive_shadows(self, values: Sequence[Value], shadows: Iterable[Value]) -> None:
        self._shadows.update(zip(filter(self._is_followed, values), shadows, strict=True))

    def _shadow(self, value: Value) -> Expr:
        return Expr(self.b, self._shadows.get(value) or self.b.const(0, self._marks.dtype, value.shape))

    def _excused(self, number: Value) -> Expr:
        return self._marks.excuse(is_nan(self.b, number))

    def _merged(self, first: Expr, others: Iterable[Expr]) -> Expr:
        for other in others:
            first = first.apply(self._marks.merge, other)
        return first

    def _along(self, kind: OpKind, shadow: Expr, axis: int) -> Expr:
        """A `reduce` or a `scan` of a shadow."""
        b, merge = self.b, self._marks.merge
        region = b.region([Type(self._marks.dtype)] * 2, lambda lhs, rhs: [b.emit(merge, lhs, rhs)])
        return Expr(b, *b.create(kind, [shadow.value], [region], axis=axis))

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op.kind in ops.CONTROL:
            return self.copy_control(op)
        if op.kind in (ops.reduce, ops.scan) and not passes.single_combiner(op):
            return self._copy_with_combiner(op)
        if op.kind in passes.ACCESSES:
            return self._copy_access(op)
        # The region of a `patch` or of a single combiner is part of the op, and gets no shadows.
        plain = passes.Copier(self.b)
        plain.copies = self.copies
        results = plain.copy_op(op)
        for old, new in zip(op.results, results, strict=True):
            if self._is_followed(old) and (shadow := self._derive(op, new)) is not None:
                self._shadows[old] = shadow.value
        return results

    def _copy_with_combiner(self, op: Op) -> Sequence[Value]:
        (region,), count = op.regions, len(op.operands)
        tiles = self.with_shadows(op.operands)

        def combine(*args: Value) -> list[Value]:
            earlier = self.without_shadows(region.args[:count], args[: len(tiles)])
            self.inline(region, [*earlier, *self.without_shadows(region.args[count:], args[len(tiles) :])])
            return self.with_shadows(region.results)

        combiner = self.b.region([Type(tile.dtype) for tile in tiles] * 2, combine)
        return self.without_shadows(op.results, self.b.create(op.kind, tiles, [combiner], **op.attrs))

    def _copy_access(self, op: Op) -> Sequence[Value]:
        b, marks, (value, mask) = self.b, self._marks, op.operands[-2:]
        mask, stored = self.copies[mask], value
        if value.op and _takes_bits(value.op):  # as `atomic_xchg` does with a float
            stored = value.op.operands[0]
        if op.kind is not ops.load and stored.dtype.is_float:
            marks.forbid(op, self.copies[stored], self._shadow(stored), mask)
        results = super().copy_op(op)
        if results and value.dtype.is_float:
            shadow = self._excused(results[0])
            if op.kind is ops.load and constant_of(value) is None:
                shadow = Expr(b, mask).where(shadow, self._shadow(value))
            self._shadows[op.result] = shadow.value
            if op.attrs.get("update") == "add":  # of opposite infinities
                terms = [results[0], self.copies[value]]
                inherited, total = self._merged(shadow, [self._shadow(value)]), b.emit(ops.add, *terms)
                marks.forbid(op, total, marks.settle(op, total, inherited, terms, ()), mask)
        return results

    def _derive(self, op: Op, result: Value) -> Expr | None:
        b, kind, marks, is_float = self.b, op.kind, self._marks, result.dtype.is_float
        if kind is ops.const:
            return self._excused(result) if is_float else None
        if kind is ops.bitcast and op.operands[0].dtype.is_float:
            bits = marks.into_bits(self.copies[op.operands[0]], self._shadow(op.operands[0]))
            return marks.out_of_bits(result, bits) if is_float else bits
        if kind is ops.bitcast and is_float:
            return marks.out_of_bits(result, self._shadow(op.operands[0]))
        # A NaN that a function of the language writes, as `acosh` does below 1, is its way to make one.
        is_library = authors_span(op.span) != op.span and kind.elementwise
        writes_nan = is_library and is_float and any(map(_is_nan_constant, op.operands))
        sources = [x for x in op.operands if self._is_followed(x) and x.dtype.is_float == is_float]
        if not is_float and self._shadows.keys().isdisjoint(sources):
            return None
        if kind in shadows.MOVES and not writes_nan:
            return Expr(b, self.on_shadows(op, shadows.MOVES[kind], lambda x: self._shadow(x).value))
        given = library_arguments(op) if is_library and is_float and (writes_nan or marks.names_calls) else []
        if kind is ops.histogram:
            return None
        if kind in (ops.reduce, ops.scan):
            inherited = self._along(kind, self._shadow(op.operands[0]), op.attrs["axis"])
        elif kind is ops.dot:
            inherited = self._of_dot(op)
        else:
            sources = given if writes_nan else sources
            inherited = self._merged(
                Expr(b, b.const(0, marks.dtype, result.shape)), map(self._shadow, sources)
            )
        if not is_float:
            return inherited
        return marks.settle(op, result, inherited, self.lookup(op.operands), self.lookup(given))

    def _of_dot(self, op: Op) -> Expr:
        """A NaN in a factor spoils a whole row or column of the product."""
        (left, right, start), (*batch, rows, columns) = map(self._shadow, op.operands), op.result.shape
        by_row = self.b.reshape(self._along(ops.reduce, left, len(batch) + 1).value, (*batch, rows, 1))
        by_column = self.b.reshape(self._along(ops.reduce, right, len(batch)).value, (*batch, 1, columns))
        return self._merged(start, (Expr(self.b, each) for each in (by_row, by_column)))


def _takes_bits(op: Op) -> bool:
    return op.kind is ops.bitcast and op.operands[0].dtype.is_float and op.result.dtype.is_integer


def _is_nan_constant(value: Value) -> bool:
    number = constant_of(value)
    return number != number
