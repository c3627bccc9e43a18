"""What is done for kernels whose tiles outgrow the registers."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo_nvidia import backend, tools


@terrazzo.jit
def normalize(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    row = tl.load(x + i).to(tl.float32)
    centred = row - tl.sum(row) / N
    tl.store(out + i, centred * tl.rsqrt(tl.sum(centred * centred) / N))


@terrazzo.jit
def late_factor(a, b, out, N: tl.constexpr):
    i, j, k = tl.arange(0, 16)[:, None], tl.arange(0, N), tl.arange(0, 64)
    right, left = tl.load(b + k[:, None] * N + j), tl.load(a + i * 64 + k)
    tl.store(out + i * N + j, tl.dot(left * tl.max(left).to(tl.float16), right))


@pytest.fixture(autouse=True)
def always_compile(monkeypatch):
    monkeypatch.setenv("TERRAZZO_ALWAYS_COMPILE", "1")


def fresh(kernel):
    return terrazzo.jit(kernel.fn)


def test_another_scheduler_is_kept_if_it_spills_less(simulate, monkeypatch):
    simulate("sm80")
    x, out = np.random.default_rng(0).normal(size=8192).astype(np.float16), np.empty(8192, np.float16)
    best = fresh(normalize)[(1,)](x, out, 8192, num_warps=1)
    exact = x.astype(np.float64)
    np.testing.assert_allclose(out, (exact - exact.mean()) / exact.std(), atol=4e-3)
    monkeypatch.setattr(backend, "_FRUGAL_SCHEDULERS", ())
    assert best.n_spills < fresh(normalize)[(1,)](x, out, 8192, num_warps=1).n_spills


def test_a_kernel_that_does_not_spill_is_assembled_once(compile_for, monkeypatch):
    runs, run = [], tools.Ptxas.run
    monkeypatch.setattr(tools.Ptxas, "run", lambda self, *args: runs.append(args[0]) or run(self, *args))
    assert compile_for(80, fresh(normalize), np.float16, np.float16, 1024).n_spills == 0
    assert sum("kernel.ptx" in arguments for arguments in runs) == 1


@pytest.mark.parametrize("columns", [16, 128])
def test_only_a_large_factor_leaves_the_registers_at_once(simulate, columns):
    simulate("sm80")
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(np.float16) for shape in [(16, 64), (64, columns)])
    out = np.empty((16, columns), np.float32)
    text = late_factor[(1,)](a, b, out, columns, num_warps=1).asm["ptx"]
    np.testing.assert_allclose(out, (a * a.max()).astype(np.float64) @ b, atol=1e-3)
    assert (text.index("st.shared") < text.index("shfl")) == (columns == 128)
