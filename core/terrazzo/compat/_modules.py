"""Triton's modules, in terms of ours.

A name that is missing here is missing on purpose: programs probe for names to learn what they run on.
"""

from terrazzo.compat._gluon import GLUON
from terrazzo.compat._gluon import modules as gluon
from terrazzo.compat._origins import Facade, FromPlugin, Refused

#: These modules, and all below them, are ours under a second name.
ALIASES = {
    "triton.knobs": "terrazzo.knobs",
    "triton.language": "terrazzo.language",
    "triton.tools.tensor_descriptor": "terrazzo.tools.tensor_descriptor",
}

_NVIDIA, _AMD = FromPlugin("nvidia"), FromPlugin("amd")
_MLIR = Refused(
    "it is part of Triton's compiler, which works on MLIR. terrazzo has a compiler and an IR of its own."
)
_C_LAUNCHER = Refused(
    "it is part of the launchers that Triton builds with a C compiler, and terrazzo builds none. "
    "Launch a compiled kernel as kernel[grid](...) or kernel.run(...)."
)
_PROTON = Refused("terrazzo does not have Triton's profiler. Use `terrazzo run --profile`, or do_bench.")
_AHEAD_OF_TIME = Refused("terrazzo has its own way to call kernels from C. See `terrazzo.aot`.")
_TEST_RIG = Refused(
    "it drives NVIDIA's tools for Triton's own tests. Use nvidia-smi, compute-sanitizer or torch."
)

_LAUNCHING = "JITFunction KernelInterface MockTensor TensorWrapper reinterpret"
_TUNING = "Autotuner Config Heuristics autotune heuristics"
_COMPILING: Facade = {
    "terrazzo.compiler": "ASTSource CompiledKernel GPUTarget IRSource compile make_backend",
    "terrazzo.errors": "CompilationError",
    "terrazzo.runtime.kernel": "AsmDict LazyDict",
    "terrazzo.compat._queries": "max_shared_mem",
    "terrazzo.compat._runtime": "get_cache_invalidating_env_vars get_cache_key",
    "terrazzo.runtime": "driver",
    "terrazzo.runtime.cache": "get_cache_manager",
}

