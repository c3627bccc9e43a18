"""`terrazzo.knobs.amd`."""

from __future__ import annotations

from terrazzo.knobs import base_knobs, env_bool, env_opt_bool, env_opt_str


class amd_knobs(base_knobs):
    """AMD's tools and libraries."""

    lld_path = env_opt_str(
        "TRITON_HIP_LLD_PATH", affects_code=True, doc="The linker, or `builtin`. No other is then tried."
    )
    libhip_path = env_opt_str("TRITON_LIBHIP_PATH", doc="The file `libamdhip64.so`. No other is then tried.")
    dump_amdgcn = env_bool("AMDGCN_ENABLE_DUMP", doc="Print the assembly of each kernel that is compiled.")

    buffer_ops_analyze_small_tensor_range = env_bool("AMDGCN_ANALYZE_SMALL_TENSOR_RANGE", inert=True)
    codegen_path = env_opt_str("TRITON_AMD_CODEGEN_PATH", inert=True)
    dump_mir = env_opt_str("TRITON_DUMP_MIR", inert=True)
    scalarize_packed_fops = env_bool("AMDGCN_SCALARIZE_PACKED_FOPS", inert=True)
    swap_mir = env_opt_str("TRITON_SWAP_MIR", inert=True)
    swap_mir_enable_misched = env_bool("TRITON_SWAP_MIR_ENABLE_MISCHED", inert=True)
    use_async_copy = env_opt_bool("TRITON_HIP_USE_ASYNC_COPY", inert=True)
    use_block_pingpong = env_opt_bool("TRITON_HIP_USE_BLOCK_PINGPONG", inert=True)
    use_buffer_atomics = env_bool("AMDGCN_USE_BUFFER_ATOMICS", True, inert=True)
    use_buffer_ops = env_bool("AMDGCN_USE_BUFFER_OPS", True, inert=True)
    use_coexec_scheduler = env_opt_bool("TRITON_HIP_USE_COEXEC_SCHEDULER", inert=True)
    use_expert_scheduling = env_opt_bool("TRITON_HIP_USE_EXPERT_SCHEDULING", inert=True)
    use_in_thread_transpose = env_opt_bool("TRITON_HIP_USE_IN_THREAD_TRANSPOSE", inert=True)
