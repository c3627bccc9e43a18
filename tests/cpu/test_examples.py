"""The examples against float64 references, at awkward sizes, in each type and at each level."""

import ml_dtypes
import numpy as np
import pytest

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])


def normal(dtype, *shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def assert_rounded(actual, expected, absolute):
    """Within one rounding to the result's type, beyond the `absolute` error of computing in fp32."""
    relative = float(ml_dtypes.finfo(actual.dtype).eps)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=relative, atol=absolute)


@each_dtype
def test_vector_add(example, level, dtype):
    add = example("vector_add").add
    for size in (1, 31, 1024, 5003):
        x, y, out = normal(dtype, size), normal(dtype, size, seed=1), np.full(size + 40, 7, dtype)
        add(x, y, out)
        np.testing.assert_array_equal(out[:size], np.add(*wide(x, y)).astype(dtype))
        assert (out[size:] == 7).all()


@each_dtype
def test_softmax(example, level, dtype):
    module = example("softmax")
    for shape in ((3, 1), (5, 7), (37, 781), (2, 1023), (4, 513)):
        x = normal(dtype, *shape)
        assert_rounded(module.softmax(x, np.empty_like(x)), module.numpy_softmax(*wide(x)), 2e-7)


@each_dtype
def test_layer_norm(example, level, dtype):
    module = example("layer_norm")
    for rows, width in ((3, 5), (37, 781), (2, 1023)):
        inputs = normal(dtype, rows, width), normal(dtype, width, seed=1), normal(dtype, width, seed=2)
        actual = module.layer_norm(*inputs, np.empty_like(inputs[0]))
        assert_rounded(actual, module.numpy_layer_norm(*wide(*inputs)), 3e-6)


@each_dtype
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul(example, level, dtype, transposed):
    matmul = example("matmul").matmul
    for m, n, k in ((131, 77, 95), (3, 200, 33)):
        a, b = normal(dtype, m, k), normal(dtype, k, n, seed=1)
        if transposed:
            a, b = np.asfortranarray(a), np.asfortranarray(b)
        assert_rounded(matmul(a, b, np.empty((m, n), dtype), (64, 64, 32)), np.matmul(*wide(a, b)), 2e-5)


@each_dtype
@pytest.mark.parametrize("causal", [False, True])
def test_attention(example, level, dtype, causal):
    module = example("attention")
    q, k, v = normal(dtype, 3, 2, 149, 40)
    actual = module.attention(q, k, v, np.empty_like(q), causal, tile=(32, 48))
    # The kernel rounds its weights to the inputs' type before the second product.
    absolute = 2e-6 + float(ml_dtypes.finfo(dtype).eps)
    assert_rounded(actual, module.numpy_attention(*wide(q, k, v), causal), absolute)
