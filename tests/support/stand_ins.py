"""What the tests of the GPU drivers share. Each vendor's library has a stand-in, which runs no kernel."""

import ctypes
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from needs import require
from terrazzo.errors import TargetError
from terrazzo.runtime.arguments import dlpack
from terrazzo.runtime.replay import LAUNCHES_PER_RECORDING

ADDRESS, STREAM = 0x7F00_1234_5600, 0x5500_0000_0000


def build(source, folder, *flags):
    require("elf toolchain")
    binary = folder / "stand_in.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-Werror", *flags, source, "-o", binary], check=True
    )
    return binary


class StandIn:
    """The stand-in's variables are its items. `launches` has the first `widths` bytes of each parameter.

    `on_launch` is given the parameters between two `reported` types, which a subclass must `describe`.
    """

    def __init__(self, path, monkeypatch):
        self.library, self.launches, self.widths = ctypes.CDLL(str(path)), [], []
        #: Is given each launch, and may do the kernel's work.
        self.run = lambda launch: None
        first, last = self.reported
        self._callback = ctypes.CFUNCTYPE(None, first, ctypes.POINTER(ctypes.c_void_p), last)(self._record)
        self.variable("on_launch", ctypes.c_void_p).value = ctypes.cast(self._callback, ctypes.c_void_p).value
        for name, fresh in vars(type(terrazzo.driver)()).items():
            monkeypatch.setattr(terrazzo.driver, name, fresh)

    def variable(self, name, type=ctypes.c_int):
        return type.in_dll(self.library, name)

    def __getitem__(self, name):
        return self.variable(name).value

    def __setitem__(self, name, value):
        self.variable(name).value = value

    def _record(self, first, parameters, last):
        given = [ctypes.string_at(parameters[k], width) for k, width in enumerate(self.widths)]
        launch = SimpleNamespace(parameters=given, device=self.current_device(), **self.describe(first, last))
        self.launches.append(launch)
        self.run(launch)


class Tensor:
    """Memory that is said to be on a device. It is also the tensor class of `pretend_torch`."""

    dtype = np.dtype(np.float32)

    def __init__(self, device="cuda:0", address=ADDRESS):
        self.device, self.address = device, address
        self.is_cpu, self.is_cuda = device == "cpu", str(device).startswith("cuda")

    def data_ptr(self):
        return self.address

    def is_neg(self):
        return False

    def get_device(self):
        return int(self.device[5:]) if self.is_cuda else -1


class Exporter:
    """An array that has only DLPack, and says that it is on a device. `streams` are those it was given."""

    def __init__(self, device_type, index=0, **fields):
        self.fields = {"data": ADDRESS, "device_type": device_type, "device_id": index} | fields
        self.streams = []

    def __dlpack_device__(self):
        return self.fields["device_type"], self.fields["device_id"]

    def __dlpack__(self, stream=None, **_):
        self.streams.append(stream)
        capsule = np.zeros(4, np.float32).__dlpack__()
        tensor = dlpack._Tensor.from_address(dlpack._capsule_pointer(capsule, b"dltensor"))
        for name, value in self.fields.items():
            setattr(tensor, name, value)
        return capsule


def pretend_torch(monkeypatch, **version):
    """A torch that is built for `cuda` or `hip`, with device 1 current and a stream on each device."""
    streams = [STREAM, STREAM + 1]
    torch = SimpleNamespace(
        version=SimpleNamespace(**{"cuda": None, "hip": None} | version),
        cuda=SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 1),
        _C=SimpleNamespace(_cuda_getCurrentRawStream=streams.__getitem__),
        Tensor=Tensor,
        nn=SimpleNamespace(Parameter=None),
        streams=streams,
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    return torch


@pytest.fixture
def compile_for():
    """`compile_for(arch, kernel, *args, **options)`. An element type stands for an aligned tensor."""
    return lambda arch, kernel, *args, **options: kernel.warmup(*args, grid=(1,), arch=arch, **options)


