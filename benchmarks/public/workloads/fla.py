"""flash-linear-attention's operators, beside the same chunked algorithms in torch."""

import torch
import torch.nn.functional as F

from workloads import BF16, F16, F32, Workload, public

CHUNK = 64


def chunked(*tensors):
    """From batch, time and head to batch, head, chunk and time in the chunk."""
    return [x.float().transpose(1, 2).unflatten(2, (-1, CHUNK)) for x in tensors]


def gated_attention(q, k, v, gate, beta=None):
    """Linear attention with a decay for each step and head, and with `beta` the delta rule."""
    dtype, (q, k, v, gate) = q.dtype, chunked(q, k, v, gate[..., None])
    q, total = q * q.shape[-1] ** -0.5, gate.cumsum(-2)
    decay = (total - total.mT).tril().exp().tril()
    if beta is not None:
        (beta,) = chunked(beta[..., None])
        system, sides = beta * k @ k.mT * decay, beta * torch.cat([v, k * total.exp()], -1)
        solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
        v, erased = solved.chunk(2, -1)
    scores, reading, writing = q @ k.mT * decay, q * total.exp(), k * (total[..., -1:, :] - total).exp()
    state, results = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), []
    for at in range(q.shape[2]):
        new = v[:, :, at] if beta is None else v[:, :, at] - erased[:, :, at] @ state
        results.append(reading[:, :, at] @ state + scores[:, :, at] @ new)
        state = state * total[:, :, at, -1:].exp() + writing[:, :, at].mT @ new
    return torch.cat(results, 2).transpose(1, 2).to(dtype)


def decoding_step(q, k, v, gate, beta, state):
    dtype, (q, k, v, gate, beta) = q.dtype, (x[:, 0].float() for x in (q, k, v, gate, beta))
    state = state * gate.exp()[..., None, None]
    state = state + k[..., None] * (beta[..., None] * (v - (state * k[..., None]).sum(-2)))[..., None, :]
    return ((state * q[..., None]).sum(-2) * q.shape[-1] ** -0.5)[:, None].to(dtype), state


def recurrent():
    function = public("fla.ops:fused_recurrent_gated_delta_rule", output_final_state=True)()
    return lambda q, k, v, gate, beta, state: function(q, k, v, g=gate, beta=beta, initial_state=state)


def sequences(*shape, delta=False, state=False):
    def inputs(r):
        tensors = [
            r(*shape),
            r(*shape, scale=shape[-1] ** -0.5),
            r(*shape),
            r(*shape[:3], scale=0.01, shift=-0.05),
        ]
        tensors += [r(*shape[:3], scale=0.1, shift=0.5)] if delta else []
        return tensors + ([torch.randn(shape[0], *shape[2:], shape[3])] if state else [])

    return inputs


def gated_norm(x, gate, gain, bias):
    return (F.rms_norm(x.float(), gain.shape, gain.float(), 1e-6) * F.silu(gate.float())).to(x.dtype)


def convolution(x, weight, bias):
    padded = F.pad(x.mT, (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).mT


SIMPLE, DELTA = public("fla.ops:chunk_simple_gla"), public("fla.ops:chunk_gated_delta_rule")
ALL = [
    Workload("simple GLA 2x512x4x64", F32, sequences(2, 512, 4, 64), SIMPLE, gated_attention, True, False),
    Workload("simple GLA 1x512x8x128", BF16, sequences(1, 512, 8, 128), SIMPLE, gated_attention),
    Workload("gated delta 1x512x4x128", BF16, sequences(1, 512, 4, 128, delta=True), DELTA, gated_attention),
    Workload(
        "gated delta step 8x16x128",
        F16,
        sequences(8, 1, 16, 128, delta=True, state=True),
        recurrent,
        decoding_step,
    ),
    Workload(
        "gated norm 16384x128",
        BF16,
        lambda r: (r(16384, 128), r(16384, 128), r(128), None),
        public("fla.modules.norm.fused_norm_gate:rms_norm_gated"),
        gated_norm,
        trains=True,
    ),
    Workload(
        "convolution 2x512x1024",
        F32,
        lambda r: (r(2, 512, 1024), r(1024, 4), r(1024)),
        public("fla.modules.causal_conv1d.ops:causal_conv1d", activation="silu"),
        convolution,
    ),
    Workload(
        "l2 norm 16384x64",
        F32,
        lambda r: (r(16384, 64),),
        public("fla.modules.norm.l2norm:l2norm"),
        lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6),
        trains=True,
    ),
    Workload(
        "gated delta 2x256x4x64",
        F16,
        sequences(2, 256, 4, 64, delta=True),
        DELTA,
        gated_attention,
        trains=True,
        compiles=False,
    ),
    Workload("simple GLA 1x1024x6x32", F16, sequences(1, 1024, 6, 32), SIMPLE, gated_attention, aside=True),
    Workload(
        "gated delta 3x192x2x96",
        BF16,
        sequences(3, 192, 2, 96, delta=True),
        DELTA,
        gated_attention,
        aside=True,
    ),
]
