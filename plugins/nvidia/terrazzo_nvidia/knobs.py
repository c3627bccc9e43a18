"""`terrazzo.knobs.nvidia`."""

from __future__ import annotations

from terrazzo.knobs import base_knobs, env_bool, env_opt_str


class nvidia_knobs(base_knobs):
    """NVIDIA's tools and libraries."""

    ptxas = env_opt_str("TRITON_PTXAS_PATH", affects_code=True, doc="The assembler. No other is then tried.")
    ptxas_blackwell = env_opt_str(
        "TRITON_PTXAS_BLACKWELL_PATH", affects_code=True, doc="The assembler for sm_100 and later."
    )
    ptxas_options = env_opt_str("PTXAS_OPTIONS", affects_code=True, doc="More arguments for the assembler.")
    disable_ptxas_opt = env_bool("DISABLE_PTXAS_OPT", affects_code=True, doc="Assemble without optimising.")
    dump_ptxas_log = env_bool("TRITON_DUMP_PTXAS_LOG", doc="Print what the assembler says of each kernel.")
    dump_nvptx = env_bool("NVPTX_ENABLE_DUMP", doc="Print the PTX of each kernel that is compiled.")
    nvdisasm = env_opt_str("TRITON_NVDISASM_PATH", doc='The disassembler, for `asm["sass"]`.')
    cuobjdump = env_opt_str("TRITON_CUOBJDUMP_PATH", doc="Disassembles where no `nvdisasm` is found.")
    libdevice_path = env_opt_str(
        "TRITON_LIBDEVICE_PATH", affects_code=True, doc="The bitcode that defines external `__nv_` functions."
    )
    libcuda_path = env_opt_str("TRITON_LIBCUDA_PATH", doc="The folder that holds `libcuda.so.1`.")
    mock_ptx_version = env_opt_str("TRITON_MOCK_PTX_VERSION", inert=True)
