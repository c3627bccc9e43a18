"""The functions of libdevice that are exact, and how it treats its arguments."""

import importlib
import inspect
import math
import operator
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import CompilationError
from terrazzo.language import extra
from terrazzo.language.extra import libdevice

floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])
modes = pytest.mark.parametrize("rounding", ["rn", "rz", "rd", "ru"])


def round_away(x):
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def saturated(whole, dtype):
    info = np.iinfo(dtype)
    numbers = [0 if math.isnan(x) else int(min(max(x, info.min), info.max)) for x in whole.tolist()]
    return np.array(numbers, dtype).view(f"i{info.bits // 8}")


def remainder(x, y):
    defined = np.isfinite(x) & (y != 0)
    return np.array(
        [math.remainder(*each) for each in zip(np.where(defined, x, np.nan), y, strict=True)], x.dtype
    )


def logb(x):
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(np.abs(x))).astype(x.dtype)


EXACT = {
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "nearbyint": np.rint,
    "round": round_away,
    "llrint": lambda x: saturated(np.rint(x), np.int64),
    "llround": lambda x: saturated(round_away(x), np.int64),
    "isnan": np.isnan,
    "isinf": np.isinf,
    "finitef": np.isfinite,
    "isfinited": np.isfinite,
    "signbit": lambda x: np.signbit(x).astype(np.int32),
    "copysign": np.copysign,
    "nextafter": lambda x, y: np.where(x == y, y, np.nextafter(x, y)),
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "fmod": np.fmod,
    "remainder": remainder,
    "logb": logb,
    "ilogb": lambda x: saturated(np.where(np.isnan(x), -np.inf, logb(x)), np.int32),
    "saturatef": lambda x: np.where(x > 0, np.minimum(x, 1), 0),
}


def arity(function):
    return len(inspect.signature(function).parameters)


@floats
@pytest.mark.parametrize("name", EXACT)
def test_exact_function(call, operands, assert_identical, name, dtype):
    function = getattr(libdevice, name)
    halves = np.arange(-20, 20, dtype=dtype) / 2
    args = [
        np.append(arg, halves if k == 0 else halves * 0 + 1)
        for k, arg in enumerate(operands(dtype, arity(function), 50))
    ]
    with np.errstate(all="ignore"):
        assert_identical(call(function, *args), EXACT[name](*args))


@floats
def test_ldexp(call, operands, assert_identical, dtype):
    (x,) = operands(dtype, 1, 300)
    reach = 2 * np.finfo(dtype).maxexp + 60
    n = np.random.default_rng(0).integers(-reach, reach, len(x), np.int32)
    n[3:5] = 2**31 - 1, -(2**31)
    with np.errstate(all="ignore"):
        assert_identical(call(libdevice.ldexp, x, n), np.ldexp(x, n))


def rounded(exact, dtype, rounding):
    """A fraction that is not zero as a float, by the definition of each mode."""
    info, size = np.finfo(dtype), abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    outward = rounding == ("ru" if exact > 0 else "rd")
    size = (round if rounding == "rn" else math.ceil if outward else math.floor)(size / unit) * unit
    if size > Fraction(float(info.max)):
        size = math.inf if outward or rounding == "rn" else info.max
    return float(size) if exact > 0 else -float(size)


def near_root(x):
    """A number that no float separates from the square root."""
    scaled = int(x * 4**1200)
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2**1201)


ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda x: 1 / x,
    "sqrt": lambda x: near_root(x) if isinstance(x, Fraction) else np.sqrt(x),
    "fma": lambda x, y, z: x * y + z,
}


@floats
@modes
@pytest.mark.parametrize("name", ARITHMETIC)
def test_directed_arithmetic(call, fma_operands, assert_identical, name, rounding, dtype):
    function, formula = getattr(libdevice, f"{name}_{rounding}"), ARITHMETIC[name]
    args = fma_operands(dtype, 60)[: arity(function)]
    with np.errstate(all="ignore"):
        # Right where an operand is special, since then only the signs of the others count.
        tame = [np.where(np.isfinite(arg) & (arg != 0), np.sign(arg), arg) for arg in args]
        expected = formula(*tame)
        cancelled = -formula(-tame[0], *tame[1:-1], -tame[-1]) if name in ("add", "sub", "fma") else expected
    for k in np.flatnonzero(np.isfinite([expected, *args]).all(axis=0)):
        if exact := formula(*(Fraction(float(arg[k])) for arg in args)):
            expected[k] = rounded(exact, dtype, rounding)
        elif rounding == "rd":
            expected[k] = cancelled[k]
    assert_identical(call(function, *args), expected)


