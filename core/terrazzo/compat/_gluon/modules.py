"""The modules of `triton.experimental.gluon`, in the form of `_modules.FACADES`."""

from __future__ import annotations

from terrazzo.compat._gluon import GLUON
from terrazzo.compat._origins import Facade

_LAYOUTS = "terrazzo.compat._gluon.layouts"
_RUNTIME: Facade = {
    "terrazzo": "aggregate constexpr_function must_use_result",
    "terrazzo.compat._gluon.kernels": "GluonJITFunction jit",
    GLUON: "GluonASTSource",
}
_COMMON_LAYOUTS = """AutoLayout BlockedLayout CoalescedLayout DistributedLayout DistributedLinearLayout
    DotOperandLayout NVMMADistributedLayout NVMMASharedLayout PaddedSharedLayout SharedLayout
    SharedLinearLayout SliceLayout SwizzledSharedLayout"""
_LANGUAGE: Facade = {
    "terrazzo.language": """abs add aggregate_replace associative_scan assume atomic_add atomic_and atomic_cas
        atomic_max atomic_min atomic_or atomic_xchg atomic_xor bfloat16 block_type broadcast cast cdiv ceil
        clamp constexpr cos cumprod cumsum device_assert device_print div_rn dtype erf exp exp2 expand_dims
        fdiv float16 float32 float64 float8e4b15 float8e4b8 float8e4nv float8e5 float8e5b16 floor fma gather
        inline_asm_elementwise int1 int16 int32 int64 int8 join log log2 map_elementwise max max_constancy
        max_contiguous maximum min minimum mul multiple_of num_programs permute pointer_type program_id ravel
        reduce reduce_or reshape rsqrt sin split sqrt sqrt_rn static_assert static_print static_range sub sum
        tensor to_tensor tuple tuple_type uint16 uint32 uint64 uint8 umulhi void where xor_sum
        atomic_load atomic_poll atomic_store expect_zero""",
    "terrazzo.language.core": "_unwrap_if_constexpr base_type base_value builtin",
    _LAYOUTS: _COMMON_LAYOUTS,
    GLUON: """CachePolicy allocate_shared_memory arange bank_conflicts barrier convert_layout distributed_type
        dot_fma fp4_to_fp full full_like histogram inline_asm load num_ctas num_warps set_auto_layout
        shared_memory_descriptor shared_memory_descriptor_type store to_linear_layout warp_specialize zeros
        zeros_like""",
}

_AMPERE = "CachePolicy FractionalEvictionPolicy mma_v2"
_HOPPER = f"{_AMPERE} async_store fence_async_shared"
_BLACKWELL = f"""{_HOPPER} add2 allocate_tensor_memory fma2 max2 min2 mul2 sub2 tcgen05_commit tcgen05_copy
    tcgen05_mma tcgen05_mma_barrier_count tcgen05_mma_scaled tensor_memory_descriptor
    tensor_memory_descriptor_type"""
_TENSOR_MEMORY = "TensorMemoryLayout TensorMemoryScalesLayout"
_TMA = """async_atomic_add async_atomic_and async_atomic_max async_atomic_min async_atomic_or async_atomic_xor
    async_copy_global_to_shared async_copy_shared_to_global async_load async_load_im2col async_store
    make_tensor_descriptor store_wait tensor_descriptor tensor_descriptor_type"""
_BUFFERS = "buffer_load buffer_store get_scaled_upcast_fp4_scale_layout scaled_upcast"
_CDNA3 = f"""{_BUFFERS} buffer_atomic_add buffer_atomic_and buffer_atomic_max buffer_atomic_min
    buffer_atomic_or buffer_atomic_xchg buffer_atomic_xor mfma"""

_Tables = dict[str, Facade]


def _below(packages: str, tables: _Tables) -> _Tables:
    """The same modules in each of several packages. The empty name is the package itself."""
    return {f"{package}.{name}".strip("."): tables[name] for package in packages.split() for name in tables}


