"""Operators on integers, floats and bools."""

import ml_dtypes
import numpy as np

from terrazzo.testing.conformance.catalog import parametrize

bf16, e4m3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
NAN = float("nan")


def test_comparing_with_a_number_that_the_type_cannot_hold(check):
    x, y = np.array([0, 200, 255], np.uint8), np.array([-5, 0, 2**31 - 1], np.int32)
    true = np.ones(3, bool)
    check("x < 300, x != -1, y < 3000000000", (true, true, true), x=x, y=y)


def test_division_rounds_toward_zero(check):
    x, y = np.array([7, -7, 7, -7], np.int32), np.array([2, 2, -2, -2], np.int32)
    quotient = np.trunc(x / y).astype(np.int32)
    expected = (quotient, np.fmod(x, y), (x / y).astype(np.float32), np.fmod(x, 2.5).astype(np.float32))
    check("x // y, x % y, x / y, x % 2.5", expected, x=x, y=y)
    check(
        "-7 // 2, -7 % 2, tl.cdiv(7, 2), tl.cdiv(x * x, 5)", (*np.int32([-4, 1, 4]), np.int32([10] * 4)), x=x
    )


def test_bit_operations(check):
    x, y = np.array([-128, -3, 5, 127], np.int8), np.array([1, 2, 3, 7], np.uint8)
    u = x.view(np.uint8)
    expected = (
        u & y,
        u | y,
        u ^ y,
        ~x,
        u << y,
        (x >> y.view(np.int8)).view(np.uint8),
        u >> y,
        np.uint8(1) << y,
    )
    check("x & y, x | y, x ^ y, ~x, x << y, x >> y, u >> y, 1 << y", expected, x=x, y=y, u=u)


def test_comparisons(check):
    x, y = np.float32([1, 2, 3, NAN]), np.float32([2, 2, 2, 2])
    expected = (x < y, x <= y, x > y, x >= y, x == y, x != y, x > 1, (x > 1) & (x < 3))
    check("x < y, x <= y, x > y, x >= y, x == y, x != y, 1 < x, 1 < x < 3", expected, x=x, y=y)


def test_bools(check):
    x, y = np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool)
    code = (
        "x and y, x or y, not x, ~x, x.logical_and(y), x.logical_or(y), x + y, x * y, tl.maximum(x, y), x < y"
    )
    check(code, (x & y, x | y, ~x, ~x, x & y, x | y, x ^ y, x & y, x | y, x < y), x=x, y=y)


@parametrize("type", [np.int16, np.float32, bf16, e4m3])
def test_sign_operations(check, type):
    x = np.array([-3, 0, 2]).astype(type)
    check("-x, +x, tl.abs(x), abs(x)", (-x, x, abs(x), abs(x)), x=x)


def test_negating_zero_sets_its_sign(check):
    check("(-x).to(tl.uint32, bitcast=True)", np.uint32(1 << 31), x=np.float32(0))


def test_minimum_maximum_and_clamp(check):
    x, y = np.float32([1, NAN, 5, -9]), np.float32([2, 2, NAN, 0])
    code = """
        ALL: tl.constexpr = tl.PropagateNan.ALL
        tl.minimum(x, y), tl.maximum(x, y), tl.minimum(x, y, ALL), tl.maximum(x, y, ALL), max(x, y, 3)
    """
    expected = (np.fmin(x, y), np.fmax(x, y), np.minimum(x, y), np.maximum(x, y), np.fmax(np.fmax(x, y), 3))
    check(code, expected, x=x, y=y)
    clamped = (np.float32([1, -1, 2, -1]), np.clip(x, -1, 2))
    check("tl.clamp(x, -1, 2), tl.clamp(x, -1, 2, tl.PropagateNan.ALL)", clamped, x=x)


@parametrize("type", [np.int32, np.uint32, np.uint64])
def test_umulhi_reads_its_operands_as_unsigned(check, rng, type):
    bits = np.iinfo(type).bits
    x, y = rng.integers(0, 2**bits, (2, 8), f"u{bits // 8}")
    high = np.array([int(a) * int(b) >> bits for a, b in zip(x, y, strict=True)], x.dtype)
    check("tl.umulhi(x, y)", high.view(type), x=x.view(type), y=y.view(type))


def quotient(a, b):
    """Toward zero. A divisor of zero acts as one."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else a


@parametrize("type", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_integers_at_their_limits(check, type):
    info = np.iinfo(type)

    def wrapped(numbers):
        return np.array([n % 2**info.bits for n in numbers], f"u{info.bits // 8}").view(type)

    edges = wrapped([0, 1, 7, -1, -7, info.bits - 1, info.bits, info.max, info.max + 1])
    x, y = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    references = {
        "x + y": lambda a, b: a + b,
        "x - y": lambda a, b: a - b,
        "x * y": lambda a, b: a * b,
        "x // y": quotient,
        "x % y": lambda a, b: a - quotient(a, b) * (b or 1),
        "x << y": lambda a, b: a << b if 0 <= b < info.bits else 0,
        "x >> y": lambda a, b: a >> (b if 0 <= b < info.bits else info.bits),
        "x & y": lambda a, b: a & b,
        "x | y": lambda a, b: a | b,
        "x ^ y": lambda a, b: a ^ b,
        "tl.minimum(x, y)": min,
        "tl.maximum(x, y)": max,
        "-x": lambda a, b: -a,
        "tl.abs(x)": lambda a, b: abs(a),
    }
    expected = [wrapped(map(reference, x.tolist(), y.tolist())) for reference in references.values()]
    check(", ".join([*references, "x < y, x <= y, x == y"]), (*expected, x < y, x <= y, x == y), x=x, y=y)


@parametrize("type", [np.float16, bf16, np.float32, np.float64])
def test_floats_round_to_their_own_type(check, rng, type):
    info = ml_dtypes.finfo(type)
    edges = [0, 1, -1 - float(info.eps), float(info.eps) / 2, info.max, np.inf, NAN, rng.uniform(1, 9)]
    x, y = np.repeat(edges, len(edges)).astype(type), np.tile(edges, len(edges)).astype(type)
    with np.errstate(all="ignore"):
        # The sum or product of two narrower floats is near enough in float64 to round a second time.
        a, b = x.astype(np.float64), y.astype(np.float64)
        rounded = [exact.astype(type) for exact in (a + b, a - b, a * b, np.fmod(a, b))]
    code = "x + y, x - y, x * y, (x % y).to(x.dtype), x < y, x <= y, x == y, x != y"
    check(code, (*rounded, a < b, a <= b, a == b, a != b), x=x, y=y)
