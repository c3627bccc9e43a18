"""TERRAZZO_SIMULATE=1, from a user's side."""

import re

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import simulator
from terrazzo.errors import TargetError
from terrazzo.plugin import Target
from terrazzo.runtime.driver import simulated_chip

pytest.importorskip("terrazzo_nvidia")


@terrazzo.jit
def scale(x, out, factor, stride, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i * stride) * factor)


def test_the_knob_moves_launches_and_the_active_driver(simulate, monkeypatch):
    x, out = np.arange(256, dtype=np.float32), np.zeros((3, 256), np.float32)
    assert scale[(2,)](x, out[0], 2.0, 1, 128).metadata.target.backend == "cpu"
    with monkeypatch.context() as patch, simulator.count() as counts:
        patch.setenv("TERRAZZO_SIMULATE", "1")
        patch.setenv("TERRAZZO_OVERRIDE_ARCH", "sm86")
        active = terrazzo.runtime.driver.active
        assert active.get_current_target() == Target("cuda", 86, 32)
        assert active.get_device_properties(0)["max_shared_mem"] == 99 * 1024
        assert "ptx" in scale[(2,)](x, out[1], 3.0, 1, 128).asm
    assert counts.global_requests == 16
    assert scale[(2,)](x, out[2], 4.0, 1, 128).metadata.target.backend == "cpu"
    assert terrazzo.runtime.driver.active.get_current_target().backend == "cpu"
    np.testing.assert_array_equal(out, np.outer([2, 3, 4], x))


@pytest.mark.parametrize("architecture", ["", "x86-64-v3"])
def test_it_needs_a_gpu_to_simulate(simulate, architecture):
    simulate(architecture)
    x = np.zeros(128, np.float32)
    with pytest.raises(TargetError, match=r"set TERRAZZO_OVERRIDE_ARCH to one of .*sm80"):
        scale[(1,)](x, x, 2.0, 1, 128)


def test_an_access_beyond_a_view_names_the_argument_and_the_line(simulate):
    simulate("sm80")
    x, out = np.zeros(1024, np.float32), np.zeros(128, np.float32)
    compiled = scale[(1,)](x, out, 2.0, 3, 128)
    for launch in (scale[(1,)], compiled[(1,)]):
        with pytest.raises(
            simulator.OutOfBoundsError, match="at byte 804 of the argument 'x', which has 800"
        ) as caught:
            launch(x[:200], out, 2.0, 3, 128)
        assert "tl.load(x + i * stride)" in str(caught.value)
        assert caught.value.span.file == __file__


def test_counts_show_a_strided_load(simulate):
    simulate("sm80")
    buffer = np.zeros(2048, np.float32)
    x = buffer[-buffer.ctypes.data % 32 // 4 :]
    with simulator.count() as both:
        with simulator.count() as dense:
            scale[(1,)](x, x[1024:], 2.0, 1, 128)
        scale[(1,)](x, x[1024:], 2.0, 8, 128)
    assert (dense.sectors, both.sectors - dense.sectors) == (16 + 16, 128 + 16)


def test_an_autotuned_kernel(simulate):
    simulate("sm80")
    x, out = np.arange(256, dtype=np.float32), np.zeros(256, np.float32)
    tuned = terrazzo.autotune([terrazzo.Config({"BLOCK": size}) for size in (128, 256)], key=[])(scale)
    with simulator.count() as counts:
        tuned[lambda meta: (256 // meta["BLOCK"],)](x, out, 2.0, 1)
    np.testing.assert_array_equal(out, 2 * x)
    assert counts.sectors > 0


@terrazzo.jit
def product(a, b, out):
    i = tl.arange(0, 64)
    at = i[:, None] * 64 + i[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@pytest.fixture
def edited_product(simulate):
    """Runs our own code for a product after an edit, and gives the share of elements that are right."""
    simulate("sm80")
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 64, 64)).astype(np.float16)
    out = np.zeros((64, 64), np.float32)
    compiled = product.warmup(a, b, out, grid=(1,))

    def run(edit):
        chip, metadata = simulated_chip(compiled.metadata.target), compiled.metadata
        kernel = simulator.Kernel(edit(compiled.asm["llir"]), chip, metadata.num_warps, metadata.shared)
        kernel((1,), 0, [array.ctypes.data for array in (a, b, out)])
        return np.mean(out == a @ b)

    assert run(str) == 1
    return run


def test_a_removed_barrier_is_caught(edited_product):
    with pytest.raises(simulator.RaceError, match=re.escape(__file__)):
        edited_product(lambda llir: re.sub(r".*call void @llvm\.nvvm\.barrier.*", "", llir, count=1))


def test_a_wrong_fragment_layout_is_caught(edited_product):
    swap = r"(mma\.sync[^{]*\{[^}]*\},\s*\{[^,]*),([^,]*),([^,]*),", r"\1,\3,\2,"
    assert edited_product(lambda llir: re.sub(*swap, llir)) < 0.1
