"""Targets, options, metadata, and the errors for what cannot be compiled."""

import re

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from llvmlite import binding
from terrazzo.errors import CompilationError, OutOfResources, TargetError
from terrazzo.plugin import Target
from terrazzo_amd import generation, hsaco
from terrazzo_amd.chips import RELATIVES

X = np.zeros(1024, np.float32)


@terrazzo.jit
def double(x, n):
    i = tl.arange(0, 1024)
    tl.store(x + i, tl.load(x + i, i < n) * 2)


@terrazzo.jit
def square(x, M: tl.constexpr, K: tl.constexpr):
    rows, depth = tl.arange(0, M), tl.arange(0, K)
    a = tl.load(x + rows[:, None] * K + depth[None, :]).to(tl.float16)
    tl.store(x + rows[:, None] * M + rows[None, :], tl.dot(a, a.T))


def test_the_outputs_and_the_metadata(compile_for):
    kernel = compile_for("gfx942:sramecc+:xnack-", double, X, 1000, num_warps=2)
    assert kernel.metadata.target == Target("hip", "gfx942", 64)
    assert all(name in kernel.asm for name in ("ttir", "llir", "amdgcn", "hsaco"))
    assert kernel.kernel == kernel.asm["hsaco"]
    assert re.search(r"\.file\s.*test_compile\.py", kernel.asm["amdgcn"])
    described = hsaco.kernel_metadata(kernel.kernel)
    assert (described[".wavefront_size"], described[".max_flat_workgroup_size"]) == (64, 128)
    arguments = [(each[".offset"], each[".size"]) for each in described[".args"]]
    assert arguments == [(0, 8), (8, 4), (16, 8), (24, 8)]
    assert re.search(rf"\.vgpr_count: +{kernel.n_regs}\n", kernel.asm["amdgcn"])
    assert kernel.n_spills == 0


@pytest.mark.parametrize("arch", RELATIVES)
def test_related_chips_get_their_own_code(compile_for, arch):
    kernel = compile_for(arch, square, X, 16, 16)
    assert f"amdgcn-amd-amdhsa--{arch}".encode() in kernel.kernel
    assert "llvm.amdgcn.wmma" in kernel.asm["llir"]


@pytest.mark.parametrize("arch", ["gfx906", "gfx9999", "gfx942:fast+", "gfx942:"])
def test_unknown_chips(compile_for, arch):
    with pytest.raises(TargetError, match="gfx90a, gfx942"):
        compile_for(arch, double, X, 1)
    source = terrazzo.compiler.ASTSource(double, {"x": "*fp32", "n": "i32"})
    with pytest.raises(TargetError, match="gfx90a, gfx942"):
        terrazzo.compile(source, target=Target("hip", arch, 64))


def test_waves_per_eu_limits_registers_and_spills_are_counted(compile_for):
    free, tight = (compile_for("gfx942", square, X, 256, 32, waves_per_eu=waves) for waves in (0, 8))
    assert tight.n_regs <= 64 < free.n_regs
    assert tight.n_spills > free.n_spills == 0


@pytest.mark.parametrize(
    "option",
    [
        {"waves_per_eu": -1},
        {"waves_per_eu": '2" x'},
        {"matrix_instr_nonkdim": 8},
        {"kpack": 3},
        {"num_warps": 64},
    ],
)
def test_bad_options(compile_for, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        compile_for("gfx942", double, X, 1, **option)


def test_limits(compile_for):
    with pytest.raises(OutOfResources, match="threads: the kernel needs 2048 and the limit is 1024"):
        compile_for("gfx942", double, X, 1, num_warps=32)
    assert compile_for("gfx1100", double, X, 1, num_warps=32).metadata.num_warps == 32
    with pytest.raises(OutOfResources, match=r"shared memory.*limit is 65536"):
        compile_for("gfx942", square, X, 128, 512, num_warps=8)


def test_inline_assembly_is_refused_at_its_line(compile_for):
    @terrazzo.jit
    def kernel(x):
        tl.store(x, tl.inline_asm_elementwise("v_mov_b32 $0, $1", "=v,v", [tl.load(x)], tl.float32, True, 1))

    with pytest.raises(
        CompilationError, match=r"(?s)v_mov_b32.*inline assembly cannot be compiled for gfx942"
    ):
        compile_for("gfx942", kernel, X)


@tl.core.extern
def call(symbol, value, _semantic=None):
    symbols = {(tl.float32,): (symbol.value, tl.float32)}
    return tl.core.extern_elementwise("", "", [value], symbols, True, _semantic=_semantic)


@terrazzo.jit
def calling(x, SYMBOL: tl.constexpr):
    tl.store(x, call(SYMBOL, tl.load(x)))


@pytest.mark.parametrize(
    ("symbol", "message"),
    [
        ("absent", "no library defines 'absent'"),
        ("llvm.amdgcn.workitem.id.y", "incorrect return type"),
        ("llvm.nvvm.ex2.approx.f", "Cannot select"),
        ("llvm.amdgcn.absent", "llvm.amdgcn.absent"),
    ],
)
def test_llvm_cannot_end_the_process(compile_for, symbol, message):
    with pytest.raises(CompilationError, match=message):
        compile_for("gfx942", calling, X, symbol)
    assert "v_fract_f32" in compile_for("gfx942", calling, X, "llvm.amdgcn.fract.f32").asm["amdgcn"]


@pytest.mark.parametrize("linker", ["builtin", ""])
def test_a_function_from_a_library(simulate, write, monkeypatch, linker):
    library = write(
        "halve.ll", "define float @halve(float %x) noinline {\n%y = fmul float %x, 0.5\nret float %y\n}"
    )
    simulate("gfx1100")
    monkeypatch.setenv("TERRAZZO_HIP_LLD_PATH", linker)
    x = np.full(1, 3, np.float32)
    calling[(1,)](x, "halve", extern_libs={"halve": library})
    assert x == 1.5


def test_a_launch_with_no_device_suggests_the_simulator(monkeypatch):
    monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", "gfx950")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "")
    with pytest.raises(TargetError, match=r"no such device.*TERRAZZO_SIMULATE"):
        double[(1,)](X, 1)


def test_the_dump_knob(compile_for, monkeypatch, capsys):
    monkeypatch.setenv("AMDGCN_ENABLE_DUMP", "1")
    compile_for("gfx1201", double, X, 7, num_warps=1)
    assert "s_endpgm" in capsys.readouterr().out


def test_the_second_try_at_scheduling_reaches_the_kernel_or_fails(compile_for, copy):
    llir = compile_for("gfx942", copy, np.float32, np.float32).asm["llir"]
    kernel = binding.parse_assembly(generation._scheduled_for_registers(llir)).get_function("copy")
    assert b'"amdgpu-sched-strategy"="iterative-minreg"' in b" ".join(kernel.attributes)
    with pytest.raises(CompilationError, match="no group of attributes"):
        generation._scheduled_for_registers("define amdgpu_kernel void @bare() {\n  ret void\n}")
