"""Matrix products: each instruction, and each way that an operand reaches the micro-kernel."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import knobs


@terrazzo.jit
def product(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    i, j, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    tl.store(c + i * N + j, tl.dot(tl.load(a + i * K + k[None, :]), tl.load(b + k[:, None] * N + j)))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(13, 37, 22), (16, 16, 33), (7, 5, 2048), (20, 70, 12)])
def test_products_of_narrow_numbers(level, dtype, shape):
    (m, n, k), rng, is_float = shape, np.random.default_rng(0), dtype is ml_dtypes.bfloat16
    a, b = (
        rng.integers(*(-50, 50) if is_float else (0, 256), size).astype(dtype) for size in [(m, k), (k, n)]
    )
    product[(1,)](a, b, c := np.zeros((m, n), np.float32 if is_float else np.int32), *shape)
    np.testing.assert_array_equal(c, a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize(
    ("arch", "dtype", "instruction"),
    [
        ("x86-64-v4", np.int8, "vpmaddwd"),
        ("x86-64-v4-vnni", np.int8, "vpdpbusd"),
        ("x86-64-v4-bf16", ml_dtypes.bfloat16, "vdpbf16ps"),
        ("neoverse-v2", np.int8, "sdot"),
    ],
)
def test_a_chip_uses_its_own_instruction(arch, dtype, instruction):
    a, c = np.zeros(1, dtype), np.zeros(1, np.float32)
    with knobs.runtime.scope():
        knobs.runtime.override_arch = arch
        assert product.warmup(a, a, c, 24, 64, 32, grid=(1,)).asm["asm"].count(f"\t{instruction}\t") >= 24


def test_a_left_operand_that_is_also_the_starting_value(level):
    @terrazzo.jit
    def kernel(x, w, out):
        at = tl.arange(0, 24)[:, None] * 24 + tl.arange(0, 24)[None, :]
        left = tl.load(x + at)
        tl.store(out + at, tl.dot(left, tl.load(w + at), left * 2))
        left = tl.load(x + at)
        tl.store(x + at, 0.0)
        tl.store(out + 576 + at, tl.dot(left, tl.load(w + at)))

    x, w = np.random.default_rng(0).integers(0, 5, (2, 24, 24)).astype(np.float32)
    expected = [x @ w + x * 2, x @ w]
    kernel[(1,)](x, w, out := np.zeros((2, 24, 24), np.float32))
    np.testing.assert_array_equal(out, expected)


def test_a_right_operand_from_outside_the_loop(level):
    @terrazzo.jit
    def kernel(x, w, steps):
        at = tl.arange(0, 24)[:, None] * 24 + tl.arange(0, 24)[None, :]
        tile, weights = tl.load(x + at), tl.load(w + at)
        for _ in range(steps):
            tile = (tl.dot(tile, weights) + tl.dot(tile, tl.trans(weights))) % 11
        tl.store(x + at, tile)

    x, w = np.random.default_rng(0).integers(0, 5, (2, 24, 24)).astype(np.float32)
    expected = x.copy()
    for _ in range(3):
        expected = expected @ (w + w.T) % 11
    kernel[(1,)](x, w, 3)
    np.testing.assert_array_equal(x, expected)


@terrazzo.jit
def product_onto(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    i, j, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    left, right = tl.load(a + i * K + k[None, :]), tl.load(b + k[:, None] * N + j)
    tl.store(c + i * N + j, tl.dot(left, right, tl.load(c + i * N + j), out_dtype=c.dtype.element_ty))


@pytest.mark.parametrize("shape", [(7, 83, 38), (16, 16, 16)])
def test_bf16_products_keep_denormals(level, shape):
    """Each case has one product that is not zero, or two that nearly cancel, wherever they may lie."""
    (m, n, k), rng = shape, np.random.default_rng(0)
    cases = [
        (2.0**-130, 2.0**20),
        (-(2.0**20), 2.0**-133),
        (2.0**-70, 2.0**-70),
        (2.0**-60, 2.0**-62),
        (0, 0),
    ]
    places = [(m - 1, n - 1, k - 1), (0, 0, 0), *rng.integers(0, shape, (4, 3))]
    for (x, y), (i, j, at) in itertools.product(cases, places):
        a, b, c = np.zeros((m, k)), np.zeros((k, n)), np.full((m, n), 2.0**-140)
        a[i, at], b[at, j] = x, y
        if x == 2.0**-60:
            a[i, at - 1], b[at - 1, j] = -x * (1 + 2**-7), y
        got = c.astype(np.float32)
        product_onto[(1,)](a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16), got, *shape)
        np.testing.assert_array_equal(got, (c + a @ b).astype(np.float32))
