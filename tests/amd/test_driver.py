"""The driver, against the stand-in library. Kernels are compiled for real."""

import contextlib
import gc
import shutil
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from stand_ins import ADDRESS, STREAM, NativeLaunches, Tensor, pretend_torch
from terrazzo import simulator
from terrazzo.errors import DeviceAssertionError, OutOfResources, TargetError
from terrazzo.plugin import Target
from terrazzo.plugin.gpu import reports
from terrazzo.testing import do_bench
from terrazzo_amd import libhip
from terrazzo_amd.driver import HIPDriver
from terrazzo_amd.models import simulated_chip

GFX942 = simulated_chip(Target("hip", "gfx942", 64))


@pytest.fixture
def torch(monkeypatch):
    return pretend_torch(monkeypatch, hip="6.3")


class TestNativeLaunches(NativeLaunches):
    @pytest.fixture
    def gpu(self, hip):
        return hip


@pytest.fixture(autouse=True)
def without_another_vendors_torch(monkeypatch):
    if "torch" in sys.modules:
        monkeypatch.setattr(sys.modules["torch"].version, "cuda", None)


@pytest.mark.parametrize(
    ("variable", "value", "found"),
    [("HIP", "2,0", True), ("HIP", "", False), ("CUDA", "", False), ("HIP", "-1", False),
     ("CUDA", "3", False), ("ROCR", "", False), ("ROCR", "GPU-1f", True)],
)  # fmt: skip
def test_detection_does_not_initialise(hip, monkeypatch, variable, value, found):
    monkeypatch.setenv(f"{variable}_VISIBLE_DEVICES", value)
    assert HIPDriver.is_active() == found
    assert not hip["initialised"]


@pytest.mark.parametrize(
    ("lists", "found"),
    [
        ({"HIP": "", "CUDA": "0"}, False),
        ({"HIP": "0", "CUDA": ""}, True),
        ({"ROCR": "2", "HIP": "1"}, False),
        ({"ROCR": "2,0", "HIP": "1"}, True),
    ],
)
def test_hip_chooses_among_the_devices_that_rocr_leaves(hip, monkeypatch, lists, found):
    for variable, value in lists.items():
        monkeypatch.setenv(f"{variable}_VISIBLE_DEVICES", value)
    assert HIPDriver.is_active() == found


def test_without_the_kernels_list_the_library_is_asked(hip, tmp_path):
    shutil.rmtree(tmp_path / "topology")
    assert HIPDriver.is_active()
    hip["count_status"] = 100
    assert not HIPDriver.is_active()


def test_the_tensors_of_a_cuda_torch_are_not_ours(hip, torch, copy):
    torch.version = SimpleNamespace(cuda="13.0", hip=None)
    assert not isinstance(terrazzo.driver.active, HIPDriver)
    with pytest.raises(TargetError, match="no plugin runs kernels on 'cuda' tensors"):
        copy[(1,)](Tensor(), Tensor())


def test_a_missing_library(hip, monkeypatch, tmp_path):
    monkeypatch.setenv("TERRAZZO_LIBHIP_PATH", str(tmp_path / "absent.so"))
    assert not HIPDriver.is_active()
    with pytest.raises(TargetError, match=r"absent\.so.*TERRAZZO_LIBHIP_PATH"):
        HIPDriver().get_current_target()


def test_the_copy_that_is_loaded_comes_first_and_then_torchs(hip, write, tmp_path, monkeypatch):
    bundled, installed = write("site/torch/lib/libamdhip64.so", ""), write("rocm/lib/libamdhip64.so.6", "")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    places = list(libhip._candidates())
    first, second, third = (
        places.index(str(path)) for path in (tmp_path / "libamdhip64.so", bundled, installed)
    )
    assert first < second < third


def test_targets_and_properties(hip):
    driver = terrazzo.driver.active
    assert driver.get_current_target() == Target("hip", "gfx942", 64)
    assert driver.target_of(1) == Target("hip", "gfx1100", 32)
    expected = {"multiprocessor_count": 304, "max_shared_mem": 65536, "arch": "gfx942:sramecc+:xnack-"}
    assert expected.items() <= driver.utils.get_device_properties(0).items()


