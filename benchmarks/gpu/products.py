"""Kernels that keep a GPU's matrix units busy, beyond the examples. They take arrays or tensors."""

import terrazzo
import terrazzo.language as tl
from terrazzo.tools.tensor_descriptor import TensorDescriptor


@terrazzo.jit
def descriptor_matmul_kernel(a, b, c, K):
    """`b` has a row for each column of the result."""
    row, column = tl.program_id(0) * c.block_shape[0], tl.program_id(1) * c.block_shape[1]
    total = tl.zeros(c.block_shape, tl.float32)
    for step in range(tl.cdiv(K, a.block_shape[1])):
        done = step * a.block_shape[1]
        total = tl.dot(a.load([row, done]), b.load([column, done]).T, total)
    c.store([row, column], total.to(c.dtype))


def descriptor_matmul(a, b, out, tile, **options):
    """`a @ b.T`, through descriptors that are made on the host."""
    m, n, k = tile
    descriptors = map(TensorDescriptor.from_tensor, (a, b, out), ([m, k], [n, k], [m, n]))
    grid = terrazzo.cdiv(out.shape[0], m), terrazzo.cdiv(out.shape[1], n)
    descriptor_matmul_kernel[grid](*descriptors, a.shape[1], **options)
    return out


@terrazzo.jit
def persistent_matmul_kernel(
    a, b, c, M, N, K, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    SPECIALIZE: tl.constexpr,
):  # fmt: skip
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [TILE_M, TILE_K])
    right = tl.make_tensor_descriptor(b, [N, K], [K, 1], [TILE_N, TILE_K])
    result = tl.make_tensor_descriptor(c, [M, N], [N, 1], [TILE_M, TILE_N])
    down = tl.cdiv(M, TILE_M)
    tiles = down * tl.cdiv(N, TILE_N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), warp_specialize=SPECIALIZE):
        row, column = tile % down * TILE_M, tile // down * TILE_N
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for done in range(0, K, TILE_K):
            total = tl.dot(left.load([row, done]), right.load([column, done]).T, total)
        result.store([row, column], total.to(result.dtype))


def persistent_matmul(a, b, out, tile, programs, specialize=False, **options):
    """`a @ b.T`. Each program makes its own descriptors, so an allocator must be set."""
    persistent_matmul_kernel[(programs,)](a, b, out, *out.shape, a.shape[1], *tile, specialize, **options)
    return out


@terrazzo.jit
def routed_matmul_kernel(a, b, c, taken, put, M, N, K, TILE_M: tl.constexpr):
    down, tile_n, tile_k = M // TILE_M, b.block_shape[0], b.block_shape[1]
    for tile in range(tl.program_id(0), down * tl.cdiv(N, tile_n), tl.num_programs(0)):
        entries, column = tile % down * TILE_M + tl.arange(0, TILE_M), tile // down * tile_n
        rows, total = tl.load(taken + entries), tl.zeros((TILE_M, b.block_shape[0]), tl.float32)
        for done in range(0, K, tile_k):
            total = tl.dot(a.gather(rows, done), b.load([column, done]).T, total)
        c.scatter(total.to(c.dtype), tl.load(put + entries), column)


def routed_matmul(a, b, out, taken, put, tile, programs, **options):
    """`out[put] = a[taken] @ b.T`, as in a mixture of experts. The tile's rows divide the number of those."""
    m, n, k = tile
    descriptors = map(TensorDescriptor.from_tensor, (a, b, out), ([1, k], [n, k], [1, n]))
    return routed_matmul_kernel[(programs,)](*descriptors, taken, put, len(taken), *b.shape, m, **options)


