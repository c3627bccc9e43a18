"""Architectures, options, and what the cubins of the examples need. Nothing here runs."""

import re

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from needs import HERE
from terrazzo.errors import CompilationError, OutOfResources, TargetError
from terrazzo.plugin.registry import registry
from terrazzo_nvidia.chips import CHIPS


@terrazzo.jit
def squared(x, N: tl.constexpr):
    at = x + tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))


@terrazzo.jit
def axpy(x, a):
    i = x + tl.arange(0, 128)
    tl.store(i, a * tl.load(i) + 1)


@pytest.mark.parametrize("name", ["sm90", "sm_90", "sm_90a", "sm90a", "90"])
def test_architecture_names(name):
    assert registry().parse_architecture(name) == terrazzo.GPUTarget("cuda", 90, 32)


@pytest.mark.parametrize("name", ["sm75", "sm_91", "sm90b", "sm", "900"])
def test_unknown_architectures_list_the_known(name):
    with pytest.raises(TargetError, match="sm80, sm86"):
        registry().parse_architecture(name)


@pytest.mark.parametrize("capability", CHIPS)
def test_every_chip_gets_a_cubin_with_tensor_core_code(compile_for, capability):
    compiled = compile_for(capability, squared, np.float16, 32)
    assert list(compiled.asm) == ["ttir", "llir", "ptx", "cubin"]
    sass = compiled.asm["sass"]
    assert re.search(rf"EF_CUDA_SM{capability}\b|\.target\s+sm_{capability}a", sass) and "HMMA" in sass


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("num_warps", 3),
        ("num_warps", 64),
        ("num_ctas", 0),
        ("maxnreg", 0),
        ("maxnreg", "all"),
        ("ptx_options", 3),
    ],
)
def test_bad_options_are_named(compile_for, option, value):
    with pytest.raises(ValueError, match=f"{option} must be"):
        compile_for(80, axpy, np.float32, 2.0, **{option: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ptx_version": 70}, "ptx_version must be from 78"),
        ({"ptx_options": "--no-such-switch"}, "(?s)ptxas exited.*no-such-switch"),
        ({"ptx_options": "'"}, "cannot read ptx_options"),
    ],
)
def test_options_that_ptxas_cannot_take(compile_for, options, message):
    with pytest.raises(CompilationError, match=message):
        compile_for(80, axpy, np.float32, 2.0, **options)


def test_fusion_is_an_option(compile_for):
    fused, apart = (compile_for(80, axpy, np.float32, 2.0, enable_fp_fusion=on) for on in (True, False))
    assert "FFMA" in fused.asm["sass"] and "FFMA" not in apart.asm["sass"]


def test_the_counts_are_those_that_ptxas_reports(compile_for, monkeypatch, capsys):
    monkeypatch.setenv("TERRAZZO_DUMP_PTXAS_LOG", "1")
    monkeypatch.setenv("TERRAZZO_ALWAYS_COMPILE", "1")
    for arch, maxnreg in [(80, None), (90, 32), (120, 32)]:
        compiled, log = compile_for(arch, squared, np.float16, 64, maxnreg=maxnreg), capsys.readouterr().out
        assert f"Used {compiled.n_regs} registers" in log and f" {4 * compiled.n_spills} bytes stack" in log
        assert (compiled.n_regs == 32 and compiled.n_spills > 0) == bool(maxnreg)
        assert compiled.metadata.shared >= 64 * 64 * 2


def test_a_kernel_that_must_spill_has_all_the_registers(compile_for):
    @terrazzo.jit
    def decayed(x, n):
        i, total = tl.arange(0, 16384), tl.zeros((16384,), tl.float32)
        for row in range(n):
            total = total * 0.5 + tl.load(x + row * 16384 + i)
        tl.store(x + i, total)

    assert compile_for(80, decayed, np.float32, 5, num_warps=1).n_regs == 255


def test_too_much_shared_memory_for_the_chip(compile_for):
    with pytest.raises(OutOfResources, match=f"shared memory.* the limit is {99 * 1024}"):
        compile_for(86, squared, np.float32, 256, num_warps=32)


def test_line_info(compile_for):
    compiled = compile_for(90, axpy, np.float32, 2.0)
    assert re.search(rf"\.loc\s+1 {axpy.starting_line_number + 2} ", compiled.asm["ptx"])
    assert b".debug_line" in compiled.asm["cubin"] and __file__.replace("\\", r"\134") in compiled.asm["ptx"]
    with terrazzo.knobs.compilation.scope():
        terrazzo.knobs.compilation.disable_line_info = True
        compiled = compile_for(90, axpy, np.float32, 2.0)
    assert ".loc" not in compiled.asm["ptx"] and b".debug_line" not in compiled.asm["cubin"]


@pytest.mark.parametrize("name", ['größe "%s"\n', "vprintf", "7", "_"])
def test_any_name_and_any_text(name, write):
    source = """
        import terrazzo, terrazzo.language as tl

        def kernel(x):
            tl.device_print('ü "%s" $0 \\\\', x)
            tl.device_assert(x > 0, 'ü "%n"')
    """
    folder = 'a "földer"\\' if HERE["posix files"] else "a földer"
    scope, path = {"__name__": "odd"}, write(f"{folder}/größe.py", source)
    exec(compile(path.read_text("utf-8"), path, "exec"), scope)
    kernel = terrazzo.jit(scope["kernel"], repr=lambda _: name)
    compiled = kernel.warmup(2, grid=(1,), arch="sm80", debug=True)
    assert f".entry {compiled.metadata.symbol}(" in compiled.asm["ptx"] and compiled.n_regs > 0


EXAMPLES = {
    "vector_add": ("add_kernel", [np.float32] * 3 + [4096, 1024]),
    "softmax": ("softmax_kernel", [np.float32] * 2 + [4096, 4096]),
    "layer_norm": ("layer_norm_kernel", [np.float16] * 4 + [4096, 1e-5, 4096]),
    "matmul": ("matmul_kernel", [np.float16] * 3 + [1024] * 3 + [1024, 1] * 3 + [128, 128, 32]),
    "attention": ("attention_kernel", [np.float16] * 4 + [1024, 0.125, 64, True, 64, 64]),
}


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_spill_nothing_and_move_128_bits_at_a_time(compile_for, example, name, arch):
    kernel, arguments = EXAMPLES[name]
    compiled = compile_for(arch, getattr(example(name), kernel), *arguments)
    accesses = re.findall(r"\b(?:LDG|STG)\.\S+", compiled.asm["sass"])
    assert compiled.n_spills == 0 and accesses
    narrow = [access for access in accesses if ".128" not in access]
    # Where its `% N` wraps within a vector, matmul takes a rolled loop in place of that one copy.
    copies = re.findall(r"\bLDGSTS\S*\.128", compiled.asm["sass"]) if name == "matmul" else []
    assert {*narrow} <= {"LDG.E.U16"} and len(narrow) <= len(copies)