def test_arguments_and_sizes(hip):
    @terrazzo.jit
    def kernel(x, flag, small, large, number, SIZE: tl.constexpr):
        tl.store(x, tl.sum(tl.load(x + tl.arange(0, SIZE))) + flag + small + large + number)

    hip.widths = [8, 1, 4, 8, 4, 8, 8]
    compiled = kernel[(5, 6, 7)](Tensor(), True, -3, 2**40, 1.5, 1024, num_warps=2)
    (launch,) = hip.launches
    assert b"".join(launch.parameters) == struct.pack("=Q?iqfQQ", ADDRESS, True, -3, 2**40, 1.5, 0, 0)
    assert (launch.grid, launch.block, launch.cooperative) == ((5, 6, 7), (128, 1, 1), False)
    assert launch.shared == compiled.metadata.shared > 0


def test_a_launch_goes_to_its_tensors_device_on_torchs_stream(hip, torch, copy):
    def launch(device):
        return copy[(1,)](Tensor(device), Tensor(device)).metadata.target.arch, hip.library.current_device()

    with ThreadPoolExecutor(1) as thread:
        assert [launch("cuda:1"), thread.submit(launch, "cuda:0").result()] == [("gfx1100", 0), ("gfx942", 0)]
    assert [(each.device, each.block[0], each.stream) for each in hip.launches] == [
        (1, 128, STREAM + 1),
        (0, 256, STREAM),
    ]


def test_a_cooperative_launch(hip, copy):
    copy[(2,)](Tensor(), Tensor(), launch_cooperative_grid=True)
    assert hip.launches[0].cooperative
    hip["launch_status"] = 720
    with pytest.raises(TargetError, match="must fit on the device at once"):
        copy[(9999,)](Tensor(), Tensor(), launch_cooperative_grid=True)
    assert hip["last_error"] == 0


def test_grid_limits(hip, copy):
    copy[(2**24 - 1, 65536)](Tensor(), Tensor())
    copy[(0,)](Tensor(), Tensor())
    with pytest.raises(ValueError, match="at most 16777215 programs along axis 0"):
        copy[(2**24,)](Tensor(), Tensor())
    with pytest.raises(ValueError, match="axis 1; put the long dimension on axis 0"):
        copy[(1, 70000)](Tensor(), Tensor())
    assert len(hip.launches) == 1


def test_host_memory_must_be_pinned(hip, copy):
    hip.widths = [8, 8]
    copy[(1,)](Tensor(), Tensor("cpu", 0x1010))
    assert hip.launches[0].parameters[1] == struct.pack("Q", 0x9010)
    with pytest.raises(ValueError, match="cpu tensor"):
        copy[(1,)](Tensor(), np.zeros(1, np.float32))
    assert hip["last_error"] == 0


@pytest.mark.parametrize(
    ("variable", "value", "error", "message"),
    [
        ("version", 50731921, TargetError, r"it is HIP 5\.7, and kernels need 6\.0"),
        ("count_status", 100, TargetError, "/dev/kfd"),
        ("load_status", 209, TargetError, r"Stand-in, gfx942:sramecc.*HIP 6\.3.*NoBinaryForGpu.*linked by"),
        ("launch_status", 719, TargetError, "cannot launch copy on cuda:0.*it went wrong"),
        ("most_threads", 128, OutOfResources, "threads.*256.*128"),
    ],
)
def test_failures_name_their_cause(hip, copy, variable, value, error, message):
    hip[variable] = value
    with pytest.raises(error, match=message):
        copy[(1,)](Tensor(), Tensor())


def test_too_much_shared_memory_for_the_device(hip):
    @terrazzo.jit
    def transpose(x):
        square = x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(square, tl.load(square).T)

    hip["shared_bytes"] = 64
    with pytest.raises(OutOfResources, match="shared memory"):
        transpose[(1,)](Tensor())


