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
from stand_ins import ADDRESS, STREAM, Exporter, NativeLaunches, Tensor, pretend_torch
from terrazzo import simulator
from terrazzo.errors import OutOfResources, TargetError
from terrazzo.runtime.driver import simulated_chip
from terrazzo.runtime.replay import LAUNCHES_PER_RECORDING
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

    @pytest.mark.parametrize("is_native", [False, True])
    def test_a_green_context_stays_current_for_its_own_device(self, cuda, scale, is_native):
        def launch(device):
            scale[(1,)](Tensor(f"cuda:{device}"), 3, 1.0, False)

        def in_other_contexts():
            cuda.library.enter_green(1)
            cuda.run = lambda launch: seen.append((launch.device, cuda.library.is_in_green()))
            for device in (1, 0, 1):
                launch(device)
            cuda.library.enter_separate()
            launch(0)

        for device in range(2 * is_native):
            self.warm(scale, Tensor(f"cuda:{device}"), 3, 1.0, False)
        seen = []
        with ThreadPoolExecutor(1) as thread:
            thread.submit(in_other_contexts).result()
        assert seen == [(1, True), (0, False), (1, True), (0, False)]
        assert not is_native or scale._shortcut._launches == 2 * LAUNCHES_PER_RECORDING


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
    cuda.widths, source = [8], Exporter(2, 1, byte_offset=32)
    copy[(1,)](source, Tensor("cuda:1"))
    assert [(x.device, x.parameters) for x in cuda.launches] == [(1, [struct.pack("Q", ADDRESS + 32)])]
    assert {*source.streams} == {None}
    with pytest.raises(ValueError, match="must be on one device"):
        copy[(1,)](source, Tensor("cuda:0"))
    with pytest.raises(TypeError, match="1-bit elements"):
        copy[(1,)](Exporter(2, code=1, bits=1), Tensor())


def test_a_dlpack_array_is_told_the_stream_of_the_launch(cuda, copy, torch):
    class Old(Exporter):
        def __dlpack__(self, stream=None):
            return super().__dlpack__(stream)

    source, target = Exporter(2, 1), Old(13, 1)
    copy[(1,)](source, target)
    assert {*source.streams} == {*target.streams} == {cuda.launches[0].stream} == {STREAM + 1}


@pytest.mark.parametrize("device_type", [3, 11])
def test_a_pinned_dlpack_array_is_on_the_host(copy, device_type):
    x, y = np.float32([7]), np.float32([0])
    copy[(1,)](Exporter(device_type, data=x.ctypes.data), y)
    assert y[0] == 7


def test_host_memory_must_be_pinned(cuda, copy):
    host, cuda.widths = np.zeros(4, np.float32), [8]
    for source in (host, Tensor(device=None, address=host.ctypes.data)):
        with pytest.raises(ValueError, match=r"argument 'source' of copy is in the host's memory"):
            copy[(1,)](source, Tensor())
    cuda.variable("pinned", ctypes.c_uint64).value = host.ctypes.data
    cuda.variable("pinned_on_device", ctypes.c_uint64).value = 0x4400
    copy[(1,)](host, Tensor())
    assert [launch.parameters for launch in cuda.launches] == [[struct.pack("Q", 0x4400)]]


@pytest.fixture
def talk(cuda):
    """The stand-in hands its launches to the simulator, where the driver's `printf` is an error."""

    @terrazzo.jit
    def talk(n):
        tl.device_print("i", tl.arange(0, 128) + n)

    compiled = talk.warmup(7, grid=(1,))
    llir = re.sub(r".*call i32 @vprintf.*", "  unreachable", compiled.asm["llir"])
    code = simulator.Kernel(llir, simulated_chip(compiled.metadata.target), 4)
    cuda.widths = [4, 8, 8]
    cuda.run = lambda launch: code(launch.grid, 0, [int.from_bytes(x, "little") for x in launch.parameters])
    return talk


def test_every_printed_line_reaches_the_host(cuda, talk, capsys):
    for programs, n in ((40, 7), (1, 9)):
        talk[(programs,)](n)
        lines = [f"pid ({p}, 0, 0) idx ({i:3}) i: {i + n}" for p in range(programs) for i in range(128)]
        assert capsys.readouterr().out.splitlines() == lines
    assert cuda["pinned_allocations"] == 1


def test_what_was_printed_before_a_fault_is_shown(cuda, talk, capsys):
    cuda["fault"] = 710
    with pytest.raises(TargetError, match="An assertion failed"):
        talk[(1,)](7)
    assert len(capsys.readouterr().out.splitlines()) == 128


def test_a_captured_launch_prints_through_the_driver(cuda, talk, torch, capsys):
    cuda["capturing"], cuda.run = 1, lambda launch: None
    compiled = talk[(1,)](7)
    assert "vprintf" in compiled.asm["ptx"]
    assert cuda.launches[0].parameters[1:] == [bytes(8)] * 2
    simulator.Kernel(compiled.asm["llir"], simulated_chip(compiled.metadata.target), 4)((1,), 0, [7])
    assert capsys.readouterr().out.splitlines() == [
        f"pid (0, 0, 0) idx ({i:3}) i: {i + 7}" for i in range(128)
    ]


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


@pytest.mark.parametrize(("chip", "device"), [(90, 100), (100, 120)])
def test_a_later_device_refuses_only_what_one_chip_alone_runs(cuda, copy, monkeypatch, chip, device):
    @terrazzo.jit
    def square(x):
        tile = x + tl.arange(0, 4096).reshape(64, 64)
        tl.store(tile, tl.dot(tl.load(tile), tl.load(tile)))

    cuda["capabilities"] = device
    monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", f"sm{chip}")
    copy[(1,)](Tensor(), Tensor())
    assert re.search(rb"\.target sm_%d\s" % chip, cuda.text("image"))
    with pytest.raises(TargetError, match=rf"sm{chip} cannot run on cuda:0 \(Stand-in, sm{device}"):
        square[(1,)](Tensor())


@pytest.mark.parametrize("capability", [87, 110])
def test_a_device_that_is_not_listed_is_given_an_older_chips_ptx(cuda, copy, capability):
    cuda["capabilities"] = capability
    copy[(1,)](Tensor(), Tensor())
    assert cuda.text("image").startswith(b"//")


def test_a_desktop_device_loads_the_cubins_of_an_earlier_one(cuda, copy):
    cuda["capabilities"] = 89
    copy[(1,)](Tensor(), Tensor(), arch="sm86")
    assert cuda.text("image").startswith(b"\x7fELF")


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
