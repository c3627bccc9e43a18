"""The arithmetic that GPUs do in their own way, against NumPy, at the edges of each type."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.ir import ops
from terrazzo.language.extra import libdevice

from ..math.test_accuracy import documented_bounds, worst_error
from . import paper

ESTIMATING = dataclasses.replace(paper.chip("narrow"), has_estimates=True)
on_both_vendors = pytest.mark.archs("sm90", "gfx942")


def awkward_integers(dtype, count, seed):
    """Powers of two and their neighbours, with both signs, and then numbers of every length."""
    bits, random = 8 * np.dtype(dtype).itemsize, np.random.default_rng(seed)
    edges = [sign * (1 << k) + near for k in range(bits + 1) for near in (-1, 0, 1) for sign in (1, -1)]
    numbers = random.integers(0, 1 << 64, count, np.uint64) >> random.integers(0, 64, count, np.uint64)
    numbers[1::2] = -numbers[1::2]
    numbers[: len(edges)] = [edge % (1 << 64) for edge in edges]
    return numbers.astype(dtype)


def truncated_division(x, y):
    """In Python's integers. A divisor of zero acts as one."""
    wide, divisor = x.astype(object), np.where(y == 0, 1, y).astype(object)
    quotient = abs(wide) // abs(divisor) * np.where((wide < 0) == (divisor < 0), 1, -1)
    return [
        (each % (1 << 64)).astype(np.uint64).astype(x.dtype) for each in (quotient, wide - quotient * divisor)
    ]


def division_cases(dtype):
    """For each divisor: the ends of the type, the last multiple and the number before it, and others."""
    y = awkward_integers(dtype, 1024, 0)[:, None]
    x, limits = (
        np.random.default_rng(1).permutation(awkward_integers(dtype, 8192, 2)).reshape(-1, 8),
        np.iinfo(dtype),
    )
    x[:, 0], x[:, 1] = limits.max, limits.min
    x[:, 2:3] = x[:, :1] - truncated_division(x[:, :1], y)[1]
    x[:, 3], x[:, 4:5], x[:, 5:6] = x[:, 2] - 1, y, y - 1
    return x, y


@terrazzo.jit
def divide_rows(X, Y, Q, R):
    rows = tl.program_id(0) * 256 + tl.arange(0, 256)[:, None]
    i = rows + tl.arange(0, 8) * 1024
    x, y = tl.load(X + i), tl.load(Y + rows)
    tl.store(Q + i, x // y)
    tl.store(R + i, x % y)


@on_both_vendors
@pytest.mark.parametrize(
    ("dtype", "values"), [("i4", "i4"), ("u4", "u4"), ("i8", "i8"), ("u8", "u8"), ("i8", "u4"), ("i8", "i4")]
)
def test_integers_are_divided_by_a_shared_reciprocal(mode, dtype, values):
    x, y = (each.astype(dtype) for each in division_cases(values))
    results = np.zeros((2, 8, 1024), dtype)
    llir = divide_rows[(4,)](x.T.copy(), y, *results).asm["llir"]
    np.testing.assert_array_equal(results.transpose(0, 2, 1), truncated_division(x, y))
    assert ".rcp." in llir and llir.count("div i") <= 1


def test_a_reciprocal_may_be_an_ulp_out_either_way():
    x, y = (each.ravel() for each in np.broadcast_arrays(*division_cases(np.uint32)))
    code = """
        i = tl.arange(0, 8192)
        tl.store(Q + tl.program_id(0) * 8192 + i, tl.load(X + i) // tl.load(Y + i))"""
    paper.check(dataclasses.replace(ESTIMATING, num_warps=32), code, 2, X=x, Y=y, Q=np.zeros(16384, x.dtype))


@pytest.mark.parametrize("start", [-1024, -512, 16, (1 << 31) - 512])
@pytest.mark.parametrize("divisor", [4, 6, 48, -8])
def test_a_run_shares_a_quotient_whatever_its_sign(start, divisor):
    code = f"""
        i = tl.arange(0, 1024)
        tl.store(Q + i, (start + i) // {divisor})
        tl.store(R + i, (start + i) % {divisor})"""
    q, r = np.zeros((2, 1024), np.int32)
    assert len(paper.check(ESTIMATING, code, Q=q, R=r, start=start).noted("alike")) == 2


@pytest.mark.parametrize(
    ("pointers", "is_derived"),
    [("X + i", True), ("X - n + (n.to(tl.int64) + i)", True), ("X + (1 << 31) + (n + i)", False)],
)
def test_a_pointer_follows_from_another_only_if_no_offset_can_wrap(pointers, is_derived):
    """`n + i` wraps half-way, and only the second half is then within the array."""
    code = f"i = tl.arange(0, 2048)\ntl.store(Y + i, tl.load({pointers}, i >= 1024))"
    x = np.arange(2048, dtype=np.int32)
    (load,) = paper.check(ESTIMATING, code, X=x, Y=x * 0, n=(1 << 31) - 1024).ops(ops.load)
    assert ((1024, 4096) in load.operands[0].op.notes["steps"]) == is_derived


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    ("start", "n"), [(0, 5), (-1024, 77), (-1024, -1), (1024, 1 - (1 << 31)), (-(1 << 31), (1 << 31) - 1)]
)
def test_a_mask_follows_from_the_gap_between_its_sides(dtype, start, n):
    """The last two gaps overflow. With a shift, so do those of 64 bits."""
    code = f"""
        i, shift = tl.arange(0, 1024), {32 * (dtype == "int64" and abs(n) > 99)}
        x, bound = (start.to(tl.{dtype}) << shift & -1024) + i, n.to(tl.{dtype}) << shift | 1
        to_constants = 8 * (x > 9) + 16 * (x <= -(1 << 31))
        tl.store(Y + i, (x < bound) + 2 * (bound <= x) + 4 * (x == bound) + to_constants)"""
    outcome = paper.check(ESTIMATING, code, Y=np.zeros(1024, np.int32), start=start, n=n)
    assert sum(op.kind is not ops.addptr for op in outcome.noted("steps")) == 5


