"""Compiling for a chip, and a stand-in for HIP's runtime."""

import ctypes
import importlib.util
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import terrazzo

if importlib.util.find_spec("terrazzo_amd") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def compile_for():
    """`compile_for(arch, kernel, *args, **options)` needs no device."""
    return lambda arch, kernel, *args, **options: kernel.warmup(*args, grid=(1,), arch=arch, **options)


@pytest.fixture(scope="session")
def hip_stand_in_binary(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    binary, source = tmp_path_factory.mktemp("hip") / "stand_in.so", Path(__file__).with_name("stand_in.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-Werror", source, "-o", binary], check=True)
    return binary


class StandIn:
    """The stand-in's variables are its items. `launches` has the first `widths` bytes of each parameter."""

    def __init__(self, path):
        self.library, self.launches, self.widths = ctypes.CDLL(str(path)), [], []
        #: Is given each launch, and may do the kernel's work.
        self.run = lambda launch: None
        types = ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
        self._callback = ctypes.CFUNCTYPE(None, *types)(self._record)
        ctypes.c_void_p.in_dll(self.library, "on_launch").value = ctypes.cast(
            self._callback, ctypes.c_void_p
        ).value

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value

    def _record(self, sizes, stream, parameters):
        launch = SimpleNamespace(
            grid=tuple(sizes[:3]),
            block=tuple(sizes[3:6]),
            shared=sizes[6],
            cooperative=bool(sizes[7]),
            stream=stream or 0,
            device=self.library.current_device(),
            parameters=[ctypes.string_at(parameters[k], width) for k, width in enumerate(self.widths)],
        )
        self.launches.append(launch)
        self.run(launch)


@pytest.fixture
def hip(hip_stand_in_binary, tmp_path, write, monkeypatch):
    """A machine with a gfx942, a gfx1100 and a gfx906, which nothing has initialised."""
    from terrazzo_amd import libhip

    path = shutil.copy(hip_stand_in_binary, tmp_path / "libamdhip64.so")
    for node, units in enumerate([0, 1216, 192, 240]):
        write(f"topology/{node}/properties", f"cpu_cores_count 0\nsimd_count {units}\n")
    monkeypatch.setattr(libhip, "TOPOLOGY", str(tmp_path / "topology"))
    monkeypatch.setenv("TERRAZZO_LIBHIP_PATH", str(path))
    for prefix in ("HIP", "ROCR", "CUDA"):
        monkeypatch.delenv(f"{prefix}_VISIBLE_DEVICES", raising=False)
    for name, fresh in vars(type(terrazzo.driver)()).items():
        monkeypatch.setattr(terrazzo.driver, name, fresh)
    return StandIn(path)
