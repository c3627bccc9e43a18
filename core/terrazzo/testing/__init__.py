"""Helpers for testing and timing kernels."""

# `name as name` tells type checkers that a name is public, so that it need not be listed again.
# ruff: noqa: I001
from typing import Any as _Any

from terrazzo.runtime.tuning.timing import do_bench as do_bench
from terrazzo.testing._assertions import assert_close as assert_close
from terrazzo.testing._data import (
    dtypes as dtypes,
    dtypes_with_bfloat16 as dtypes_with_bfloat16,
    float_dtypes as float_dtypes,
    float_dtypes_with_bfloat16 as float_dtypes_with_bfloat16,
    int_dtypes as int_dtypes,
    integral_dtypes as integral_dtypes,
    numpy_random as numpy_random,
    tma_dtypes as tma_dtypes,
    to_numpy as to_numpy,
    to_triton as to_triton,
    torch_dtype_name as torch_dtype_name,
    torch_dtypes as torch_dtypes,
    torch_float8_dtypes as torch_float8_dtypes,
    uint_dtypes as uint_dtypes,
    unwrap_tensor as unwrap_tensor,
)
from terrazzo.testing._knobs import default_knobs as default_knobs
from terrazzo.testing._process import ProcessResult as ProcessResult, run_in_process as run_in_process
from terrazzo.testing._report import Benchmark as Benchmark, Mark as Mark, perf_report as perf_report
from terrazzo.testing._targets import (
    get_current_target as get_current_target,
    is_ampere_or_newer as is_ampere_or_newer,
    is_blackwell as is_blackwell,
    is_blackwell_ultra as is_blackwell_ultra,
    is_cpu as is_cpu,
    is_cuda as is_cuda,
    is_hip as is_hip,
    is_hip_cdna as is_hip_cdna,
    is_hip_cdna2 as is_hip_cdna2,
    is_hip_cdna3 as is_hip_cdna3,
    is_hip_cdna3_or_newer as is_hip_cdna3_or_newer,
    is_hip_cdna4 as is_hip_cdna4,
    is_hip_gfx1250 as is_hip_gfx1250,
    is_hip_rdna as is_hip_rdna,
    is_hip_rdna3 as is_hip_rdna3,
    is_hip_rdna4 as is_hip_rdna4,
    is_hopper as is_hopper,
    is_hopper_or_newer as is_hopper_or_newer,
    is_interpreter as is_interpreter,
    is_sm12x as is_sm12x,
    is_xpu as is_xpu,
    supports_tma as supports_tma,
    supports_ws as supports_ws,
)

__all__ = [name for name in dir() if not name.startswith("_") and name != "fixtures"]


def __getattr__(name: str) -> _Any:
    if name in ("fresh_knobs", "fresh_knobs_including_libraries", "fresh_triton_cache"):
        from terrazzo.testing import fixtures  # only `fixtures` needs pytest

        return getattr(fixtures, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
