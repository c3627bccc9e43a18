"""Let one program do the work of several neighbours, if that makes its rows long enough for vectors.

A tile of 4 by 64 whose short axis is the contiguous one suits a GPU, where neighbours run together. If a
kernel uses its program's number only in `program_id * 4 + arange(0, 4)`, and nothing mixes the elements along
that axis, then the same code with `arange(0, 32)` is eight programs in step. The first of each eight runs
that, and the others do nothing. Programs that do not synchronise may run in any interleaving, and so in that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from terrazzo.ir import (
    Block,
    Builder,
    Expr,
    Function,
    Op,
    OpKind,
    Shape,
    Type,
    Value,
    constant_of,
    flows,
    ops,
    unbroadcast,
)
from terrazzo.ir.types import i32, i64
from terrazzo.passes import Copier, copy_function, find_users, remove_dead_code, source_axes

from terrazzo_cpu.passes.contiguity import contiguous_axis, index_arithmetic, is_matrix

#: Rows of fewer elements than the first of these are made as long as the second.
_SHORT_ROW, _LONG_ROW = 16, 32
_MOST_PROGRAMS = 8
#: A few rows no longer than this take less time than the rest of a program.
_TINY_ROW = 64
_MOST_ELEMENTS = 1 << 14
_MOST_ROUNDS = 4
_PLAIN_ACCESSES = (ops.load, ops.store)


class _Indices(NamedTuple):
    """`program_id(grid_axis) % period * size + arange(0, size)`, along `axis` of `tile`."""

    tile: Value
    first: Value
    axis: int
    grid_axis: int
    #: 0 if no remainder is taken.
    period: int

    @property
    def size(self) -> int:
        return self.tile.shape[self.axis]


class _Mixes(Exception):
    """Something in the kernel tells one program's elements from the next one's."""


def coarsen(function: Function) -> Function:
    every = list(function.body.walk())
    if not any(op.kind is ops.iota and op.attrs["size"] < _SHORT_ROW for op in every):
        return function
    users, numbers = find_users(function.body), [op for op in every if op.kind is ops.program_id]
    for number in numbers:
        is_the_only = sum(op.attrs == number.attrs for op in numbers) == 1
        indices = _indices_from(number, users) if is_the_only else None
        axes = _varying_axes(every, indices) if indices and indices.size < _SHORT_ROW else None
        if indices and axes and (programs := _programs_to_join(function, indices, axes)) > 1:
            return remove_dead_code(_joined(function, indices, axes, programs))
    return function


def _indices_from(number: Op, users: dict[Value, list[Op | None]]) -> _Indices | None:
    """The indices, if they are all that the kernel makes of this program number."""

    def user(value: Value, kind: OpKind) -> Op | None:
        (only, *others) = users[value] or [None]
        return only if only and only.kind is kind and not others else None

    value, period = number.result, 0
    if (cast := user(value, ops.cast)) and cast.result.dtype is i64:
        value = cast.result
    if remainder := next((op for op in users[value] if op and op.kind is ops.rem), None):
        # The quotient is the same for all the programs within a period.
        period, whole = int(constant_of(remainder.operands[1]) or 0), (value, remainder.operands[1])
        others = [op for op in users[value] if op is not remainder]
        if period < 1 or not all(op and op.kind is ops.div and op.operands == whole for op in others):
            return None
        value = remainder.result
    product = user(value, ops.mul)
    spread = product and user(product.result, ops.broadcast)
    total = spread and user(spread.result, ops.add)
    if not (product and spread and total):
        return None
    ramp, size = total.operands[total.operands[0] is spread.result], total.result.type.size
    while ramp.op and ramp.op.kind in (ops.cast, ops.reshape) and ramp.dtype in (i32, i64):
        ramp = ramp.op.operands[0]
    if (
        not ramp.defined_by(ops.iota)
        or constant_of(product.operands[1]) != size
        or size not in total.result.shape
    ):
        return None
    return _Indices(
        total.result, product.result, total.result.shape.index(size), number.attrs["axis"], period
    )


def _varying_axes(every: list[Op], indices: _Indices) -> dict[Value, int] | None:
    """The tiles that depend on `indices`, with the axis along which each does. None if they cannot grow."""
    axes = {indices.tile: indices.axis}
    try:
        for _ in range(_MOST_ROUNDS):
            known = len(axes)
            for op in every:
                _follow(op, axes)
            if len(axes) == known:
                for op in every:
                    _require_independent(op, axes)
                return axes
    except _Mixes:
        pass
    return None


def _follow(op: Op, axes: dict[Value, int]) -> None:
    if op.kind in ops.CONTROL:
        for tile, sources in flows(op):
            axes.update((tile, axes[source]) for source in sources if source in axes)
    elif (axis := next((axes[x] for x in op.operands if x in axes), None)) is not None:
        if op.kind in (ops.reduce, ops.scan) and op.attrs["axis"] != axis:
            axis -= op.kind is ops.reduce and op.attrs["axis"] < axis
        elif (targets := source_axes(op)) is not None:
            axis = targets[axis]
        elif op.regions or not (op.kind.elementwise or op.kind in _PLAIN_ACCESSES):
            raise _Mixes
        axes.update(dict.fromkeys(op.results, axis))


def _require_independent(op: Op, axes: dict[Value, int]) -> None:
    """Each program's part of what `op` does must be what that program would have done."""
    is_plain = op.kind is ops.load or (op.kind is ops.store and op.operands[0] in axes)
    if (
        op.kind is ops.while_
        or op.attrs.get("volatile")
        or ((op.kind.reads or op.kind.writes) and not is_plain)
    ):
        raise _Mixes
    groups = [[tile, *sources] for tile, sources in flows(op)] if op.kind in ops.CONTROL else [[*op.operands]]
    for group in groups:
        along = {axes[tile] for tile in group if tile in axes}
        for axis in along:
            sources = (unbroadcast(tile) for tile in group if tile not in axes)
            if len(along) > 1 or any(source.shape and source.shape[axis] > 1 for source in sources):
                raise _Mixes


