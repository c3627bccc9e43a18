"""The core's knobs. `terrazzo knobs` and docs/knobs.md are both made from these definitions."""

from __future__ import annotations

import os
from typing import Any

from terrazzo.knobs.base import base_knobs, hook, single_hook
from terrazzo.knobs.kinds import (
    env_bool,
    env_class,
    env_derived_str,
    env_int,
    env_opt_int,
    env_opt_seconds,
    env_opt_str,
    env_seconds,
    env_size,
    env_str,
)


class build_knobs(base_knobs):
    """Nothing is built with a C compiler."""

    cc = env_opt_str("CC", inert=True)
    cudacrt_path = env_opt_str("TRITON_CUDACRT_PATH", inert=True)
    cudart_path = env_opt_str("TRITON_CUDART_PATH", inert=True)
    impl: Any = None

    @property
    def backend_dirs(self) -> set[str]:
        return {path for path in (self.cudacrt_path, self.cudart_path) if path is not None}


def _folder(key: str, name: str, doc: str) -> env_derived_str:
    return env_derived_str(key, lambda cache: cache.get_triton_dir(name), f"~/.triton/{name}", doc=doc)


class cache_knobs(base_knobs):
    """Where compiled kernels are kept."""

    home_dir = env_derived_str(
        "TRITON_HOME", lambda _: os.path.expanduser("~/"), "~/", doc="Where the default folders below lie."
    )
    dir = _folder("TRITON_CACHE_DIR", "cache", "The cache. Only its subfolder `terrazzo` is touched.")
    dump_dir = _folder("TRITON_DUMP_DIR", "dump", "Where `compilation.dump_ir` writes.")
    override_dir = _folder("TRITON_OVERRIDE_DIR", "override", "Where `compilation.override` reads.")
    max_size = env_size(
        "TRITON_CACHE_MAX_SIZE", 1 << 30, doc="Above this, the entries unused for longest go. 0 is no cap."
    )
    manager_class = env_class("TRITON_CACHE_MANAGER", "CacheManager", doc="Stores entries in its own way.")
    remote_manager_class = env_class(
        "TRITON_REMOTE_CACHE_BACKEND", "RemoteCacheBackend", doc="A cache that machines share."
    )

    def get_triton_dir(self, dirname: str) -> str:
        return os.path.join(self.home_dir, ".triton", dirname)


class redis_knobs(base_knobs):
    """The server of `RedisRemoteCacheBackend`."""

    host = env_str("TRITON_REDIS_HOST", "localhost", doc="The server's name or address.")
    port = env_int("TRITON_REDIS_PORT", 6379, within=range(1, 65536), doc="Its port.")
    url = env_opt_str(
        "TRITON_REDIS_URL", doc="In place of host and port: a URL, which can ask for TLS or hold a password."
    )
    key_format = env_str("TRITON_REDIS_KEY_FORMAT", "triton:{key}:{filename}", doc="The name of each value.")
    timeout = env_seconds("TRITON_REDIS_TIMEOUT", 1.0, doc="How long to wait for the server.")


class compilation_knobs(base_knobs):
    """Watching and steering the compiler."""

    always_compile = env_bool("TRITON_ALWAYS_COMPILE", doc="Do not look for kernels in the cache.")
    store_binary_only = env_bool(
        "TRITON_STORE_BINARY_ONLY", doc="Keep only the last stage, in the cache and in `asm`."
    )
    dump_ir = env_bool("TRITON_KERNEL_DUMP", doc="Write each stage's output under `cache.dump_dir`.")
    override = env_bool("TRITON_KERNEL_OVERRIDE", doc="Replace stages by files under `cache.override_dir`.")
    verify = env_bool("TRITON_VERIFY_IR", doc="Verify the IR after every stage of every compilation.")
    workers = env_opt_int(
        "TRITON_COMPILE_WORKERS",
        within=range(1, 1025),
        doc="How many processes compile in parallel. By default one for each core, up to 8.",
    )
    timeout = env_seconds(
        "TRITON_COMPILE_TIMEOUT", 600.0, doc="A worker that takes longer for one kernel is stopped."
    )
    front_end_debugging = env_bool(
        "TRITON_FRONT_END_DEBUGGING", doc="Keep the compiler's own frames in the traceback of an error."
    )
    allow_non_constexpr_globals = env_bool(
        "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", affects_code=True, doc="Let kernels read any global."
    )
    dump_ir_extract_di_local_variables = env_bool("LLVM_EXTRACT_DI_LOCAL_VARIABLES", inert=True)
    disable_line_info = env_bool(
        "TRITON_DISABLE_LINE_INFO", affects_code=True, doc="Leave line tables out of a GPU's binaries."
    )
    use_ir_loc = env_opt_str("USE_IR_LOC", inert=True)
    enable_asan = env_bool("TRITON_ENABLE_ASAN", inert=True)
    instrumentation_mode = env_str("TRITON_INSTRUMENTATION_MODE", "", inert=True)
    fpsan_homomorphic_casts = env_bool("TRITON_FPSAN_HOMOMORPHIC_CASTS", inert=True)
    listener: Any = hook("`(*, src, metadata, metadata_group, times, cache_hit)`, after each `compile`.")


class autotuning_knobs(base_knobs):
    """The autotuner."""

    cache = env_bool("TRITON_CACHE_AUTOTUNING", True, doc="Keep the results of tuning in the cache.")
    print = env_bool("TRITON_PRINT_AUTOTUNING", doc="Print the config that each tuning chose.")
    schedules = env_bool(
        "TRITON_AUTOTUNE_SCHEDULES", doc="Also try the best config with the target's optional schedules."
    )
    budget = env_opt_seconds(
        "TRITON_AUTOTUNE_BUDGET", doc="How long one tuning may take. The default depends on the device."
    )
    listener: Any = hook("`(*, fn, key, best_config, configs_timings, duration, cache_hit)`, after tuning.")


