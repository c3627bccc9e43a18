"""The examples' pipelined loops on real targets, simulated. SIMT_SEEDS=N adds every number of stages."""

import itertools
import os

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import OutOfResources

pytest.importorskip("terrazzo_nvidia")
pytest.importorskip("terrazzo_amd")

CONFIGS = [("sm80", 3, 8), ("gfx942", 2, 4)]
if os.environ.get("SIMT_SEEDS"):
    CONFIGS = list(itertools.product(["sm80", "gfx942"], [1, 2, 3, 4], [4, 8]))
every_config = pytest.mark.parametrize(("arch", "stages", "warps"), CONFIGS)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float16)


def check_copies(kernel, arch, stages):
    if arch == "sm80":
        assert "mma.sync" in kernel.asm["ptx"]
        assert ("cp.async.commit_group" in kernel.asm["ptx"]) == (stages > 1)


@every_config
def test_matmul(simulate, example, arch, stages, warps):
    simulate(arch)
    for k in (16, 176, 41):
        a, b, out = normal(80, 176)[:, :k], normal(k, 48), normal(80, 48)
        kernel = example("matmul").matmul_kernel[2, 1](
            a, b, out, 80, 48, k, 176, 1, 48, 1, 48, 1, 64, 64, 32, num_stages=stages, num_warps=warps
        )
        np.testing.assert_allclose(out, a.astype(np.float64) @ b, rtol=1e-3, atol=1e-3)
        check_copies(kernel, arch, stages)


@every_config
def test_attention(simulate, example, arch, stages, warps):
    simulate(arch)
    q, k, v, out = normal(4, 1, 150, 32)
    kernel = example("attention").attention_kernel[2, 1](
        q, k, v, out, 150, 32**-0.5, 32, True, 128, 32, num_stages=stages, num_warps=warps
    )
    expected = example("attention").numpy_attention(*(x.astype(np.float64) for x in (q, k, v)))
    np.testing.assert_allclose(out, expected, atol=2e-3)
    check_copies(kernel, arch, stages)


def test_too_many_stages_are_out_of_resources(simulate, example):
    simulate("sm80")
    a = normal(128, 128)
    with pytest.raises(OutOfResources, match="shared memory") as raised:
        example("matmul").matmul_kernel[1, 1](a, a, a, *[128] * 3, *[128, 1] * 3, 128, 128, 64, num_stages=7)
    assert (raised.value.required, raised.value.limit) == (6 * 32768, 163 * 1024)


@terrazzo.jit
def widen(x, y):
    i = tl.arange(0, 256)
    tl.store(y + i, tl.load(x + i).to(tl.float16))


@pytest.mark.parametrize(("arch", "warps"), [("sm80", 1), ("gfx942", 4)])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_every_byte_becomes_its_half(simulate, arch, warps, dtype):
    simulate(arch)
    x, y = np.arange(256).astype(dtype), normal(256)
    widen[(1,)](x, y, num_warps=warps)
    assert y.tobytes() == x.astype(np.float16).tobytes()


@terrazzo.jit
def two_products(x, w, out, count):
    i, k, j = tl.arange(0, 16)[:, None], tl.arange(0, 256), tl.arange(0, 128)[None, :]
    a, total = tl.load(x + i * 256 + k[None, :]), tl.zeros((16, 128), tl.float32)
    for _ in range(count):
        total += tl.dot(a, tl.load(w + k[:, None] * 128 + j))
        total += tl.dot(a, tl.load(w + 32768 + k[:, None] * 128 + j))
        w += 65536
    tl.store(out + i * 128 + j, total)


def test_a_loop_is_left_alone_if_its_tiles_fit_only_in_turn(simulate):
    simulate("gfx942")
    x, w, out = normal(16, 256), normal(4, 256, 128), np.empty((16, 128), np.float32)
    assert two_products[(1,)](x, w, out, 2, num_warps=8).metadata.shared == 65536
    np.testing.assert_allclose(out, (np.float64(x) @ w).sum(0), atol=1e-3)