@pytest.fixture
def copy():
    @terrazzo.jit
    def copy(source, target):
        tl.store(target, tl.load(source))

    return copy


class NativeLaunches:
    """Tests for each vendor to inherit, with its stand-in as the fixture `gpu`, and a `torch`."""

    @pytest.fixture
    def scale(self, gpu, torch):
        @terrazzo.jit
        def scale(x, n, factor, negate):
            tl.store(x, tl.sum(tl.load(x + tl.arange(0, 1024))) * n * factor - negate)

        gpu.widths = [8, 4, 4, 1, 8, 8]
        return scale

    @staticmethod
    def warm(kernel, *args, **options):
        for _ in range(LAUNCHES_PER_RECORDING + 1):
            kernel[(1,)](*args, **options)
        assert kernel._shortcut._launches % LAUNCHES_PER_RECORDING == 0

    @pytest.mark.parametrize("cooperative", [False, True])
    def test_the_library_is_given_what_python_gives_it(self, gpu, torch, scale, cooperative):
        options = {"num_warps": 2, "launch_cooperative_grid": cooperative}
        self.warm(scale, Tensor(), 3, 1.0, False, **options)
        torch.streams[0], arguments = 77, (Tensor(address=0x4400), -5, 0.1, True)
        scale[4, 5, 6](*arguments, **options)
        assert scale._shortcut._launches == LAUNCHES_PER_RECORDING
        scale.run(*arguments, grid=(4, 5, 6), warmup=False, **options)
        native, python = gpu.launches[-2:]
        assert native == python and (native.grid, native.stream) == ((4, 5, 6), 77) and native.shared
        assert b"".join(native.parameters) == struct.pack("=Qif?QQ", 0x4400, -5, 0.1, True, 0, 0)

    def test_it_goes_to_its_tensors_device_and_leaves_the_threads(self, gpu, scale):
        def launch_on_both():
            before = gpu.current_device()
            for device in (1, 0):
                scale[(1,)](Tensor(f"cuda:{device}"), 3, 1.0, False)
            return gpu.current_device() == before

        self.warm(scale, Tensor("cuda:0"), 3, 1.0, False)
        self.warm(scale, Tensor("cuda:1"), 3, 1.0, False)
        with ThreadPoolExecutor(1) as thread:
            assert launch_on_both() and thread.submit(launch_on_both).result()
        assert scale._shortcut._launches == 2 * LAUNCHES_PER_RECORDING
        assert [(each.device, each.stream - STREAM) for each in gpu.launches[-4:]] == [(1, 1), (0, 0)] * 2

    def test_a_torch_that_starts_later_gives_its_stream(self, gpu, torch, scale):
        torch.cuda.is_initialized = lambda: False
        self.warm(scale, Tensor(), 3, 1.0, False)
        torch.cuda.is_initialized = lambda: True
        scale[(1,)](Tensor(), 3, 1.0, False)
        assert [each.stream for each in gpu.launches[-2:]] == [0, STREAM]

    def test_its_errors_are_pythons(self, gpu, scale):
        self.warm(scale, Tensor(), 3, 1.0, False)
        with pytest.raises(ValueError, match="along axis 1; put the long dimension on axis 0"):
            scale[1, 70000](Tensor(), 3, 1.0, False)
        gpu["launch_status"] = 720
        with pytest.raises(TargetError, match=r"cannot launch scale on cuda:0.*make it smaller"):
            scale[(1,)](Tensor(), 3, 1.0, False)
        assert scale._shortcut._launches == LAUNCHES_PER_RECORDING

    def test_a_tuned_kernel_is_launched_natively_too(self, gpu, scale):
        tuned = terrazzo.autotune([terrazzo.Config({}, num_warps=n) for n in (1, 2)], ["n"], rep=1)(scale)
        self.warm(tuned, Tensor(), 3, 1.0, False)
        assert gpu.launches[-1] == gpu.launches[-2]
