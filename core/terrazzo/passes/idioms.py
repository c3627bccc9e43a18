"""Short sequences of ops that several rewrites need."""

from __future__ import annotations

from terrazzo.ir import Builder, Expr, OpKind, Shape, Type, Value, ops, types


def index_along(b: Builder, axis: int, shape: Shape) -> Expr:
    """The i32 tile in which each element is its own index along `axis`."""
    return Expr(b, b.spread(b.emit(ops.iota, size=shape[axis]), axis, shape))


def take(b: Builder, tile: Value, axis: int, index: Value) -> Value:
    """The layer of `tile` at a scalar index. The axis stays, with size one."""
    shape = (*tile.shape[:axis], 1, *tile.shape[axis + 1 :])
    return b.emit(ops.gather, tile, b.broadcast(index, shape), axis=axis)


def reduce_all(b: Builder, kind: OpKind, tile: Value) -> Value:
    """Combine all the elements of `tile` with a binary op."""
    if not tile.shape:
        return tile
    combiner = b.region([Type(tile.dtype)] * 2, lambda lhs, rhs: [b.emit(kind, lhs, rhs)])
    return b.create(ops.reduce, [b.reshape(tile, (tile.type.size,))], [combiner], axis=0)[0]


def trip_count(b: Builder, bounds: list[Value]) -> Expr:
    """How often a `for_` with these bounds runs, as an unsigned integer, which cannot overflow."""
    start, stop, step = (Expr(b, bound) for bound in bounds)
    unsigned = types.integer(step.dtype.bits, signed=False)
    up, down = (step > 0) & (start < stop), (step < 0) & (stop < start)
    distance = (step > 0).where(stop - start, start - stop).bitcast(unsigned)
    return (up | down).where((distance - 1) / abs(step).bitcast(unsigned) + 1, 0)