_HANDLE_HOOK = "`(module, function, name, metadata_group, hash)`"
_JIT_HOOK = "`(*, key, repr, fn, compile, is_manual_warmup, already_compiled)`"


class runtime_knobs(base_knobs):
    """Where and how kernels run."""

    interpret = env_bool("TRITON_INTERPRET", doc="Run kernels in the interpreter, which needs no plugin.")
    simulate = env_bool(
        "TRITON_SIMULATE", doc="Run the code for the GPU of `override_arch` in the simulator."
    )
    debug = env_bool("TRITON_DEBUG", doc="Compile every kernel with `debug=True`: assertions are live.")
    check = env_bool(
        "TRITON_CHECK",
        affects_code=True,
        doc="On a CPU, raise at an access outside its argument, or an int32 offset that overflows.",
    )
    check_races = env_bool(
        "TRITON_CHECK_RACES",
        affects_code=True,
        doc="On a CPU, raise if two programs touch the same bytes, one writes, and no atomics order them.",
    )
    check_nans = env_bool(
        "TRITON_CHECK_NANS",
        affects_code=True,
        doc="On a CPU, raise if a kernel stores a NaN that did not come from its inputs.",
    )
    override_arch = env_opt_str(
        "TRITON_OVERRIDE_ARCH", doc="Compile for this architecture. `terrazzo targets` lists the names."
    )
    default_backend = env_opt_str("TRITON_DEFAULT_BACKEND", doc="The plugin that gives `driver.active`.")
    disable_plugins = env_str(
        "TRITON_DISABLE_PLUGINS", "", doc="Plugins not to load, with commas between. Read on first use."
    )
    num_threads = env_opt_int(
        "TRITON_NUM_THREADS",
        within=range(1, 4097),
        doc="How many threads run a kernel's programs on a CPU. By default one for each core.",
    )

    launch_enter_hook: Any = hook("`(metadata)`, before each launch. `metadata.get()` is a dict.")
    launch_exit_hook: Any = hook("`(metadata)`, after each launch, the last added first.", reversed=True)
    kernel_load_start_hook: Any = hook(f"{_HANDLE_HOOK}, before a binary is loaded.")
    kernel_load_end_hook: Any = hook(f"{_HANDLE_HOOK}, after that, the last added first.", reversed=True)
    kernel_unload_hook: Any = hook(f"{_HANDLE_HOOK}, before a binary is unloaded.")
    jit_cache_hook: Any = hook(f"{_JIT_HOOK}, on a miss in memory. A true result skips the launch.")
    jit_post_compile_hook: Any = hook(f"{_JIT_HOOK}, when that kernel is ready.")
    add_stages_inspection_hook: Any = single_hook(
        "`(backend, stages, options, language, capability)` may edit `stages`, a dict of functions. "
        "This is one function or `None`, not a chain."
    )


class language_knobs(base_knobs):
    """Defaults of the language."""

    fp32_default = env_opt_str(
        "TRITON_F32_DEFAULT",
        choices=("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6"),
        affects_code=True,
        doc="The `input_precision` of a `dot` that states none.",
    )
    default_fp_fusion = env_bool(
        "TRITON_DEFAULT_FP_FUSION", True, affects_code=True, doc="The default of `enable_fp_fusion`."
    )
    force_disable_fp_fusion = env_bool(
        "TRITON_FORCE_DISABLE_FP_FUSION", affects_code=True, doc="Never fuse, whatever a launch asks for."
    )


class proton_knobs(base_knobs):
    """The profiler."""

    disable = env_bool("TRITON_PROTON_DISABLE", doc="Make the profiler record nothing.")
    record_dir = env_opt_str(
        "TRITON_PROFILE_DIR", doc="Where each process records its launches. `terrazzo run --profile` sets it."
    )
    cupti_lib_dir = env_opt_str("TRITON_CUPTI_LIB_PATH", inert=True)
    cupti_lib_blackwell_dir = env_opt_str("TRITON_CUPTI_LIB_BLACKWELL_PATH", inert=True)
    hsa_runtime_path = env_opt_str("TRITON_HSA_RUNTIME_PATH", inert=True)
    hsa_runtime_library = env_opt_str("TRITON_HSA_RUNTIME_LIBRARY", inert=True)
    rocprofiler_sdk_include_path = env_opt_str("TRITON_ROCPROFILER_SDK_INCLUDE_PATH", inert=True)
    rocprofiler_sdk_lib_path = env_opt_str("TRITON_ROCPROFILER_SDK_LIB_PATH", inert=True)
    rocprofiler_sdk_library = env_opt_str("TRITON_ROCPROFILER_SDK_LIBRARY", inert=True)
    roctracer_lib_path = env_opt_str("TRITON_ROCTRACER_LIB_PATH", inert=True)
    roctracer_library = env_opt_str("TRITON_ROCTRACER_LIBRARY", inert=True)
    roctx_lib_path = env_opt_str("TRITON_ROCTX_LIB_PATH", inert=True)
    roctx_library = env_opt_str("TRITON_ROCTX_LIBRARY", inert=True)
    profile_buffer_size = env_int("TRITON_PROFILE_BUFFER_SIZE", 1 << 26, inert=True)
    profile_metric_buffer_size = env_int("TRITON_PROFILE_METRIC_BUFFER_SIZE", 1 << 26, inert=True)
    enable_nvtx = env_bool("TRITON_ENABLE_NVTX", True, inert=True)
    enable_hw_trace = env_bool("TRITON_ENABLE_HW_TRACE", inert=True)
