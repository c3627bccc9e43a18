"""PyTorch's own launchers, given our GPU binaries. With no device, what they would pass is recorded."""

import importlib.util
import pickle
import re
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import hints, triton_helpers, triton_heuristics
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


def compiled(target, value_type, **options):
    signature = {"out": "*fp32", "n": "i32", "offset": "i64", "value": value_type, "BLOCK": "constexpr"}
    return triton.compile(triton.compiler.ASTSource(fill, signature, {"BLOCK": 128}), target, options)


def static_launcher(kernel, cache, monkeypatch):
    """What Inductor makes of a kernel whose binary lies where it looks, as a cache manager may arrange."""
    backend = kernel.metadata.target.backend
    form = "cubin" if backend == "cuda" else "hsaco"
    folder = cache / triton_hash_to_path_key(kernel.hash)
    folder.mkdir()
    (folder / f"{kernel.name}.{form}").write_bytes(kernel.asm[form])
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


def test_inductor_compiles_a_kernel_and_a_worker_can_hand_it_back(target, tmp_path, monkeypatch):
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    device = hints.DeviceProperties(target.backend, 0, 100, target.arch, major=8, warp_size=target.warp_size)
    tuner = triton_heuristics.pointwise(
        size_hints={"x": 128},
        filename=str(tmp_path / "number.py"),
        triton_meta={
            "signature": {"out": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"},
            "device": device,
            "constants": {},
            "configs": [hints.AttrsDescriptorWrapper(divisible_by_16=(0, 1), equal_to_1=())],
        },
        inductor_meta={"grid_type": "Grid1D", "kernel_name": "number", "backend_hash": "hash"},
    )(number)
    result = pickle.loads(pickle.dumps(tuner._precompile_config(tuner.configs[0])))
    assert result.kernel.metadata.target == target

    launches = []
    monkeypatch.setattr(type(result.kernel), "_init_handles", lambda kernel: None)  # there is no device
    monkeypatch.setattr(type(result.kernel), "launch", lambda *call, **more: launches.append(call))
    out = torch.zeros(128)
    result.make_launcher()(out, 128, stream=0)
    ((_, grid, _, values, *_),) = launches
    assert (grid[0], values) == (triton.cdiv(128, result.config.kwargs["XBLOCK"]), [out.data_ptr(), 128])


@triton.jit
def number(out, xnumel, XBLOCK: tl.constexpr):
    x = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(out + x, x.to(tl.float32), x < xnumel)


@triton.jit
def clear(descriptor):
    descriptor.store([0, 0], tl.zeros([8, 16], tl.float32))


def test_a_descriptor_is_kept_from_the_static_launcher(target, tmp_path, monkeypatch):
    """That of PyTorch 2.14 would expand it with a function of Triton's own launcher."""
    source = triton.compiler.ASTSource(clear, {"descriptor": "tensordesc<fp32[8,16]>"})
    assert static_launcher(triton.compile(source, target), tmp_path, monkeypatch) is None


def test_a_binary_with_another_layout_is_kept_from_pytorchs_launchers(target, tmp_path, monkeypatch):
    kernel = compiled(target, "fp16")
    assert parameter_widths(kernel)[3] == 2  # PyTorch would pass four bytes
    assert static_launcher(kernel, tmp_path, monkeypatch) is None
    with pytest.raises(triton.TritonError, match="cannot launch fill: it takes a fp16"):
        triton_heuristics.CachingAutotuner.save_gpu_kernel(None, 0, SimpleNamespace(bin=kernel))


def test_the_static_launcher_is_given_no_cluster(tmp_path, monkeypatch):
    pytest.importorskip("terrazzo_nvidia")
    kernel = compiled(GPUTarget("cuda", 90, 32), "fp32", num_ctas=2)
    assert kernel.metadata.num_ctas == 2 and static_launcher(kernel, tmp_path, monkeypatch) is None
