"""C compiled against cuda.h, and a stand-in for NVIDIA's driver."""

import ctypes
import os
import shutil
import sys
from pathlib import Path

import pytest
from needs import require
from stand_ins import StandIn, build


@pytest.fixture(scope="session")
def cuda_headers():
    """The folders that hold a cuda.h: those of NVIDIA's runtime wheel, and of a toolkit."""
    wheels = [Path(folder, "nvidia/cuda_runtime/include") for folder in sys.path]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    folders = [folder for folder in (*wheels, toolkit) if (folder / "cuda.h").is_file()]
    require("elf toolchain")
    if not folders:
        pytest.skip("needs cuda.h from nvidia-cuda-runtime-cu12")
    return folders


@pytest.fixture(scope="session")
def stand_in_binary(cuda_headers, tmp_path_factory):
    source = Path(__file__).parents[1] / "nvidia" / "stand_in.c"
    return build(source, tmp_path_factory.mktemp("driver"), f"-I{cuda_headers[0]}")


class CUDA(StandIn):
    reported = ctypes.c_void_p, ctypes.c_int

    def text(self, name):
        return ctypes.string_at(ctypes.addressof(self.variable(name)))

    def current_device(self):
        device = ctypes.c_int(-1)
        self.library.cuCtxGetDevice(ctypes.byref(device))
        return device.value

    def describe(self, address, device):
        from terrazzo_nvidia.libcuda import LaunchAttribute, LaunchConfig

        config = LaunchConfig.from_address(address)
        attributes = ctypes.cast(config.attrs, ctypes.POINTER(LaunchAttribute))[: config.numAttrs]
        return {
            "grid": (config.gridDimX, config.gridDimY, config.gridDimZ),
            "block": (config.blockDimX, config.blockDimY, config.blockDimZ),
            "shared": config.sharedMemBytes,
            "stream": config.hStream or 0,
            "attributes": {each.id: each.value[0] for each in attributes},
        }


@pytest.fixture
def cuda(stand_in_binary, tmp_path, monkeypatch):
    """A machine with two sm_90 devices that nothing has initialised. Each copy of the library is new."""
    path = shutil.copy(stand_in_binary, tmp_path / "libcuda.so.1")
    (tmp_path / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    monkeypatch.setenv("TERRAZZO_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return CUDA(path, monkeypatch)
