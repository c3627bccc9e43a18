"""The driver, against the stand-in library. Kernels are compiled for real."""

import ctypes
import gc
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from stand_ins import ADDRESS, STREAM, NativeLaunches, Tensor, pretend_torch
from terrazzo.errors import OutOfResources, TargetError
from terrazzo.runtime import dlpack
from terrazzo.testing import do_bench
from terrazzo_nvidia.driver import CUDADriver


@pytest.fixture
def product():
    """It needs 64 KiB of shared memory."""

    @terrazzo.jit
    def product(x):
        wide = x + tl.arange(0, 32)[:, None] * 256 + tl.arange(0, 256)
        tall = x + tl.arange(0, 256)[:, None] * 32 + tl.arange(0, 32)
        tl.store(x, tl.sum(tl.dot(tl.load(wide), tl.load(tall))))

    return product


@pytest.fixture
def torch(monkeypatch):
    return pretend_torch(monkeypatch, cuda="13.0")


class TestNativeLaunches(NativeLaunches):
    @pytest.fixture
    def gpu(self, cuda):
        return cuda


@pytest.mark.parametrize(
    ("visible", "found"),
    [(None, True), ("1", True), ("GPU-8932", True), ("", False), ("-1", False), ("2,0", False)],
)
def test_detection_does_not_initialize(cuda, monkeypatch, visible, found):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert CUDADriver.is_active() == isinstance(terrazzo.driver.active, CUDADriver) == found
    assert terrazzo.driver.active.get_current_device() == terrazzo.driver.active.get_current_stream() == 0
    assert cuda["initialized_by"] == 0


def test_a_driver_without_devices_is_not_active(cuda):
    cuda["device_count"] = 0
    assert not CUDADriver.is_active()


def test_compiling_and_work_on_the_host_do_not_initialize(cuda, copy):
    signature = {"source": "*fp32", "target": "*fp32"}
    terrazzo.compile(terrazzo.ASTSource(copy, signature), terrazzo.GPUTarget("cuda", 80, 32))
    x = np.float32([1, 2])
    assert do_bench(lambda: copy[(1,)](x, x[1:]), warmup=0, rep=1) > 0
    assert x[1] == 1 and cuda["initialized_by"] == 0


def test_properties(cuda):
    active = terrazzo.driver.active
    assert active.get_current_target() == terrazzo.GPUTarget("cuda", 90, 32)
    expected = {"max_shared_mem": 232448, "multiprocessor_count": 132, "max_num_regs": 65536, "warpSize": 32}
    assert active.utils.get_device_properties(1).items() >= expected.items()
    with pytest.raises(TargetError, match="no device cuda:2"):
        active.get_device_properties(2)


def test_arguments_reach_the_driver_as_the_ptx_declares_them(cuda):
    @terrazzo.jit
    def many(
        x,
        flag,
        byte: tl.int8,
        n,
        big,
        half: tl.float16,
        brain: tl.bfloat16,
        f,
        d: tl.float64,
        N: tl.constexpr,
    ):
        tl.store(x, flag + byte + n + big + half + brain + f + d + N)

    formats = "Q?biqeHfdQQ"
    cuda.widths = [struct.calcsize(each) for each in formats]
    compiled = many[3, 2](Tensor(), True, -3, -70000, 1 << 40, 1.5, -2.5, 0.1, 0.1, 7, num_warps=2)
    (launch,) = cuda.launches
    expected = ADDRESS, True, -3, -70000, 1 << 40, 1.5, 0xC020, 0.1, 0.1, 0, 0
    assert launch.parameters == [struct.pack(*each) for each in zip(formats, expected, strict=True)]
    declared = re.findall(r"\.param \.[a-z](\d+) .*many_param", compiled.asm["ptx"])
    assert [int(bits) // 8 for bits in declared] == cuda.widths
    assert (launch.grid, launch.block, launch.stream, launch.attributes) == ((3, 2, 1), (64, 1, 1), 0, {})
    assert cuda.text("symbol") == b"many" and cuda.text("image").startswith(b"\x7fELF")


def test_a_launch_goes_to_its_tensors_device_and_leaves_the_context(cuda, copy):
    cuda.variable("capabilities", ctypes.c_int * 2)[1] = 86
    kernels = [copy[(1,)](Tensor(device), Tensor(device)) for device in ["cuda:0", "cuda:1"] * 2]
    assert [launch.device for launch in cuda.launches] == [0, 1, 0, 1]
    assert [kernel.metadata.target.arch for kernel in kernels] == [90, 86, 90, 86]
    assert cuda["loads"] == 2 and cuda.current_device() == 0
    with pytest.raises(ValueError, match="must be on one device"):
        copy[(1,)](Tensor("cuda:0"), Tensor("cuda:1"))


def test_threads_get_a_context_and_arguments_of_their_own(cuda, copy):
    cuda.widths = [8]

    def launch(number):
        for _ in range(50):
            copy[(number,)](Tensor(address=16 * number), Tensor())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(launch, range(1, 5)))
    assert len(cuda.launches) == 200
    assert all(each.parameters == [struct.pack("Q", 16 * each.grid[0])] for each in cuda.launches)


