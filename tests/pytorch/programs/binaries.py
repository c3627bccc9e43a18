"""PyTorch's own launchers, given our GPU binaries. With no device, what they would pass is recorded."""

import importlib.util
import re
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.runtime_utils import triton_hash_to_path_key
from triton.backends.compiler import GPUTarget

TARGETS = {"nvidia": GPUTarget("cuda", 80, 32), "amd": GPUTarget("hip", "gfx942", 64)}
WIDTHS = {"O": 8, "i": 4, "l": 8, "f": 4}


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    pytest.importorskip(f"terrazzo_{request.param}")
    monkeypatch.setattr(torch.version, "hip", "7.0" if request.param == "amd" else None)
    return TARGETS[request.param]


@triton.jit
def fill(out, n, offset, value, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + offset + i, value.to(tl.float32), i < n)


def compiled(target, value_type):
    signature = {"out": "*fp32", "n": "i32", "offset": "i64", "value": value_type, "BLOCK": "constexpr"}
    return triton.compile(triton.compiler.ASTSource(fill, signature, {"BLOCK": 128}), target)


def static_launcher(kernel, cache, monkeypatch):
    """What Inductor makes of a kernel whose binary lies where it looks, as a cache manager may arrange."""
    backend = kernel.metadata.target.backend
    form = "cubin" if backend == "cuda" else "hsaco"
    folder = cache / triton_hash_to_path_key(kernel.hash)
    folder.mkdir()
    (folder / f"fill.{form}").write_bytes(kernel.asm[form])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    return triton_heuristics.StaticTritonCompileResult.can_statically_launch(
        kernel, {}, {"device_type": backend}, triton_heuristics.HeuristicType.POINTWISE
    )


def parameter_widths(kernel):
    if "ptx" in kernel.asm:
        entry = re.search(r"\.entry fill\((.*?)\)", kernel.asm["ptx"], re.S)[1]
        return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
    described = re.findall(r"\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", kernel.asm["amdgcn"])
    return [int(size) for size, kind in described if not kind.startswith("hidden")]


def test_the_static_launcher_passes_what_the_binary_takes(target, tmp_path, monkeypatch):
    if target.backend == "hip" and not importlib.util.find_spec(
        "torch._inductor.runtime.static_triton_launcher"
    ):
        pytest.skip("this release of PyTorch has a static launcher only for NVIDIA")
    kernel, launches = compiled(target, "fp32"), []
    launcher = static_launcher(kernel, tmp_path, monkeypatch)
    recorder = SimpleNamespace(_launch_kernel=lambda *call: launches.append(call))
    monkeypatch.setattr(torch._C, "_StaticCudaLauncher", recorder, raising=False)
    launcher.function = 1
    launcher.run(1, 1, 1, 0, 0x1000, 5, 0, 1.5)
    ((*_, warps, shared, types, _, _),) = launches
    assert [WIDTHS[type] for type in types] == parameter_widths(kernel)
    assert (launcher.name, warps, shared) == (kernel.metadata.symbol, 4, kernel.metadata.shared)


def test_a_binary_with_another_layout_is_kept_from_pytorchs_launchers(target, tmp_path, monkeypatch):
    kernel = compiled(target, "fp16")
    assert parameter_widths(kernel)[3] == 2  # PyTorch would pass four bytes
    assert static_launcher(kernel, tmp_path, monkeypatch) is None
    with pytest.raises(triton.TritonError, match="cannot launch fill: it takes a fp16"):
        triton_heuristics.CachingAutotuner.save_gpu_kernel(None, 0, SimpleNamespace(bin=kernel))
