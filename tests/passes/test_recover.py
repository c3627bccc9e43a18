"""Access recovery against brute force: whenever a guard holds, the two forms of a tile must be equal."""

import random

import numpy as np
import pytest
from terrazzo import interpreter, passes
from terrazzo.ir import Block, Builder, Expr, Function, Parameter, Type, constant_of, ops, verify
from terrazzo.ir.types import f32, i1, i8, i32, i64, pointer_to, u8, u32, u64

SHAPE = (4, 6)


def random_index(rng, b, scalars, depth):
    dtype = scalars[0].dtype
    if depth == 0:
        axis = rng.randrange(2)
        return Expr(b, b.spread(b.emit(ops.iota, size=SHAPE[axis]), axis, SHAPE)).cast(dtype)
    x, scalar = random_index(rng, b, scalars, depth - 1), rng.choice([*scalars, rng.randint(-3, 9)])
    return rng.choice(
        [
            lambda: x + scalar,
            lambda: scalar - x,
            lambda: x * scalar,
            lambda: x % scalar,
            lambda: x / scalar,
            lambda: x << scalar,
            lambda: x.minimum(scalar),
            lambda: x.maximum(scalar),
            lambda: (x < scalar).where(x, 0),
            lambda: x.cast(rng.choice([i8, u8, i32, u32, i64])).cast(dtype),
            lambda: x + random_index(rng, b, scalars, depth - 1),
            lambda: Expr(b, b.emit(ops.slice_, x.value, axis=1, start=5, size=6, step=-1)),
        ]
    )()


def observed(function, *launches):
    """Every address and mask that the function's loads are given."""
    seen = []

    def record(b, op):
        b.create(
            ops.host_call, op.operands[::2], function=lambda *tiles: seen.append(np.stack(tiles).tolist())
        )
        return op.operands[1]

    recording = passes.remove_dead_code(passes.rewrite(function, {ops.load: record}))
    for arguments in launches:
        interpreter.run(recording, (1, 1, 1), arguments)
    return seen


@pytest.mark.parametrize("dtype", [i8, u8, i32, u32, i64, u64], ids=str)
def test_recovered_forms_equal_the_originals(dtype):
    rng, recovered = random.Random(dtype.name), 0
    edges = [0, dtype.lowest, dtype.highest, dtype.highest // 2, dtype.highest // 5, 20]

    def near_an_edge():
        return min(max(rng.choice(edges) + rng.randint(-6, 6), dtype.lowest), dtype.highest)

    for _ in range(60):
        body = Block([Type(pointer_to(f32)), Type(dtype), Type(dtype)])
        b = Builder(body)
        base, *scalars = (Expr(b, arg) for arg in body.args)
        pointer = base.apply(ops.addptr, random_index(rng, b, scalars, rng.randint(1, 3)))
        index, limit = random_index(rng, b, scalars, rng.randint(0, 2)), rng.choice(scalars)
        mask = rng.choice([index < limit, index <= limit, index > limit, index >= limit])
        b.emit(ops.load, pointer.value, b.const(0, f32, SHAPE), mask.value)
        before = Function("f", [Parameter(name) for name in "pxy"], body)
        after = passes.recover_accesses(before)
        verify(after)
        recovered += passes.Strided.of(after.body.ops[-1].operands[0]) is not None
        launches = [[4096, near_an_edge(), near_an_edge()] for _ in range(12)]
        assert observed(after, *launches) == observed(before, *launches)
    assert recovered > 30


def test_a_pointer_advanced_in_nested_loops_and_branches_is_strided():
    body = Block([Type(pointer_to(f32)), Type(i32)])
    b = Builder(body)
    base, count = (Expr(b, arg) for arg in body.args)
    bounds = [b.const(0, i32), count.value, b.const(1, i32)]

    def loop(start, fill):
        return b.create(ops.for_, [*bounds, start], [b.region([Type(i32), start.type], fill)])

    def inner(k, pointer):
        b.emit(ops.load, pointer, b.const(0, f32, (8,)), (Expr(b, b.emit(ops.iota, size=8)) < k).value)
        moves = [
            b.region((), lambda by=by: [Expr(b, pointer).apply(ops.addptr, by).value]) for by in (k, count)
        ]
        return b.create(ops.if_, [(Expr(b, k) < 2).value], moves)

    loop(base.apply(ops.addptr, b.emit(ops.iota, size=8)).value, lambda _, pointer: loop(pointer, inner))
    before = Function("f", [Parameter("p"), Parameter("n")], body)
    after = passes.recover_accesses(passes.carry_offsets(before))
    (load,) = (op for op in after.body.walk() if op.kind is ops.load)
    assert passes.Strided.of(load.operands[0]) and passes.MaskBounds.of(load.operands[2]).complete
    assert observed(after, [4096, 4]) == observed(before, [4096, 4])


@pytest.mark.parametrize(("otherwise", "stops"), [(False, [3, 5]), (True, [])])
def test_a_choice_of_false_is_a_conjunction(otherwise, stops):
    b = Builder(Block([]))
    rows = [b.emit(ops.interval, b.const(0, i32), b.const(stop, i32), size=8) for stop in (3, 5)]
    mask = passes.MaskBounds.of(b.emit(ops.select, *rows, b.const(otherwise, i1, (8,))))
    assert [constant_of(bound.stop) for bound in mask.bounds] == stops
    assert mask.complete == bool(stops)
