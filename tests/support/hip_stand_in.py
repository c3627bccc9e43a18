"""A stand-in for HIP's runtime."""

import ctypes
import shutil
from pathlib import Path

import pytest
from stand_ins import StandIn, build


@pytest.fixture(scope="session")
def hip_stand_in_binary(tmp_path_factory):
    return build(Path(__file__).parents[1] / "amd" / "stand_in.c", tmp_path_factory.mktemp("hip"))


class HIP(StandIn):
    reported = ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p

    def current_device(self):
        return self.library.current_device()

    def describe(self, sizes, stream):
        shape = {"grid": tuple(sizes[:3]), "block": tuple(sizes[3:6]), "shared": sizes[6]}
        return shape | {"cooperative": bool(sizes[7]), "stream": stream or 0}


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
    return HIP(path, monkeypatch)
