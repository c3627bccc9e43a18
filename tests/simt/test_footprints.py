"""A loop's tests of overlap, against all the addresses of random formulas."""

import itertools
import random

import numpy as np
import pytest
from terrazzo import ir
from terrazzo.codegen.simt.analysis.aliasing import Origins
from terrazzo.codegen.simt.analysis.footprints import Footprints, ModularFootprints
from terrazzo.ir import Expr, ops
from terrazzo.ir.types import i1, i8, i16, i32, i64, u8, u32

from . import paper
from .test_alignment import evaluate

SHAPE = (8,)
BINARY = [*[ops.add] * 5, ops.sub, ops.mul, ops.mul, ops.div, ops.rem, ops.and_, ops.minimum, ops.maximum]
NUMBERS = [0, 1, 2, 3, 8, 8, 16, 40, 120, -1, -8, -20]


def random_loop(pick):
    """It loads through the first argument by a formula, and the single element at the second."""
    body = ir.Block([ir.Type(ir.types.pointer_to(i16))] * 2 + [ir.Type(i32)] * 2)
    b = ir.Builder(body)
    base, probe, *scalars = (Expr(b, x) for x in body.args)
    row = Expr(b, b.emit(ops.iota, size=SHAPE[0]))

    def build(leaves, depth):
        if not depth:
            return pick.choice([*leaves, *leaves, *scalars, row.like(pick.choice(NUMBERS))])
        x, y, roll = build(leaves, depth - 1), build(leaves, pick.randrange(depth)), pick.random()
        if roll < 0.15:
            return x.cast(pick.choice([i8, u8, u32, i64]))
        y = y.cast(x.dtype)
        return (x < y).where(x, y + 3) if roll < 0.25 else x.apply(pick.choice(BINARY), y)

    def trip(index, carried):
        k, walk = Expr(b, index), Expr(b, carried)
        offsets = build([k, walk, row], pick.randint(1, 3))
        for pointers in (base.apply(ops.addptr, offsets), probe):
            shape = pointers.value.shape
            b.emit(ops.load, pointers.value, b.const(0, i16, shape), b.const(True, i1, shape))
        moved = walk.apply(pick.choice([ops.add, ops.sub]), build([k], pick.randrange(2)).cast(i32))
        return [pick.choice([moved, moved, (k % 2).eq(0).where(walk, moved)]).value]

    start, step = pick.choice([*scalars, row.like(0)]), pick.choice([1, 1, 8, -1, -3])
    bounds = start, start + (step * pick.randint(1, 4) - pick.choice([0, step // 2])), start.like(step)
    region = b.region([ir.Type(i32)] * 2, trip)
    b.create(ops.for_, [x.value for x in (*bounds, pick.choice(scalars))], [region])
    return ir.Function("f", [ir.Parameter("x")] * 4, body)


def as_block(kind, function, ask):
    """The ops of a test and its verdict, or None."""
    footprints = kind(function.body.ops[-1], Origins(function), paper.chip("narrow"))
    if (test := ask(footprints)) is None:
        return None
    block = ir.Block()
    block.ops, verdict = footprints.finish([test])
    return block, verdict


def holds(test, values):
    list(evaluate(test[0], values, 0))
    return bool(values[test[1]])


@pytest.mark.parametrize("kind", [Footprints, ModularFootprints])
@pytest.mark.parametrize("first", range(0, 600, 200))
def test_a_test_that_passes_is_right(first, kind):
    passed = advanced = 0
    for seed in range(first, first + 200):
        pick = random.Random(seed)
        function = random_loop(pick)
        base, probe, *_ = function.body.args
        load = next(op for op in function.body.walk() if op.kind is ops.load)
        apart = as_block(kind, function, lambda x: x.apart(frozenset([base]), frozenset([probe])))  # noqa: B023
        advances = as_block(kind, function, lambda x: x.advances(load.operands[0]))  # noqa: B023
        for _ in range(3 if apart else 0):
            numbers = [np.int32(pick.choice([*NUMBERS, (1 << 31) - 5, 4 - (1 << 31)])) for _ in range(2)]
            values = dict(
                zip(function.body.args, [np.uint64(1 << 46), np.uint64(1 << 30), *numbers], strict=True)
            )
            run = evaluate(function.body, values, 0)
            trips = [set(np.ravel(values[load.operands[0]]).tolist()) for op, _ in run if op is load]
            if advances and len(trips) > 1 and holds(advances, values):
                assert all(one.isdisjoint(other) for one, other in itertools.combinations(trips, 2)), seed
                advanced += 1
            passed += holds(apart, values)
            for address in {f(set().union(*trips)) for f in (min, max)} if trips else ():
                assert not holds(apart, values | {probe: np.uint64(address)}), seed
    assert passed > 200 and advanced > 10


@pytest.mark.parametrize("step", ["n * n", "tl.load(X)"])
def test_offsets_may_come_from_a_branch_before_the_loop(step):
    code = f"""
        i = offsets = tl.arange(0, 64)
        if n > 2:
            offsets = i * ({step})
        for k in range(n):
            tl.store(Y + k * 64 + i, tl.load(X + offsets + k))"""
    paper.check(
        paper.chip("narrow"), code, X=np.arange(2, 700, dtype=np.int32), Y=np.zeros(192, np.int32), n=3
    )
