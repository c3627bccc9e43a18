"""The primitive ops, and a rule that rebuilds each other op from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from terrazzo.ir import Builder, Expr, Function, Op, OpKind, Type, Value, ops, types
from terrazzo.ir.types import f32, i1, i32, i64, u64
from terrazzo.passes.combiners import reduce_by_pairs, scan_by_doubling
from terrazzo.passes.idioms import index_along, reduce_all, take, trip_count
from terrazzo.passes.lift import lift
from terrazzo.passes.rewrite import Copier, Rule, rewrite
from terrazzo.passes.scaled_dot import scale_then_dot

#: All that `DECOMPOSITIONS` leaves, but for the functions of floats, whose rules are in `codegen.math`,
#: and `extern`, `inline_asm`, `host_call`, `clock` and `fence`, which a target need not have.
PRIMITIVES = frozenset(
    {
        *(ops.const, ops.add, ops.sub, ops.mul, ops.div, ops.rem),
        *(ops.and_, ops.or_, ops.xor, ops.shl, ops.shr),
        *(ops.eq, ops.lt, ops.select, ops.cast, ops.bitcast),
        *(ops.iota, ops.broadcast, ops.reshape, ops.gather),
        *(ops.addptr, ops.load, ops.store, ops.atomic_cas, ops.barrier),
        *(ops.program_id, ops.num_programs, ops.if_, ops.while_, ops.print_, ops.assert_),
    }
)

DECOMPOSITIONS: dict[OpKind, Rule] = {
    ops.reduce: reduce_by_pairs,
    ops.scan: scan_by_doubling,
    ops.map_: lambda b, op: lift(b, op.regions[0], op.operands),
    ops.guarded: lambda b, op: op.operands[2],
    ops.hint: lambda b, op: op.operands,
    ops.assume: lambda b, op: (),
    ops.dot_scaled: scale_then_dot,
}

#: Ops for hardware that few targets have. A back end sees one only if its `Capabilities` name it.
OPTIONAL_OPS = frozenset({ops.dot_scaled})


def decompose_optional_ops(function: Function, keep: Collection[str] = ()) -> Function:
    """Decompose the `OPTIONAL_OPS`, except those whose names are in `keep`."""
    rules = {kind: DECOMPOSITIONS[kind] for kind in OPTIONAL_OPS if kind.name not in keep}
    return rewrite(function, rules) if any(op.kind in rules for op in function.body.walk()) else function


def _rule(kind: OpKind) -> Callable[[Rule], Rule]:
    return lambda rule: DECOMPOSITIONS.setdefault(kind, rule)


def _formula(kind: OpKind) -> Callable[[Callable[..., Expr]], Rule]:
    """A rule written as a function of the op's operands and attributes."""

    def register(formula: Callable[..., Expr]) -> Rule:
        return _rule(kind)(lambda b, op: formula(*(Expr(b, v) for v in op.operands), **op.attrs).value)

    return register


def _bits(x: Expr) -> Expr:
    return x.bitcast(types.integer(x.dtype.bits, signed=False))


@_formula(ops.ne)
def _ne(lhs: Expr, rhs: Expr) -> Expr:
    return ~lhs.eq(rhs)


@_formula(ops.le)
def _le(lhs: Expr, rhs: Expr) -> Expr:
    return (lhs < rhs) | lhs.eq(rhs) if lhs.dtype.is_float else ~(rhs < lhs)


@_formula(ops.neg)
def _neg(x: Expr) -> Expr:
    return (_bits(x) ^ (1 << x.dtype.bits - 1)).bitcast(x.dtype) if x.dtype.is_float else 0 - x


@_formula(ops.abs_)
def _abs(x: Expr) -> Expr:
    if x.dtype.is_float:
        return (_bits(x) & ~(1 << x.dtype.bits - 1)).bitcast(x.dtype)
    return (x < 0).where(-x, x) if x.dtype.is_signed else x


@_formula(ops.minimum)
def _minimum(lhs: Expr, rhs: Expr, propagate_nan: bool) -> Expr:
    return _pick(lhs < rhs, lhs, rhs, propagate_nan)


@_formula(ops.maximum)
def _maximum(lhs: Expr, rhs: Expr, propagate_nan: bool) -> Expr:
    return _pick(lhs > rhs, lhs, rhs, propagate_nan)


def _pick(lhs_wins: Expr, lhs: Expr, rhs: Expr, propagate_nan: bool) -> Expr:
    if lhs.dtype.is_float:
        lhs_wins |= lhs.ne(lhs) if propagate_nan else rhs.ne(rhs)
    return lhs_wins.where(lhs, rhs)


@_formula(ops.mulhi)
def _mulhi(lhs: Expr, rhs: Expr) -> Expr:
    dtype = lhs.dtype
    if dtype.bits < 64:
        wide = types.integer(2 * dtype.bits, dtype.is_signed)
        return (lhs.cast(wide) * rhs.cast(wide) >> dtype.bits).cast(dtype)
    # Long multiplication in 32-bit digits: `first` and `second` are the middle products plus carries.
    (x_high, x_low), (y_high, y_low) = (
        (x.bitcast(u64) >> 32, x.bitcast(u64) & 0xFFFFFFFF) for x in (lhs, rhs)
    )
    first = x_high * y_low + (x_low * y_low >> 32)
    second = x_low * y_high + (first & 0xFFFFFFFF)
    upper = (x_high * y_high + (first >> 32) + (second >> 32)).bitcast(dtype)
    # Read as unsigned, a negative factor is 2**64 too large.
    return upper - (lhs >> 63 & rhs) - (rhs >> 63 & lhs) if dtype.is_signed else upper


