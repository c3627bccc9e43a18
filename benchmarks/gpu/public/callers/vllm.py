"""vLLM's attention, experts, quantised products, Mamba and sampling, through its own wrappers."""

from functools import partial
from pkgutil import resolve_name

import torch
import triton.language as tl
from vllm.platforms import current_platform as platform
from vllm.platforms.interface import DeviceCapability

from callers import BF16, FP8, ints, tensor

F32, I32, I8 = torch.float32, torch.int32, torch.int8
ATTENTION, LAYERS = "v1.attention.ops.triton", "model_executor.layers"
SCALE = 128**-0.5


def call(path, *args, **kwargs):
    return path, lambda: resolve_name(f"vllm.{path}")(*args, **kwargs)


def attention():
    cache, table, one = tensor(512, 16, 8, 128), tensor(16, 256, dtype=I32), tensor(1, dtype=F32)
    lengths = torch.full((16,), 2048, dtype=I32)
    for each in (256, 1):
        q, starts = tensor(16 * each, 32, 128), torch.arange(17, dtype=I32) * each
        parts = tensor(128, 32, 16, 128, dtype=F32), *tensor(2, 128, 32, 16, dtype=F32)
        sizes = starts, each, lengths, 2048, SCALE, True, (-1, -1), table, 0, None, None, None
        yield call(
            f"{ATTENTION}_unified_attention:unified_attention", q, cache, cache, q, *sizes, 128, 16, *parts
        )
    sums, logits = tensor(16, 32, dtype=F32), tensor(16, 32, 8, 129, dtype=F32)
    for kv in (cache, tensor(512, 16, 32, 128)):
        args = q, kv, kv, q, sums, table, lengths, logits, 8, SCALE, 16
        yield call(f"{ATTENTION}_decode_attention:decode_attention_fwd", *args)
    q, k, sums = tensor(2048, 32, 128), tensor(2048, 8, 128), tensor(32, 2048, dtype=F32)
    yield call(f"{ATTENTION}_prefill_attention:context_attention_fwd", q, k, k, q, ints(0), ints(2048), 2048)
    yield call(f"{ATTENTION}_merge_attn_states:merge_attn_states", q, q, sums, q, sums)
    args = k, k, cache, cache, tensor(2048, dtype=torch.long), "auto", one, one
    yield call(f"{ATTENTION}_reshape_and_cache_flash:triton_reshape_and_cache_flash", *args)


def experts(tokens, dtype):
    from vllm.model_executor.layers.fused_moe import fused_moe

    is_fp8, (count, n, k, top) = dtype is FP8, (8, 3584, 4096, 2)
    blocks = [128, 128] if is_fp8 else None
    config = fused_moe.get_default_config(tokens, count, n, k, top, "fp8_w8a8" if is_fp8 else None, blocks)
    scales = tensor(tokens, k // 128, dtype=F32), tensor(count, n // 128, k // 128, dtype=F32)
    fused_moe.invoke_fused_moe_triton_kernel(
        *(tensor(tokens, k, dtype=dtype), torch.empty(count, n, k, dtype=dtype), tensor(tokens, top, n)),
        *(scales if is_fp8 else (None, None)),
        *(tensor(tokens, top, dtype=F32), tensor(8192, dtype=I32), tensor(512, dtype=I32), ints(0)),
        *(True, top, config, tl.bfloat16, is_fp8, False, False, False, False, blocks),
    )


def products():
    for tokens in (16, 2048):
        for dtype in (BF16, FP8):
            yield "experts", partial(experts, tokens, dtype)
    x, where = tensor(1024, 4096), f"{LAYERS}.quantization"
    a, b = tensor(1024, 4096, dtype=FP8), tensor(4096, 4096, dtype=FP8)
    scales = tensor(1024, 32, dtype=F32), tensor(32, 32, dtype=F32)
    yield call(f"{where}.utils.fp8_utils:w8a8_triton_block_scaled_mm", a, b, *scales, [128, 128], BF16)
    yield call(f"{where}.utils.int8_utils:per_token_quant_int8", x)
    yield call(f"{where}.utils.int8_utils:per_token_group_quant_int8", x, 128)
    args = a.view(I8), b.view(I8).T, tensor(1024, 1, dtype=F32), tensor(4096, 1, dtype=F32), BF16
    yield call(f"{where}.compressed_tensors.triton_scaled_mm:triton_scaled_mm", *args)
    packed = tensor(4096, 512, dtype=I32), tensor(32, 4096).half(), tensor(32, 512, dtype=I32)
    yield call(f"{where}.awq_triton:awq_dequantize_triton", *packed)
    yield call(f"{where}.awq_triton:awq_gemm_triton", x.half(), *packed, 8)
    where = "model_executor.determinism.batch_invariant"
    yield call(f"{where}:matmul_persistent", x, tensor(4096, 4096).T)
    yield call(f"{where}:bmm_batch_invariant", *tensor(2, 16, 512, 512))
    yield call(f"{where}:log_softmax", x)
    yield call(f"{where}:mean_dim", x, 1)


def mamba():
    where, tokens, heads = f"{LAYERS}.mamba.ops", 1024, 64
    x, decay, b = tensor(tokens, heads, 64), tensor(heads, dtype=F32), tensor(tokens, 8, 128)
    chunks = 256, ints(0, tokens), torch.arange(5, dtype=I32) * 256, ints(3), tensor(4, dtype=I32)
    args = x, tensor(tokens, heads), decay, b, b, *chunks, x
    yield call(f"{where}.ssd_combined:mamba_chunk_scan_combined_varlen", *args, D=decay, dt_softplus=True)
    x, each = tensor(16, heads, 64), tensor(heads, 64, dtype=F32)
    args = tensor(16, heads, 64, 128), x, x, tensor(heads, 64, 128, dtype=F32), b[:16], b[:16], each, each
    yield call(f"{where}.mamba_ssm:selective_state_update", *args, dt_softplus=True, out=x)
    states, taps, bias, slots = (
        tensor(16, 3, 4096).mT,
        tensor(4096, 4),
        tensor(4096),
        torch.arange(16, dtype=I32),
    )
    x = tensor(tokens, 4096)
    yield call(
        f"{where}.causal_conv1d:causal_conv1d_fn",
        x.T,
        taps,
        bias,
        states,
        ints(0, tokens),
        slots[:1],
        ints(0) > 0,
    )
    yield call(f"{where}.causal_conv1d:causal_conv1d_update", x[:16], states, taps, bias, "silu", slots)
    yield call(f"{where}.layernorm_gated:rms_norm_gated", x, bias, None, x)


def sampling():
    logits, each, rows = tensor(64, 128256, dtype=F32), tensor(64, dtype=F32), tensor(64, dtype=I32)
    yield call("v1.sample.ops.topk_topp_triton:apply_top_k_top_p_triton", logits, rows, each)
    where = "v1.worker.gpu.sample"
    yield call(f"{where}.gumbel:apply_temperature", logits, rows, each)
    yield call(f"{where}.gumbel:gumbel_sample", logits, rows, each, rows.long(), rows.long(), True, False)
    yield call(f"{where}.logprob:compute_topk_scores", logits, 5, rows.long())
    yield call(f"{where}.min_p:apply_min_p", logits, rows, each)


def name_the_platform():
    """vLLM asks NVML which platform it is on, and with no driver takes one that can answer nothing."""
    platform.get_device_name = torch.cuda.get_device_name
    type(platform).get_device_capability = lambda *_, **__: DeviceCapability(9, 0)
    platform.num_compute_units = lambda *_: 132


def calls():
    name_the_platform()
    for group in (attention, products, mamba, sampling):
        yield from group()
