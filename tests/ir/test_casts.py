import functools
import math

import numpy as np
import pytest
from terrazzo.ir import numerics, ops, types

from .references import (
    FLOATS,
    FORMATS,
    INTEGERS,
    assert_equal,
    edge_values,
    evaluate,
    float_codes,
    from_codes,
    magnitude,
    python_values,
    rounded,
    wrapped,
)

ALL = [types.i1, *INTEGERS, *FLOATS]


@functools.cache
def thresholds(target):
    """The numbers at which a conversion to `target` changes its mind."""
    if not target.is_float:
        return [0.5, 1.0, 2.0**target.bits, 2.0 ** (target.bits - 1), 2.0**target.bits - 1]
    if target is types.f64:
        return [2**k + (odd << k - 53) for k in (53, 62, 63) for odd in (1, 3)]
    _, mantissa_bits, bias, top = FORMATS[target.name]
    powers = [bias + k << mantissa_bits for k in (0, 3, 12, 30, 55, 62, 63)]
    codes = [code + k for code in (0, (1 << mantissa_bits) - 1, top - 1, *powers) for k in (0, 1)]
    pairs = [(magnitude(code, target), magnitude(code + 1, target)) for code in codes if code <= top]
    return [number for low, high in pairs for number in (low, (low + high) / 2)]


def samples(source, target):
    """Every value of a small type. Else edges, random bits, and the neighbours of each threshold."""
    if source is types.i1:
        return np.array([False, True])
    if source.bits == 8:
        return from_codes(range(256), source)
    if source.is_integer:
        near = [
            sign * (int(number) + k) for number in thresholds(target) for k in (-1, 0, 1) for sign in (1, -1)
        ]
    else:
        nearest = np.array(
            [rounded(number, source) for number in thresholds(target)], numerics.numpy_dtype(source)
        )
        codes = nearest.view(f"u{source.bytes}").tolist()
        near = [code + k + (sign << source.bits - 1) for code in codes for k in (-1, 0, 1) for sign in (0, 1)]
    noise = np.random.default_rng(0).integers(0, 2**64, 40, np.uint64).tolist()
    return np.concatenate([edge_values(source), from_codes(near + noise, source)])


def reference(number, target, rounding):
    if target is types.i1:
        return number != 0
    if target.is_float:
        return rounded(number, target, rounding)
    if not isinstance(number, float):
        return wrapped(number, target)
    low, high = (np.iinfo(numerics.numpy_dtype(target)).min, np.iinfo(numerics.numpy_dtype(target)).max)
    return 0 if math.isnan(number) else int(min(max(number, low), high))


@pytest.mark.parametrize("source", ALL, ids=str)
def test_every_cast(source):
    for target in set(ALL) - {source}:
        array = samples(source, target)
        numbers = python_values(array, source)
        for rounding in ("rtne", "rtz") if source.is_float and target.is_float else ("rtne",):
            actual = evaluate(ops.cast, source, array, dtype=target, rounding=rounding)
            labels = [(number, target, rounding) for number in numbers]
            assert_equal(actual, [reference(number, target, rounding) for number in numbers], labels)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (types.f16, "float16"),
        (types.bf16, "bfloat16"),
        (types.f8e5, "float8_e5m2"),
        (types.f8e4nv, "float8_e4m3fn"),
        (types.f8e4b8, "float8_e4m3fnuz"),
        (types.f8e5b16, "float8_e5m2fnuz"),
    ],
    ids=str,
)
def test_narrowing_in_range_agrees_with_torch(target, name):
    torch = pytest.importorskip("torch")
    codes = np.add.outer(np.arange(0, 2**32, 2**15), [-1, 0, 1]).astype(np.uint32).ravel()
    floats = codes.view(np.float32)[np.abs(codes.view(np.float32)) <= target.format.largest]
    expected = torch.from_numpy(floats).to(getattr(torch, name)).view(torch.uint8).numpy()
    np.testing.assert_array_equal(numerics.convert(floats, types.f32, target).view(np.uint8), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_constants_round_once(dtype):
    numbers = [math.nextafter(float(x), side) for x in thresholds(dtype) for side in (-math.inf, math.inf)]
    actual = [numerics.to_number(numerics.to_array(number, dtype), dtype) for number in numbers]
    assert_equal(actual, [rounded(number, dtype) for number in numbers], numbers)


def test_bitcast_keeps_the_bits():
    floats = [1.0, -0.0, math.inf, 1e-45]
    assert evaluate(ops.bitcast, types.f32, np.float32(floats), dtype=types.u32) == float_codes(
        floats, types.f32
    )