def _programs_to_join(function: Function, indices: _Indices, axes: dict[Value, int]) -> int:
    known, accesses = (
        index_arithmetic(function),
        (op for op in function.body.walk() if op.kind in _PLAIN_ACCESSES),
    )
    pointers = [op.operands[0] for op in accesses if op.operands[0] in axes and is_matrix(op.operands[0])]
    gaining = sum(contiguous_axis(pointer, known) == axes[pointer] for pointer in pointers)
    room = _MOST_ELEMENTS // max(tile.type.size for tile in axes)
    most = max(min(_LONG_ROW // indices.size, _MOST_PROGRAMS, room), 1)
    is_tiny = pointers and max(tile.type.size for tile in axes) <= _TINY_ROW * indices.size
    return math.gcd(most, indices.period) if is_tiny or 2 * gaining > len(pointers) else 1


def _joined(function: Function, indices: _Indices, axes: dict[Value, int], programs: int) -> Function:
    class Leader(Copier):
        def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
            b, grid_axis = self.b, indices.grid_axis
            number, count = (
                Expr(b, b.emit(kind, axis=grid_axis)) for kind in (ops.program_id, ops.num_programs)
            )
            stop = (count - number).minimum(programs) * indices.size
            live = b.emit(ops.interval, b.const(0, i32), stop.value, size=programs * indices.size)
            work = b.region((), lambda: _Widener(b, indices, axes, live).inline(block, args))
            return list(b.create(ops.if_, [(number % programs).eq(0).value], [work, b.region((), list)]))

    return copy_function(function, Leader)


class _Widener(Copier):
    def __init__(self, builder: Builder, indices: _Indices, axes: dict[Value, int], live: Value) -> None:
        """`live` is false for the programs beyond the grid's end."""
        super().__init__(builder)
        self._indices, self._axes, self._live = indices, axes, live

    def copy_op(self, op: Op) -> Sequence[Value]:
        b, axes = self.b, self._axes
        if op.kind in ops.CONTROL:
            return self._copy_control(op)
        if op is self._indices.tile.op:
            ramp = b.cast(b.emit(ops.iota, size=self._live.shape[0]), op.result.dtype)
            ramp = b.reshape(ramp, self._shape(op.result, self._indices.axis))
            return [(Expr(b, ramp) + self.lookup([self._indices.first])[0]).value]
        axis = next((axes[operand] for operand in op.operands if operand in axes), None)
        if axis is None:
            return super().copy_op(op)
        operands, attrs = [self._wide(operand, axis) for operand in op.operands], dict(op.attrs)
        if op.kind in _PLAIN_ACCESSES:
            operands[-1] = b.emit(ops.and_, operands[-1], b.spread(self._live, axis, operands[-1].shape))
        if "shape" in attrs:
            attrs["shape"] = self._shape(op.result, axes[op.result])
        return b.create(op.kind, operands, [*map(self.copy_region, op.regions)], **attrs)

    def _copy_control(self, op: Op) -> Sequence[Value]:
        def carried(values: Sequence[Value]) -> list[Value]:
            axes = [None] * (len(values) - len(op.results)) + [self._axes.get(x) for x in op.results]
            return [self._wide(value, axis) for value, axis in zip(values, axes, strict=True)]

        def copy(region: Block) -> Block:
            def fill(*args: Value) -> list[Value]:
                self.inline(region, args)
                return carried(region.results)

            return self.b.region(
                [Type(x.dtype, self._shape(x, self._axes.get(x))) for x in region.args], fill
            )

        operands = self.lookup(op.operands) if op.kind is ops.if_ else carried(op.operands)
        return self.b.create(op.kind, operands, [*map(copy, op.regions)], **op.attrs)

    def _shape(self, value: Value, axis: int | None) -> Shape:
        return tuple(self._live.shape[0] if k == axis else size for k, size in enumerate(value.shape))

    def _wide(self, value: Value, axis: int | None) -> Value:
        if axis is None or value in self._axes:
            return self.lookup([value])[0]
        return self.b.broadcast(self.lookup([unbroadcast(value)])[0], self._shape(value, axis))
