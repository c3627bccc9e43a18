"""Reductions, scans and histograms."""

import ml_dtypes
import numpy as np

import terrazzo
from terrazzo.testing.conformance.catalog import parametrize

bf16 = ml_dtypes.bfloat16


@parametrize("axis", [None, 0, -1])
@parametrize("keep", [False, True])
def test_reductions(check, rng, axis, keep):
    x = rng.integers(-9, 9, (5, 19)).astype(np.int32)
    references = {
        "sum": np.sum,
        "max": np.max,
        "min": np.min,
        "argmax": np.argmax,
        "argmin": np.argmin,
        "xor_sum": np.bitwise_xor.reduce,
        "reduce_or": np.bitwise_or.reduce,
    }
    code = ", ".join(f"tl.{name}(x, {axis}, keep_dims={keep})" for name in references)
    check(code, tuple(f(x, axis, keepdims=keep).astype(np.int32) for f in references.values()), x=x)


def test_narrow_types_widen_in_reductions(check):
    x, h = np.uint8([200, 250, 100]), np.float16([1, 3, 3])
    code = "x.sum(), (x > 150).sum(), x.sum(dtype=tl.uint8), x.max(), h.sum(), h.min(), *h.max(0, True)"
    expected = (
        np.uint32(550),
        np.uint32(2),
        np.uint8(38),
        np.int32(250),
        h.sum(),
        np.float32(1),
        h[1],
        np.int32(1),
    )
    check(code, expected, x=x, h=h)


def test_long_sums_of_narrow_floats_do_not_stall(check):
    counts = np.arange(1, 4097, dtype=np.float32).astype(bf16)
    check("tl.sum(x), tl.cumsum(x)", (counts[-1], counts), x=np.ones(4096, bf16))


def test_argmax_skips_nan_and_stays_in_range(check):
    x = np.float32([[np.nan, 1, 2, 2], [np.nan] * 4])
    check("x.argmax(1)[0], x.argmax(1)[1] < 4", (np.int32(2), np.True_), x=x)


@terrazzo.jit
def merge_moments(count_a, mean_a, count_b, mean_b):
    count = count_a + count_b
    return count, (count_a * mean_a + count_b * mean_b) / count


@terrazzo.jit
def last_nonzero(earlier, later):
    if later == 0:
        return earlier
    return later


def test_reduce_with_several_operands(check, rng):
    x = rng.standard_normal((3, 10)).astype(np.float32)
    code = "tl.reduce((tl.full(x.shape, 1, tl.float32), x), 1, merge)"
    check(code, (np.float32([10] * 3), x.mean(1)), atol=1e-6, x=x, merge=merge_moments)


@parametrize("axis", [0, 1])
@parametrize("reverse", [False, True])
def test_scans(check, rng, axis, reverse):
    x = rng.integers(-2, 3, (6, 21)).astype(np.int32)
    turn = (lambda a: np.flip(a, axis)) if reverse else (lambda a: a)
    fill = np.frompyfunc(lambda a, b: b or a, 2, 1)
    scans = (np.add.accumulate, np.multiply.accumulate, fill.accumulate)
    expected = tuple(turn(scan(turn(x).astype(object), axis)).astype(np.int32) for scan in scans)
    where = f"{axis}, reverse={reverse}"
    code = f"tl.cumsum(x, {where}), x.cumprod({where}), tl.associative_scan(x, {where}, combine_fn=fill)"
    check(code, expected, x=x, fill=last_nonzero)


def test_softmax(check, rng):
    x = rng.standard_normal((3, 7)).astype(np.float32) + 100
    weights = np.exp(x.astype(np.float64))
    expected = tuple((weights / weights.sum(axis, keepdims=True)).astype(np.float32) for axis in (0, 1))
    check("tl.softmax(x), x.softmax(1)", expected, rtol=1e-5, x=x)


def test_histogram(check, rng):
    x = rng.integers(-1, 7, 50).astype(np.int32)
    expected = tuple(np.int32([(live == k).sum() for k in range(5)]) for live in (x, x[:20]))
    check("tl.histogram(x, 5), tl.histogram(x, 5, mask=tl.arange(0, 50) < 20)", expected, x=x)
