import math

import ml_dtypes
import numpy as np
import pytest
from terrazzo.errors import DeviceAssertionError

bf16, e5m2, e4m3 = ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn
NAN = float("nan")


@pytest.mark.parametrize(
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


@pytest.mark.parametrize("type", [np.int16, np.float32, bf16, e4m3])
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


def test_where_broadcasts_and_promotes(check):
    c, x = np.array([[True], [False]]), np.float16([1, 2, 3])
    check("tl.where(c, x, 0), tl.where(c, 1, 0.5)", (np.where(c, x, 0), np.float32([[1], [0.5]])), c=c, x=x)


def test_where_warns_of_a_condition_that_is_not_boolean(build):
    with pytest.warns(UserWarning, match="compare it with zero"):
        build("tl.where(n, 1, 2)", n="i32")


@pytest.mark.parametrize("type", [np.int32, np.uint32, np.uint64])
def test_umulhi_reads_its_operands_as_unsigned(check, rng, type):
    bits = np.iinfo(type).bits
    x, y = rng.integers(0, 2**bits, (2, 8), f"u{bits // 8}")
    high = np.array([int(a) * int(b) >> bits for a, b in zip(x, y, strict=True)], x.dtype)
    check("tl.umulhi(x, y)", high.view(type), x=x.view(type), y=y.view(type))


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


FUNCTIONS = {
    **{
        name: getattr(np, name)
        for name in ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "floor", "ceil")
    },
    "sqrt_rn": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.mark.parametrize(("type", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14), (np.float16, 2e-3)])
def test_functions_of_floats(check, rng, type, tolerance):
    x = rng.uniform(0.1, 5, 19).astype(type)
    expected = tuple(function(x.astype(np.float64)).astype(type) for function in FUNCTIONS.values())
    code = ", ".join(f"tl.{name}(x)" for name in FUNCTIONS if name != "sigmoid") + ", x.sigmoid().to(x.dtype)"
    check(code, expected, rtol=tolerance, atol=tolerance, x=x)


def test_precise_operations_round_once(check, rng):
    x, y = rng.uniform(1, 2, (2, 16)).astype(np.float32)
    residue = (x.astype(np.float64) * y - x * y).astype(np.float32)
    code = "tl.div_rn(x, y), tl.fdiv(x, y, ieee_rounding=True), tl.math.sqrt_rn(x), tl.fma(x, y, -p)"
    check(code, (x / y, x / y, np.sqrt(x), residue), x=x, y=y, p=x * y)
    check("tl.fdiv(x, y)", x / y, rtol=3e-7, x=x, y=y)


def test_libdevice_functions_that_are_ops(check, rng):
    x = rng.uniform(0.1, 1.5, 16).astype(np.float32)
    names = ("exp", "expm1", "log10", "log1p", "tan", "tanh", "rint", "trunc")
    code = ", ".join([*(f"tl.extra.libdevice.{name}(x)" for name in names), "tl.extra.libdevice.pow(x, x)"])
    check(code, (*(getattr(np, name)(x) for name in names), x**x), rtol=1e-6, x=x)


@pytest.mark.fails_an_assertion
@pytest.mark.parametrize(("name", "symbol"), [("add", "+"), ("sub", "-"), ("mul", "*")])
def test_debug_mode_reports_overflow_unless_it_is_meant(check, name, symbol):
    x, y = np.int32([2**31 - 1]), np.int32([-2 if name == "sub" else 2])
    wrapped = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[name](x, y)
    check(f"x {symbol} y", wrapped, x=x, y=y)
    check(f"tl.{name}(x, y, sanitize_overflow=False)", wrapped, options={"debug": True}, x=x, y=y)
    check(f"x {symbol} y", wrapped, options={"debug": True, "sanitize_overflow": False}, x=x, y=y)
    with pytest.raises(DeviceAssertionError, match=f"int32 overflow detected for operation {name}"):
        check(f"x {symbol} y", wrapped, options={"debug": True}, x=x, y=y)


def test_swizzle2d_walks_down_groups_of_rows(check):
    order = [(i, j) for top in range(0, 5, 2) for j in range(3) for i in range(top, min(top + 2, 5))]
    rows, columns = np.int32(order).T.reshape(2, 5, 3)
    check("tl.swizzle2d(tl.arange(0, 5)[:, None], tl.arange(0, 3)[None, :], 5, 3, 2)", (rows, columns))
