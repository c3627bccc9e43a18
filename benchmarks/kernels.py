"""Kernels for the benchmark, beyond the examples. They are written as they would be for a GPU."""

import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def swiglu(gate, up, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + i, i < n).to(tl.float32)
    tl.store(out + i, g * tl.sigmoid(g) * tl.load(up + i, i < n), i < n)


@terrazzo.jit
def bias_gelu(x, bias, out, stride, width, BLOCK: tl.constexpr):
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0) * stride + j
    h = tl.load(x + at, j < width).to(tl.float32) + tl.load(bias + j, j < width)
    tl.store(out + at, 0.5 * h * (1 + tl.erf(h * 0.7071067811865476)), j < width)


@terrazzo.jit
def bias_relu(x, bias, out, n, width, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.maximum(tl.load(x + i, i < n) + tl.load(bias + i % width, i < n), 0.0), i < n)


@terrazzo.jit
def looping_layer_norm(x, weight, bias, out, width, epsilon, BLOCK: tl.constexpr):
    """For rows of any length: three passes, each a block at a time."""
    x, out = x + tl.program_id(0) * width, out + tl.program_id(0) * width
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        sums += tl.load(x + j, j < width)
    mean = tl.sum(sums) / width
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        centred = tl.where(j < width, tl.load(x + j, j < width) - mean, 0.0)
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares) / width + epsilon)
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        normal = (tl.load(x + j, j < width) - mean) * scale
        tl.store(out + j, normal * tl.load(weight + j, j < width) + tl.load(bias + j, j < width), j < width)


@terrazzo.jit
def rms_norm(x, weight, out, stride, width, epsilon, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * stride + j
    row = tl.load(x + at, j < width).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / width + epsilon)
    tl.store(out + at, row * scale * tl.load(weight + j, j < width), j < width)


@terrazzo.jit
def norm_backward(
    dy, x, weight, means, scales, dx, weight_sums, bias_sums, stride, rows, width,
    CENTRED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Layer norm if CENTRED, else RMS norm. Each program leaves its own sums for the weight and the bias."""
    group, j = tl.program_id(0), tl.arange(0, BLOCK)
    inside = j < width
    w = tl.load(weight + j, inside)
    weight_sum, bias_sum = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(group * ROWS, min(group * ROWS + ROWS, rows)):
        scale, gradient = tl.load(scales + row), tl.load(dy + row * stride + j, inside)
        value = tl.load(x + row * stride + j, inside)
        if CENTRED:
            value -= tl.load(means + row)
        normal, weighted = value * scale, gradient * w
        correction = normal * (tl.sum(normal * weighted) / width)
        if CENTRED:
            correction += tl.sum(weighted) / width
            bias_sum += gradient
        tl.store(dx + row * stride + j, (weighted - correction) * scale, inside)
        weight_sum += gradient * normal
    tl.store(weight_sums + group * width + j, weight_sum, inside)
    if CENTRED:
        tl.store(bias_sums + group * width + j, bias_sum, inside)


@terrazzo.jit
def cross_entropy(logits, targets, losses, stride, classes, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    peak, mass = -float("inf"), 0.0
    for start in range(0, classes, BLOCK):
        j = start + tl.arange(0, BLOCK)
        block = tl.load(logits + j, j < classes, other=-float("inf"))
        new_peak = tl.maximum(peak, tl.max(block))
        mass = mass * tl.exp(peak - new_peak) + tl.sum(tl.exp(block - new_peak))
        peak = new_peak
    tl.store(losses + row, peak + tl.log(mass) - tl.load(logits + tl.load(targets + row)))


@terrazzo.jit
def rope(x, cosines, sines, out, heads, HEADS: tl.constexpr, HALF: tl.constexpr):
    token, head, j = tl.program_id(0), tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(cosines + token * HALF + j), tl.load(sines + token * HALF + j)
    at = (token * heads + head) * 2 * HALF + j
    first, second = tl.load(x + at, head < heads), tl.load(x + at + HALF, head < heads)
    tl.store(out + at, first * cos - second * sin, head < heads)
    tl.store(out + at + HALF, second * cos + first * sin, head < heads)


@terrazzo.jit
def embedding(table, ids, out, count, width, TOKENS: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = (i < count)[:, None] & (j < width)[None, :]
    vectors = tl.load(table + tl.load(ids + i, i < count)[:, None] * width + j[None, :], inside)
    tl.store(out + i[:, None] * width + j[None, :], vectors, inside)


@terrazzo.jit
def transpose(x, out, rows, columns, TILE: tl.constexpr):
    i = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    j = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    inside = (i < rows) & (j < columns)
    tl.store(out + j * rows + i, tl.load(x + i * columns + j, inside), inside)


@terrazzo.jit
def cumsum(x, out, stride, width, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * stride + j
    tl.store(out + at, tl.cumsum(tl.load(x + at, j < width), 0), j < width)


@terrazzo.jit
def matvec(matrix, vector, out, stride, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        tile = tl.load(matrix + i[:, None] * stride + j[None, :], (i < rows)[:, None] & (j < width)[None, :])
        total += tl.sum(tile * tl.load(vector + j, j < width)[None, :], 1)
    tl.store(out + i, total, i < rows)


@terrazzo.jit
def integer_matmul(a, b, c, M, N, K, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    i = (tl.program_id(0) * TILE_M + tl.arange(0, TILE_M))[:, None]
    j = (tl.program_id(1) * TILE_N + tl.arange(0, TILE_N))[None, :]
    total = tl.zeros((TILE_M, TILE_N), tl.int32)
    for start in range(0, K, TILE_K):
        k = start + tl.arange(0, TILE_K)
        left = tl.load(a + i * K + k[None, :], (i < M) & (k < K)[None, :])
        total += tl.dot(left, tl.load(b + k[:, None] * N + j, (k < K)[:, None] & (j < N)))
    tl.store(c + i * N + j, total, (i < M) & (j < N))
