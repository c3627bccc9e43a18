"""Random shapes, strides, dtypes and scalars, against torch and NumPy. UFUNC_SEEDS=N tries N times more."""

import os
import random

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl

torch = pytest.importorskip("torch")

SEEDS = int(os.environ.get("UFUNC_SEEDS", "1"))
CASES = {"cpu": 12, "interpreter": 50, "sm90": 4, "gfx942": 4}
INTEGERS = ["bool", "uint8", "int8", "int16", "int32", "int64"]
INEXACT = ["float16", "float32", "float64", "complex64", "complex128"]
NUMBERS = [True, 3, 0, 0.3, -2.5, 1.5 - 2j]


@terrazzo.ufunc
def add(a, b):
    return a + b


@add.register("bool")
def add(a, b):
    return a | b


@terrazzo.ufunc
def product_and_equal(a, b):
    return a * b, a == b


@terrazzo.ufunc(int_to_float=True)
def divide(a, b):
    return a / b


@terrazzo.ufunc
def choose(condition: tl.int1, a, b):
    if condition:
        return a
    return b


def expected_of(ufunc, library, operands):
    if ufunc is choose:
        return (library.where(operands[0] != 0, *operands[1:]),)
    a, b = operands
    return (a + b,) if ufunc is add else (a / b,) if ufunc is divide else (a * b, a == b)


@pytest.fixture(params=CASES)
def rngs(request, monkeypatch, simulate):
    monkeypatch.setenv("TERRAZZO_INTERPRET", str(int(request.param == "interpreter")))
    if request.param not in ("cpu", "interpreter"):
        simulate(request.param)
    return [random.Random(f"{request.node.name} {seed}") for seed in range(CASES[request.param] * SEEDS)]


def random_shape(rng):
    shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randrange(5))]
    if shape and rng.random() < 0.6:
        shape[rng.randrange(len(shape))] = rng.choice([0, 17, 67, 130, 1100 if len(shape) < 3 else 33])
    return shape


def random_array(rng, shape, dtypes, steps):
    """Some of `shape`'s axes, in any order in memory and with gaps."""
    shape = shape[rng.choice([0, 0, 0, rng.randrange(len(shape) + 1)]) :]
    shape = [1 if rng.random() < 0.2 else size for size in shape]
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else range(len(shape))
    strides = [rng.choice(steps) for _ in shape]
    generator, dtype = np.random.default_rng(rng.getrandbits(32)), np.dtype(rng.choice(dtypes))
    size = [shape[axis] * abs(strides[axis]) for axis in order]
    values = generator.integers(0, 8, size) * (0.37 if dtype.kind in "fc" else 1)
    if dtype.kind == "c":
        values = values + 1j * generator.integers(-2, 2, size)
    array = np.asarray(values).astype(dtype).transpose(np.argsort(order).astype(int))
    return array[(..., *(slice(None, None, step) for step in strides))]


def random_call(rng, make):
    ufunc, shape = rng.choice([add, product_and_equal, divide, choose]), random_shape(rng)
    operands = [make(shape), make(shape)]
    if rng.random() < 0.3:
        operands[rng.randrange(2)] = rng.choice(NUMBERS)
    return ufunc, [make(shape).real, *operands] if ufunc is choose else operands


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_close(actual, expected, epsilon, case):
    """Of a complex number that is not finite, the parts are a matter of method."""
    if expected.dtype.kind == "c":
        actual, expected = (np.where(np.isfinite(each), each, np.nan) for each in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=4 * epsilon, atol=4 * epsilon, err_msg=case)


def test_arrays_match_numpy(rngs):
    dtypes = [*INTEGERS, "uint16", "uint32", "uint64", *INEXACT]
    for rng in rngs:
        ufunc, operands = random_call(
            rng, lambda shape, r=rng: random_array(r, shape, dtypes, [1, 1, 1, 2, -1])
        )
        case = f"{ufunc} of {[(x.dtype, x.shape, x.strides) if hasattr(x, 'dtype') else x for x in operands]}"
        with np.errstate(all="ignore"):
            references = expected_of(ufunc, np, operands)
        for actual, expected in zip(as_tuple(ufunc(*operands)), references, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case
            epsilon = np.finfo(actual.dtype).eps if actual.dtype.kind in "fc" else 0
            assert_close(actual, expected, epsilon, case)
            if ufunc is not choose and actual.size:
                assert moving(actual.shape, actual.strides) == moving(expected.shape, expected.strides), case


def moving(shape, strides):
    return [stride for size, stride in zip(shape, strides, strict=True) if size > 1]


def test_tensors_match_torch(rngs):
    def make(rng, shape, half):
        tensor = torch.from_numpy(random_array(rng, shape, dtypes, [1, 1, 1, 2]))
        return tensor.to(half) if tensor.dtype is torch.float16 else tensor

    dtypes = INTEGERS + INEXACT
    for rng in rngs:
        half = rng.choice([torch.float16, torch.bfloat16])
        ufunc, operands = random_call(rng, lambda shape, r=rng, h=half: make(r, shape, h))
        case = (
            f"{ufunc} of {[(x.dtype, x.shape, x.stride()) if hasattr(x, 'dtype') else x for x in operands]}"
        )
        if torch.result_type(*operands[-2:]) is torch.complex32:
            with pytest.raises(TypeError, match="does not support complex32"):
                ufunc(*operands)
            continue
        references = expected_of(ufunc, torch, operands)
        for actual, expected in zip(as_tuple(ufunc(*operands)), references, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case
            inexact = actual.is_floating_point() or actual.is_complex()
            wide = [each.float() if each.dtype is torch.bfloat16 else each for each in (actual, expected)]
            assert_close(
                *(each.numpy() for each in wide), torch.finfo(actual.dtype).eps if inexact else 0, case
            )
            if ufunc is add and actual.numel() and len({getattr(x, "dtype", None) for x in operands}) == 1:
                assert moving(actual.shape, actual.stride()) == moving(expected.shape, expected.stride()), (
                    case
                )
