"""Code of one system on another, and what the GPU plugins look for on each."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import aot
from terrazzo.errors import TargetError
from terrazzo.host.systems import TITLES, system

OTHERS = [
    name for name in TITLES if name != system.name and (name != "windows" or system.machine == "x86_64")
]


def fresh_kernel():
    @terrazzo.jit
    def double(x):
        tl.store(x + tl.arange(0, 64), 2 * tl.load(x + tl.arange(0, 64)))

    return double


@pytest.mark.parametrize("other", OTHERS)
def test_one_cache_keeps_systems_apart_and_a_bundle_names_its_own(other, python, write, tmp_path):
    program = """
        import sys, numpy as np, terrazzo, terrazzo.language as tl
        from terrazzo import aot
        from terrazzo_cpu.chips import Chip, host_chip

        @terrazzo.jit
        def double(x):
            tl.store(x, 2 * tl.load(x))

        x = np.ones(1, np.float32)
        if sys.argv[1:]:
            host_chip()
            Chip.system = sys.argv[1]
            aot.save("foreign.tzb", [double.warmup(x, grid=(1,))])
        else:
            double[(1,)](x)
            assert x[0] == 2
    """
    python(path := write("program.py", program), other, TERRAZZO_CACHE_DIR="cache")
    python(path, TERRAZZO_CACHE_DIR="cache")
    with pytest.raises(TargetError, match=f"compiled for {TITLES[other]}, and this is {TITLES[system.name]}"):
        aot.load(tmp_path / "foreign.tzb")["double"][(1,)](np.ones(1, np.float32))


def test_an_object_for_c_is_refused_where_it_could_not_be_linked(tmp_path):
    kernel = fresh_kernel().warmup(np.float32, grid=(1,), arch="apple-m1")
    with pytest.raises(TargetError, match="only for Linux, and apple-m1 here means macOS"):
        aot.export_c(kernel, tmp_path / "double.h")


def test_without_any_ptxas_there_is_ptx_and_the_simulator(simulate, monkeypatch, tmp_path):
    tools = pytest.importorskip("terrazzo_nvidia.tools")
    monkeypatch.setattr(tools.Ptxas, "systems", OTHERS)
    monkeypatch.setattr(tools.Ptxas, "candidates", lambda _: [])
    simulate("sm90")
    kernel = fresh_kernel()[(1,)](x := np.arange(64, dtype=np.float32))
    assert x.tolist() == [*range(0, 128, 2)] and ".target sm_90" in kernel.asm["ptx"]
    for needs_a_cubin in (lambda: kernel.asm["cubin"], lambda: aot.save(tmp_path / "k.tzb", [kernel])):
        with pytest.raises(
            TargetError, match=rf"ptxas.*exists only on .*, and this is {TITLES[system.name]}"
        ):
            needs_a_cubin()


@pytest.mark.parametrize(("plugin", "what"), [("nvidia.libcuda", "NVIDIA's driver"), ("amd.libhip", "HIP")])
def test_macos_has_neither_vendors_driver(plugin, what, monkeypatch):
    module = pytest.importorskip(f"terrazzo_{plugin}")
    monkeypatch.setattr(system, "name", "macos")
    monkeypatch.setattr(module, "_load", module._load.__wrapped__)
    assert not module.has_device()
    with pytest.raises(TargetError, match=f"{what} exists only on Linux and Windows, and this is macOS"):
        module.library()


def test_where_the_drivers_are_looked_for_on_windows(write, tmp_path, monkeypatch):
    libcuda, libhip = (pytest.importorskip(f"terrazzo_{x}") for x in ("nvidia.libcuda", "amd.libhip"))
    monkeypatch.setattr(system, "name", "windows")
    monkeypatch.setenv("TERRAZZO_LIBCUDA_PATH", str(tmp_path))
    with pytest.raises(TargetError, match=r"nvcuda\.dll"):
        libcuda.library()
    in_sdk = write("AMD ROCm/bin/amdhip64_6.dll", "")
    monkeypatch.setenv("HIP_PATH", str(tmp_path / "AMD ROCm"))
    assert [*libhip._candidates()][-3:] == [str(in_sdk), "amdhip64_7.dll", "amdhip64_6.dll"]
