"""Products in Blackwell's tensor memory, simulated against NumPy and assembled."""

import os

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import OutOfResources

from .hopper_kernels import Generated
from .test_wgmma import BF16, E4M3, E5M2, multiply, whole_numbers


@pytest.fixture(autouse=True)
def blackwell(simulate):
    simulate("sm100")


@pytest.fixture
def products(example):
    return example("../benchmarks/gpu/products")


@pytest.mark.parametrize(("stages", "warps"), [(1, 4), (2, 8), (3, 4), (5, 8)])
def test_loops_of_any_length(stages, warps):
    for k in (0, 16, 208):
        ptx = multiply((128, 64, 32), k, num_stages=stages, num_warps=warps)
    assert "tcgen05.mma" in ptx and "mma.sync" not in ptx
    # The sums are stored before the loop and loaded after it, and nowhere else.
    assert ptx.count("tcgen05.st") == ptx.count("tcgen05.ld") == 8 // warps


@pytest.mark.parametrize(
    ("tile", "warps", "orders", "dtype", "sums"),
    [
        ((64, 8, 16), 4, "CF", np.float16, np.float32),
        ((64, 64, 64), 16, "FC", BF16, np.float32),
        ((256, 32, 16), 4, "FF", np.float16, np.float16),
        ((256, 64, 16), 16, "CC", np.float32, np.float32),
        ((64, 512, 16), 8, "CC", np.float16, np.float32),
        ((128, 128, 32), 4, "FC", E4M3, np.float32),
        ((128, 16, 64), 8, "CC", E5M2, np.float32),
        ((128, 32, 32), 4, "CC", np.int8, np.int32),
        ((64, 32, 64), 4, "FF", np.uint8, np.int32),
        ((96, 48, 24), 4, "CC", np.float16, np.float32),
    ],
)
def test_every_shape_type_and_order(tile, warps, orders, dtype, sums):
    assert "tcgen05.mma" in multiply(tile, 2 * tile[2], dtype, orders, sums, num_warps=warps, num_stages=2)


@pytest.mark.parametrize(
    ("chip", "tile", "dtype", "options"),
    [
        ("sm100", (32, 64, 16), np.float16, {}),
        ("sm100", (64, 64, 16), np.float16, {"num_warps": 2}),
        ("sm100", (64, 64, 16), np.float16, {"launch_cooperative_grid": True}),
        ("sm103", (64, 64, 32), np.int8, {}),
    ],
)
def test_what_the_instruction_cannot_take(simulate, chip, tile, dtype, options):
    simulate(chip)
    ptx = multiply(tile, 32, dtype, sums=np.int32 if dtype is np.int8 else np.float32, **options)
    assert "mma.sync" in ptx and "tcgen05" not in ptx


@pytest.mark.parametrize("options", [{"num_ctas": 2}, {"schedule": "tma"}, {"schedule": "tma+producer"}])
def test_clusters_and_schedules(options):
    assert "tcgen05.mma" in multiply((128, 128, 32), 176, **options)


@pytest.mark.parametrize(("stages", "specialize"), [(1, False), (3, False), (2, True)])
def test_a_persistent_product_through_descriptors(products, stages, specialize):
    a, b = whole_numbers((200, 328), np.float16), whole_numbers((136, 328), np.float16)
    out = np.zeros((200, 136), np.float16)
    products.persistent_matmul(a, b, out, (128, 128, 64), 2, specialize, num_stages=stages)
    np.testing.assert_array_equal(out, a.astype(np.float64) @ b.T)


def test_attention_keeps_its_weights_in_tensor_memory(example):
    q, k, v = inputs = np.random.default_rng(0).standard_normal((3, 1, 208, 64)).astype(np.float16)
    out = example("attention").attention(q, k, v, np.zeros_like(q))
    expected = example("attention").numpy_attention(*inputs.astype(np.float64))
    np.testing.assert_allclose(out, expected, atol=2e-3)


@pytest.mark.parametrize("warps", [4, 8])
def test_the_gradients_of_attention(products, monkeypatch, warps):
    inputs = np.random.default_rng(0).standard_normal((5, 1, 256, 64)).astype(np.float16)

    def gradients():
        logs, results = np.full((2, 1, 256), 6, np.float32), np.zeros((3, 1, 256, 64), np.float32)
        products.attention_backward(*inputs, *logs, *results, num_warps=warps)
        return results

    simulated = gradients()
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    np.testing.assert_allclose(simulated, gradients(), atol=1e-3)


@terrazzo.jit
def many_products(x, out, COUNT: tl.constexpr, CARRIED: tl.constexpr, trips):
    i = tl.arange(0, 128)[:, None] * 256 + tl.arange(0, 256)[None, :]
    rows, columns = tl.load(x + i)[:, :16], tl.load(x + i)[:16, :]
    sums = [tl.zeros((128, 256), tl.float32) for _ in range(COUNT)]
    for _ in range(trips):
        sums = [tl.dot(rows + k, columns, sums[k] if CARRIED else None) for k in range(COUNT)]
        if not CARRIED:
            tl.store(out + i, sums[0] * sums[1] + sums[2])
    if CARRIED:
        tl.store(out + i, sums[0] * sums[1] + sums[2])


def test_sums_that_need_not_stay_make_room_and_those_that_must_are_refused():
    x, out = whole_numbers((128, 256), np.float16), np.zeros((128, 256), np.float32)
    assert many_products[(1,)](x, out, 3, False, 2, num_warps=16).metadata.tmem_size <= 512
    first, second, third = ((x[:, :16] + k).astype(np.float64) @ x[:16] for k in range(3))
    np.testing.assert_array_equal(out, first * second + third)
    with pytest.raises(OutOfResources, match=r"tensor memory.*768.*512"):
        many_products[(1,)](x, out, 3, True, 2, num_warps=16)


@pytest.mark.parametrize("chip", ["sm100", "sm120"])
@pytest.mark.parametrize("seed", range(2000, 2000 + int(os.environ.get("HOPPER_SEEDS", 2))))
def test_a_generated_kernel(chip, seed, tmp_path, simulate, monkeypatch):
    simulate(chip)
    Generated(seed).check(tmp_path, monkeypatch)
