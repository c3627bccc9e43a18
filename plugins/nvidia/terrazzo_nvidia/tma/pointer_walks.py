"""Loads through plain pointers that walk through a tensor, box by box, and so can be given a `window`.

Access recovery gives a load's base, strides and bounds in each trip. If every trip moves the base by the
same whole number of steps along one axis, and brings the bound as much nearer, the tensor is the one that
starts at the first trip's base. That argument knows nothing of signs and overflows, so each trip tests that
its access is the box that was foreseen.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from terrazzo import passes
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.ir import Block, Builder, Expr, Function, Op, Value, constant_of, ops
from terrazzo.ir.nodes import reachable
from terrazzo.ir.types import i1, i32, i64
from terrazzo.passes import Copier, MaskBounds, Strided, copy_function

from terrazzo_nvidia.tma import ops as tma

#: A sum of products of scalars, as the factor of each.
_Polynomial = dict[tuple[Value, ...], int]
#: A tile made with these has structure in most programs only, and not in those at an edge.
_PIECEWISE = frozenset({ops.div, ops.rem, ops.minimum, ops.maximum, ops.select})
#: A fallback computes an element of each.
_MOST_VALUES = 200
#: The size of a tensor along an axis that has no bound.
LONGEST = (1 << 31) - 1024
#: The hint of a loop that has only the trips that TMA could not take.
EDGES = "edges"


def asks_for_producer(op: Op) -> bool:
    return op.kind is ops.for_ and bool(dict(op.attrs["hints"]).get("warp_specialize"))


def find_windows(function: Function, _: Hardware) -> Function:
    """Only in loops that ask for a producer: elsewhere a tensor map may cost more to build than it saves."""
    if not any(map(asks_for_producer, function.body.walk())):
        return function
    recovered = passes.recover_accesses(passes.carry_offsets(function))
    recovered = passes.hoist_invariants(passes.remove_dead_code(recovered))
    walks = {
        op: walk
        for loop in _asking_loops(recovered.body, False)
        for op in loop.regions[0].ops
        if op.kind is ops.load and (walk := _Motion(loop).walk_of(op))
    }
    return copy_function(recovered, lambda b: _Windows(b, walks)) if walks else function


def _asking_loops(block: Block, asked: bool) -> Iterator[Op]:
    for op in block.ops:
        if op.kind is ops.for_ and (asked or asks_for_producer(op)) and EDGES not in dict(op.attrs["hints"]):
            yield op
        for region in op.regions:
            yield from _asking_loops(region, asked or asks_for_producer(op))


class _Walk(NamedTuple):
    loop: Op
    pointer: Strided
    #: For the axes that have a bound, how many elements lie from the box's corner up to it.
    left: dict[int, Value]
    axis: int
    distance: int


def _sum(*terms: tuple[_Polynomial, int]) -> _Polynomial:
    total = Counter[tuple[Value, ...]]()
    for polynomial, factor in terms:
        total.update({product: factor * number for product, number in polynomial.items()})
    return {product: number for product, number in total.items() if number}


def _times(one: _Polynomial, other: _Polynomial) -> _Polynomial:
    return _sum(*(({tuple(sorted(x + y, key=id)): n}, m) for x, n in one.items() for y, m in other.items()))


def _expanded(value: Value, depth: int = 12) -> _Polynomial:
    op = value.op
    if (number := constant_of(value)) is not None:
        return _sum(({(): 1}, int(number)))
    if op is not None and depth and all(x.dtype.is_signed or x.dtype.is_pointer for x in op.operands):
        if op.kind in (ops.add, ops.addptr, ops.sub, ops.mul):
            one, other = (_expanded(x, depth - 1) for x in op.operands)
            sign = -1 if op.kind is ops.sub else 1
            return _times(one, other) if op.kind is ops.mul else _sum((one, 1), (other, sign))
        widens = op.kind is ops.cast and op.operands[0].dtype is i32 and value.dtype is i64
        if widens or op.kind is ops.neg:
            return _sum((_expanded(op.operands[0], depth - 1), 1 if widens else -1))
    return {(value,): 1}


def unclamped(edge: Value, size: int) -> Value:
    """An edge of an `interval`, before it was kept within the tile."""
    if cast := edge.defined_by(ops.cast):
        inner = cast.operands[0]
        for kind, limit in ((ops.minimum, size), (ops.maximum, 0)):
            if (op := inner.defined_by(kind)) is None or constant_of(op.operands[1]) != limit:
                return edge
            inner = op.operands[0]
        return inner
    return edge


def _seems_negative(value: Value) -> bool:
    """Whether it is at most zero unless one of the scalars in it is negative."""
    return all(number < 0 for number in _expanded(value).values())


def _is_regular(tiles: Sequence[Value]) -> bool:
    """Whether the structure that was recovered from these fails only where an offset overflows."""
    values = reachable(tiles, lambda x: x.op.operands if x.shape and x.op else ())
    return len(values) <= _MOST_VALUES and not any(map(_is_irregular, values))


def _is_irregular(value: Value) -> bool:
    if value.dtype.is_integer and not value.dtype.is_signed:
        return True
    kind = value.op.kind if value.shape and value.op else None
    return kind in _PIECEWISE or (kind is ops.cast and value.dtype.bits < 32)


class _Motion:
    """How scalars change from one trip of a loop to the next."""

    def __init__(self, loop: Op) -> None:
        self._loop, body = loop, loop.regions[0]
        self._varying = {*body.args, *(value for op in body.walk() for value in op.results)}
        self._steps = {body.args[0]: _expanded(loop.operands[2])}
        for carried, following in zip(body.args[1:], body.results, strict=True):
            if not carried.shape and not carried.dtype.is_float:
                step = _sum((_expanded(following), 1), ({(carried,): 1}, -1))
                if all(self._varying.isdisjoint(product) for product in step):
                    self._steps[carried] = step

    def _change(self, value: Value) -> _Polynomial | None:
        """What one trip adds to `value`, or None unless that is the same in every trip."""
        change: _Polynomial = {}
        for product, number in _expanded(value).items():
            if moving := [x for x in product if x in self._varying]:
                if len(moving) > 1 or moving[0] not in self._steps:
                    return None
                rest = tuple(x for x in product if x is not moving[0])
                change = _sum((change, 1), (_times({rest: 1}, self._steps[moving[0]]), number))
        return change

    def walk_of(self, load: Op) -> _Walk | None:
        (pointers, other, mask), shape = load.operands, load.result.shape
        pointer, bounds = Strided.of(pointers), MaskBounds.of(mask)
        fills_zero = repr(constant_of(other)) in ("0", "0.0") and not load.attrs["volatile"]
        if pointer is None or len(shape) != 2 or not fills_zero or not bounds.complete or bounds.conditions:
            return None
        left = {x.axis: unclamped(x.stop, shape[x.axis]) for x in bounds.bounds}
        from_zero = all(_seems_negative(unclamped(x.start, shape[x.axis])) for x in bounds.bounds)
        if len(left) < len(bounds.bounds) or not from_zero or not _is_regular([pointers, mask]):
            return None
        moved, strides = self._change(pointer.base), list(map(_expanded, pointer.strides))
        if not moved or not self._varying.isdisjoint(pointer.strides) or {(): 1} not in strides:
            return None
        for axis in sorted(range(2), key=lambda axis: strides[axis] == {(): 1}):
            product, number = next(iter(strides[axis].items()), ((), 1))
            distance = moved.get(product, 0) // number
            nearer = all(self._change(x) == ({(): -distance} if k == axis else {}) for k, x in left.items())
            if distance > 0 and moved == _sum((strides[axis], distance)) and nearer:
                return _Walk(self._loop, pointer, left, axis, distance)
        return None


class _Windows(Copier):
    def __init__(self, builder: Builder, walks: dict[Op, _Walk]) -> None:
        super().__init__(builder)
        self._walks = walks
        #: For each walking load, the address and the sizes of its tensor.
        self._tensors: dict[Op, tuple[Value, list[Value]]] = {}

    def copy_op(self, op: Op) -> Sequence[Value]:
        for load, walk in self._walks.items():
            if walk.loop is op:
                self._tensors[load] = self._tensor(load, walk)
        return [self._load(op, self._walks[op])] if op in self._walks else super().copy_op(op)

    def _tensor(self, load: Op, walk: _Walk) -> tuple[Value, list[Value]]:
        b, body = self.b, walk.loop.regions[0]
        start, _, _, *initial = self.lookup(walk.loop.operands)
        first, local = dict(zip(body.args, [start, *initial], strict=True)), set(body.ops)

        def at_first(value: Value) -> Value:
            if value not in first and value.op is not None and value.op in local:
                first[value] = b.emit(value.op.kind, *map(at_first, value.op.operands), **value.op.attrs)
            return first.get(value) or self.lookup([value])[0]

        sizes = [b.const(LONGEST if k == walk.axis else n, i32) for k, n in enumerate(load.result.shape)]
        for axis, left in walk.left.items():
            sizes[axis] = Expr(b, at_first(left)).maximum(0).minimum(LONGEST).cast(i32).value
        return at_first(walk.pointer.base), sizes

    def _load(self, load: Op, walk: _Walk) -> Value:
        b, (base, sizes), strides = self.b, self._tensors[load], self.lookup(walk.pointer.strides)
        index, start, _, step = self.lookup([walk.loop.regions[0].args[0], *walk.loop.operands[:3]])
        passed = ((Expr(b, index) - start) / step).cast(i32) * walk.distance
        corner = [passed.cast(i64).value if k == walk.axis else b.const(0, i64) for k in range(2)]
        order = (0, 1) if constant_of(strides[1]) == 1 else (1, 0)
        pointers, other, mask = (b.emit(ops.permute, x, order=order) for x in self.lookup(load.operands))
        fields = [each[axis] for each in (sizes, strides, corner) for axis in order]
        pointers = b.emit(tma.provided, pointers, self._is_foreseen(load, walk, corner).value)
        window = b.emit(simt.window, pointers, base, b.const(False, i1), *fields)
        return b.emit(ops.permute, b.emit(ops.load, window, other, mask, **load.attrs), order=order)

    def _is_foreseen(self, load: Op, walk: _Walk, corner: Sequence[Value]) -> Expr:
        """Whether this trip's base and bounds are those of the box at `corner`."""
        b, (first, sizes), pointer = self.b, self._tensors[load], walk.pointer

        def new(value: Value) -> Expr:
            return Expr(b, *self.lookup([value]))

        passed, bounds = Expr(b, corner[walk.axis]), MaskBounds.of(load.operands[2]).bounds
        base = Expr(b, first).apply(ops.addptr, passed * new(pointer.strides[walk.axis]))
        holds = (passed >= 0) & new(pointer.base).bitcast(i64).eq(base.bitcast(i64))
        for guard in filter(None, (pointer.guard, *(bound.guard for bound in bounds))):
            holds &= new(guard)
        for bound in bounds:
            holds &= new(bound.start).eq(0)
        stops = {bound.axis: new(bound.stop) for bound in bounds}
        for axis, size in enumerate(load.result.shape):
            left = Expr(b, sizes[axis]).cast(i64) - corner[axis]
            holds &= left.maximum(0).minimum(size).cast(i32).eq(stops.get(axis, size))
        return holds
