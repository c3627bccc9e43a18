"""What is timed on a GPU. Inputs are standard normal, and each contender allocates its own result."""

from functools import partial

import attention
import cases
import matmul
import products
import softmax
import terrazzo
import torch
import torch.nn.functional as F
import vector_add
from cases import Case, normal
from torch.nn.attention import SDPBackend, sdpa_kernel

FP16, BF16, FP8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
ATTENTION_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def scheduled(schedule):
    """The keywords for a schedule. Triton has none, so it is timed on the same config without."""
    return {} if terrazzo.__name__ == "triton" else {"schedule": schedule}


def pointer_matmul(a, b, out, tile, **options):
    """`a @ b.T`, as the other products are."""
    sizes, strides = (*out.shape, a.shape[1]), (*a.stride(), *b.T.stride(), *out.stride())
    grid = terrazzo.cdiv(len(a), tile[0]), terrazzo.cdiv(len(b), tile[1])
    matmul.matmul_kernel[grid](a, b, out, *sizes, *strides, *tile, **options)
    return out


def multiprocessors():
    driver = terrazzo.runtime.driver.active
    return driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"]


def persistent_matmul(a, b, out, tile, **options):
    return products.persistent_matmul(a, b, out, tile, multiprocessors(), **options)


def persistent_pointer_matmul(a, b, out, tile, **options):
    return products.persistent_pointer_matmul(a, b, out, tile, multiprocessors(), **options)


def gemm_case(side, function, dtype, tile, b_by_rows=False, depth=None, **options):
    """`b` has K as its contiguous dimension, unless `b_by_rows`. K is `depth`, or else `side`."""
    depth = depth or side
    a, b, one = normal(side, depth, dtype=dtype), normal(side, depth, dtype=dtype), torch.ones(())
    # Hopper sums products of fp8 in fewer bits than fp32 has, so those results get bf16's tolerance.
    result = BF16 if dtype is FP8 else dtype

    def ours(a, b):
        return function(a, b, torch.empty(side, side, dtype=result), tile, **options)

    def reference(a, b):
        return a @ b.T

    def scaled(a, b):
        return torch._scaled_mm(a, b.T, one, one, out_dtype=result, use_fast_accum=a.is_cuda)

    inputs = a, b.T if b_by_rows else b
    return Case(
        "",
        inputs,
        ours,
        scaled if dtype is FP8 else reference,
        flops=2 * side**2 * depth,
        reference=reference,
    )


def long_softmax_case(rows, width, **options):
    def ours(x):
        softmax.softmax_kernel[(rows,)](x, out := torch.empty_like(x), width, width, num_warps=32, **options)
        return out

    return Case("", (normal(rows, width),), ours, partial(torch.softmax, dim=1))


def fused_attention(q, k, v, causal=True):
    with sdpa_kernel(ATTENTION_BACKENDS, set_priority=True):
        return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal)[0]


