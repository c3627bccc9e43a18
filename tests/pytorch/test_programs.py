"""The alias and `--cuda-as-cpu` cannot be undone, so the tests in programs/ run in processes of their own."""

import importlib.util
import os
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch"),
    pytest.mark.needs("elf toolchain"),
]

PROGRAMS = Path(__file__).with_name("programs")
ALIASED = ("-m", "terrazzo", "run")
THOROUGH = bool(os.environ.get("TERRAZZO_TEST_ALL_OF_PYTORCH"))
USERS_KERNELS = ("user_kernels.py", "storages.py", "changes.py", "generated.py")


@pytest.fixture
def inductor(tmp_path):
    """Environment variables that give Inductor a cache of the test's own, and make it start quickly."""
    settings = {"CACHE_DIR": tmp_path, "COMPILE_THREADS": 1, "VEC_ISA_OK": 1}
    return {f"TORCHINDUCTOR_{name}": value for name, value in settings.items()}


@pytest.fixture
def check(python, inductor):
    """`check(start, *files)` runs pytest on those files, with Python started so."""

    def check(start, *files):
        chosen = "" if THOROUGH else "not thorough"
        options = "-q", "-p", "no:cacheprovider", "--confcutdir", PROGRAMS, "-m", chosen
        paths = "-o", f"pythonpath={PROGRAMS.parents[2]}", *[PROGRAMS / file for file in files]
        return python(*start, "-m", "pytest", *options, *paths, **inductor)

    return check


def test_inductors_kernels_need_no_cpp_compiler(check, inductor):
    del inductor["TORCHINDUCTOR_VEC_ISA_OK"]
    inductor["CXX"] = "no-such-compiler"
    check(ALIASED, "inductor.py")


def test_users_kernels_and_gpu_binaries_with_the_alias(check):
    same_code = () if THOROUGH else ("storages.py",)  # the alias changes only how a launch is found
    check(
        ALIASED,
        *[file for file in USERS_KERNELS if file not in same_code],
        "aliased_kernels.py",
        "binaries.py",
    )


def test_users_kernels_without_the_alias(check):
    check((), *USERS_KERNELS)


def test_pytorchs_caches_give_no_stale_kernel(python, inductor):
    runs = [python(*ALIASED, PROGRAMS / "edited.py", factor, **inductor).stdout.split() for factor in (2, 3)]
    assert runs == [["2.0", "2.0", "0"], ["3.0", "3.0", "2"]]


def test_cuda_as_cpu(check):
    done = check((*ALIASED, "--cuda-as-cpu"), "cuda_as_cpu.py", "cuda_operators.py")
    assert done.stderr.count("redirected") == 1


@pytest.mark.parametrize("imports", ["torch._dynamo, terrazzo", "terrazzo, torch._dynamo"])
def test_dynamo_is_adapted_whichever_is_imported_first(python, imports):
    program = f"import {imports}; assert terrazzo.JITFunction.run._torchdynamo_inline"
    assert not python(*ALIASED * imports.startswith("torch"), "-c", program).stderr


@pytest.mark.parametrize(
    "missing",
    ["torch._C._dynamo.eval_frame._FrameExecStrategy", "torch._C._functionalization.get_view_meta_sequence"],
)
def test_a_launch_breaks_the_graph_where_a_hook_does_not_fit(python, missing):
    assert python(PROGRAMS / "misfit.py", missing).stdout.split() == ["3.0", "refused"]


def test_pytorchs_own_node_is_refused_where_its_hooks_do_not_fit(python, write):
    write("torch/__init__.py", "")
    write(
        "torch/_higher_order_ops/triton_kernel_wrap.py",
        "triton_kernel_wrapper_mutation = type('Node', (), {'__call__': print})()",
    )
    program = (
        "import torch._higher_order_ops.triton_kernel_wrap as wrap; wrap.triton_kernel_wrapper_mutation()"
    )
    assert "cannot put a kernel in a graph" in python(*ALIASED, "-c", program, status=1).stderr


def test_installing_too_late_for_pytorch_is_reported(python):
    program = """
import sys, types, terrazzo
sys.modules['torch._dynamo'] = types.ModuleType('torch._dynamo')
terrazzo.compat.install()
"""
    assert "before importing other libraries" in python("-c", program).stderr


def test_a_pytorch_that_cannot_be_adapted_is_reported_and_still_imports(python, write):
    write("torch/__init__.py", "")
    write("torch/_higher_order_ops/triton_kernel_wrap.py", "")
    done = python(*ALIASED, "-c", "import torch._higher_order_ops.triton_kernel_wrap")
    assert "cannot adapt torch._higher_order_ops.triton_kernel_wrap" in done.stderr
