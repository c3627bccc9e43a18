"""The CPU's own short cuts in arithmetic give what the plain ops do."""

import fractions

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl


def assert_same(actual, expected):
    """To the bit, but for the signs and payloads of NaNs."""
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(actual[numbers].view(np.uint32), expected[numbers].view(np.uint32))


def random_bits(rng, size, dtype):
    return np.frombuffer(rng.bytes(size * np.dtype(dtype).itemsize), dtype).copy()


@terrazzo.jit
def divide_rows(x, divisors, out):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at) / tl.load(divisors + tl.program_id(0)))


@np.errstate(all="ignore")
def test_a_row_is_divided_by_a_scalar_with_one_rounding(level):
    rng, rows = np.random.default_rng(0), 4000
    x = np.ldexp(rng.uniform(-2, 2, (rows, 256)), rng.integers(-140, 128, (rows, 1))).astype(np.float32)
    divisors = np.ldexp(rng.uniform(1, 2, rows), rng.integers(-50, 50, rows)).astype(np.float32)
    divisors[::3] = (divisors[::3].view(np.uint32) | 0x7FFFFF).view(np.float32)  # the hardest reciprocals
    specials = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 3.4e38, -3, 1])
    divisors[: len(specials)] = specials
    x[np.arange(rows), rng.integers(256, size=rows)] = rng.choice(specials, rows)
    out = np.empty_like(x)
    divide_rows[(rows,)](x, divisors, out)
    assert_same(out, x / divisors[:, None])


@terrazzo.jit
def through_bfloat(a, b, wide, out, N: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    x, y, z = tl.load(a + i), tl.load(b + i), tl.load(wide + i)
    tl.store(out + i, x * y + x)
    tl.store(out + N + i, z.to(tl.bfloat16))
    tl.store(out + 2 * N + i, (x.to(tl.float32) - z).to(tl.bfloat16) * y)


@np.errstate(all="ignore")
def test_rounding_to_bfloat_keeps_ties_even_and_every_nan(level):
    rng, size, bfloat = np.random.default_rng(0), 1 << 16, ml_dtypes.bfloat16
    a, b, wide = (random_bits(rng, size, dtype) for dtype in (bfloat, bfloat, np.float32))
    words = wide.view(np.uint32)
    words[::2] = words[::2] & 0xFFFF0000 | rng.choice([0x7FFF, 0x8000, 0x8001], size // 2)
    words[:4] = 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F7FFFFF
    out = np.empty((3, size), bfloat)
    through_bfloat[(size // 128,)](a, b, wide, out, size)
    difference = (a.astype(np.float32) - wide).astype(bfloat)
    assert_same(out, np.stack([a * b + a, wide.astype(bfloat), difference * b]))


@pytest.mark.parametrize("label", [5, -3, 2**32 + 5, -(2**32) + 5, 2**31])
def test_offsets_equal_a_wide_label_only_in_all_its_bits(level, label):
    @terrazzo.jit
    def kernel(labels, out):
        i = tl.arange(0, 64)
        tl.store(out + i, (i - 8 == tl.load(labels)) + 2 * (tl.load(labels) != i - 8))

    out = np.empty(64, np.int32)
    kernel[(1,)](np.int64([label]), out)
    np.testing.assert_array_equal(out, np.where(np.arange(64) - 8 == label, 1, 2))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_integers_are_divided_by_any_one_number(level, dtype):
    @terrazzo.jit
    def kernel(x, divisors, out):
        i, row = tl.arange(0, 64), tl.program_id(0)
        dividend, divisor = tl.load(x + i), tl.load(divisors + row)
        tl.store(out + row * 128 + i, dividend // divisor)
        tl.store(out + row * 128 + 64 + i, dividend % divisor)

    def wrapped(numbers):
        return np.array([number % 2**64 for number in numbers], np.uint64).astype(dtype)

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    divisors = wrapped([1, -1, 2, 7, -7, 49, 2**31 - 1, 2**31 + 1, 2**40 + 1, low or 3, high])
    for x in wrapped(range(0, 64 * 49, 49)), wrapped([low, high, low + 1, high - 1, *range(-30, 30)]):
        kernel[(len(divisors),)](x, divisors, out := np.zeros((len(divisors), 2, 64), dtype))
        for divisor, (quotients, remainders) in zip(divisors.tolist(), out, strict=True):
            exact = [int(fractions.Fraction(n, divisor)) for n in x.tolist()]
            np.testing.assert_array_equal(quotients, wrapped(exact))
            np.testing.assert_array_equal(
                remainders, wrapped(n - q * divisor for n, q in zip(x.tolist(), exact, strict=True))
            )
