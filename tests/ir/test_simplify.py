import math
import random

import numpy as np
import pytest
from terrazzo import ir
from terrazzo.errors import IRError
from terrazzo.ir import Block, Builder, Op, Type, constant_of, numerics, ops, types
from terrazzo.passes import copy_function

from ..passes.harness import Program
from .references import edge_values

DTYPES = [ir.DType.named(name) for name in ("i1", "i8", "u8", "i32", "u64", "f16", "bf16", "f32", "f64")]
SHAPES = [(), (1,), (4,), (1, 1), (4, 1), (1, 4), (2, 2), (4, 4), (2, 4, 2), (1, 4, 1)]
BINARY = [
    ops.add,
    ops.sub,
    ops.mul,
    ops.div,
    ops.rem,
    ops.and_,
    ops.or_,
    ops.xor,
    ops.shl,
    ops.shr,
    ops.lt,
    ops.eq,
]


class Unsimplified:
    """Adds random ops as they are, favouring what the rules look for: constants, repeats and chains."""

    def __init__(self, b, seed, inputs):
        self.b, self.random, self.values = b, random.Random(seed), list(inputs)

    def emit(self, kind, *operands, **attrs):
        self.b.block.ops.append(op := Op(kind, operands, kind.complete(attrs)))
        return op.result

    def like(self, type):
        if self.random.random() < 0.5 and (known := [v for v in self.values if v.type is type]):
            return self.random.choice(known)
        number = self.random.choice([0, 1, -1, 3, *[-0.0, math.inf] * type.dtype.is_float])
        number = numerics.to_number(numerics.to_array(number, type.dtype), type.dtype)
        return self.emit(
            ops.broadcast, self.emit(ops.const, value=number, dtype=type.dtype), shape=type.shape
        )

    def step(self):
        pick = self.random.choice
        x = pick(self.values[-2:] if self.random.random() < 0.6 else self.values)
        x = x if self.random.random() < 0.9 else self.like(x.type)
        rank = len(x.shape)
        axis = pick(range(rank or 1))
        slicing = {"start": pick([0, 1, 3]), "size": pick([1, 2, 4]), "step": pick([1, -1])}
        options = [
            lambda: self.emit(pick(BINARY), *self.random.sample([x, self.like(x.type)], 2)),
            lambda: self.emit(pick(BINARY), x, self.like(x.type)),
            lambda: self.emit(ops.select, self.like(Type(types.i1, x.shape)), x, self.like(x.type)),
            lambda: self.emit(ops.cast, x, dtype=pick(DTYPES), rounding=pick(["rtne", "rtne", "rtz"])),
            lambda: self.emit(ops.cast, self.emit(ops.cast, x, dtype=pick(DTYPES)), dtype=x.dtype),
            lambda: self.emit(
                ops.bitcast, x, dtype=pick([t for t in DTYPES if t.is_float >= x.dtype.is_float])
            ),
            lambda: self.emit(pick([ops.broadcast, ops.reshape]), x, shape=pick(SHAPES)),
            lambda: self.emit(ops.permute, x, order=tuple(self.random.sample(range(rank), rank))),
            lambda: self.emit(ops.slice_, x, axis=axis, **slicing),
            lambda: self.emit(ops.iota, size=pick([1, 4])),
        ]
        try:
            self.values.append(pick(options)())
        except IRError:  # the choices do not fit together
            return


@pytest.mark.parametrize("seed", range(40))
def test_simplifying_keeps_the_meaning(seed):
    def body(b, *inputs):
        program = Unsimplified(b, seed, inputs)
        for _ in range(250):
            program.step()
        return program.values

    rng = np.random.default_rng(seed)
    pools = [np.array([False, True]), *map(edge_values, DTYPES[1:])]
    program = Program(body, *(rng.choice(pool, SHAPES[rng.integers(len(SHAPES))]) for pool in pools))
    with np.errstate(invalid="ignore"):
        simplified = program.check(copy_function)
    assert len(simplified.body.ops) < len(program.function.body.ops)


def test_constants_that_compare_equal_stay_apart():
    b = Builder(Block())
    assert b.const(0.0, types.f32) is b.const(0, types.f32) is not b.const(-0.0, types.f32)
    assert b.const(math.nan, types.f32) is b.const(float("nan"), types.f32)


@pytest.mark.parametrize("bits", [0xFFC00000, 0x7FC00001, 0x7F800001])
def test_the_bits_of_a_nan_survive_folding(bits):
    def body(b):
        b.const(math.nan, types.f32)
        return b.bitcast(b.const(bits, types.u32), types.f32)

    assert Program(body).run()[0].view(np.uint32) == bits


def test_arithmetic_on_constants_folds_and_wraps():
    b = Builder(Block())
    assert constant_of(b.emit(ops.mul, *[b.const(2**16 + 1, types.i32, (4,))] * 2)) == 2**17 + 1


def test_a_value_of_one_region_is_not_reused_in_another():
    b = Builder(body := Block([Type(types.i32)]))
    first, second = (b.region((), lambda: [b.emit(ops.neg, *body.args)]) for _ in range(2))
    assert first.results != second.results