C_TYPES = {
    "float": np.float32,
    "double": np.float64,
    "int": np.int32,
    "uint": np.uint32,
    "ll": np.int64,
    "ull": np.uint64,
}


def integers(dtype, count=200, seed=0):
    rng, info = np.random.default_rng(seed), np.iinfo(dtype)
    spread = rng.integers(info.min, info.max, count, dtype) >> rng.integers(0, info.bits, count, dtype)
    return rng.permutation(np.append(spread, np.array([0, 1, info.min, info.max, info.max - 1], dtype)))


@pytest.mark.parametrize(
    "name", [name for name in libdevice.__all__ if name.partition("2")[0] in C_TYPES and "_" in name]
)
def test_directed_conversion(call, operands, assert_identical, name):
    pair, rounding = name.split("_")
    source, target = (C_TYPES[each] for each in pair.split("2"))
    if np.issubdtype(source, np.integer):
        x = integers(source)
    else:
        (x,) = operands(source, 1, 50, scales=(3, 1e10, 1e19, 1e-42))
    with np.errstate(all="ignore"):
        if np.issubdtype(target, np.integer):
            whole = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}[rounding](x)
            expected = saturated(whole, target)
        else:
            ordinary = np.isfinite(x) & (x != 0)
            expected = x.astype(target)
            expected[ordinary] = [rounded(Fraction(each), target, rounding) for each in x[ordinary].tolist()]
    assert_identical(call(getattr(libdevice, name), x), expected)


def binary(n, bits):
    return format(n % 2**bits, f"0{bits}b")


def low_24(n, signed):
    return n % 2**24 - (2**24 if signed and n & 2**23 else 0)


INTEGER = {
    "clz": lambda info, x: (binary(x, info.bits) + "1").index("1"),
    "popc": lambda info, x: binary(x, info.bits).count("1"),
    "ffs": lambda info, x: binary(x, info.bits)[::-1].find("1") + 1,
    "brev": lambda info, x: int(binary(x, info.bits)[::-1], 2),
    "abs": lambda info, x: abs(x),
    "mulhi": lambda info, x, y: x * y >> info.bits,
    "mul24": lambda info, x, y: low_24(x, info.min) * low_24(y, info.min),
    "hadd": lambda info, x, y: x + y >> 1,
    "rhadd": lambda info, x, y: x + y + 1 >> 1,
    "sad": lambda info, x, y, z: abs(x - y) + z,
    "byte_perm": lambda info, x, y, s: int.from_bytes(
        bytes((y << 32 | x % 2**32) >> 8 * (s >> 4 * k & 7) & 255 for k in range(4)), "little"
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name in INTEGER
        for dtype in (np.int32, np.uint32, np.int64, np.uint64)
        if np.iinfo(dtype).bits == 32 or name not in ("mul24", "sad", "byte_perm")
    ],
)
def test_integer_function(call, name, dtype):
    function = getattr(libdevice, name)
    args = [integers(dtype, seed=seed) for seed in range(arity(function))]
    actual = call(function, *args)
    assert actual.dtype == (np.int32 if name in ("clz", "popc", "ffs", "byte_perm") else dtype)
    expected = [
        INTEGER[name](np.iinfo(dtype), *row) for row in zip(*(arg.tolist() for arg in args), strict=True)
    ]
    modulus = 2 ** np.iinfo(actual.dtype).bits
    assert [n % modulus for n in actual.tolist()] == [n % modulus for n in expected]


def test_bits_of_floats(call, assert_identical):
    x = np.array([1.5, -0.0, -3e-310, math.pi, np.inf])
    single, (low, high) = x.astype(np.float32), x.view(np.int32).reshape(-1, 2).T
    assert_identical(call(libdevice.double2hiint, x), high)
    assert_identical(call(libdevice.double2loint, x), low)
    assert_identical(call(libdevice.hiloint2double, high, low), x)
    assert_identical(call(libdevice.double_as_longlong, x), x.view(np.int64))
    assert_identical(call(libdevice.longlong_as_double, x.view(np.int64)), x)
    assert_identical(call(libdevice.float_as_int, single), single.view(np.int32))
    assert_identical(call(libdevice.float_as_uint, single), single.view(np.int32))
    assert_identical(call(libdevice.int_as_float, single.view(np.int32)), single)
    assert_identical(call(libdevice.uint_as_float, single.view(np.uint32)), single)
    np.testing.assert_allclose(call(libdevice.rcp64h, x[[0, 3]]), 1 / x[[0, 3]], rtol=2e-6)


