"""Divisions in offsets and arguments that overlap, on real targets, simulated, against NumPy."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl

pytest.importorskip("terrazzo_nvidia")
pytest.importorskip("terrazzo_amd")

every_target = pytest.mark.parametrize("arch", ["sm80", "sm90", "gfx942"])


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float16)


@terrazzo.jit
def wrapped_product(a, b, c, first, n, trips):
    i, depth = tl.arange(0, 64), tl.arange(0, 32)
    a += i[:, None] * 128 + depth[None, :]
    b += depth[:, None] * 256 + 128 + ((first + i) % n)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for _ in range(trips):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a += 32
        b += 32 * 256
    tl.store(c + i[:, None] * 64 + i[None, :], total)


@every_target
def test_a_pipelined_product_takes_any_remainder(simulate, arch):
    simulate(arch)
    a, b, c = whole_numbers(64, 128), whole_numbers(128, 256), np.zeros((64, 64), np.float32)
    for first, n in [(16, 48), (16, 0), (16, -48), (-32, 48), ((1 << 31) - 32, 80)]:
        kernel = wrapped_product[(1,)](a, b, c, first, n, 4, num_stages=3)
        columns = np.fmod(np.int32(first) + np.arange(64, dtype=np.int32), n or 1)
        np.testing.assert_array_equal(c, a.astype(np.float32) @ b[:, 128 + columns])
    assert arch == "gfx942" or kernel.asm["ptx"].count("cp.async.cg.shared.global") >= 8


@terrazzo.jit
def recurrence(source, weights, target, trips):
    """Each trip stores a tile, and then loads one."""
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    w, state = tl.load(weights + tile), tl.full((64, 64), 1, tl.float32)
    for k in range(trips):
        tl.store(target + k * 4096 + tile, (state.to(tl.int32) % 3).to(tl.float16))
        state = tl.dot(tl.load(source + k * 4096 + tile), w)
    tl.store(weights + tile, (state.to(tl.int32) % 3).to(tl.float16))


@every_target
def test_a_pipelined_loop_reads_what_it_wrote_through_another_argument(simulate, arch):
    simulate(arch)
    for shift in (4 * 4096, 4096, 0, 64):
        memory, weights = whole_numbers(8 * 4096), whole_numbers(64, 64)
        expected, state = memory.copy(), np.ones((64, 64), np.float32)
        for k in range(4):
            expected[shift + k * 4096 :][:4096] = np.fmod(state, 3).ravel()
            state = expected[k * 4096 :][:4096].reshape(64, 64).astype(np.float32) @ weights
        kernel = recurrence[(1,)](memory, weights, memory[shift:], 4, num_stages=3)
        np.testing.assert_array_equal(memory, expected)
        np.testing.assert_array_equal(weights, np.fmod(state, 3))
    assert arch == "gfx942" or "cp.async.cg.shared.global" in kernel.asm["ptx"]
