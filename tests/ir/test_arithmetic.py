import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from terrazzo.ir import ops

from .references import (
    ARITHMETIC_FLOATS,
    INTEGERS,
    assert_equal,
    edge_values,
    evaluate,
    from_codes,
    python_values,
    rounded,
    wrapped,
)

COMPARISONS = {ops.eq: operator.eq, ops.ne: operator.ne, ops.lt: operator.lt, ops.le: operator.le}


def check(kind, dtype, reference, arity=2, keep=lambda *numbers: True, **attrs):
    edges = edge_values(dtype)[:: 2 if arity == 3 else 1]
    noise = np.random.default_rng(0).integers(0, 2**64, (arity, 100), np.uint64).tolist()
    grids = np.meshgrid(*[edges] * arity)
    arrays = [
        np.concatenate([grid.ravel(), from_codes(codes, dtype)])
        for grid, codes in zip(grids, noise, strict=True)
    ]
    inputs = list(zip(*(python_values(array, dtype) for array in arrays), strict=True))
    kept = np.array([keep(*numbers) for numbers in inputs])
    inputs = [numbers for numbers in inputs if keep(*numbers)]
    actual = evaluate(kind, dtype, *(array[kept] for array in arrays), **attrs)
    assert_equal(actual, [reference(*numbers) for numbers in inputs], [(kind, numbers) for numbers in inputs])


def quotient(x, y):
    return int(Fraction(x, y or 1))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    def count(y):
        return min(y % 2**dtype.bits, dtype.bits)

    binary = {
        **{ops.add: operator.add, ops.sub: operator.sub, ops.mul: operator.mul},
        **{ops.and_: operator.and_, ops.or_: operator.or_, ops.xor: operator.xor},
        **{ops.minimum: min, ops.maximum: max, ops.div: quotient},
        ops.rem: lambda x, y: x - quotient(x, y) * (y or 1),
        ops.mulhi: lambda x, y: x * y >> dtype.bits,
        ops.shl: lambda x, y: x << count(y),
        ops.shr: lambda x, y: x >> count(y),
    }
    for kind, exact in binary.items():
        check(kind, dtype, lambda x, y, exact=exact: wrapped(exact(x, y), dtype))
    check(ops.neg, dtype, lambda x: wrapped(-x, dtype), arity=1)
    check(ops.abs_, dtype, lambda x: wrapped(abs(x), dtype), arity=1)


@pytest.mark.parametrize("dtype", INTEGERS + ARITHMETIC_FLOATS, ids=str)
def test_comparisons(dtype):
    for kind, compare in COMPARISONS.items():
        check(kind, dtype, compare)


def divide(x, y):
    return x / y if y else x * math.copysign(math.inf, y)


def remainder(x, y):
    return math.fmod(x, y) if y and math.isfinite(x) else math.nan


@pytest.mark.parametrize("dtype", ARITHMETIC_FLOATS, ids=str)
def test_floats_round_once(dtype):
    def correctly_rounded(formula):
        def reference(*numbers):
            if (
                all(map(math.isfinite, numbers))
                and numbers[1]
                and (exact := formula(*map(Fraction, numbers)))
            ):
                return rounded(exact, dtype)
            if len(numbers) == 3 and math.isinf(numbers[2]) and all(map(math.isfinite, numbers[:2])):
                return numbers[2]
            return rounded(formula(*numbers), dtype)

        return reference

    for kind, formula in {
        ops.add: operator.add,
        ops.sub: operator.sub,
        ops.mul: operator.mul,
        ops.div: divide,
    }.items():
        check(kind, dtype, correctly_rounded(formula))
    check(ops.fma, dtype, correctly_rounded(lambda x, y, z: x * y + z), arity=3)
    check(ops.rem, dtype, remainder)
    check(ops.sqrt, dtype, lambda x: rounded(math.sqrt(x), dtype) if x >= 0 else math.nan, arity=1)
    check(ops.neg, dtype, operator.neg, arity=1)
    check(ops.abs_, dtype, abs, arity=1)


@pytest.mark.parametrize("dtype", ARITHMETIC_FLOATS, ids=str)
@pytest.mark.parametrize(("kind", "pick"), [(ops.minimum, min), (ops.maximum, max)], ids=["min", "max"])
def test_extremes_skip_or_keep_nan(dtype, kind, pick):
    def not_two_zeros(x, y):
        return bool(x or y)

    def skipping(*pair):
        return pick([x for x in pair if x == x], default=math.nan)

    def propagating(x, y):
        return math.nan if x != x or y != y else pick(x, y)

    check(kind, dtype, skipping, keep=not_two_zeros)
    check(kind, dtype, propagating, keep=not_two_zeros, propagate_nan=True)
