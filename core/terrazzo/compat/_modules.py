"""Triton's modules, in terms of ours.

A name that is missing here is missing on purpose: programs probe for names to learn what they run on.
"""

from terrazzo.compat._gluon import modules as gluon
from terrazzo.compat._refusals import Refused

#: These modules, and all below them, are ours under a second name.
ALIASES = {
    "triton.knobs": "terrazzo.knobs",
    "triton.language": "terrazzo.language",
    "triton.tools.tensor_descriptor": "terrazzo.tools.tensor_descriptor",
}

_LAUNCHING = "JITFunction KernelInterface MockTensor TensorWrapper reinterpret"
_TUNING = "Autotuner Config Heuristics autotune heuristics"
_COMPILING: dict[str | Refused, str] = {
    "terrazzo.compiler": "ASTSource CompiledKernel GPUTarget IRSource compile make_backend",
    "terrazzo.errors": "CompilationError",
    "terrazzo.runtime.kernel": "AsmDict LazyDict",
    "terrazzo.compat._runtime": "max_shared_mem",
}

#: For each other module, the modules of ours that its names come from. `theirs=ours` renames.
FACADES: dict[str, dict[str | Refused, str]] = {
    "triton": {
        "terrazzo": f"""{_LAUNCHING} AsyncCompileMode CompilationError Config FutureKernel OutOfResources
            TritonError=TerrazzoError aggregate autotune cdiv compile constexpr_function heuristics jit
            must_use_result next_power_of_2 set_allocator""",
        "terrazzo.compat": "__version__=TRITON_VERSION",
        "terrazzo.errors": "InterpreterError=LocatedError",
    },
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
    "triton.backends.driver": {"terrazzo.plugin": "DriverBase=Driver"},
    "triton.compiler": _COMPILING,
    "triton.compiler.compiler": _COMPILING,
    "triton.compiler.errors": {
        "terrazzo.errors": """CompilationError CompileTimeAssertionFailure
            UnsupportedLanguageConstruct=CompilationError""",
    },
    "triton.errors": {"terrazzo.errors": "TritonError=TerrazzoError"},
    "triton.experimental": {},
    **gluon.FACADES,
    "triton.runtime": {
        "terrazzo.errors": "InterpreterError=LocatedError OutOfResources",
        "terrazzo.runtime": f"{_LAUNCHING} RedisRemoteCacheBackend RemoteCacheBackend driver",
        "terrazzo.runtime.autotuner": _TUNING,
    },
    "triton.runtime._allocation": {"terrazzo.plugin.allocator": "Allocator NullAllocator set_allocator"},
    "triton.runtime._async_compile": {
        "terrazzo.runtime.compile.asynchronous": "AsyncCompileMode FutureKernel active_mode",
    },
    "triton.runtime.autotuner": {
        "terrazzo.compat._runtime": "PTXASError",
        "terrazzo.runtime": "JITFunction KernelInterface driver",
        "terrazzo.runtime.autotuner": f"{_TUNING} AutotunerError OutOfResources",
    },
    "triton.runtime.cache": {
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
        "terrazzo.compat._runtime": "find_paths_if get_device_key",
        "terrazzo.runtime.arguments.paths": "get_iterable_path=follow",
        "terrazzo.language.function": "JITCallable=SourceFunction",
        "terrazzo.runtime": "driver",
        "terrazzo.runtime.jit": f"""{_LAUNCHING} ConstexprFunction KernelParam T constexpr_function jit
            mangle_type""",
        "terrazzo.runtime.arguments.tensors": "type_canonicalisation_dict=SIGNATURE_NAMES",
    },
    "triton.testing": {
        "terrazzo.compat._runtime": "do_bench_cudagraph",
        "terrazzo.testing": "Benchmark Mark assert_close do_bench perf_report",
        "terrazzo.runtime.tuning.timing": "_summarize_statistics=summarize",
    },
    "triton.tools": {},
    "triton.tools.ragged_tma": {
        "terrazzo.compat._ragged": """TensorDescriptor atomic_add_ragged create_ragged_descriptor load_ragged
            store_ragged to_ragged_indices""",
    },
    "triton.tools.mxfp": {"terrazzo.compat._mxfp": "MXFP4Tensor MXScaleTensor fp8e8m0_to_float32"},
}
