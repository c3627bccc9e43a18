"""The parts of Triton's vendor back ends that programs touch even on a machine without that hardware."""

from __future__ import annotations

import functools

from terrazzo import knobs
from terrazzo.knobs import base_knobs, env_bool, env_opt_bool, env_opt_str
from terrazzo.language import extra


class nvidia_knobs(base_knobs):
    libdevice_path = env_opt_str("TRITON_LIBDEVICE_PATH", inert=True)
    libcuda_path = env_opt_str("TRITON_LIBCUDA_PATH", inert=True)
    mock_ptx_version = env_opt_str("TRITON_MOCK_PTX_VERSION", inert=True)
    ptxas_options = env_opt_str("PTXAS_OPTIONS", inert=True)


class amd_knobs(base_knobs):
    libhip_path = env_opt_str("TRITON_LIBHIP_PATH", inert=True)
    use_async_copy = env_opt_bool("TRITON_HIP_USE_ASYNC_COPY", inert=True)
    use_block_pingpong = env_opt_bool("TRITON_HIP_USE_BLOCK_PINGPONG", inert=True)
    use_buffer_atomics = env_bool("AMDGCN_USE_BUFFER_ATOMICS", True, inert=True)
    use_buffer_ops = env_bool("AMDGCN_USE_BUFFER_OPS", True, inert=True)


@functools.cache
def offer() -> None:
    """A plugin that brings the real thing wins over these."""
    groups = {"nvidia": nvidia_knobs(), "amd": amd_knobs()}
    knobs.group_sources.append(lambda: groups)
    extra.add_source(lambda: dict.fromkeys(["cpu", "hip"], "terrazzo.compat._extra"), fallback=True)
