"""Attention with an online softmax: the matrix of scores never exists, only one tile of it at a time."""

import numpy as np
import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def attention_kernel(
    q, k, v, out, length, scale,
    WIDTH: tl.constexpr, CAUSAL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * QUERIES
    head = tl.program_id(1) * length * WIDTH
    queries, features = first + tl.arange(0, QUERIES), tl.arange(0, WIDTH)
    own = head + queries[:, None] * WIDTH + features[None, :]
    query = tl.load(q + own, queries[:, None] < length)

    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    mix = tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in range(0, min(first + QUERIES, length) if CAUSAL else length, KEYS):
        keys = start + tl.arange(0, KEYS)
        theirs = head + keys[:, None] * WIDTH + features[None, :]
        scores = tl.dot(query, tl.trans(tl.load(k + theirs, keys[:, None] < length))) * scale
        visible = keys[None, :] <= queries[:, None] if CAUSAL else keys[None, :] < length
        scores = tl.where(visible, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)
        value = tl.load(v + theirs, keys[:, None] < length)
        mix = tl.dot(weights.to(value.dtype), value, mix * fade[:, None])
    tl.store(out + own, mix / mass[:, None], queries[:, None] < length)


def attention(q, k, v, out, causal=True, tile=(64, 64)):
    """Takes contiguous NumPy arrays or torch tensors of shape (heads, length, width)."""
    heads, length, width = q.shape
    grid = terrazzo.cdiv(length, tile[0]), heads
    attention_kernel[grid](q, k, v, out, length, width**-0.5, width, causal, *tile)
    return out


def numpy_attention(q, k, v, causal=True):
    scores = q @ k.swapaxes(1, 2) * q.shape[2] ** -0.5
    if causal:
        scores[:, ~np.tri(q.shape[1], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return weights / weights.sum(axis=2, keepdims=True) @ v


if __name__ == "__main__":
    from _harness import check_and_time

    q, k, v = inputs = np.random.default_rng(0).standard_normal((3, 8, 1000, 64), np.float32)
    out = np.empty_like(q)
    reference = numpy_attention(*inputs.astype(np.float64))
    check_and_time(
        "attention", lambda: attention(q, k, v, out), lambda: numpy_attention(q, k, v), reference, 1e-5
    )