#: Every other module.
FACADES: dict[str, Facade] = {
    "triton": {
        "terrazzo": f"""{_LAUNCHING} AsyncCompileMode CompilationError Config FutureKernel OutOfResources
            TritonError=TerrazzoError aggregate autotune cdiv compile constexpr_function heuristics jit
            must_use_result next_power_of_2 set_allocator""",
        "terrazzo.compat": "__version__=TRITON_VERSION",
        "terrazzo.errors": "InterpreterError=LocatedError",
    },
    "triton._C": {},
    "triton._C.libtriton": {
        "terrazzo.compat._runtime": "get_cache_invalidating_env_vars native_specialize_impl",
        _MLIR: "amd llvm nvidia passes",
    },
    "triton._C.libtriton.gluon_ir": {GLUON: "GluonOpBuilder make_cga_layout"},
    "triton._C.libtriton.ir": {_MLIR: "builder context load_dialects module operation"},
    "triton._internal_testing": {
        "terrazzo.testing": """ProcessResult dtypes dtypes_with_bfloat16 float_dtypes
            float_dtypes_with_bfloat16 get_current_target int_dtypes integral_dtypes is_ampere_or_newer
            is_blackwell is_blackwell_ultra is_cpu is_cuda is_hip is_hip_cdna is_hip_cdna2 is_hip_cdna3
            is_hip_cdna3_or_newer is_hip_cdna4 is_hip_gfx1250 is_hip_rdna is_hip_rdna3 is_hip_rdna4
            is_hopper is_hopper_or_newer is_interpreter is_sm12x is_xpu numpy_random run_in_process
            supports_tma supports_ws tma_dtypes to_numpy to_triton torch_dtype_name torch_dtypes
            torch_float8_dtypes uint_dtypes unwrap_tensor""",
        "terrazzo.compat._test_support": """_fresh_knobs_impl default_alloc_fn get_hip_lds_size requires_tma
            str_to_triton_dtype tma_skip_msg""",
    },
    "triton._utils": {
        "terrazzo.compat._runtime": "find_paths_if",
        "terrazzo.runtime.arguments.paths": "get_iterable_path=follow",
        "terrazzo.runtime.arguments.tensors": """canonicalize_dtype=element_name
            type_canonicalisation_dict=SIGNATURE_NAMES""",
    },
    "triton.backends": {
        "terrazzo.compat._runtime": "backends",
        "terrazzo.plugin": "BaseBackend=Backend DriverBase=Driver",
    },
    "triton.backends.compiler": {"terrazzo.plugin": "BaseBackend=Backend GPUTarget=Target"},
    "triton.backends.driver": {
        "terrazzo.plugin": "DriverBase=Driver",
        "terrazzo.plugin.gpu": "GPUDriver",
        _C_LAUNCHER: "decompose_descriptor expand_signature wrap_handle_tensordesc_impl",
    },
    "triton.backends.amd": {},
    "triton.backends.amd.compiler": {
        "terrazzo.compat._queries": "get_min_dot_size=any_dot_size",
        _AMD: "HIPBackend HIPOptions",
    },
    "triton.backends.amd.driver": {
        _AMD: "HIPDriver",
        _C_LAUNCHER: "HIPLauncher HIPUtils make_tensordesc_arg ty_to_cpp",
    },
    "triton.backends.nvidia": {},
    "triton.backends.nvidia.compiler": {
        "terrazzo.compat._queries": "min_dot_size",
        _NVIDIA: """CUDABackend CUDAOptions get_ptxas get_ptxas_version ptx_get_version
            sm_arch_from_capability""",
    },
    "triton.backends.nvidia.driver": {
        _NVIDIA: "CudaDriver libcuda_dirs",
        _C_LAUNCHER: "CudaLauncher CudaUtils make_tensordesc_arg ty_to_cpp",
    },
    "triton.compiler": _COMPILING,
    "triton.compiler.code_generator": {
        "terrazzo.errors": "CompilationError",
        _MLIR: "CodeGenerator ast_to_ttir flatten_values_to_ir",
    },
    "triton.compiler.compiler": _COMPILING,
    "triton.compiler.errors": {
        "terrazzo.errors": """CompilationError CompileTimeAssertionFailure
            UnsupportedLanguageConstruct=CompilationError""",
    },
    "triton.errors": {"terrazzo.errors": "TritonError=TerrazzoError"},
    "triton.experimental": {},
    **gluon.FACADES,
    "triton.profiler": {
        "terrazzo.compat._profiler": """activate=without_session cpu_timed_scope=scope
            deactivate=without_session enter_scope=without_session enter_state=without_session
            exit_scope=without_session exit_state=without_session finalize=without_session scope
            state=scope""",
        _PROTON: "profile start",
    },
    "triton.profiler.language": {_PROTON: "disable_semantic enable_semantic enter_scope exit_scope scope"},
    "triton.profiler.mode": {_PROTON: "Default MMA"},
    "triton.profiler.viewer": {_PROTON: "parse print_tree read"},
    "triton.runtime": {
        "terrazzo.errors": "InterpreterError=LocatedError OutOfResources",
        "terrazzo.runtime": f"{_LAUNCHING} RedisRemoteCacheBackend RemoteCacheBackend driver",
        "terrazzo.runtime.autotuner": _TUNING,
    },
    "triton.runtime._allocation": {
        "terrazzo.compat._runtime": "_allocator=allocator_variable",
        "terrazzo.plugin.allocator": "Allocator NullAllocator set_allocator",
    },
    "triton.runtime._async_compile": {
        "terrazzo.runtime.compile.asynchronous": "AsyncCompileMode FutureKernel active_mode",
    },
    "triton.runtime.autotuner": {
        "terrazzo.compat._runtime": "PTXASError",
        "terrazzo.runtime": "JITFunction KernelInterface driver",
        "terrazzo.runtime.autotuner": f"{_TUNING} AutotunerError OutOfResources",
    },
    "triton.runtime.build": {_C_LAUNCHER: "_build compile_module_from_file compile_module_from_src"},
    "triton.runtime.cache": {
        "terrazzo.compat._runtime": "get_cache_key get_dump_manager get_override_manager",
        "terrazzo": "knobs",
        "terrazzo.runtime.cache": """CacheManager FileCacheManager RedisRemoteCacheBackend RemoteCacheBackend
            RemoteCacheManager get_cache_manager triton_key=compiler_key""",
        "terrazzo.cache.keys": "_base32=folder_name",
    },
    "triton.runtime.driver": {"terrazzo.runtime.driver": "DriverConfig driver"},
    "triton.runtime.errors": {
        "terrazzo.compat._runtime": "PTXASError",
        "terrazzo.errors": "InterpreterError=LocatedError OutOfResources TritonError=TerrazzoError",
        "terrazzo.runtime.autotuner": "AutotunerError",
    },
    "triton.runtime.interpreter": {"terrazzo.compat._runtime": "InterpretedFunction"},
    "triton.runtime.jit": {
        "terrazzo.compat._queries": "get_device_key",
        "terrazzo.compat._runtime": "find_paths_if get_cache_invalidating_env_vars native_specialize_impl",
        "terrazzo.runtime.compile.preload": "JitFunctionInfo serialize_specialization_data=serialize",
        "terrazzo.runtime.device_caches": "compute_cache_key",
        "terrazzo.runtime.arguments.paths": "get_iterable_path=follow",
        "terrazzo.language.function": "JITCallable=SourceFunction",
        "terrazzo.runtime": "driver",
        "terrazzo.runtime.jit": f"""{_LAUNCHING} ConstexprFunction KernelParam T constexpr_function jit
            mangle_type""",
        "terrazzo.runtime.arguments.tensors": "type_canonicalisation_dict=SIGNATURE_NAMES",
    },
    "triton.testing": {
        "triton": "runtime",
        "terrazzo.compat._queries": "do_bench_cudagraph get_dram_gbps",
        _NVIDIA: "get_max_simd_tflops get_max_tensorcore_tflops nvsmi",
        _PROTON: "do_bench_cudagraph_proton do_bench_proton",
        _TEST_RIG: "cublas cuda_memcheck set_gpu_clock",
        "terrazzo.testing": "Benchmark Mark assert_close do_bench perf_report",
        "terrazzo.runtime.tuning.timing": "_summarize_statistics=summarize",
    },
    "triton.tools": {},
    "triton.tools.compile": {_AHEAD_OF_TIME: "CompileArgs compile_kernel"},
    "triton.tools.disasm": {_NVIDIA: "extract get_sass"},
    "triton.tools.ragged_tma": {
        "terrazzo.compat._ragged": """TensorDescriptor atomic_add_ragged create_ragged_descriptor load_ragged
            store_ragged to_ragged_indices""",
    },
    "triton.tools.mxfp": {"terrazzo.compat._mxfp": "MXFP4Tensor MXScaleTensor fp8e8m0_to_float32"},
}