def test_a_mask_whose_side_may_wrap_is_compared_element_by_element():
    code = "i = tl.arange(0, 1024)\ntl.store(Y + i, n + i < n)"
    outcome = paper.check(ESTIMATING, code, Y=np.zeros(1024, np.int32), n=(1 << 31) - 3)
    assert "steps" not in outcome.ops(ops.lt)[0].notes


@terrazzo.jit
def mapped(X, Y, Out, FUNCTION: tl.constexpr):
    i = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(Out + i, FUNCTION(tl.load(X + i), tl.load(Y + i), tl.load(Y + tl.program_id(0) * 4096)))


def apply(function, x, y, dtype=np.float32):
    out = np.zeros(x.shape, dtype)
    mapped[(x.size // 4096,)](x, y, out, function, num_warps=16)
    return out


def awkward_floats(seed, *ranges):
    """Special values, random bits, and uniform numbers in each range."""
    random = np.random.default_rng(seed)
    x = random.integers(0, 1 << 32, 4096 * (1 + len(ranges)), np.uint32).view(np.float32)
    x[4096:] = np.concatenate([random.uniform(*each, 4096) for each in ranges])
    x[:8] = np.roll([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 3.4e38, 1], seed)
    return x


def assert_within(ulp, actual, reference, *args):
    with np.errstate(all="ignore"):
        exact = reference(*(x.astype(np.float64) for x in args))
    error, where = worst_error("f", actual, args, exact, 0)
    assert error <= ulp, where


@terrazzo.jit
def exp(x, y, scalar):
    return libdevice.exp(x)


@terrazzo.jit
def tanh(x, y, scalar):
    return libdevice.tanh(x)


@on_both_vendors
@pytest.mark.parametrize("function", [exp, tanh], ids=["exp", "tanh"])
def test_functions_from_estimates_keep_their_bounds(mode, function):
    name, x = function.__name__, awkward_floats(0, (-1, 1), (0.7, 0.8), (-12, 12), (-105, -85), (85, 90))
    assert_within(documented_bounds()[name][0], apply(function, x, x), getattr(np, name), x)


@terrazzo.jit
def divisor_of(y, scalar, KIND: tl.constexpr):
    if KIND == "scalar":
        return tl.broadcast_to(scalar, y.shape)
    if KIND == "root":
        return tl.sqrt(tl.abs(y))
    if KIND == "half":
        return y.to(tl.float16).to(tl.float32)
    return 1 + tl.exp(y)


@terrazzo.jit
def quotients(X, Y, Divisors, Out, KIND: tl.constexpr, DIVIDEND: tl.constexpr):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    divisor = divisor_of(tl.load(Y + i), tl.load(Y + tl.program_id(0)), KIND)
    tl.store(Divisors + i, divisor)
    tl.store(Out + i, (tl.load(X + i) if DIVIDEND is None else DIVIDEND) / divisor)


@on_both_vendors
@pytest.mark.parametrize(
    ("kind", "dividend"),
    [("scalar", None), ("root", None), ("half", None), ("logistic", None), ("logistic", 3.0)],
)
def test_quotients_are_within_two_ulp_and_keep_denormals(mode, kind, dividend):
    x, y = awkward_floats(0, (-1e38, 1e38), (-9, 9)), awkward_floats(1, (86, 89), (-9, 9))
    y[8:12] = 3e-39, -1e38, 1.2e-38, 8.4e37
    divisors, out = np.zeros((2, x.size), np.float32)
    llir = quotients[(x.size // 1024,)](x, y, divisors, out, kind, dividend).asm["llir"]
    assert_within(2, out, np.divide, x if dividend is None else np.full_like(x, dividend), divisors)
    assert ".rcp." in llir


@terrazzo.jit
def absorbed_power(x, y, scalar):
    return tl.exp2(x) + 2.0**-100


@terrazzo.jit
def kept_power(x, y, scalar):
    return tl.exp2(x) + 2.0**-120


@on_both_vendors
@pytest.mark.parametrize(
    ("function", "addend"), [(absorbed_power, 2.0**-100), (kept_power, 2.0**-120)], ids=["absorbed", "kept"]
)
def test_a_power_is_flushed_only_where_that_cannot_show(mode, function, addend):
    x = awkward_floats(0, (-135, -120))
    assert_within(1.5, apply(function, x, x), lambda x: np.exp2(x) + addend, x)


@terrazzo.jit
def on_words(x, y, scalar):
    magnitude = (x.to(tl.int16, bitcast=True) & 0x7FFF).to(x.dtype, bitcast=True)
    chosen = tl.where(x < y, magnitude, tl.where(x != y, tl.minimum(x, y), 2.0))
    return tl.where(scalar > 0, tl.where(x <= -1.0, y, chosen), tl.maximum(x, y, tl.PropagateNan.ALL))


@pytest.mark.archs("sm80", "sm90", "gfx942")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_compared_and_chosen_in_their_words(mode, dtype):
    with np.errstate(all="ignore"):
        x, y = (np.roll(awkward_floats(seed, (-2, 2)), 1).astype(dtype) for seed in (0, 1))
        y[0], y[4096], y[9::7] = 1, -1, x[9::7]
        a, b = x.astype(np.float32), y.astype(np.float32)
        chosen = np.where(a <= -1, b, np.where(a < b, abs(a), np.where(a != b, np.fmin(a, b), 2)))
    expected = np.concatenate([chosen[:4096], np.maximum(a, b)[4096:]])
    np.testing.assert_array_equal(apply(on_words, x, y), expected)


@terrazzo.jit
def widened(X, Y, Out, N: tl.constexpr):
    i = tl.arange(0, N)
    x, y = tl.load(X + i).to(tl.float32), tl.load(Y + i).to(tl.float32)
    tl.store(Out + i, x * -y)
    tl.store(Out + N + i, tl.where(i % 4 < 2, tl.abs(x), 1.5) - y)
    tl.store(Out + 2 * N + i, x + 0.1)
    tl.store(Out + 3 * N + i, (x + y) * y)


@on_both_vendors
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_stay_narrow_only_where_that_rounds_alike(mode, dtype):
    x, y = np.random.default_rng(0).integers(0, 1 << 16, (2, 4096), np.uint16).view(dtype)
    y[::2] = np.random.default_rng(1).uniform(-2, 2, 2048)
    out = np.zeros((4, 4096), dtype)
    llir = widened[(1,)](x, y, out, 4096, num_warps=16).asm["llir"]
    with np.errstate(all="ignore"):
        a, b = x.astype(np.float32), y.astype(np.float32)
        wide = [a * -b, np.where(np.arange(4096) % 4 < 2, abs(a), 1.5) - b, a + np.float32(0.1), (a + b) * b]
        np.testing.assert_array_equal(
            out.astype(np.float32), np.float32(wide).astype(dtype).astype(np.float32)
        )
    assert (
        "fmul <2 x half>" in llir
        or "fmul <2 x bfloat>" in llir
        or (mode, dtype) == ("gfx942", ml_dtypes.bfloat16)
    )


@terrazzo.jit
def same(x, y, scalar):
    return x


@on_both_vendors
@pytest.mark.parametrize("dtype", [np.int8, np.uint16])
def test_a_cast_to_a_narrow_integer_saturates(mode, dtype):
    x, limits = awkward_floats(0, (-300, 300), (6e4, 7e4)), np.iinfo(dtype)
    expected = np.clip(np.where(np.isnan(x), 0, x), limits.min, limits.max).astype(dtype)
    np.testing.assert_array_equal(apply(same, x, x, dtype), expected)
