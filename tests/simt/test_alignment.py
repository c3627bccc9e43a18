"""Every claim of the alignment analysis, against the values of random expressions."""

import random

import numpy as np
import pytest
from terrazzo import ir
from terrazzo.codegen.simt.analysis import alignment
from terrazzo.codegen.simt.analysis.speculation import is_formula
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.ir import Expr, ops
from terrazzo.ir.types import i8, i16, i32, i64, u8, u32, u64

SHAPE = (4, 8)
CONSTANTS = [0, 1, 2, 3, 4, 7, 8, 12, 15, 16, 24, 32, 64, 120, -1, -4, -8, -16, 1 << 28, (1 << 31) - 16]
BINARY = [*[ops.add] * 4, ops.sub, ops.mul, ops.mul, ops.div, ops.rem, ops.rem, ops.and_, ops.or_, ops.xor]
BINARY += [ops.shl, ops.shr, ops.minimum, ops.maximum]


def random_function(pick):
    """Some are of scalars only, and some have branches and loops."""
    divisors, shape = [16, 16, 4, 1], SHAPE if pick.random() < 0.8 else ()
    body = ir.Block([ir.Type(i32)] * 4 + [ir.Type(ir.types.pointer_to(i16))])
    b = ir.Builder(body)
    *scalars, pointer = body.args
    scalars.append(b.emit(ops.program_id, axis=0))

    def leaf():
        if shape and pick.random() < 0.5:
            axis = pick.randrange(2)
            return Expr(b, b.spread(b.emit(ops.iota, size=shape[axis]), axis, shape))
        return Expr(
            b, b.broadcast(pick.choice([*scalars, *[b.const(pick.choice(CONSTANTS), i32)] * 3]), shape)
        )

    def combined(x, depth):
        other = pick.choice(CONSTANTS) if pick.random() < 0.5 else build(depth).cast(x.dtype)
        return x.apply(pick.choice(BINARY), other)

    def branch(x, y):
        regions = [b.region((), lambda z=z: [combined(z, 0).value]) for z in (x, y)]
        return b.create(ops.if_, [(Expr(b, pick.choice(scalars)) > 0).value], regions)

    def loop(x):
        def trip(index, carried):
            scalars.append(index)
            following = combined(Expr(b, carried), 1)
            scalars.pop()
            return [following.value]

        start, step = Expr(b, pick.choice(scalars)) & pick.choice([-1, 48]), pick.choice([1, 4, 16, -8])
        bounds = start, start + pick.choice([3 * step, 3 * step - 1]), start.like(step)
        region = b.region([start.value.type, x.value.type], trip)
        return b.create(ops.for_, [*(bound.value for bound in bounds), x.value], [region])

    def build(depth):
        if not depth:
            return leaf()
        x, roll = build(depth - 1), pick.random()
        if roll > 0.45:
            return combined(x, pick.randrange(depth))
        y = build(pick.randrange(depth)).cast(x.dtype)
        if roll < 0.14:
            return x.cast(pick.choice([i8, u8, i16, i32, u32, i64, u64]))
        if roll < 0.17:
            return pick.choice([-x, x.bitcast(ir.types.integer(x.dtype.bits, not x.dtype.is_signed))])
        if roll < 0.28:
            return x.apply(pick.choice([ops.lt, ops.le, ops.eq]), y).where(x, build(0).cast(x.dtype))
        if roll < 0.36 or not shape:
            return Expr(b, *(branch(x, y) if pick.random() < 0.4 else loop(x)))
        if roll < 0.41:
            return Expr(b, b.reshape(b.emit(ops.permute, x.value, order=(1, 0)), shape))
        halves = [b.emit(ops.slice_, z.value, axis=1, start=pick.choice([0, 4]), size=4) for z in (x, y)]
        return Expr(b, b.emit(ops.concat, *halves, axis=1))

    for _ in range(3):
        Expr(b, pointer).apply(ops.addptr, build(4))
    for _ in range(2):  # what is made of runs of remainders, and of quotients
        run = leaf() * pick.choice([0, 8, 16]) + leaf() + leaf()
        Expr(b, pointer).apply(ops.addptr, run)
        combined(combined(run.apply(pick.choice([ops.div, ops.rem]), leaf()), 1), 1)
    return ir.Function("f", [ir.Parameter("x", divisor) for divisor in [*divisors, 16]], body), divisors


def evaluate(block, values, program):
    """Yields each op and each value that it gives, as `values` comes to hold it."""
    for op in block.ops:
        operands = [values[value] for value in op.operands]
        if op.kind is ops.if_:
            taken = op.regions[0 if operands[0] else 1]
            yield from evaluate(taken, values, program)
            result = values[taken.results[0]]
        elif op.kind is ops.for_:
            (*bounds, result), body = operands, op.regions[0]
            for index in range(*map(int, bounds)):
                values.update(zip(body.args, [np.int32(index), result], strict=True))
                yield from ((op, argument) for argument in body.args)
                yield from evaluate(body, values, program)
                result = values[body.results[0]]
        elif op.kind is ops.load:
            result = operands[1]
        else:
            with np.errstate(all="ignore"):
                result = program if op.kind is ops.program_id else op.kind.evaluate(op, operands)[0]
        values[op.result] = result
        yield op, op.result


def check_claims(facts, value, numbers):
    modulus, known = 1 << value.dtype.bits, facts.bits_with(lambda step: True)
    for index, number in enumerate(numbers):
        assert index & known or number % facts.divisor == 0
        assert facts.limit is None or 0 <= number <= facts.limit
        for bit in gf2.bits(known & ~index):
            assert (numbers[index | bit] - number - facts.steps[gf2.log2(bit)]) % modulus == 0
    assert not facts.are_distinct(value.dtype.bits) or len(set(numbers)) == len(numbers)


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_what_is_proven_holds_for_every_value(first):
    neighbours = speculations = 0
    for seed in range(first, first + 100):
        pick = random.Random(seed)
        function, divisors = random_function(pick)
        facts = alignment.analyse(function)
        for _ in range(4):
            edges = [0, 1, -1, 5, -3, 1 << 31, (1 << 31) - 1, 127, 1 << 15]
            numbers = [np.int64(pick.choice(edges) // d * d + pick.choice([0, d, -d])) for d in divisors]
            program = np.int32(pick.choice([0, 1, 9, (1 << 31) - 1]))
            values = dict(zip(function.body.args, [*map(np.int32, numbers), np.uint64(4096)], strict=True))
            unusual = {}
            for op, value in evaluate(function.body, values, program):
                elements = [int(x) for x in np.ravel(values[value])]
                check_claims(facts[value].proven(), value, elements)
                neighbours += value.dtype.is_pointer and bool(facts[value].proven().run(2))
                unusual[value] = is_formula(op) and any(unusual.get(x) for x in op.operands)
                if op.kind in (ops.div, ops.rem):
                    dividend, divisor = (values[x] for x in op.operands)
                    unusual[value] |= bool(np.any(dividend < 0) or np.any(divisor == 0))
                if facts[value].speculative and not unusual[value]:
                    check_claims(facts[value].speculative.proven(), value, elements)
                    speculations += 1
    assert neighbours > 10 and speculations > 10
