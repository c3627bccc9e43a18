"""Whole kernels, with several programs, ragged edges and tiles of a usual size."""

import ml_dtypes
import numpy as np

import terrazzo
import terrazzo.language as tl
from terrazzo.testing.conformance.catalog import parametrize


@terrazzo.jit
def product(A, B, C, m, n, k, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    depth = tl.arange(0, TILE)
    A += i * k + depth[None, :]
    B += depth[:, None] * n + j
    total = tl.zeros((TILE, TILE), tl.float32)
    for left in range(k, 0, -TILE):
        a, b = tl.load(A, (i < m) & (depth[None, :] < left)), tl.load(B, (depth[:, None] < left) & (j < n))
        total = tl.dot(a, b, total)
        A += TILE
        B += TILE * n
    tl.store(C + i * n + j, total, (i < m) & (j < n))


@parametrize("type", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_matrix_product(launch, rng, type):
    a, b, c = rng.integers(-8, 9, (40, 112)), rng.integers(-8, 9, (112, 48)), np.zeros((40, 48), np.float32)
    launch(product, (2, 2), a.astype(type), b.astype(type), c, 40, 48, 112, 32)
    np.testing.assert_array_equal(c, a @ b)


@terrazzo.jit
def normalize(X, Out, width, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.program_id(0) * width + i
    x = tl.load(X + row, i < width).to(tl.float32)
    tl.store(Out + row, x * tl.rsqrt(tl.sum(x * x) / width), i < width)


@parametrize("type", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_root_mean_square_norm(launch, rng, type):
    x, out = rng.standard_normal((3, 777)).astype(type), np.zeros((3, 777), type)
    launch(normalize, (3,), x, out, 777, 1024)
    wide, rtol = x.astype(np.float64), max(float(ml_dtypes.finfo(type).eps), 1e-6)
    np.testing.assert_allclose(out.astype(np.float64), wide / np.sqrt((wide**2).mean(1))[:, None], rtol, 1e-7)


@terrazzo.jit
def attend(Q, K, V, Out, length, TILE: tl.constexpr):
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    q = tl.load(Q + i * TILE + j)
    top, mass = tl.full((TILE, 1), -float("inf"), tl.float32), tl.zeros((TILE, 1), tl.float32)
    mix = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, length, TILE):
        at, live = (start + i) * TILE + j, start + i < length
        scores = tl.where(start + j < length, tl.dot(q, tl.load(K + at, live).T), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        top, mass = new_top, mass * fade + tl.sum(weights, 1, keep_dims=True)
        mix = tl.dot(weights.to(q.dtype), tl.load(V + at, live), mix * fade)
    tl.store(Out + i * TILE + j, mix / mass)


def test_attention(launch, rng):
    q, k, v = ((rng.standard_normal((rows, 32)) / 2).astype(np.float16) for rows in (32, 75, 75))
    out = np.zeros((32, 32), np.float32)
    launch(attend, (1,), q, k, v, out, 75, 32)
    weights = np.exp(q.astype(np.float64) @ k.T)
    np.testing.assert_allclose(out, weights @ v / weights.sum(1, keepdims=True), atol=1e-3)