@_rule(ops.permute)
def _permute(b: Builder, op: Op) -> Value:
    (tile,), shape, flat = op.operands, op.result.shape, (op.result.type.size,)
    position = Expr(b, b.const(0, i32, shape))
    for axis, source in enumerate(op.attrs["order"]):
        position += index_along(b, axis, shape) * math.prod(tile.shape[source + 1 :])
    return b.reshape(
        b.emit(ops.gather, b.reshape(tile, flat), b.reshape(position.value, flat), axis=0), shape
    )


@_rule(ops.slice_)
def _slice(b: Builder, op: Op) -> Value:
    axis = op.attrs["axis"]
    position = index_along(b, axis, op.result.shape) * op.attrs["step"] + op.attrs["start"]
    return b.emit(ops.gather, *op.operands, position.value, axis=axis)


@_rule(ops.concat)
def _concat(b: Builder, op: Op) -> Value:
    (first, *rest), axis = op.operands, op.attrs["axis"]
    position, start = index_along(b, axis, op.result.shape), first.shape[axis]
    joined = b.emit(ops.gather, first, position.value, axis=axis)
    for tile in rest:
        moved = b.emit(ops.gather, tile, (position - start).value, axis=axis)
        joined = (position < start).where(joined, moved).value
        start += tile.shape[axis]
    return joined


@_rule(ops.strided)
def _strided(b: Builder, op: Op) -> Value:
    (base, *strides), shape = op.operands, op.result.shape
    offset = Expr(b, b.const(0, i64, shape))
    for axis, stride in enumerate(strides):
        offset += index_along(b, axis, shape).cast(i64) * stride
    return Expr(b, base).apply(ops.addptr, offset).value


@_rule(ops.interval)
def _interval(b: Builder, op: Op) -> Value:
    (start, stop), index = op.operands, index_along(b, 0, op.result.shape)
    return ((index >= start) & (index < stop)).value


def _accumulate(b: Builder, count: int, initial: Value, term: Callable[[Value], Expr]) -> Value:
    """`initial + term(0) + ... + term(count - 1)`, in a loop."""
    body = b.region([Type(i32), initial.type], lambda k, total: [(Expr(b, total) + term(k)).value])
    return b.create(ops.for_, [*(b.const(n, i32) for n in (0, count, 1)), initial], [body])[0]


@_rule(ops.histogram)
def _histogram(b: Builder, op: Op) -> Value:
    values, mask = (Expr(b, value) for value in op.operands)
    live, shape = mask.where(values.cast(i64), -1).value, op.result.shape
    bins = index_along(b, 0, shape).cast(i64)
    return _accumulate(
        b, live.shape[0], b.const(0, i32, shape), lambda k: bins.eq(take(b, live, 0, k)).cast(i32)
    )


@_rule(ops.dot)
def _dot(b: Builder, op: Op) -> Value:
    """A sum of outer products."""
    dtype, last = op.result.dtype, len(op.result.shape) - 1
    wide = (
        max(f32, *(value.dtype for value in op.operands), key=lambda t: t.bits) if dtype.is_float else dtype
    )
    lhs, rhs, acc = (b.cast(value, wide) for value in op.operands)

    def outer_product(k: Value) -> Expr:
        return Expr(b, take(b, lhs, last, k)) * take(b, rhs, last - 1, k)

    return b.cast(_accumulate(b, lhs.shape[last], acc, outer_product), dtype)


_ATOMIC_UPDATES = {"add": ops.add, "and": ops.and_, "or": ops.or_, "xor": ops.xor}
_ATOMIC_UPDATES |= {"max": ops.maximum, "min": ops.minimum}


@_rule(ops.atomic_rmw)
def _atomic_rmw(b: Builder, op: Op) -> Value:
    """Each lane repeats a compare-and-swap until nothing has come between its read and its write."""
    (pointer, value, mask), attrs = op.operands, dict(op.attrs)
    update = _ATOMIC_UPDATES.get(attrs.pop("update"))

    def attempt(pending: Value, old: Value) -> list[Value]:
        new = value if update is None else b.emit(update, old, value)
        seen = Expr(b, b.emit(ops.atomic_cas, pointer, old, new, pending, **attrs))
        beaten = _bits(seen).ne(_bits(Expr(b, old))) & pending
        return [beaten.value, beaten.where(seen, old).value]

    guess = b.emit(ops.load, pointer, b.const(0, value.dtype, value.shape), mask, volatile=True)
    carried = [mask.type, value.type]
    any_pending = b.region(carried, lambda pending, _: [reduce_all(b, ops.or_, pending)])
    return b.create(ops.while_, [mask, guess], [any_pending, b.region(carried, attempt)])[1]


@_rule(ops.patch)
def _patch(b: Builder, op: Op) -> Value:
    value, needed, *inputs = op.operands
    rare = b.region((), lambda: [b.emit(ops.select, needed, *lift(b, op.regions[0], inputs, needed), value)])
    return b.create(ops.if_, [reduce_all(b, ops.or_, needed)], [rare, b.region((), lambda: [value])])[0]


@_rule(ops.for_)
def _for(b: Builder, op: Op) -> Sequence[Value]:
    """Count the trips down, since the index may wrap on the step that would take it past the end."""
    start, stop, step, *initial = op.operands

    def iterate(left: Value, index: Value, *carried: Value) -> list[Value]:
        results = Copier(b).inline(op.regions[0], [index, *carried])
        return [(Expr(b, left) - 1).value, b.emit(ops.add, index, step), *results]

    state = [trip_count(b, [start, stop, step]).value, start, *initial]
    state_types = [value.type for value in state]
    unfinished = b.region(state_types, lambda left, *_: [Expr(b, left).cast(i1).value])
    return b.create(ops.while_, state, [unfinished, b.region(state_types, iterate)])[2:]