def test_torch_gives_the_device_and_the_stream(cuda, copy, torch):
    assert terrazzo.driver.active.get_current_device() == 1
    compiled = copy[(1,)](Tensor(), Tensor())
    torch._C._cuda_getCurrentRawStream = lambda device: 77
    copy[(1,)](Tensor(), Tensor())
    compiled[1, 1, 1](Tensor(), Tensor(), stream=99)
    assert [launch.stream for launch in cuda.launches] == [STREAM, 77, 99]


def test_a_graph_can_capture_a_first_launch_but_not_a_tuning(cuda, copy, torch):
    cuda["capturing"] = 1
    copy[(1,)](Tensor(), Tensor())
    assert len(cuda.launches) == 1
    tuned = terrazzo.autotune([terrazzo.Config({}, num_warps=n) for n in (1, 2)], [])(copy)
    with pytest.raises(TargetError, match="once before the capture"):
        tuned[(1,)](Tensor(), Tensor())
    assert cuda["live_allocations"] == cuda["live_events"] == 0


def test_dlpack_arrays(cuda, copy):
    class Exporter:
        def __dlpack__(self, **_):
            capsule = np.zeros(4, np.float32).__dlpack__()
            tensor = dlpack._Tensor.from_address(dlpack._capsule_pointer(capsule, b"dltensor"))
            tensor.data, tensor.device_type, tensor.device_id = ADDRESS, 2, 1
            return capsule

    cuda.widths = [8]
    copy[(1,)](Exporter(), Exporter())
    assert [(each.device, each.parameters) for each in cuda.launches] == [(1, [struct.pack("Q", ADDRESS)])]


def test_host_memory_must_be_pinned(cuda, copy):
    host, cuda.widths = np.zeros(4, np.float32), [8]
    for source in (host, Tensor(device=None, address=host.ctypes.data)):
        with pytest.raises(ValueError, match=r"argument 'source' of copy is in the host's memory"):
            copy[(1,)](source, Tensor())
    cuda.variable("pinned", ctypes.c_uint64).value = host.ctypes.data
    cuda.variable("pinned_on_device", ctypes.c_uint64).value = 0x4400
    copy[(1,)](host, Tensor())
    assert [launch.parameters for launch in cuda.launches] == [[struct.pack("Q", 0x4400)]]


def test_grid_limits(cuda, copy):
    for grid in [(2**31 - 1, 65535, 65535), (0,), (4, 0)]:
        copy[grid](Tensor(), Tensor())
    assert [launch.grid for launch in cuda.launches] == [(2**31 - 1, 65535, 65535)]
    with pytest.raises(
        ValueError, match=r"\(1, 1, 65536\) of copy is too large.* 65535 programs along axis 2"
    ):
        copy[1, 1, 65536](Tensor(), Tensor())


def test_large_shared_memory_is_asked_for(cuda, product):
    compiled = product[(1,)](Tensor(), num_warps=16)
    assert cuda.launches[0].shared == compiled.metadata.shared > 48 * 1024


@pytest.mark.parametrize(
    ("limit", "resource"), [("most_shared", "shared memory"), ("most_threads", "threads")]
)
def test_a_kernel_that_does_not_fit_is_out_of_resources(cuda, product, limit, resource):
    cuda[limit] = 256
    with pytest.raises(OutOfResources, match=f"{resource}: .* the limit is 256"):
        product[(1,)](Tensor(), num_warps=16)


def test_cooperative_and_dependent_launches(cuda, copy, monkeypatch):
    copy[(2,)](Tensor(), Tensor(), launch_cooperative_grid=True)
    copy[(2,)](Tensor(), Tensor(), launch_cooperative_grid=True, launch_pdl=True)
    copy[(2,)](Tensor(), Tensor(), launch_pdl=True, arch="sm80")
    assert [launch.attributes for launch in cuda.launches] == [{2: 1}, {2: 1, 6: 1}, {}]
    cuda["launch_status"] = 720
    with pytest.raises(TargetError, match=r"cannot launch copy on cuda:0: .*\(720\).*make it smaller"):
        copy[(2,)](Tensor(), Tensor(), launch_cooperative_grid=True)


