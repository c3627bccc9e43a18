"""The decomposed casts against the meaning of `cast`: every narrow value, and every rounding boundary."""

import functools
import itertools

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import passes
from terrazzo.codegen.math import CONVERSION_RULES, NARROW_FLOAT_RULES, conversion_rules
from terrazzo.ir import TABLE, numerics, ops, types
from terrazzo.ir.types import bf16, f16, f32, f64
from terrazzo.language.types import from_ir

NARROW = [f16, bf16, types.f8e5, types.f8e4nv, types.f8e4b8, types.f8e5b16, types.f8e4b15]
INTEGERS = [types.i1] + [types.integer(bits, signed) for bits in (8, 16, 32, 64) for signed in (True, False)]
HALF_CASTS = {(f16, f32, "rtne"), (f32, f16, "rtne")}

CASTS = [
    (source, target, rounding)
    for source, target in itertools.permutations([*NARROW, f32, f64, *INTEGERS], 2)
    for rounding in (("rtne", "rtz") if source.is_float and target.is_float else ("rtne",))
    if source in NARROW or target in NARROW or rounding == "rtz"
]
COMPILED_CASTS = [
    (source, target, rounding)
    for source, target, rounding in CASTS
    if (f32 in (source, target) and target is not f64) or (target in (f16, bf16) and source.bits == 64)
]


def every(dtype):
    return np.arange(1 << dtype.bits, dtype=f"u{dtype.bytes}").view(numerics.numpy_dtype(dtype))


def as_f64(array, dtype):
    with np.errstate(invalid="ignore"):
        return numerics.convert(array, dtype, f64)


def any_bits(dtype, count, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.bytes), numerics.numpy_dtype(dtype))


@functools.cache
def inputs(source, target):
    """All values of a narrow source. Of a wide one, the target's values, its ties, and their neighbours."""
    if source.bits <= 16:
        return np.array([False, True]) if source is types.i1 else every(source)
    grid = as_f64(
        every(target) if target in NARROW else any_bits(f32, 4096), target if target in NARROW else f32
    )
    grid = np.unique(np.abs(grid[np.isfinite(grid)]))
    grid = np.append(grid, 2 * grid[-1] - grid[-2])
    marks = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, [np.inf, np.nan, 1e300, 1e-300]])
    with np.errstate(all="ignore"):
        marks = numerics.convert(np.concatenate([marks, -marks]), f64, source)
    words = (marks if source.is_float else np.unique(marks)).view(f"u{source.bytes}")
    near = np.concatenate([words - 1, words, words + 1]).view(marks.dtype)
    return np.concatenate([near, any_bits(source, 4096)])


def assert_same(actual, expected, dtype):
    if dtype.is_float:
        actual, expected = as_f64(actual, dtype), as_f64(expected, dtype)
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))
    np.testing.assert_array_equal(actual, expected)


def check_cast(lowered, rules, source, target, rounding):
    """Returns the casts of narrow floats, or toward zero, that the rules left."""
    values = inputs(source, target)
    actual, used = lowered(
        rules, lambda x: x.apply(ops.cast, dtype=target, rounding=rounding), [source], target, values
    )
    with np.errstate(all="ignore"):
        assert_same(actual, numerics.convert(values, source, target, rounding), target)
    left = {
        (op.operands[0].dtype, op.result.dtype, op.attrs["rounding"]) for op in used if op.kind is ops.cast
    }
    return left.intersection(CASTS)


@pytest.mark.parametrize("cast", CASTS, ids=str)
def test_cast_is_exact(lowered, cast):
    assert not check_cast(lowered, CONVERSION_RULES, *cast)


@pytest.mark.parametrize("cast", [cast for cast in CASTS if f16 in cast or types.f8e5 in cast], ids=str)
def test_only_native_casts_remain(lowered, cast):
    assert check_cast(lowered, conversion_rules(HALF_CASTS), *cast) <= HALF_CASTS


@pytest.mark.parametrize(("source", "target"), [(f64, f16), (f16, types.i32), (types.f8e5, f32), (bf16, f16)])
def test_routes_pass_through_native_casts(lowered, source, target):
    assert check_cast(lowered, conversion_rules(HALF_CASTS), source, target, "rtne")


@pytest.mark.parametrize(
    ("source", "target", "rounding"),
    COMPILED_CASTS,
    ids=str,
)
def test_cast_in_a_kernel(call, source, target, rounding):
    words = [types.integer(dtype.bits, signed=False) for dtype in (source, target)]
    before, after, word = (tl.constexpr(from_ir(dtype)) for dtype in (source, target, words[1]))
    option = tl.constexpr(rounding if source.is_float and target.bits < source.bits else None)

    @terrazzo.jit
    def convert(bits):
        return bits.to(before, bitcast=True).to(after, option).to(word, bitcast=True).to(tl.uint32)

    values = inputs(source, target)
    bits = call(convert, values.view(numerics.numpy_dtype(words[0]))).astype(numerics.numpy_dtype(words[1]))
    with np.errstate(all="ignore"):
        expected = numerics.convert(values, source, target, rounding)
    assert_same(bits.view(expected.dtype), expected, target)


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
@pytest.mark.parametrize(
    "name",
    ["add", "sub", "mul", "div", "rem", "sqrt", "floor", "rint", "neg", "abs", "fma", "lt", "le", "eq", "ne"],
)
def test_narrow_arithmetic_is_correctly_rounded(lowered, name, dtype):
    kind = TABLE[name]
    target = types.i1 if kind in (ops.lt, ops.le, ops.eq, ops.ne) else dtype
    arrays = [every(dtype), any_bits(dtype, 1 << 16, 1), any_bits(dtype, 1 << 16, 2)][
        : len(kind.operand_names)
    ]
    job = (lambda x, *rest: x.apply(kind, *rest), [dtype] * len(arrays), target, *arrays)
    actual, used = lowered(passes.chain_rules(NARROW_FLOAT_RULES, CONVERSION_RULES), *job)
    assert_same(actual, lowered({}, *job)[0], target)
    touching = {op.kind for op in used if any(value.dtype is dtype for value in op.operands)}
    assert touching <= {ops.load, ops.store, ops.bitcast, ops.broadcast}
