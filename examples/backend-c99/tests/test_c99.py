"""What `terrazzo conform --arch c99` does not cover. These need the plugin installed."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import DeviceAssertionError, OutOfResources, TargetError


@pytest.fixture(autouse=True)
def c99(monkeypatch):
    monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", "c99")


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / f"{name}.py")))


def normal(*shape, type=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(type)


def assert_close(actual, exact, tolerance):
    np.testing.assert_allclose(actual.astype(np.float64), exact, rtol=tolerance, atol=tolerance)


def test_vector_add():
    x, y = normal(2, 2500, type=ml_dtypes.bfloat16)
    np.testing.assert_array_equal(example("vector_add").add(x, y, np.zeros_like(x)), x + y)


def test_softmax():
    module, x = example("softmax"), normal(5, 100, type=np.float16)
    assert_close(module.softmax(x, np.zeros_like(x)), module.numpy_softmax(x.astype(np.float64)), 5e-4)


def test_layer_norm():
    module, x, (weight, bias) = example("layer_norm"), normal(5, 100), normal(2, 100)
    exact = module.numpy_layer_norm(x.astype(np.float64), weight, bias)
    assert_close(module.layer_norm(x, weight, bias, np.zeros_like(x)), exact, 1e-5)


def test_matmul():
    a, b, out = normal(130, 70, type=np.float16), normal(65, 70, type=np.float16).T, np.zeros((130, 65), "f4")
    assert_close(example("matmul").matmul(a, b, out), a.astype(np.float64) @ b, 1e-5)


def test_attention():
    module, inputs = example("attention"), normal(3, 2, 100, 16)
    exact = module.numpy_attention(*inputs.astype(np.float64))
    assert_close(module.attention(*inputs, np.zeros_like(inputs[0])), exact, 1e-5)


@terrazzo.jit
def count(x):
    tl.atomic_add(x, 1)


def test_it_runs_only_when_it_is_chosen(monkeypatch):
    x = np.zeros(1, np.int32)
    assert count[(1,)](x).metadata.target.backend == "c99"
    monkeypatch.delenv("TERRAZZO_OVERRIDE_ARCH")
    assert count[(1,)](x).metadata.target.backend == "cpu"
    compiled = count[(1,)](x, arch="c99", num_warps=8, maxnreg=64)
    compiled[(2,)](x)
    assert (compiled.metadata.target.backend, x[0]) == ("c99", 5)


def test_atomics_hold_across_threads():
    x = np.zeros(1, np.int32)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: count[(5000,)](x), range(4)))
    assert x[0] == 20000


def test_programs_cannot_cooperate():
    with pytest.raises(OutOfResources, match="programs that run at once"):
        count[(2,)](np.zeros(1, np.int32), launch_cooperative_grid=True)


def test_no_text_of_the_users_is_in_the_c(capsys):
    @terrazzo.jit(repr=lambda _: "secret_kernel", debug=True)
    def kernel(secret_parameter):
        tl.device_print('secret "); abort(); /*')
        tl.device_assert(secret_parameter > 5, "secret %n")

    assert "secret" not in kernel.warmup(2, grid=(1,)).asm["c"]
    with pytest.raises(DeviceAssertionError, match="secret %n"):
        kernel[(1,)](2)
    assert capsys.readouterr().out == 'pid (0, 0, 0) secret "); abort(); /*\n'


def test_a_compiler_that_is_missing_is_named(tmp_path):
    with terrazzo.knobs.c99.scope(), pytest.raises(TargetError, match=r"no cc; touch x: does not exist"):
        terrazzo.knobs.c99.cc_path = str(tmp_path / "no cc; touch x")
        count[(1,)](np.zeros(1, np.int32))