@terrazzo.jit
def persistent_pointer_kernel(
    a, b, c, M, N, K, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr
):
    down, depths = tl.cdiv(M, TILE_M), tl.arange(0, TILE_K)[None, :]
    for tile in tl.range(tl.program_id(0), down * tl.cdiv(N, TILE_N), tl.num_programs(0), flatten=True):
        rows = (tile % down * TILE_M + tl.arange(0, TILE_M))[:, None]
        columns = (tile // down * TILE_N + tl.arange(0, TILE_N))[:, None]
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for done in range(0, K, TILE_K):
            left = tl.load(a + rows * K + done + depths, (rows < M) & (depths < K - done))
            right = tl.load(b + columns * K + done + depths, (columns < N) & (depths < K - done))
            total = tl.dot(left, right.T, total)
        tl.store(c + rows * N + columns.T, total, (rows < M) & (columns.T < N))


def persistent_pointer_matmul(a, b, out, tile, programs, **options):
    """`a @ b.T`, of contiguous matrices."""
    persistent_pointer_kernel[(programs,)](a, b, out, *out.shape, a.shape[1], *tile, **options)
    return out


@terrazzo.jit
def scaled_matmul_kernel(
    a, a_scale, b, b_scale, c, M, N, K, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[:, None]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(K // TILE_K):
        left = _strip(a, rows, M, K, step, TILE_K, 2 if A_FORMAT == "e2m1" else 1)
        right = _strip(b, columns, N, K, step, TILE_K, 2 if B_FORMAT == "e2m1" else 1)
        left_scale = _strip(a_scale, rows, M, K, step, TILE_K, GROUP)
        right_scale = _strip(b_scale, columns, N, K, step, TILE_K, GROUP)
        total = tl.dot_scaled(left, left_scale, A_FORMAT, right.T, right_scale, B_FORMAT, total)
    tl.store(c + rows * N + columns.T, total, (rows < M) & (columns.T < N))


@terrazzo.jit
def _strip(x, rows, count, K, step, TILE_K: tl.constexpr, SHARING: tl.constexpr):
    """A step's part of some rows, in which `SHARING` neighbours along K have one element."""
    width: tl.constexpr = TILE_K // SHARING
    starts = tl.multiple_of(rows * (K // SHARING), (width, width))
    return tl.load(x + starts + step * width + tl.arange(0, width)[None, :], rows < count, 0.0)


def scaled_matmul(a, a_scale, b, b_scale, out, formats, tile, **options):
    """`a @ b.T` of block-scaled rows. The tile's K divides theirs."""
    depth = a.shape[1] * (2 if formats[0] == "e2m1" else 1)
    grid = terrazzo.cdiv(out.shape[0], tile[0]), terrazzo.cdiv(out.shape[1], tile[1])
    sizes = *out.shape, depth, *tile, *formats, depth // a_scale.shape[1]
    scaled_matmul_kernel[grid](a, a_scale, b, b_scale, out, *sizes, **options)
    return out


@terrazzo.jit
def blocked_scales_kernel(a, a_scale, b, b_scale, c, steps, FORMAT: tl.constexpr, SPECIALIZE: tl.constexpr):
    row, column = tl.program_id(0) * c.block_shape[0], tl.program_id(1) * c.block_shape[1]
    total = tl.zeros(c.block_shape, tl.float32)
    for step in tl.range(steps, warp_specialize=SPECIALIZE):
        left, right = a.load([row, step * a.block_shape[1]]), b.load([column, step * b.block_shape[1]])
        left_scale, right_scale = _blocks(a_scale, row, step), _blocks(b_scale, column, step)
        total = tl.dot_scaled(left, left_scale, FORMAT, right.T, right_scale, FORMAT, total)
    c.store([row, column], total)


@terrazzo.jit
def _blocks(scales, row, step):
    down: tl.constexpr = scales.block_shape[0]
    across: tl.constexpr = scales.block_shape[1]
    blocks = scales.load([row // 128, step * across, 0, 0]).reshape(down, across, 32, 4, 4)
    return blocks.permute(0, 3, 2, 1, 4).reshape(128 * down, 4 * across)


def blocked_scales_matmul(a, a_scale, b, b_scale, out, format, tile, specialize=False, **options):
    """`a @ b.T` through descriptors, with scales for 32 elements in the blocks that NVIDIA's libraries use.

    Their shape is `(rows / 128, K / 128, 2, 256)`, and a block is `(32, 4, 4)` for `(row, row / 32, scale)`.
    """
    (m, n, k), width = tile, tile[2] // (2 if format == "e2m1" else 1)
    blocks = [m, width], [m // 128, k // 128, 2, 256], [n, width], [n // 128, k // 128, 2, 256], [m, n]
    descriptors = map(TensorDescriptor.from_tensor, (a, a_scale, b, b_scale, out), blocks)
    grid = terrazzo.cdiv(out.shape[0], m), terrazzo.cdiv(out.shape[1], n)
    return blocked_scales_kernel[grid](*descriptors, a.shape[1] // width, format, specialize, **options)


@terrazzo.jit
def key_gradients(
    q, k, v, d_out, log_mass, overlap, dk, dv, length, scale,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    first, head = tl.program_id(0) * KEYS, tl.program_id(1) * length
    keys, features = first + tl.arange(0, KEYS), tl.arange(0, WIDTH)
    own = (head + keys[:, None]) * WIDTH + features[None, :]
    key, value = tl.load(k + own), tl.load(v + own)
    d_key, d_value = tl.zeros((KEYS, WIDTH), tl.float32), tl.zeros((KEYS, WIDTH), tl.float32)
    for start in range(first, length, QUERIES):
        queries = start + tl.arange(0, QUERIES)
        theirs = (head + queries[:, None]) * WIDTH + features[None, :]
        query, gradient = tl.load(q + theirs), tl.load(d_out + theirs)
        weights = tl.exp(tl.dot(key, query.T) * scale - tl.load(log_mass + head + queries)[None, :])
        weights = tl.where(keys[:, None] <= queries[None, :], weights, 0.0)
        d_value = tl.dot(weights.to(gradient.dtype), gradient, d_value)
        d_scores = weights * (tl.dot(value, gradient.T) - tl.load(overlap + head + queries)[None, :])
        d_key = tl.dot(d_scores.to(query.dtype), query, d_key)
    tl.store(dk + own, d_key * scale)
    tl.store(dv + own, d_value)


@terrazzo.jit
def query_gradients(
    q, k, v, out, d_out, log_mass, overlap, dq, length, scale,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Also leaves `overlap`, the product of each row of `out` with its gradient."""
    first, head = tl.program_id(0) * QUERIES, tl.program_id(1) * length
    queries, features = first + tl.arange(0, QUERIES), tl.arange(0, WIDTH)
    own = (head + queries[:, None]) * WIDTH + features[None, :]
    query, gradient, logs = tl.load(q + own), tl.load(d_out + own), tl.load(log_mass + head + queries)
    shared = tl.sum(tl.load(out + own).to(tl.float32) * gradient, 1)
    tl.store(overlap + head + queries, shared)
    d_query = tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in range(0, first + QUERIES, KEYS):
        keys = start + tl.arange(0, KEYS)
        theirs = (head + keys[:, None]) * WIDTH + features[None, :]
        key = tl.load(k + theirs)
        weights = tl.exp(tl.dot(query, key.T) * scale - logs[:, None])
        weights = tl.where(keys[None, :] <= queries[:, None], weights, 0.0)
        d_scores = weights * (tl.dot(gradient, tl.load(v + theirs).T) - shared[:, None])
        d_query = tl.dot(d_scores.to(key.dtype), key, d_query)
    tl.store(dq + own, d_query * scale)


def attention_backward(q, k, v, out, d_out, log_mass, overlap, dq, dk, dv, tile=(128, 32), **options):
    """Of causal attention. A program owns `tile[0]` rows, which divide the length, and visits `tile[1]`."""
    (heads, length, width), (own, step) = q.shape, tile
    grid, sizes = (length // own, heads), (length, width**-0.5, width)
    query_gradients[grid](q, k, v, out, d_out, log_mass, overlap, dq, *sizes, own, step, **options)
    key_gradients[grid](q, k, v, d_out, log_mass, overlap, dk, dv, *sizes, step, own, **options)
    return dq, dk, dv
