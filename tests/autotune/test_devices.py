"""Tuning on a device, whose driver is a stand-in. Where a result is checked, the CPU does the launch."""

import contextlib
import ctypes

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from cuda_stand_in import cuda, cuda_headers, stand_in_binary  # noqa: F401
from stand_ins import Exporter
from terrazzo.runtime.arguments.tensors import view_of
from terrazzo.runtime.driver import device_holding
from terrazzo.runtime.tuning import backups, device_arrays
from terrazzo.runtime.tuning.allocations import allocations_of


@pytest.mark.parametrize("setting", ["restore_value", "reset_to_zero"])
def test_a_dlpack_array_is_restored_and_zeroed(cuda, setting, monkeypatch):  # noqa: F811
    @terrazzo.jit
    def count(x, STEP: tl.constexpr):
        tl.atomic_add(x, STEP)

    pytest.importorskip("terrazzo_nvidia")
    monkeypatch.setenv("TERRAZZO_CACHE_AUTOTUNING", "0")
    configs = [terrazzo.Config({"STEP": step}) for step in (1, 2)]
    tuner = terrazzo.autotune(configs, [], do_bench=lambda run, quantiles: run() or 1, **{setting: ["x"]})(
        count
    )
    tuner[(7,)](Exporter(2, 1))
    trial = {"restore_value": [1, 7, 1], "reset_to_zero": [1, 7]}[setting]
    last = {"restore_value": [7], "reset_to_zero": [1, 7]}[setting]
    assert [launch.grid[0] for launch in cuda.launches] == trial + trial + last
    assert {launch.device for launch in cuda.launches} == {1}
    assert cuda["live_allocations"] == 0


@pytest.mark.parametrize("part", [np.s_[:], np.s_[::-2, 1::3], np.s_[2, 3, ...], np.s_[:0]], ids=str)
def test_device_arrays_copy_and_zero_their_own_elements(part, monkeypatch):
    @contextlib.contextmanager
    def temporary(size, device, stream):
        yield ctypes.addressof(_ := ctypes.create_string_buffer(size))

    driver = device_holding("cpu", 0).driver
    monkeypatch.setattr(device_arrays, "GPUDriver", type(driver))
    monkeypatch.setattr(driver, "using", contextlib.nullcontext, raising=False)
    monkeypatch.setattr(driver, "temporary", temporary, raising=False)
    original = np.arange(1, 2001, dtype=np.float16).reshape(40, 50)
    x, zeroed = original.copy(), original.copy()
    array = device_arrays.DeviceArray(view_of(x[part]))
    saved = array.clone()
    array.zero_()
    zeroed[part] = 0
    np.testing.assert_array_equal(x, zeroed)
    array.copy_(saved)
    np.testing.assert_array_equal(x, original)


@pytest.mark.parametrize("is_read", [True, False])
def test_the_guards_that_go_through_torch(is_read, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(backups, "_DEVICE_CHUNK", 24)
    x = torch.arange(100.0).clamp(20, 80)
    original, view = x.clone(), x[10:90:2]
    (allocation,) = allocations_of([view])
    allocation.location = ("cuda", 0)

    stand_in = backups.StandIn(allocation, is_read)
    stand_in.reset()
    assert stand_in.tensors[id(view)].add_(1).equal(view + 1) and x.equal(original)

    backup = backups.Backup(allocation, is_read)
    x.fill_(-1)
    backup.close()
    assert x.equal(original)