_NVIDIA: _Tables = {
    "": {},
    "ampere": {GLUON: _AMPERE},
    "hopper": {
        GLUON: f"{_HOPPER} warpgroup_mma warpgroup_mma_accumulator warpgroup_mma_init warpgroup_mma_wait"
    },
    "hopper.tma": {GLUON: f"{_TMA} async_copy_global_to_shared_im2col tensor_descriptor_im2col"},
    "blackwell": {_LAYOUTS: _TENSOR_MEMORY, GLUON: _BLACKWELL},
    "rubin": {_LAYOUTS: _TENSOR_MEMORY, GLUON: f"{_BLACKWELL} add4 fma4 mul4 sub4"},
    **_below(
        "ampere hopper blackwell rubin",
        {
            "async_copy": {
                GLUON: "async_copy_global_to_shared async_load commit_group mbarrier_arrive wait_group"
            },
            "mbarrier": {
                _LAYOUTS: "MBarrierLayout",
                GLUON: "allocate_mbarrier arrive expect init invalidate wait",
            },
        },
    ),
    **_below("hopper blackwell rubin", {"cluster": {GLUON: "barrier"}}),
    **_below(
        "blackwell rubin",
        {
            "clc": {GLUON: "clc_result load_result try_cancel"},
            "tma": {GLUON: f"{_TMA} async_gather async_scatter"},
        },
    ),
}

_AMD: _Tables = {
    "": {_LAYOUTS: "AMDMFMALayout AMDWMMALayout", GLUON: "slice warp_pipeline_stage"},
    "cdna3": {GLUON: _CDNA3},
    "cdna4": {
        GLUON: f"""{_CDNA3} compute_efficient_padded_shared_layout get_mfma_scale_layout
            load_shared_fp4_repacked mfma_scaled scaled_downcast"""
    },
    "cdna4.async_copy": {
        GLUON: "buffer_load_to_shared commit_group global_load_to_shared load_shared_relaxed wait_group"
    },
    "hint": {GLUON: "sched_barrier"},
    **_below("rdna3 rdna4", {"": {GLUON: "wmma"}}),
    **_below(
        "cdna5 gfx1250",
        {
            "": {
                _LAYOUTS: "PartitionedSharedLayout",
                GLUON: f"""{_BUFFERS} get_wmma_scale_layout load_shared_fp4_repacked
                    make_partitioned_dot_layouts scaled_downcast wmma wmma_scaled""",
            },
            "async_copy": {
                GLUON: "commit_group global_to_shared mbarrier_arrive shared_to_global wait_group"
            },
            "cluster": {GLUON: "arrive wait"},
            "mbarrier": {_LAYOUTS: "MBarrierLayout", GLUON: "arrive init wait"},
            "tdm": {
                GLUON: """async_gather async_load async_load_fused async_scatter async_store async_wait
                    make_tensor_descriptor prefetch tensor_descriptor tensor_descriptor_type
                    update_tensor_descriptor"""
            },
        },
    ),
}

FACADES = _below(
    "triton.experimental.gluon",
    {
        "": _RUNTIME,
        "_runtime": _RUNTIME,
        "amd": {},
        "nvidia": {},
        **_below("amd.cdna5 amd.gfx1250 nvidia.blackwell", {"": {GLUON: "TensorDescriptor"}}),
        "nvidia.hopper": {GLUON: "TensorDescriptor TensorDescriptorIm2Col"},
        **_below("language language._core language._math language._standard", {"": _LANGUAGE}),
        "language._layouts": {_LAYOUTS: _COMMON_LAYOUTS},
        "language._semantic": {GLUON: "GluonSemantic"},
        "language.extra": {"terrazzo.language.extra": "libdevice"},
        "language.fpsan": {GLUON: "embed unembed"},
        **_below("language.nvidia", _NVIDIA),
        **_below("language.amd", _AMD),
    },
)
