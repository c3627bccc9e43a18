"""What libraries ask Triton about NVIDIA's tools and GPUs."""

import re
import subprocess

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from stand_ins import Tensor
from terrazzo.errors import TargetError
from terrazzo_nvidia import compat


@pytest.fixture
def clear():
    @terrazzo.jit
    def clear(x):
        tl.store(x, 0)

    return clear


def test_ptxas_is_the_one_that_assembles_kernels(clear):
    kernel, ptxas = clear.warmup(np.float32, grid=(1,), arch="sm90"), compat.get_ptxas(90)
    assert kernel.metadata.assembler.startswith(ptxas.path)
    assert f"release {ptxas.version}," in subprocess.check_output([ptxas.path, "--version"], text=True)
    assert [compat.ptx_get_version(release) for release in ("11.8", "12.4", "12.8", "13.0")] == [
        78,
        84,
        87,
        90,
    ]


def test_a_cubin_is_disassembled(clear, tmp_path):
    (file := tmp_path / "clear.cubin").write_bytes(clear.warmup(np.float32, grid=(1,), arch="sm80").kernel)
    for name in (None, "clear"):
        assert re.search(r"STG.*EXIT", compat.extract(file, name), re.DOTALL)
    with pytest.raises(ValueError, match="no kernel 'other'; it has clear"):
        compat.extract(file, "other")


def test_peak_rates_are_those_of_the_data_sheet(cuda):
    """The stand-in has the 132 multiprocessors of an H100 SXM."""
    assert compat.get_max_tensorcore_tflops(tl.bfloat16, 1_830_000) == pytest.approx(989.4, abs=0.1)
    assert compat.get_max_tensorcore_tflops(tl.float32, 1_830_000) == pytest.approx(494.7, abs=0.1)
    assert compat.get_max_simd_tflops(tl.float32, 1_980_000) == pytest.approx(66.9, abs=0.1)
    assert compat.get_max_simd_tflops(tl.float16, 1_980_000) == pytest.approx(133.8, abs=0.1)
    with pytest.raises(TargetError, match="fp64 is not known"):
        compat.get_max_simd_tflops(tl.float64, 1)


def test_the_library_and_a_kernels_handle_are_found(cuda, clear, tmp_path):
    assert str(tmp_path.resolve()) in compat.libcuda_dirs()
    kernel = clear[(1,)](Tensor("cuda:0"))
    assert int(kernel.function) == kernel.function.function != 0
