"""Predicates, data, assertions and processes of `terrazzo.testing`."""

import os
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import knobs, testing
from terrazzo.testing import _targets

PREDICATES = [name for name in testing.__all__ if name.startswith(("is_", "supports_"))]


def true_predicates():
    return {name for name in PREDICATES if getattr(testing, name)()}


def test_predicates_on_this_machine(mode):
    assert true_predicates() == (
        {"is_cpu"} if mode == "cpu" else {"is_interpreter", "supports_tma", "supports_ws"}
    )


NEWER = "is_cuda is_ampere_or_newer is_hopper_or_newer supports_tma supports_ws"


@pytest.mark.parametrize(
    ("backend", "arch", "expected"),
    [
        ("cuda", 75, "is_cuda"),
        ("cuda", 86, "is_cuda is_ampere_or_newer"),
        ("cuda", 90, f"{NEWER} is_hopper"),
        ("cuda", 103, f"{NEWER} is_blackwell is_blackwell_ultra"),
        ("cuda", 120, f"{NEWER} is_sm12x"),
        ("hip", "gfx90a", "is_hip is_hip_cdna is_hip_cdna2"),
        ("hip", "gfx942", "is_hip is_hip_cdna is_hip_cdna3 is_hip_cdna3_or_newer"),
        ("hip", "gfx950", "is_hip is_hip_cdna is_hip_cdna4 is_hip_cdna3_or_newer"),
        ("hip", "gfx1100", "is_hip is_hip_rdna is_hip_rdna3"),
        ("hip", "gfx1201", "is_hip is_hip_rdna is_hip_rdna4"),
        ("hip", "gfx1250", "is_hip is_hip_gfx1250"),
    ],
)
def test_predicates_on_gpus(monkeypatch, backend, arch, expected):
    monkeypatch.setattr(_targets, "current_target", lambda: terrazzo.GPUTarget(backend, arch, 32))
    assert true_predicates() == set(expected.split())


@pytest.mark.parametrize("dtype", [*testing.dtypes_with_bfloat16, "bool"])
def test_random_data_is_repeatable_and_survives_torch(dtype):
    pytest.importorskip("torch")
    x = testing.numpy_random((3, 50), dtype)
    assert x.dtype == ("float32" if dtype == "bfloat16" else dtype) and len(np.unique(x)) > 1
    tensor = testing.to_triton(x, "cpu", dst_type=dtype)
    assert testing.torch_dtype_name(tensor.dtype) == dtype
    np.testing.assert_array_equal(testing.to_numpy(tensor), testing.numpy_random((3, 50), dtype), strict=True)


def test_random_integers_keep_to_their_bounds_and_avoid_zero():
    assert set(testing.numpy_random(500, "int8", low=-2, high=3).tolist()) == {-2, -1, 1, 2}
    with pytest.raises(ValueError, match="unknown dtype 'complex'"):
        testing.numpy_random(1, "complex")


def test_fp8_data_comes_back_as_its_values():
    pytest.importorskip("torch")
    codes = testing.numpy_random(20, "float8e5")
    values = testing.to_numpy(testing.to_triton(codes, "cpu", "float8e5"))
    np.testing.assert_array_equal(values, codes.view(ml_dtypes.float8_e5m2).astype(np.float32))


def test_a_reinterpreted_tensor_is_read_from_its_bits():
    torch = pytest.importorskip("torch")
    halves = torch.tensor([1.0, -2.0], dtype=torch.bfloat16)
    assert testing.to_numpy(terrazzo.reinterpret(halves, tl.uint16)).tolist() == [0x3F80, 0xC000]
    assert testing.to_numpy(testing.to_triton(np.int8([0x78, -0x04]), "cpu", "float8e4b15")).tolist() == [
        1,
        -1.5,
    ]


def test_assert_close():
    testing.assert_close(np.array([1, np.nan], ml_dtypes.bfloat16), [1.009, np.nan])
    testing.assert_close(1000.0, 1001.0, rtol=lambda dtype: 0.01)
    for x, y in [(1.0, 1.011), (1000.0, 1000.5), (np.nan, 1.0), (np.ones(2), np.ones(3))]:
        with pytest.raises(AssertionError, match="the reason"):
            testing.assert_close(x, y, err_msg="the reason")


def test_do_bench_leaves_out_the_first_call_and_the_warm_up(monkeypatch):
    clock, durations = [0.0], iter([500, 20, 20, 1, 2, 3, 10] * 3)
    for module in (terrazzo.runtime.tuning.timing, terrazzo.plugin.interfaces):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    tensor = SimpleNamespace(grad=1)

    def work():
        clock[0] += next(durations) / 1e3

    assert testing.do_bench(work, rep=15, return_mode="all", grad_to_none=[tensor]) == pytest.approx(
        [1, 2, 3, 10]
    )
    assert testing.do_bench(work, rep=15) == pytest.approx(4)
    assert testing.do_bench(work, rep=15, quantiles=[0.5, 0, 1]) == pytest.approx([2.5, 1, 10])
    assert tensor.grad is None
    with pytest.raises(ValueError, match="return_mode must be one of"):
        testing.do_bench(work, return_mode="mode")


def fail_with(prefix, *, suffix):
    print("from the child", file=sys.stderr)
    raise KeyError(prefix + os.environ["MIDDLE"] + suffix)


def exit_with(status):
    if status:
        os._exit(status)


def test_run_in_process():
    result = testing.run_in_process(fail_with, ["a"], {"suffix": "c"}, env={"MIDDLE": "b"})
    assert (type(result.exc), result.exc.args) == (KeyError, ("abc",))
    assert "from the child" in result.driver_stderr_output
    assert testing.run_in_process(exit_with, [0]).exc is None
    assert "status 3" in str(testing.run_in_process(exit_with, [3]).exc)
    with pytest.raises(ValueError, match="top of a module"):
        testing.run_in_process(lambda: None)


def test_default_knobs_hides_settings_and_undoes_changes(monkeypatch):
    monkeypatch.setenv("TRITON_DEBUG", "1")
    before = dict(os.environ)
    with testing.default_knobs(keep={"cache"}):
        assert not knobs.runtime.debug and knobs.cache.dir == before["TRITON_CACHE_DIR"]
        knobs.redis.port = 1234
    assert knobs.runtime.debug and knobs.redis.port == 6379
    assert dict(os.environ) == before
