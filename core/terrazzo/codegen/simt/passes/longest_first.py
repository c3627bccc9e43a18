"""A permutation of program ids that starts the longest programs first, so that short ones fill the last wave.

A GPU starts programs in the order of their ids, with axis 0 the fastest. In causal attention the *tiles*
along one axis get longer, and those of one *head*, along a later axis, read the same keys. So the heads are
taken in groups whose keys fit in the cache, and each group runs all its longest tiles first:

    before   (0, a) (1, a) (2, a) (0, b) (1, b) (2, b) (0, c) (1, c) (2, c)
    after    (2, a) (2, b) (1, a) (1, b) (0, a) (0, b) (2, c) (1, c) (0, c)

Every permutation gives the same results, so the slopes that choose it are only estimates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Builder, Expr, Op, Value, constant_of, ops
from terrazzo.ir.types import i32, u32
from terrazzo.passes import Copier, copy_function, find_users
from terrazzo.passes.dce import must_run

#: A `while` may wait for another program, and the others may tell the id that the hardware gave this one.
_SEE_ORDER = frozenset({ops.while_, ops.inline_asm, ops.print_, ops.assert_})


class _Plan(NamedTuple):
    tile_axis: int
    #: None if the kernel reads no later id.
    head_axis: int | None
    #: How many more bytes a program's loops load than those of the tile before it. It may be negative.
    slope: Fraction


def start_longest_first(program: Program, cache_bytes: int) -> bool:
    """Returns whether it has changed the order. `cache_bytes` is what a group of heads may read."""
    body = program.function.body
    if (plan := _plan(body)) is None or _depends_on_order(body):
        return False
    limits = program.hardware.max_grid
    program.function = copy_function(
        program.function, lambda b: _Renumberer(b, _permuted_ids(b, plan, cache_bytes), limits)
    )
    return True


def _depends_on_order(body: Block) -> bool:
    users = find_users(body)

    def sees_order(op: Op) -> bool:
        if op.kind in (ops.atomic_rmw, ops.atomic_cas):
            return bool(users[op.result])
        if op.kind is ops.load:
            return op.attrs["volatile"] or op.attrs["cache"] == ".cv"
        if op.kind is ops.extern:  # one that takes nothing reads the hardware's state
            return must_run(op) or not op.operands
        return op.kind in _SEE_ORDER

    return any(map(sees_order, body.walk()))


def _plan(body: Block) -> _Plan | None:
    """For the first axis along which some loops get longer and none shorter, or the other way round."""
    axes = sorted({op.attrs["axis"] for op in body.walk() if op.kind is ops.program_id})
    loops = [op for op in body.walk() if op.kind is ops.for_]
    for axis, following in zip(axes, [*axes[1:], None], strict=False):
        known = _Slopes(body, axis)
        slopes = [known.of_trips(loop) * _bytes_loaded(loop) for loop in loops]
        if len({slope > 0 for slope in slopes if slope}) == 1 and (max(slopes) > 0 or following):
            return _Plan(axis, following, sum(slopes, Fraction()))
    return None


def _bytes_loaded(loop: Op) -> int:
    """In one trip. A loop that loads nothing still takes time."""
    return sum(op.result.type.bytes for op in loop.regions[0].walk() if op.kind is ops.load) or 1


class _Slopes:
    """By how much each scalar grows from one program to the next along an axis, or 0 if that is not known."""

    def __init__(self, body: Block, axis: int) -> None:
        self._slopes: dict[Value, Fraction] = {}
        for op in body.walk():
            if op.kind is ops.program_id:
                self._slopes[op.result] = Fraction(op.attrs["axis"] == axis)
            elif any(slopes := [self._of(value) for value in op.operands]) and len(op.results) == 1:
                self._slopes[op.result] = _slope(op, slopes)

    def _of(self, value: Value) -> Fraction:
        return self._slopes.get(value, Fraction())

    def of_trips(self, loop: Op) -> Fraction:
        start, stop, step = loop.operands[:3]
        size = int(constant_of(step) or 0)
        return (self._of(stop) - self._of(start)) / size if size else Fraction()


def _slope(op: Op, operands: Sequence[Fraction]) -> Fraction:
    """A factor or a divisor that is no constant is taken to be 1: it is usually a size, and so positive."""
    kind, first, last = op.kind, operands[0], operands[-1]
    if not op.result.dtype.is_integer:
        return Fraction()
    if kind in (ops.cast, ops.hint, ops.rem):
        return first
    if kind in (ops.add, ops.sub, ops.neg):
        return first + last if kind is ops.add else first - last if kind is ops.sub else -first
    if kind in (ops.minimum, ops.maximum, ops.select):
        return max(operands[-2:], key=abs)
    if kind in (ops.mul, ops.div, ops.shl, ops.shr):
        number = int(constant_of(op.operands[1]) or 1)
        factor = 1 << number % 64 if kind in (ops.shl, ops.shr) else number
        return first * factor + last if kind in (ops.mul, ops.shl) else first / factor
    return Fraction()


def _permuted_ids(b: Builder, plan: _Plan, cache_bytes: int) -> dict[int, Expr]:
    """The new id along each axis that gets one, as a u32."""

    def id_and_count(axis: int) -> list[Expr]:
        return [Expr(b, b.emit(kind, axis=axis)).cast(u32) for kind in (ops.program_id, ops.num_programs)]

    (tile, tiles), ids = id_and_count(plan.tile_axis), {}
    if plan.head_axis is not None:
        head, heads = id_and_count(plan.head_axis)
        # A head reads about `slope * tiles` bytes. So `tiles * size` is at most `tiles` or `cache_bytes`.
        most = (cache_bytes // math.ceil(abs(plan.slope)) / tiles).maximum(1)
        # The groups are made alike, since a small last one would start its longest tiles late.
        size = _ceil_div(heads, _ceil_div(heads, most))
        first = head - head % size
        position, members = tile + tiles * (head - first), size.minimum(heads - first)
        tile, ids[plan.head_axis] = position / members, first + position % members
    return ids | {plan.tile_axis: tiles - 1 - tile if plan.slope > 0 else tile}


def _ceil_div(positive: Expr, divisor: Expr) -> Expr:
    return (positive - 1) / divisor + 1


class _Renumberer(Copier):
    def __init__(self, builder: Builder, ids: dict[int, Expr], limits: Sequence[int]) -> None:
        super().__init__(builder)
        # The mask changes nothing, but keeps what analyses know of an id: that it is small and not negative.
        self._ids = {k: (x.cast(i32) & (1 << limits[k].bit_length()) - 1).value for k, x in ids.items()}

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.program_id and op.attrs["axis"] in self._ids:
            return [self._ids[op.attrs["axis"]]]
        return super().copy_op(op)
