"""Helpers for testing and timing kernels."""

from typing import Any

from terrazzo.runtime.tuning.timing import do_bench
from terrazzo.testing._assertions import assert_close
from terrazzo.testing._data import (
    dtypes,
    dtypes_with_bfloat16,
    float_dtypes,
    float_dtypes_with_bfloat16,
    int_dtypes,
    integral_dtypes,
    numpy_random,
    tma_dtypes,
    to_numpy,
    to_triton,
    torch_dtype_name,
    torch_dtypes,
    torch_float8_dtypes,
    uint_dtypes,
    unwrap_tensor,
)
from terrazzo.testing._knobs import default_knobs
from terrazzo.testing._process import ProcessResult, run_in_process
from terrazzo.testing._report import Benchmark, Mark, perf_report
from terrazzo.testing._targets import (
    get_current_target,
    is_ampere_or_newer,
    is_blackwell,
    is_blackwell_ultra,
    is_cpu,
    is_cuda,
    is_hip,
    is_hip_cdna,
    is_hip_cdna2,
    is_hip_cdna3,
    is_hip_cdna3_or_newer,
    is_hip_cdna4,
    is_hip_gfx1250,
    is_hip_rdna,
    is_hip_rdna3,
    is_hip_rdna4,
    is_hopper,
    is_hopper_or_newer,
    is_interpreter,
    is_sm12x,
    is_xpu,
    supports_tma,
    supports_ws,
)

__all__ = [
    "Benchmark",
    "Mark",
    "ProcessResult",
    "assert_close",
    "default_knobs",
    "do_bench",
    "dtypes",
    "dtypes_with_bfloat16",
    "float_dtypes",
    "float_dtypes_with_bfloat16",
    "get_current_target",
    "int_dtypes",
    "integral_dtypes",
    "is_ampere_or_newer",
    "is_blackwell",
    "is_blackwell_ultra",
    "is_cpu",
    "is_cuda",
    "is_hip",
    "is_hip_cdna",
    "is_hip_cdna2",
    "is_hip_cdna3",
    "is_hip_cdna3_or_newer",
    "is_hip_cdna4",
    "is_hip_gfx1250",
    "is_hip_rdna",
    "is_hip_rdna3",
    "is_hip_rdna4",
    "is_hopper",
    "is_hopper_or_newer",
    "is_interpreter",
    "is_sm12x",
    "is_xpu",
    "numpy_random",
    "perf_report",
    "run_in_process",
    "supports_tma",
    "supports_ws",
    "tma_dtypes",
    "to_numpy",
    "to_triton",
    "torch_dtype_name",
    "torch_dtypes",
    "torch_float8_dtypes",
    "uint_dtypes",
    "unwrap_tensor",
]


def __getattr__(name: str) -> Any:
    if name in ("fresh_knobs", "fresh_knobs_including_libraries", "fresh_triton_cache"):
        from terrazzo.testing import fixtures  # only `fixtures` needs pytest

        return getattr(fixtures, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