def test_devices_that_cannot_run_the_kernel(hip, copy, monkeypatch):
    with pytest.raises(TargetError, match="'gfx906': it must be one of gfx90a"):
        copy[(1,)](Tensor("cuda:2"), Tensor("cuda:2"))
    with pytest.raises(TargetError, match="no device cuda:3; HIP has 3"):
        copy[(1,)](Tensor("cuda:3"), Tensor("cuda:3"))
    monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", "gfx950")
    with pytest.raises(TargetError, match=r"compiled for gfx950, which cuda:0 .* cannot run"):
        copy[(1,)](Tensor(), Tensor())


def test_timing_uses_events_and_releases_them(hip, copy):
    assert do_bench(lambda: copy[(1,)](Tensor(), Tensor()), warmup=1, rep=5) == 2.5
    assert (hip["events"], hip["allocations"]) == (0, 0)


@pytest.fixture
def check():
    @terrazzo.jit(debug=True)
    def check(x, SHOW: tl.constexpr):
        value = tl.load(x + tl.program_id(0))
        if SHOW:
            tl.device_print("x", value)
        tl.device_assert(value < 2, "too large")

    return check


def test_what_a_kernel_reports_reaches_the_host(hip, check, capsys):
    x = np.arange(3, dtype=np.float32)
    compiled = check.warmup(Tensor(), True, grid=(1,))
    code = simulator.Kernel(compiled.asm["llir"], GFX942, 4, compiled.metadata.shared)

    def run(launch):
        with contextlib.suppress(simulator.SimulationError):  # the wave ends
            code(launch.grid, 0, [int.from_bytes(each, "little") for each in launch.parameters])

    hip.widths, hip.run = [8, 8, 8], run
    with pytest.raises(DeviceAssertionError, match=r"(?s)program \(2, 0, 0\): too large.*value < 2"):
        check[(3,)](Tensor(address=x.ctypes.data), True)
    check[(1,)](Tensor(address=x.ctypes.data), True)
    assert capsys.readouterr().out.splitlines() == [f"pid ({i}, 0, 0) idx () x: {i:f}" for i in (0, 1, 2, 0)]
    assert hip["allocations"] == 0


def test_a_wave_does_not_pass_an_assertion_that_another_has_failed(hip):
    @terrazzo.jit(debug=True)
    def guarded(x):
        i = tl.arange(0, 256)
        tl.device_assert(tl.load(x + i) == 0)
        tl.store(x + i, 1)

    code = simulator.Kernel(guarded.warmup(Tensor(), grid=(1,)).asm["llir"], GFX942, 4)
    x, header = np.zeros(256, np.float32), np.zeros(reports.HEADER_WORDS, np.uint64)
    header[reports.FAILED] = 1
    with pytest.raises(simulator.SimulationError, match="a wave ended"):
        code((1,), 0, [x.ctypes.data, header.ctypes.data])
    assert not x.any()


def test_only_a_kernel_that_reports_makes_its_launch_wait(hip, copy, check):
    copy[(1,)](Tensor(), Tensor(), debug=True)
    assert hip["synchronisations"] == 0
    check[(1,)](Tensor(), False)
    assert hip["synchronisations"] == 1


def test_a_graph_may_have_assertions_but_no_printing(hip, torch, check):
    hip["capturing"], hip.widths = 1, [8, 8]
    check[(1,)](Tensor(), False)
    assert hip.launches[0].parameters[1] == bytes(8)
    assert hip["synchronisations"] == hip["allocations"] == 0
    with pytest.raises(TargetError, match="prints, so it cannot be launched while a graph is captured"):
        check[(1,)](Tensor(), True)


def test_a_dropped_kernel_is_unloaded(hip, check):
    compiled = check.warmup(Tensor(), False, grid=(1,))
    launcher = HIPDriver().load(compiled.kernel, compiled.metadata._asdict(), compiled.metadata.target, 0)
    launcher((1, 1, 1), 0, [ADDRESS])
    assert (hip["modules"], hip["allocations"]) == (1, 1)
    del launcher
    gc.collect()
    assert (hip["modules"], hip["allocations"]) == (0, 0)
