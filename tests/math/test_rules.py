"""What the rules leave to a back end, the `patch` op, and the functions that must be exact."""

import numpy as np
import pytest
from terrazzo import passes
from terrazzo.codegen.math import CONVERSION_RULES, MATH_RULES, SOFT_FMA_RULES
from terrazzo.codegen.math.floats import patched
from terrazzo.errors import IRError
from terrazzo.ir import Expr, Type, numerics, ops
from terrazzo.ir.types import f16, f32, f64, i32

floats = pytest.mark.parametrize("dtype", [f32, f64], ids=str)


def applying(kind):
    return lambda x, *rest: x.apply(kind, *rest)


@pytest.mark.parametrize("dtype", [f16, f32, f64], ids=str)
@pytest.mark.parametrize("kind", MATH_RULES, ids=str)
def test_no_function_is_left(lowered, kind, dtype):
    rules = passes.chain_rules(MATH_RULES, CONVERSION_RULES, SOFT_FMA_RULES)
    arrays = [np.array([0.3, 1.7, 9.0], numerics.numpy_dtype(dtype)) for _ in kind.operand_names]
    job = (applying(kind), [dtype] * len(arrays), dtype, *arrays)
    actual, used = lowered(rules, *job)
    assert not {op.kind for op in used} & {*MATH_RULES, ops.fma}
    np.testing.assert_allclose(actual, lowered({}, *job)[0], rtol=4 * np.finfo(actual.dtype).eps)


def test_integer_remainder_is_kept(lowered):
    actual, used = lowered(MATH_RULES, lambda x: x % 3, [i32], i32, np.array([7, -7], np.int32))
    assert actual.tolist() == [1, -1]
    assert ops.rem in {op.kind for op in used}


def test_functions_work_in_combiners(lowered):
    def cumulative(x):
        def combine(lhs, rhs):
            return [(Expr(x.b, lhs).apply(ops.sin) + Expr(x.b, rhs) % 7.0).value]

        return Expr(x.b, *x.b.create(ops.scan, [x.value], [x.b.region([Type(f32)] * 2, combine)], axis=0))

    x = np.array([1e30, 1e25], np.float32)
    actual, _ = lowered(MATH_RULES, cumulative, [f32], f32, x)
    np.testing.assert_allclose(actual[1], np.sin(float(x[0])) + float(x[1]) % 7, rtol=1e-6)


def test_patch_replaces_only_where_needed(lowered):
    x = np.array([1, 5, 2, 9], np.int32)
    actual, _ = lowered({}, lambda x: patched(-x, x > 4, lambda big: big * 10, x), [i32], i32, x)
    assert actual.tolist() == [-1, 50, -2, 90]


def test_patch_checks_its_region(lowered):
    with pytest.raises(IRError, match="needs a region"):
        lowered(
            {}, lambda x: patched(x, x > 4, lambda big: big.cast(f32), x), [i32], i32, np.zeros(2, np.int32)
        )


@floats
def test_soft_fma_is_exact(lowered, fma_operands, assert_identical, dtype):
    job = (applying(ops.fma), [dtype] * 3, dtype, *fma_operands(numerics.numpy_dtype(dtype), 4000))
    assert_identical(lowered(SOFT_FMA_RULES, *job)[0], lowered({}, *job)[0])
