"""`tl.core`: the types and the primitive builtins under one name, with the hooks for writing more."""

import builtins as _python

from terrazzo.language.aggregates import aggregate as _aggregate
from terrazzo.language.aggregates import aggregate_replace
from terrazzo.language.builtins.arithmetic import (
    PropagateNan,
    add,
    cast,
    clamp,
    maximum,
    minimum,
    mul,
    sub,
    where,
)
from terrazzo.language.builtins.coercion import TRITON_MAX_TENSOR_NUMEL
from terrazzo.language.builtins.collective import (
    associative_scan,
    dot,
    dot_scaled,
    extern_elementwise,
    histogram,
    inline_asm_elementwise,
    map_elementwise,
    reduce,
)
from terrazzo.language.builtins.core import TRITON_BUILTIN, builtin, is_builtin, must_use_result
from terrazzo.language.builtins.debug import (
    assume,
    device_assert,
    device_print,
    expect_zero,
    max_constancy,
    max_contiguous,
    multiple_of,
    static_assert,
    static_print,
)
from terrazzo.language.builtins.loops import condition, range, static_range
from terrazzo.language.builtins.memory import (
    advance,
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_poll,
    atomic_store,
    atomic_xchg,
    atomic_xor,
    debug_barrier,
    load,
    load_tensor_descriptor,
    make_block_ptr,
    make_tensor_descriptor,
    store,
    store_tensor_descriptor,
)
from terrazzo.language.builtins.shapes import (
    arange,
    broadcast,
    broadcast_to,
    cat,
    expand_dims,
    full,
    gather,
    item,
    join,
    num_programs,
    permute,
    program_id,
    reshape,
    split,
    to_tensor,
    trans,
    view,
)
from terrazzo.language.tile import tensor
from terrazzo.language.tile import tensor_method as _tensor_member_fn
from terrazzo.language.types import (
    base_type,
    bfloat16,
    block_type,
    const,
    constexpr_type,
    dtype,
    float8e4b8,
    float8e4b15,
    float8e4nv,
    float8e5,
    float8e5b16,
    float16,
    float32,
    float64,
    get_int_dtype,
    int1,
    int8,
    int16,
    int32,
    int64,
    pi32_t,
    pointer_type,
    tensor_descriptor_type,
    tuple_type,
    uint8,
    uint16,
    uint32,
    uint64,
    void,
)
from terrazzo.language.values import CONSTEXPR_0, base_value, constexpr, tuple
from terrazzo.language.values import unwrap as _unwrap_if_constexpr
from terrazzo.language.windows import tensor_descriptor

slice = _python.slice
extern = builtin
tensor_descriptor_base = tensor_descriptor