def forward_case(heads, length, width, causal, tile, **options):
    def ours(q, k, v):
        out, sizes = torch.empty_like(q), (length, width**-0.5, width)
        attention.attention_kernel[length // tile[0], heads](q, k, v, out, *sizes, causal, *tile, **options)
        return out

    inputs, flops = normal(3, heads, length, width, dtype=FP16), 4 * heads * length**2 * width
    return Case("", tuple(inputs), ours, partial(fused_attention, causal=causal), flops=flops >> causal)


def backward_case(heads, length, width, tile, **options):
    """Both contenders start from what their forward pass would have kept."""
    q, k, v, _ = inputs = tuple(normal(4, heads, length, width, dtype=FP16))
    hidden = torch.ones(length, length, dtype=torch.bool).triu(1)
    log_mass = (q.float() @ k.float().mT * width**-0.5).masked_fill_(hidden, -torch.inf).logsumexp(2)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = fused_attention(*leaves)

    def ours(q, k, v, d_out):
        results = torch.empty_like(log_mass), *map(torch.empty_like, (q, k, v))
        return products.attention_backward(q, k, v, out, d_out, log_mass, *results, tile, **options)

    def eager(q, k, v, d_out):
        return torch.autograd.grad(out, leaves, d_out, retain_graph=True)

    def reference(q, k, v, d_out):
        return torch.autograd.grad(
            fused_attention(*(x.requires_grad_() for x in (q, k, v))), (q, k, v), d_out
        )

    return Case("", inputs, ours, eager, flops=5 * heads * length**2 * width, reference=reference)


def kernel_cases(small):
    """Functions that make a `Case`, since the inputs are large."""
    rows, width, side, heads, length = (4, 256, 256, 1, 128) if small else (4096, 4096, 4096, 16, 4096)
    gemm, forward, backward = (
        partial(gemm_case, side),
        *(partial(x, heads, length) for x in (forward_case, backward_case)),
    )
    long_rows = partial(long_softmax_case, rows // 4, 16 * width)
    large, square = (128, 256, 64), (128, 128, 64)
    staged = partial(gemm, pointer_matmul, FP16, large, True, num_warps=8, num_stages=3)
    paired = partial(gemm, products.descriptor_matmul, FP16, (256, 256, 64), num_warps=8, num_ctas=2)
    # The shorter the loop, the more of a tile's time is its epilogue.
    shallow, shallow_pointers = (
        partial(gemm, function, FP16, large, depth=side // 8, num_warps=8)
        for function in (persistent_matmul, persistent_pointer_matmul)
    )
    wide = partial(forward, 128, False, (128, 128), num_warps=8, num_stages=2)
    return {
        "vector add fp32": partial(cases.add_case, 4 * rows * width),
        "swiglu bf16": partial(cases.swiglu_case, 4 * rows * width, BF16),
        "bias + gelu bf16": partial(cases.gelu_case, rows, width, BF16),
        "softmax fp32": partial(cases.softmax_case, rows, width),
        "softmax fp32, 781 wide": partial(cases.softmax_case, rows, 781),
        "softmax fp32, long rows": long_rows,
        "softmax fp32, long rows, cluster": partial(long_rows, **scheduled("cluster")),
        "softmax fp32, long rows, 8 blocks": partial(long_rows, num_ctas=8),
        "layer norm fp32": partial(cases.layer_norm_case, rows, width),
        "layer norm backward fp32": partial(cases.norm_backward_case, 4 * rows, width // 4, True),
        "rms norm fp32": partial(cases.rms_norm_case, rows, width),
        "rope fp32": partial(cases.rope_case, rows, 32, 64),
        "transpose fp32": partial(cases.transpose_case, side, side),
        "cumsum fp32": partial(cases.cumsum_case, rows, width),
        "GEMM fp16, 128x128x32": partial(gemm, pointer_matmul, FP16, (128, 128, 32), True, num_stages=4),
        "GEMM fp16, 128x256x64": partial(gemm, pointer_matmul, FP16, large, True, num_warps=8),
        "GEMM fp16, 128x256x64, tma": partial(
            gemm, pointer_matmul, FP16, large, True, num_warps=8, **scheduled("tma")
        ),
        "GEMM fp16, 128x256x64, tma+producer": partial(
            gemm, pointer_matmul, FP16, large, True, num_warps=8, **scheduled("tma+producer")
        ),
        "GEMM fp16, 128x256x64, 3 stages": staged,
        "GEMM fp16, 128x256x64, 3 stages, pingpong": partial(staged, **scheduled("pingpong")),
        "GEMM bf16, 128x128x64": partial(gemm, pointer_matmul, BF16, square),
        "GEMM fp8, 128x256x128": partial(gemm, pointer_matmul, FP8, (128, 256, 128), num_warps=8),
        "GEMM fp16, descriptors": partial(gemm, products.descriptor_matmul, FP16, large, num_warps=8),
        "GEMM fp16, descriptors, 2 blocks": paired,
        "GEMM fp16, descriptors, 2 blocks, multicast": partial(paired, **scheduled("multicast")),
        "GEMM fp8, descriptors": partial(gemm, products.descriptor_matmul, FP8, (128, 128, 128)),
        "GEMM fp16, persistent": partial(gemm, persistent_matmul, FP16, large, num_warps=8),
        "GEMM fp16, specialised warps": partial(gemm, persistent_matmul, FP16, square, specialize=True),
        "GEMM fp16, short K": shallow,
        "GEMM fp16, short K, persistent": partial(shallow, **scheduled("persistent")),
        "GEMM fp16, short K, producer": partial(shallow, **scheduled("producer")),
        "GEMM fp16, short K, persistent+producer": partial(shallow, **scheduled("persistent+producer")),
        "GEMM fp16, short K, pointers": shallow_pointers,
        "GEMM fp16, short K, pointers, persistent": partial(shallow_pointers, **scheduled("persistent")),
        "attention forward, causal, 64 wide": partial(forward, 64, True, (64, 64)),
        "attention forward, 128 wide": partial(forward, 128, False, (128, 64), num_warps=8),
        "attention forward, causal, 64 wide, overlap": partial(
            forward, 64, True, (64, 64), **scheduled("overlap")
        ),
        "attention forward, causal, 64 wide, longest_first": partial(
            forward, 64, True, (64, 64), **scheduled("longest_first")
        ),
        "attention forward, 128x128": wide,
        "attention forward, 128x128, overlap": partial(wide, **scheduled("overlap")),
        "attention forward, 128x128, producer": partial(wide, **scheduled("producer")),
        "attention forward, 128x128, overlap+producer": partial(wide, **scheduled("overlap+producer")),
        "attention forward, 128x128, pingpong": partial(wide, **scheduled("pingpong")),
        "attention backward, causal, 64 wide": partial(backward, 64, (128, 32)),
        "attention backward, causal, 64 wide, pingpong": partial(
            backward, 64, (128, 32), **scheduled("pingpong")
        ),
        "attention backward, causal, 64 wide, longest_first": partial(
            backward, 64, (128, 32), **scheduled("longest_first")
        ),
        "attention backward, causal, 128 wide": partial(backward, 128, (128, 32), num_warps=8),
    }


def plain_launch(x):
    return lambda: vector_add.add_kernel[(1,)](x, x, x, 1024, BLOCK=1024)


def tuned_launch(x):
    configs = [terrazzo.Config({"BLOCK": block}) for block in (512, 1024)]
    tuned = terrazzo.autotune(configs, ["n"])(vector_add.add_kernel)
    return lambda: tuned[lambda named: (1024 // named["BLOCK"],)](x, x, x, 1024)


def descriptor_launch(x):
    return partial(products.descriptor_matmul, x, x, torch.empty_like(x), (64, 64, 64))


LAUNCHES = {"launch": plain_launch, "launch, tuned": tuned_launch, "launch, 3 descriptors": descriptor_launch}
