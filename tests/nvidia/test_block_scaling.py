"""`dot_scaled` on the chips that scale blocks themselves, simulated against ml_dtypes and assembled."""

from unittest import mock

import microscaled
import numpy as np
import pytest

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
