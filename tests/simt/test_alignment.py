"""Every claim of the alignment analysis, against the values of random expressions."""

import random

import numpy as np
import pytest
from terrazzo import ir
from terrazzo.codegen.simt import alignment, gf2
from terrazzo.ir import Expr, ops
from terrazzo.ir.types import i8, i16, i32, i64, u8, u32

SHAPE = (4, 8)
CONSTANTS = [0, 1, 2, 3, 4, 7, 8, 12, 15, 16, 24, 32, 64, 120, -1, -4, -8, -16, 1 << 28, (1 << 31) - 16]
BINARY = [*[ops.add] * 4, ops.sub, ops.mul, ops.mul, ops.div, ops.rem, ops.rem, ops.and_, ops.or_, ops.xor]
BINARY += [ops.shl, ops.shr, ops.minimum, ops.maximum]


def random_function(pick):
    divisors = [16, 16, 4, 1]
    body = ir.Block([ir.Type(i32)] * 4 + [ir.Type(ir.types.pointer_to(i16))])
    b = ir.Builder(body)
    *scalars, pointer = body.args

    def leaf():
        if pick.random() < 0.5:
            axis = pick.randrange(2)
            return Expr(b, b.spread(b.emit(ops.iota, size=SHAPE[axis]), axis, SHAPE))
        options = [*scalars, b.emit(ops.program_id, axis=0), *[b.const(pick.choice(CONSTANTS), i32)] * 3]
        return Expr(b, b.broadcast(pick.choice(options), SHAPE))

    def build(depth):
        if not depth:
            return leaf()
        x, roll = build(depth - 1), pick.random()
        y = build(pick.randrange(depth)).cast(x.dtype)
        if roll < 0.15:
            return x.cast(pick.choice([i8, u8, i16, i32, u32, i64]))
        if roll < 0.3:
            return x.apply(pick.choice([ops.lt, ops.le, ops.eq]), y).where(x, build(0).cast(x.dtype))
        if roll < 0.35:
            return Expr(b, b.reshape(b.emit(ops.permute, x.value, order=(1, 0)), SHAPE))
        if roll < 0.4:
            halves = [b.emit(ops.slice_, z.value, axis=1, start=pick.choice([0, 4]), size=4) for z in (x, y)]
            return Expr(b, b.emit(ops.concat, *halves, axis=1))
        return x.apply(pick.choice(BINARY), pick.choice(CONSTANTS) if roll < 0.7 else y)

    for _ in range(3):
        Expr(b, pointer).apply(ops.addptr, build(4))
    return ir.Function("f", [ir.Parameter("x", divisor) for divisor in [*divisors, 16]], body), divisors


def evaluate(function, arguments, program):
    values = dict(zip(function.body.args, arguments, strict=True))
    for op in function.body.ops:
        operands = [values[value] for value in op.operands]
        with np.errstate(all="ignore"):
            values[op.result] = program if op.kind is ops.program_id else op.kind.evaluate(op, operands)[0]
    return values


def check_claims(facts, value, numbers):
    modulus, known = 1 << value.dtype.bits, facts.bits_with(lambda step: True)
    for index, number in enumerate(numbers):
        assert index & known or number % facts.divisor == 0
        assert facts.limit is None or 0 <= number <= facts.limit
        for bit in gf2.bits(known & ~index):
            assert (numbers[index | bit] - number - facts.steps[gf2.log2(bit)]) % modulus == 0


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_what_is_proven_holds_for_every_value(first):
    neighbours = 0
    for seed in range(first, first + 100):
        pick = random.Random(seed)
        function, divisors = random_function(pick)
        facts = alignment.analyse(function)
        for _ in range(4):
            edges = [0, 1, -1, 5, -3, 1 << 31, (1 << 31) - 1, 127, 1 << 15]
            numbers = [np.int64(pick.choice(edges) // d * d + pick.choice([0, d, -d])) for d in divisors]
            program = np.int32(pick.choice([0, 1, 9, (1 << 31) - 1]))
            values = evaluate(function, [*map(np.int32, numbers), np.uint64(4096)], program)
            divisions = [op for op in function.body.ops if op.kind in (ops.div, ops.rem)]
            by_zero = {op for op in divisions if np.any(values[op.operands[1]] == 0)}
            negative = {op for op in divisions if np.any(values[op.operands[0]] < 0)}
            undefined = set()
            for op in function.body.ops:
                if op in by_zero or undefined.intersection(op.operands):
                    undefined.add(op.result)
                elif not facts[op.result].presumes & negative:
                    proven = facts[op.result].proven()
                    check_claims(proven, op.result, [int(x) for x in np.ravel(values[op.result])])
                    neighbours += op.result.dtype.is_pointer and bool(proven.run(2))
    assert neighbours > 10
