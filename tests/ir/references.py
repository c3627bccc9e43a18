"""Number formats from their definitions, in Python integers and fractions."""

import bisect
import functools
import math
import struct
from fractions import Fraction

import numpy as np
from terrazzo import ir
from terrazzo.ir import numerics

INTEGERS = [ir.DType.named(f"{sign}{bits}") for sign in "iu" for bits in (8, 16, 32, 64)]

#: Exponent bits, mantissa bits, bias, and the encoding of the largest finite value.
FORMATS = {
    "f16": (5, 10, 15, 0x7BFF),
    "bf16": (8, 7, 127, 0x7F7F),
    "f32": (8, 23, 127, 0x7F7FFFFF),
    "f64": (11, 52, 1023, 0x7FEFFFFFFFFFFFFF),
    "f8e5": (5, 2, 15, 0x7B),
    "f8e4nv": (4, 3, 7, 0x7E),
    "f8e4b8": (4, 3, 8, 0x7F),
    "f8e5b16": (5, 2, 16, 0x7F),
    "f8e4b15": (4, 3, 15, 0x7E),
}
FLOATS = [ir.DType.named(name) for name in FORMATS]
ARITHMETIC_FLOATS = FLOATS[:4]
_ONE_ZERO = ("f8e4b8", "f8e5b16")


def magnitude(code, dtype):
    """What an encoding without its sign would mean if no code were special."""
    _, mantissa_bits, bias, _ = FORMATS[dtype.name]
    exponent, mantissa = divmod(code, 1 << mantissa_bits)
    return math.ldexp(mantissa + (bool(exponent) << mantissa_bits), max(exponent, 1) - bias - mantissa_bits)


def decode(code, dtype):
    negative, code = divmod(code, 1 << dtype.bits - 1)
    top = FORMATS[dtype.name][3]
    if dtype.name in _ONE_ZERO and negative and code == 0:
        return math.nan
    if code <= top or dtype.name == "f8e4b15":
        return -magnitude(code, dtype) if negative else magnitude(code, dtype)
    if code == top + 1 and dtype.name != "f8e4nv":
        return -math.inf if negative else math.inf
    return math.nan


def rounded(number, dtype, rounding="rtne"):
    """An int, float or fraction as a value of `dtype`, found by searching the encodings."""
    top, narrow = FORMATS[dtype.name][3], dtype.bits == 8
    if number != number:
        return magnitude(top, dtype) if dtype.name == "f8e4b15" else math.nan
    sign = math.copysign(1, number) if number == 0 else 1 if number > 0 else -1
    if abs(number) == math.inf:
        return sign * magnitude(top, dtype) if narrow else number
    code = bisect.bisect_right(range(top + 1), abs(number), key=functools.partial(magnitude, dtype=dtype)) - 1
    below = Fraction(magnitude(code, dtype))
    gap = abs(Fraction(magnitude(code + 1 if code < top else code - 1, dtype)) - below)
    excess = (abs(Fraction(number)) - below) / gap
    if rounding == "rtne" and (excess > 0.5 or (excess == 0.5 and code % 2)):
        code += 1
    if code > top:
        return sign * (magnitude(top, dtype) if narrow else math.inf)
    return 0.0 if code == 0 and dtype.name in _ONE_ZERO else sign * magnitude(code, dtype)


def wrapped(number, dtype):
    return int.from_bytes(
        (number % 2**dtype.bits).to_bytes(dtype.bytes, "little"), "little", signed=dtype.is_signed
    )


def python_values(array, dtype):
    if not dtype.is_float:
        return np.ravel(array).tolist()
    return [decode(code, dtype) for code in np.ravel(array).view(f"u{dtype.bytes}").tolist()]


def from_codes(codes, dtype):
    return np.array([code % 2**dtype.bits for code in codes], f"u{dtype.bytes}").view(
        numerics.numpy_dtype(dtype)
    )


def float_codes(numbers, dtype):
    """The encodings of f64 or f32 values."""
    real, bits = ("d", "Q") if dtype.bits == 64 else ("f", "I")
    return [struct.unpack(bits, struct.pack(real, number))[0] for number in numbers]


def edge_values(dtype):
    if dtype.is_integer:
        half = 1 << dtype.bits - 1
        codes = [
            0,
            1,
            2,
            3,
            7,
            dtype.bits - 1,
            dtype.bits,
            dtype.bits + 1,
            half - 1,
            half,
            0x5A5A5A5A5A5A5A5A,
        ]
        return from_codes(codes + [-code for code in codes[1:]], dtype)
    _, mantissa_bits, bias, top = FORMATS[dtype.name]
    one = bias << mantissa_bits
    codes = [0, 1, 1 << mantissa_bits, one - 1, one, one + 1, one + (3 << mantissa_bits - 1), top, top + 1]
    return from_codes([*codes, *(code | 1 << dtype.bits - 1 for code in codes), -1], dtype)


def evaluate(kind, dtypes, *arrays, **attrs):
    """The meaning of one op on whole arrays. Each element alone must give the same, as a scalar."""
    dtypes = dtypes if isinstance(dtypes, list) else [dtypes] * len(arrays)
    op = ir.Op(
        kind, tuple(ir.Value(ir.Type(dtype, arrays[0].shape)) for dtype in dtypes), kind.complete(attrs)
    )
    dtype = op.result.dtype
    with np.errstate(all="ignore"):
        (result,) = kind.evaluate(op, arrays)
        step = max(len(result) // 50, 1)
        scalars = [
            kind.evaluate(op, lane)[0] for lane in zip(*(array[::step] for array in arrays), strict=True)
        ]
    assert {array.dtype for array in (result, *scalars)} == {numerics.numpy_dtype(dtype)}
    assert_equal(
        [python_values(scalar, dtype)[0] for scalar in scalars], python_values(result[::step], dtype)
    )
    return python_values(result, dtype)


def assert_equal(actual, expected, inputs=None):
    """Signed zeros differ, and all NaNs are equal."""
    rows = zip(inputs or range(len(actual)), actual, expected, strict=True)
    wrong = [(given, got, wanted) for given, got, wanted in rows if repr(got) != repr(wanted)]
    assert not wrong, f"(input, actual, expected): {wrong[:5]}"
