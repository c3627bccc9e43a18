"""Promotion and casts."""

import ml_dtypes
import numpy as np

from terrazzo.ir import DType, numerics
from terrazzo.testing.conformance.catalog import parametrize

bf16, e5m2, e4m3 = ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn


@parametrize(
    ("left", "right", "result"),
    [
        (bool, np.int8, np.int8),
        (np.int8, np.uint8, np.uint8),
        (np.uint8, np.int16, np.int16),
        (np.int64, np.uint32, np.int64),
        (np.int64, np.float16, np.float16),
        (np.int8, bf16, np.float32),
        (bf16, bf16, bf16),
        (bf16, np.float16, np.float16),
        (e5m2, e4m3, np.float16),
        (e4m3, e4m3, e4m3),
        (np.float32, np.float64, np.float64),
    ],
)
def test_two_tensors_promote(check, left, right, result):
    x, y = np.array([0, 1, 3, 6]).astype(left), np.array([2, 1, 4, 7]).astype(right)
    a, b = x.astype(np.float64), y.astype(np.float64)
    expected = [exact.astype(np.int64).astype(result) for exact in (a + b, a - b, a * b)]
    check("x + y, x - y, x * y, x < y", (*expected, a < b), x=x, y=y)


def test_python_numbers_take_the_type_of_a_tensor_of_their_kind(check):
    x, h = np.array([1, 100, 127], np.int8), np.array([1, 2, 3], np.float16)
    expected = (
        x + np.int8(1),
        x * np.float32(0.5),
        h * np.float16(0.1),
        h.astype(np.float32) / 4,
        1 + (x > 1).astype("i4"),
    )
    check("x + 1, x * 0.5, h * 0.1, h / 4, 1 + (x > 1)", expected, x=x, h=h)


def test_a_variable_has_the_first_type_that_holds_its_number(check):
    expected = (
        np.True_,
        np.int32(-5),
        np.uint32(2**31),
        np.int64(2**32),
        np.uint64(2**63),
        np.float32(0.5),
        1e-50,
    )
    check("True, -5, 2**31, 2**32, 2**63, tl.to_tensor(0.5), 1e-50", expected)


def test_where_broadcasts_and_promotes(check):
    c, x = np.array([[True], [False]]), np.float16([1, 2, 3])
    check("tl.where(c, x, 0), tl.where(c, 1, 0.5)", (np.where(c, x, 0), np.float32([[1], [0.5]])), c=c, x=x)


def test_casts(check):
    x = np.float32([1.0009766, -2.7, 0.0, 70000.0, 1.0014648])
    with np.errstate(over="ignore"):
        half = x.astype(np.float16)
    toward_zero = np.float16([1.0009766, -2.6992188, 0.0, 65504.0, 1.0009766])
    code = """
        rtz = x.to(tl.float16, fp_downcast_rounding="rtz")
        x.to(tl.float16), rtz, tl.cast(x, tl.int32), x.cast(tl.int1), x.to(tl.int32, bitcast=True)
    """
    check(code, (half, toward_zero, x.astype(np.int32), x != 0, x.view(np.int32)), x=x)


def test_pointers_convert_through_integers(check):
    x = np.int32([1, 2, 0x01020304])
    code = """
        last = (X.to(tl.int64) + 8).to(tl.pointer_type(tl.int8))
        tl.load(last), tl.load((X + 3 - tl.full((), 2, tl.uint8)).to(tl.pi32_t)), X.to(tl.int1), X + 1 > X
    """
    check(code, (np.int8(4), np.int32(2), np.True_, np.True_), x=x)


#: By their names in the IR.
TYPES = {"i1": "int1", "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
TYPES |= {f"{kind[0]}{bits}": f"{kind}{bits}" for bits in (8, 16, 32, 64) for kind in ("int", "uint")}
#: Ties, limits, and numbers that come out wrong if they are rounded twice.
INTEGERS = [0, 1, -1, 127, 128, 256, 257, -129, 2049, 65520, 2**24 + 1, 2**31, 2**30 + 2**22 + 1]
INTEGERS += [2**32 + 5, 2**62 + 2**38 + 1, 2**63]
FRACTIONS = [-0.0, 0.5, -2.5, 255.9, 1 + 2**-11, 1 + 2**-8 + 2**-30, 2**-24, 2**-25 + 2**-60, 65519.0]
FRACTIONS += [2.0**64, -(2.0**63), -3e9, 1e300, np.inf, -np.inf, np.nan]


@parametrize("name", TYPES)
def test_casts_between_all_types(check, supports, name):
    source = DType.named(name)
    targets = [dtype for dtype in map(DType.named, TYPES) if supports(numerics.numpy_dtype(dtype))]
    with np.errstate(all="ignore"):
        x = np.array([numerics.to_array(n, source) for n in INTEGERS + FRACTIONS * source.is_float])
        expected = tuple(numerics.convert(x, source, target) for target in targets)
    check("".join(f"x.to(tl.{TYPES[target.name]}), " for target in targets), expected, x=x)


@parametrize("type", [e5m2, e4m3])
def test_every_8_bit_float_converts_and_comes_back(check, type):
    x = np.arange(256, dtype=np.uint8).view(type)
    wide = x.astype(np.float32)
    finite = np.where(np.isfinite(wide), wide, 0)
    check("x.to(tl.float32), y.to(x.dtype)", (wide, finite.astype(type)), x=x, y=finite)


@parametrize("type", [np.float16, bf16, np.float32, np.float64])
def test_bitcasts_keep_every_bit(check, rng, type):
    size = np.dtype(type).itemsize
    bits = rng.integers(0, 2 ** (8 * size - 2), 16, f"u{size}") | np.array(1 << 8 * size - 1, f"u{size}")
    code = "x.to(n.dtype, bitcast=True), n.to(x.dtype, bitcast=True)"
    check(code, (bits, bits.view(type)), x=bits.view(type), n=bits)
