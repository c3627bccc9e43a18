"""What libraries import from Triton about NVIDIA's GPUs and tools."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from terrazzo.errors import TargetError
from terrazzo.host.systems import system
from terrazzo.plugin.tools import dotted

from terrazzo_nvidia import libcuda, tools
from terrazzo_nvidia.backend import CUDABackend as CUDABackend
from terrazzo_nvidia.backend import CUDAOptions as CUDAOptions
from terrazzo_nvidia.chips import chip_for
from terrazzo_nvidia.driver import CUDADriver

CudaDriver = CUDADriver

#: Multiply-adds that a multiprocessor does in a cycle, by compute capability: dense 16-bit ones on its
#: tensor cores, and 16-bit and 32-bit ones without them.
_TENSOR_RATES = {80: 1024, 86: 512, 87: 1024, 89: 512, 90: 2048, 100: 4096, 120: 512}
_HALF_RATES = {80: 256, 86: 128, 87: 256, 89: 128, 90: 256, 100: 128, 120: 128}
_SINGLE_RATES = {80: 64, 86: 128, 87: 128, 89: 128, 90: 128, 100: 128, 120: 128}


class NvidiaTool(NamedTuple):
    path: str
    #: The release of CUDA, as "12.9".
    version: str


def get_ptxas(arch: int) -> NvidiaTool:
    """The assembler that kernels for this compute capability are given to."""
    program = tools.Ptxas(chip_for(arch)).locate()
    return NvidiaTool(program.path, dotted(program.version[:2]))


def get_ptxas_version(arch: int = 80) -> str:
    return tools.Ptxas(chip_for(arch)).run(["--version"], {}).stdout


def ptx_get_version(cuda_version: str) -> int:
    return tools.newest_ptx(tuple(map(int, cuda_version.split("."))))


def sm_arch_from_capability(capability: int) -> str:
    return chip_for(capability).name


def libcuda_dirs() -> list[str]:
    """The folder that the driver's library is loaded from. Empty if there is no driver."""
    if libcuda.driver_version() is None:
        return []
    places = map(os.path.split, system.loaded_libraries())
    return sorted(
        {folder for folder, name in places if name.lower().startswith(("libcuda.so", "nvcuda.dll"))}
    )


def get_sass(cubin_asm: bytes, fun: str | None = None) -> str:
    """The listing of a cubin, or of its kernel `fun`."""
    listing = tools.disassemble(cubin_asm)
    if fun is None:
        return listing
    # nvdisasm starts a kernel with the first of these headings, and cuobjdump with the second.
    pieces = re.split(r"^(?://-+ \.text\.|\s*Function : )(\S+).*\n", listing, flags=re.MULTILINE)
    kernels = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    if fun not in kernels:
        raise ValueError(f"the cubin has no kernel {fun!r}; it has {', '.join(kernels)}")
    return kernels[fun]


def extract(file_path: str | os.PathLike[str], fun: str | None) -> str:
    return get_sass(Path(file_path).read_bytes(), fun)


def nvsmi(attrs: Sequence[str]) -> list[int]:
    """What `nvidia-smi` says of the first GPU. Callers catch the `FileNotFoundError` for a missing tool."""
    command = ["nvidia-smi", "--id=0", f"--query-gpu={','.join(attrs)}", "--format=csv,noheader,nounits"]
    return [int(field) for field in subprocess.check_output(command, text=True).split(",")]


def get_max_tensorcore_tflops(dtype: Any, clock_rate: float, device: int | None = None) -> float:
    """The peak for dense products, at a clock in kHz. 32-bit floats are multiplied as tf32."""
    return _peak(_TENSOR_RATES, clock_rate, device) * 2 / _itemsize(dtype, (1, 2, 4))


def get_max_simd_tflops(dtype: Any, clock_rate: float, device: int | None = None) -> float:
    """The peak without tensor cores, at a clock in kHz."""
    return _peak(_HALF_RATES if _itemsize(dtype, (2, 4)) == 2 else _SINGLE_RATES, clock_rate, device)


def _itemsize(dtype: Any, known: Sequence[int]) -> int:
    if dtype.itemsize not in known:
        raise TargetError(f"the peak rate for {dtype} is not known")
    return dtype.itemsize


def _peak(rates: Mapping[int, int], kilohertz: float, device: int | None) -> float:
    driver = CUDADriver()
    if not driver.is_active():
        raise TargetError(f"the peak rate is known only for NVIDIA's GPUs, and {driver.explain_absence()}")
    device = driver.get_current_device() if device is None else device
    capability = driver.capability(device)
    if (rate := rates.get(capability) or rates.get(capability // 10 * 10)) is None:
        raise TargetError(f"the peak rate of sm{capability} is not known")
    return 2 * rate * driver.get_device_properties(device)["multiprocessor_count"] * kilohertz / 1e9
