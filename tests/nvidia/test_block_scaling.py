"""`dot_scaled` on the chips that scale blocks themselves, simulated against ml_dtypes and assembled."""

from unittest import mock

import microscaled
import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import simulator
from terrazzo.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.parametrize("chip", ["sm100", "sm120"])


@pytest.fixture
def scaled_matmul(example, simulate, chip):
    """Fails unless the launch uses the chip's block scaling."""
    simulate(chip)
    products = example("../benchmarks/gpu/products")
    kernel = products.scaled_matmul_kernel

    def scaled_matmul(*arguments, **options):
        launched = []
        with mock.patch.object(kernel, "run", lambda *x, run=kernel.run, **y: launched.append(run(*x, **y))):
            out = products.scaled_matmul(*arguments, **options)
        assert "block_scale" in launched[0].asm["ptx"]
        return out

    return scaled_matmul


@pytest.mark.parametrize("kind", microscaled.KINDS, ids=str)
def test_each_format(scaled_matmul, kind):
    microscaled.check_product(scaled_matmul, (150, 70, 384), kind, (128, 64, 128), num_stages=3)


@pytest.mark.parametrize(
    ("kind", "tile", "warps", "stages"),
    [
        (0, (128, 16, 32), 4, 1),
        (0, (256, 32, 64), 8, 2),
        (1, (128, 256, 256), 8, 2),
        (2, (128, 128, 64), 16, 4),
    ],
)
def test_each_shape(scaled_matmul, kind, tile, warps, stages):
    shape = tile[0] - 3, tile[1], 3 * tile[2]
    microscaled.check_product(
        scaled_matmul, shape, microscaled.KINDS[kind], tile, num_warps=warps, num_stages=stages
    )


def test_factors_that_come_as_bytes_cost_no_more_than_floats(scaled_matmul):
    (codes, scales, _), requests = microscaled.matrix(128, 256, "e4m3", 32), []
    for x in (codes, codes.view(ml_dtypes.float8_e4m3fn)):
        with simulator.count() as counts:
            scaled_matmul(x, scales, x, scales, np.zeros((128, 128), "f4"), ["e4m3"] * 2, (128, 128, 64))
        requests.append(counts.shared_requests)
    assert requests[0] == requests[1]


def test_the_spelling_of_older_assemblers(scaled_matmul):
    microscaled.check_product(
        scaled_matmul, (128, 32, 64), microscaled.KINDS[1], (128, 32, 64), ptx_version=87
    )


def test_the_scales_of_nvfp4_have_no_sign_on_any_target(scaled_matmul, example, monkeypatch):
    codes, scales, numbers = microscaled.matrix(128, 64, "e2m1", 16)

    def check(multiply):
        out = np.zeros((128, 128), np.float32)
        multiply(codes, -scales, codes, scales, out, ("e2m1", "e2m1"), (128, 128, 64))
        np.testing.assert_array_equal(out, numbers @ numbers.T)

    check(scaled_matmul)
    monkeypatch.delenv("TERRAZZO_SIMULATE")
    monkeypatch.delenv("TERRAZZO_OVERRIDE_ARCH")
    for interpret in "01":
        monkeypatch.setenv("TERRAZZO_INTERPRET", interpret)
        check(example("../benchmarks/gpu/products").scaled_matmul)


@terrazzo.jit
def through_descriptors(a, a_scale, b, b_scale, out, steps, SPECIALIZE: tl.constexpr):
    """The scales come in the blocks of 32 x 4 x 4 that NVIDIA's libraries use."""
    total = tl.zeros((128, 128), tl.float32)
    for step in tl.range(steps, warp_specialize=SPECIALIZE):
        left = a_scale.load([step, 0, 0]).reshape(32, 4, 4).permute(1, 0, 2).reshape(128, 4)
        right = b_scale.load([step, 0, 0]).reshape(32, 4, 4).permute(1, 0, 2).reshape(128, 4)
        rows, columns = a.load([0, step * 128]), b.load([0, step * 128])
        total = tl.dot_scaled(rows, left, "e4m3", columns.T, right, "e5m2", total)
    tl.store(out + tl.arange(0, 128 * 128).reshape(128, 128), total)


@pytest.mark.parametrize("specialize", [False, True])
def test_factors_and_scales_by_tma(simulate, chip, specialize):
    simulate(chip)
    descriptors, numbers, out = [], [], np.zeros((128, 128), np.float32)
    for format in ("e4m3", "e5m2"):
        codes, scales, values = microscaled.matrix(128, 512, format, 32)
        blocks = scales.reshape(4, 32, 4, 4).transpose(2, 1, 0, 3).reshape(4, 2, 256)
        descriptors += map(TensorDescriptor.from_tensor, (codes, blocks), ([128, 128], [1, 2, 256]))
        numbers.append(values)
    ptx = through_descriptors[(1,)](*descriptors, out, 4, specialize, num_stages=2).asm["ptx"]
    assert "block_scale" in ptx and "cp.async.bulk.tensor.3d" in ptx
    np.testing.assert_array_equal(out, numbers[0] @ numbers[1].T)


@terrazzo.jit
def one_scaled(a, scale, b, out, ALONG_K: tl.constexpr):
    """`a` is 128 x 64 of e2m1, and `b` has no scales."""
    i = tl.arange(0, 4096)
    rows = tl.load(a + i).reshape(128, 32) if ALONG_K else tl.load(a + i).reshape(64, 64)
    scales, columns = tl.load(scale + tl.arange(0, 256)).reshape(128, 2), tl.load(b + i).reshape(64, 64)
    total = tl.dot_scaled(rows, scales, "e2m1", columns, None, "e4m3", lhs_k_pack=ALONG_K)
    tl.store(out + tl.arange(0, 8192), total.reshape(8192))


@pytest.mark.parametrize("along_k", [True, False])
def test_a_missing_scale_and_pairs_along_rows(simulate, chip, along_k):
    simulate(chip)
    codes, scales, left = microscaled.matrix(128, 64, "e2m1", 32)
    singles = np.stack([codes & 15, codes >> 4], -1).reshape(128, 64)
    right, out = np.random.default_rng(0).integers(-2, 3, (64, 64)), np.zeros((128, 64), np.float32)
    packed = codes if along_k else singles[::2] | singles[1::2] << 4
    kernel = one_scaled[(1,)](packed, scales, right.astype(ml_dtypes.float8_e4m3fn), out, along_k)
    assert "block_scale" in kernel.asm["ptx"]
    np.testing.assert_array_equal(out, left @ right)
