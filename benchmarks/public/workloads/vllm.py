"""vLLM's attention, experts and quantised weights, through its own wrappers."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from workloads import BF16, F16, F32, Workload, public

PAGE, WIDTH, GROUP = 16, 128, 128
QUANTISED = "model_executor.layers.quantization"


def loaded(path):
    sys.path.append(str(Path(__file__).parents[2] / "gpu" / "public"))
    from callers.vllm import name_the_platform

    name_the_platform()
    return public(f"vllm.{path}")()


def paged_attention(sequences, queries, context, heads, shared, dtype, **more):
    """`shared` heads use each head of the cache."""
    pages = sequences * context // PAGE

    def inputs(random):
        cache = (random(pages, PAGE, heads // shared, WIDTH) for _ in "kv")
        table = torch.randperm(pages, dtype=torch.int32).view(sequences, -1)
        return random(sequences * queries, heads, WIDTH), *cache, table

    def ours():
        function = loaded("v1.attention.ops.triton_unified_attention:unified_attention")
        starts = torch.arange(sequences + 1, dtype=torch.int32) * queries
        sizes = starts, queries, torch.full((sequences,), context, dtype=torch.int32), context

        def attend(q, k, v, table):
            out = torch.empty_like(q)
            function(q, k, v, out, *sizes, WIDTH**-0.5, True, (-1, -1), table, 0, None, None, None)
            return out

        return attend

    def eager(q, k, v, table):
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k, v))
        q = q.unflatten(0, (sequences, queries)).transpose(1, 2)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    title = f"{'prefill' if queries > 1 else 'decoding'} {sequences}x{context}x{heads}"
    return Workload(title, dtype, inputs, ours, eager, **more)


def experts(tokens, count, n, k, dtype, top=2, **more):
    """The first product of a mixture of experts. Both sides are given the tokens in order of expert."""
    chosen = torch.rand(tokens, count, generator=torch.Generator().manual_seed(0)).topk(top).indices.flatten()
    slots = [(chosen == expert).nonzero()[:, 0] for expert in range(count)]

    def ours():
        import triton.language as tl

        module = "model_executor.layers.fused_moe.fused_moe"
        launch = loaded(f"{module}:invoke_fused_moe_triton_kernel")
        config = loaded(f"{module}:get_default_config")(tokens, count, n, k, top, None)
        block, type = config["BLOCK_SIZE_M"], getattr(tl, str(dtype).removeprefix("torch."))
        padded = [F.pad(each, (0, -len(each) % block), value=len(chosen)) for each in slots]
        owners = torch.cat([torch.full((len(each) // block,), at) for at, each in enumerate(padded)]).int()
        order = torch.cat(padded).int(), owners, torch.tensor([len(owners) * block], dtype=torch.int32)

        def multiply(x, weights):
            out = x.new_empty(tokens, top, n)
            launch(x, weights, out, None, None, None, *order, False, top, config, type, *[False] * 5)
            return out

        return multiply

    def eager(x, weights):
        out = x.new_empty(tokens * top, n)
        for each, weight in zip(slots, weights, strict=True):
            if len(each):
                out[each] = F.linear(x[each // top], weight)
        return out.view(tokens, top, n)

    def inputs(random):
        return random(tokens, k), random(count, n, k)

    return Workload(f"experts {tokens}x{count}x{n}x{k}", dtype, inputs, ours, eager, compiles=False, **more)


def awq(tokens, n, k):
    """A product with weights of four bits, which are packed eight to a word in an order of AWQ's own."""

    def inputs(random):
        words, zeros = (torch.randint(1 << 31, (rows, n // 8), dtype=torch.int32) for rows in (k, k // GROUP))
        return random(tokens, k), words, random(k // GROUP, n, scale=0.01), zeros

    def ours():
        multiply = loaded(f"{QUANTISED}.awq_triton:awq_gemm_triton")
        return lambda *operands: multiply(*operands, 8)

    def eager(x, words, scales, zeros):
        shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32)
        codes, zeros = ((each[..., None] >> shifts & 15).flatten(1) for each in (words, zeros))
        weights = (codes.view(-1, GROUP, n) - zeros[:, None]) * scales[:, None]
        return (x.float() @ weights.view(k, n).float()).to(x.dtype)

    return Workload(f"AWQ {tokens}x{n}x{k}", F16, inputs, ours, eager)


def block_scaled(tokens, n, k):
    def inputs(random):
        a, b = (random(rows, k).to(torch.float8_e4m3fn) for rows in (tokens, n))
        return a, b, torch.rand(tokens, k // GROUP), torch.rand(n // GROUP, k // GROUP)

    def ours():
        multiply = loaded(f"{QUANTISED}.utils.fp8_utils:w8a8_triton_block_scaled_mm")
        return lambda *operands: multiply(*operands, [GROUP, GROUP], BF16)

    def eager(a, b, a_scales, b_scales):
        a = a.float().view(tokens, -1, GROUP) * a_scales[..., None]
        b = b.float().view(n // GROUP, GROUP, -1, GROUP) * b_scales[:, None, :, None]
        return (a.view(tokens, k) @ b.view(n, k).T).to(BF16)

    return Workload(f"fp8 product {tokens}x{n}x{k}", BF16, inputs, ours, eager)


ALL = [
    paged_attention(8, 1, 1024, 16, 4, BF16),
    paged_attention(4, 1, 512, 8, 1, F32),
    paged_attention(2, 512, 512, 8, 4, BF16),
    experts(4, 8, 2048, 1024, BF16),
    experts(256, 8, 1024, 1024, F32),
    paged_attention(16, 1, 400, 14, 7, F16),
    experts(48, 16, 768, 2048, BF16),
    awq(4, 2048, 2048),
    awq(256, 2048, 2048),
    block_scaled(16, 2048, 2048),
    paged_attention(1, 768, 768, 6, 3, F16, aside=True),
    experts(100, 4, 1408, 1024, F32, aside=True),
]