@pytest.mark.parametrize(
    "name", [name for name in libdevice.__all__ if name.startswith("fast_")] + ["rsqrt_rn"]
)
def test_fast_variants_are_accurate(call, name):
    plain = name.removeprefix("fast_").removesuffix("f")
    special = {"exp10": lambda x: 10**x, "pow": np.power, "rsqrt_rn": lambda x: x**-0.5}
    function = getattr(libdevice, name)
    args = np.random.default_rng(0).uniform(0.1, 5, (arity(function), 64)).astype(np.float32)
    expected = (special.get(plain) or getattr(np, plain))(*args.astype(np.float64))
    np.testing.assert_allclose(call(function, *args), expected, rtol=4e-7)


@terrazzo.jit
def product_then_sum(x, y, z):
    return libdevice.mul_rn(x, y) + z


@terrazzo.jit
def sum_of_product(x, y, z):
    return libdevice.add_rn(x * y, z)


@pytest.mark.parametrize("function", [product_then_sum, sum_of_product])
def test_rounded_operations_are_never_fused(call, function):
    x, y = np.random.default_rng(0).random((2, 64), np.float32)
    assert not call(function, x, y, -(x * y)).any()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_computed_in_f32(call, assert_identical, dtype):
    x = np.linspace(-1, 1, 64).astype(dtype)
    assert_identical(call(libdevice.asin, x), np.arcsin(x.astype(np.float64)).astype(dtype))
    assert_identical(call(libdevice.signbit, x), (x < 0).astype(np.int32))


@terrazzo.jit
def with_numbers(x):
    return libdevice.pow(x, 0.1) + libdevice.pow(0.1, x) + libdevice.pow(x, 2) + libdevice.pow(-x, 3)


def test_python_numbers_take_the_type_of_the_tile(call):
    x = np.linspace(0.1, 0.9, 64)
    np.testing.assert_allclose(call(with_numbers, x), x**0.1 + 0.1**x + x**2 - x**3, rtol=1e-15)


def test_integer_exponent_keeps_its_parity(call):
    x, n = np.array([-1, -1, 2, 0], np.float32), np.array([2**24 + 1, 2**24, -3, 0], np.int32)
    assert call(libdevice.pow, x, n).tolist() == [-1, 1, 0.125, 1]


@terrazzo.jit
def log_add_exp(a, b):
    return tl.maximum(a, b) + libdevice.log1p(libdevice.exp(-tl.abs(a - b)))


def test_scalars_combiners_and_broadcasting(mode):
    @terrazzo.jit
    def kernel(x_ptr, out_ptr):
        index = tl.arange(0, 8)
        x = tl.load(x_ptr + index)
        angles = libdevice.atan2(x[:, None], x[None, :]) + libdevice.erfc(tl.load(x_ptr))
        tl.store(out_ptr + index, tl.reduce(angles + libdevice.sin(tl.load(x_ptr + 1) * 1e9), 1, log_add_exp))

    x, out = np.linspace(-2, 5, 8, dtype=np.float32), np.zeros(8, np.float32)
    kernel[(1,)](x, out)
    angles = np.arctan2(x[:, None], x) + math.erfc(x[0]) + math.sin(x[1] * 1e9)
    np.testing.assert_allclose(out, np.logaddexp.reduce(angles, 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "dtypes", "message"),
    [
        ("tanh", ["i4"], "tanh takes a float as argument 1, not int32"),
        ("float2int_rn", ["f8"], "takes a float32 as argument 1, not fp64"),
        ("ldexp", ["f4", "f4"], "takes a 32-bit integer as argument 2"),
        ("nextafter", ["f2", "f2"], "takes a float32 or float64"),
        ("atan2", ["f4"], "arg1"),
    ],
)
def test_wrong_arguments_are_named(call, name, dtypes, message):
    with pytest.raises(CompilationError, match=message):
        call(getattr(libdevice, name), *(np.ones(4, dtype) for dtype in dtypes))


def test_unknown_names_are_absent():
    assert not hasattr(libdevice, "no_such_function")
    assert not hasattr(extra, "no_such_plugin")
    with pytest.raises(ImportError):
        importlib.import_module("terrazzo.language.extra.no_such_plugin")


def test_plugins_add_modules(monkeypatch):
    monkeypatch.setattr(extra, "_sources", [])
    extra.add_source(lambda: {"acme": "email"}, fallback=True)
    extra.add_source(lambda: {"acme": "json"})
    try:
        assert tl.extra.acme is importlib.import_module("json")
        assert importlib.import_module("terrazzo.language.extra.acme.decoder") is sys.modules["json.decoder"]
    finally:
        vars(extra).pop("acme", None)
        for name in ("acme", "acme.decoder"):
            sys.modules.pop(f"{extra.__name__}.{name}", None)