def test_code_for_an_older_chip_goes_as_ptx_that_the_driver_reads(cuda, copy, monkeypatch):
    cuda["version"] = 12040
    monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", "sm80")
    copy[(1,)](Tensor(), Tensor())
    assert re.search(rb"\.version 8\.4\s+\.target sm_80\s", cuda.text("image"))
    monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", "sm100")
    with pytest.raises(TargetError, match=r"sm100 cannot run on cuda:0 \(Stand-in, sm90"):
        copy[(1,)](Tensor(), Tensor())


def test_a_later_device_refuses_only_what_hopper_alone_runs(cuda, copy, monkeypatch):
    @terrazzo.jit
    def square(x):
        tile = x + tl.arange(0, 4096).reshape(64, 64)
        tl.store(tile, tl.dot(tl.load(tile), tl.load(tile)))

    cuda["capabilities"] = 100
    monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", "sm90")
    copy[(1,)](Tensor(), Tensor())
    assert re.search(rb"\.target sm_90\s", cuda.text("image"))
    with pytest.raises(TargetError, match=r"sm90 cannot run on cuda:0 \(Stand-in, sm100"):
        square[(1,)](Tensor())


@pytest.mark.parametrize(("capability", "start"), [(87, b"\x7fELF"), (110, b"//")])
def test_a_device_that_is_not_listed_runs_an_older_chips_code(cuda, copy, capability, start):
    cuda["capabilities"] = capability
    copy[(1,)](Tensor(), Tensor())
    assert cuda.text("image").startswith(start)


def test_old_devices_and_drivers_are_named(cuda, copy):
    cuda["version"] = 11080
    with pytest.raises(TargetError, match=r"driver is too old: it is for CUDA 11\.8"):
        copy[(1,)](Tensor(), Tensor())
    cuda["version"], cuda["capabilities"] = 12000, 75
    with pytest.raises(TargetError, match="architecture 75: it must be sm80"):
        copy[(1,)](Tensor(), Tensor())


def test_a_failed_load_names_the_device_the_driver_and_the_assembler(cuda, copy):
    cuda["load_status"] = 209
    with pytest.raises(
        TargetError, match=r"Stand-in, sm90, .*CUDA 13\.0.*\(209\).*ptxas \(version 1\d.*update"
    ):
        copy[(1,)](Tensor(), Tensor())


def test_a_forked_child_is_told_to_spawn(cuda, copy):
    cuda["initialized_by"] = 1
    with pytest.raises(TargetError, match="forked"):
        copy[(1,)](Tensor(), Tensor())


def test_modules_are_unloaded_with_their_kernels(cuda, copy):
    copy[(1,)](Tensor("cuda:1"), Tensor("cuda:1"))
    assert cuda["live_modules"] == 1
    copy.device_caches.clear()
    gc.collect()
    assert cuda["live_modules"] == 0


@pytest.mark.parametrize("is_full", [False, True])
def test_do_bench_times_with_events_from_a_cold_cache(cuda, copy, is_full):
    cuda["allocation_status"] = 2 * is_full
    times = do_bench(lambda: copy[(3,)](Tensor(), Tensor()), warmup=0, rep=5, return_mode="all")
    assert set(times) == {0.75} and cuda["fills"] == (0 if is_full else len(times))
    assert cuda["live_allocations"] == cuda["live_events"] == 0


def test_the_autotuner_goes_by_the_devices_clock_and_skips_what_ptxas_refuses(cuda):
    refused = terrazzo.Config({"PROGRAMS": 1, "ptx_options": "--no-such-switch"})

    @terrazzo.autotune([refused, *(terrazzo.Config({"PROGRAMS": count}) for count in (8, 2, 4))], [])
    @terrazzo.jit
    def tuned(x, PROGRAMS: tl.constexpr):
        tl.store(x, 1)

    tuned[lambda meta: (meta["PROGRAMS"],)](Tensor())
    assert tuned.best_config.kwargs == {"PROGRAMS": 2}


def test_without_a_device_a_kernel_compiles_and_a_launch_names_the_simulator(cuda, copy, monkeypatch):
    cuda["device_count"] = 0
    monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", "sm90")
    x = np.zeros(4, np.float32)
    assert ".target sm_90a" in copy.warmup(x, x, grid=(1,)).asm["ptx"]
    with pytest.raises(TargetError, match="cuda 90, and there is no such device; set TERRAZZO_SIMULATE=1"):
        copy[(1,)](x, x)
