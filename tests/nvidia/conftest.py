"""Compiling for a chip, C compiled against cuda.h, and a stand-in for NVIDIA's driver."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import terrazzo

if importlib.util.find_spec("terrazzo_nvidia") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def compile_for():
    """`compile_for(arch, kernel, *args, **options)`. An element type stands for an aligned tensor."""
    return lambda arch, kernel, *args, **options: kernel.warmup(*args, grid=(1,), arch=arch, **options)


@pytest.fixture(scope="session")
def cuda_headers():
    """The folders that hold a cuda.h: those of NVIDIA's runtime wheel, and of a toolkit."""
    wheels = [Path(folder, "nvidia/cuda_runtime/include") for folder in sys.path]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    folders = [folder for folder in (*wheels, toolkit) if (folder / "cuda.h").is_file()]
    if not folders or not shutil.which("g++"):
        pytest.skip("needs g++, and cuda.h from nvidia-cuda-runtime-cu12")
    return folders


@pytest.fixture(scope="session")
def stand_in_binary(cuda_headers, tmp_path_factory):
    binary, source = tmp_path_factory.mktemp("driver") / "stand_in.so", Path(__file__).with_name("stand_in.c")
    flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", "-Werror", f"-I{cuda_headers[0]}"]
    subprocess.run(["gcc", *flags, source, "-o", binary], check=True)
    return binary


class StandIn:
    """The stand-in's variables are its items. `launches` has the first `widths` bytes of each parameter."""

    def __init__(self, folder):
        from terrazzo_nvidia.libcuda import LaunchConfig

        self.folder, self.launches, self.widths = folder, [], []
        self.library = ctypes.CDLL(str(folder / "libcuda.so.1"))
        types = ctypes.POINTER(LaunchConfig), ctypes.POINTER(ctypes.c_void_p), ctypes.c_int
        self._callback = ctypes.CFUNCTYPE(None, *types)(self._record)
        self.variable("on_launch", ctypes.c_void_p).value = ctypes.cast(self._callback, ctypes.c_void_p).value

    def variable(self, name, type=ctypes.c_int):
        return type.in_dll(self.library, name)

    def __getitem__(self, name):
        return self.variable(name).value

    def __setitem__(self, name, value):
        self.variable(name).value = value

    def text(self, name):
        return ctypes.string_at(ctypes.addressof(self.variable(name)))

    def _record(self, config, parameters, device):
        config = config.contents
        launch = SimpleNamespace(
            grid=(config.gridDimX, config.gridDimY, config.gridDimZ),
            block=(config.blockDimX, config.blockDimY, config.blockDimZ),
            shared=config.sharedMemBytes,
            stream=config.hStream or 0,
            attributes={each.id: each.value[0] for each in config.attrs[: config.numAttrs]},
            parameters=[ctypes.string_at(parameters[k], width) for k, width in enumerate(self.widths)],
            device=device,
        )
        self.launches.append(launch)


@pytest.fixture
def cuda(stand_in_binary, tmp_path, monkeypatch):
    """A machine with two sm_90 devices that nothing has initialised. Each copy of the library is new."""
    shutil.copy(stand_in_binary, tmp_path / "libcuda.so.1")
    (tmp_path / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    monkeypatch.setenv("TERRAZZO_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, fresh in vars(type(terrazzo.driver)()).items():
        monkeypatch.setattr(terrazzo.driver, name, fresh)
    return StandIn(tmp_path)
