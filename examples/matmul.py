"""A matrix product as written for a GPU: one tile per program, and pointers that walk along K."""

import numpy as np
import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def matmul_kernel(
    a, b, c, M, N, K, a_row, a_column, b_row, b_column, c_row, c_column,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    depth = tl.arange(0, TILE_K)
    # Rows and columns beyond the edge wrap around, so only K needs a mask until the store.
    a += (rows % M)[:, None] * a_row + depth[None, :] * a_column
    b += depth[:, None] * b_row + (columns % N)[None, :] * b_column
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for done in range(0, K, TILE_K):
        inside = depth < K - done
        total = tl.dot(tl.load(a, inside[None, :]), tl.load(b, inside[:, None]), total)
        a += TILE_K * a_column
        b += TILE_K * b_row
    c += rows[:, None] * c_row + columns[None, :] * c_column
    tl.store(c, total, (rows < M)[:, None] & (columns < N)[None, :])


def strides(x):
    """In elements, which is how torch counts them and NumPy does not."""
    return x.stride() if hasattr(x, "stride") else [stride // x.itemsize for stride in x.strides]


def matmul(a, b, out, tile=(128, 64, 32)):
    """Takes 2-d NumPy arrays or torch tensors with any strides. The default tile fits any GPU's registers."""
    (m, k), n = a.shape, b.shape[1]
    grid = terrazzo.cdiv(m, tile[0]), terrazzo.cdiv(n, tile[1])
    matmul_kernel[grid](a, b, out, m, n, k, *strides(a), *strides(b), *strides(out), *tile)
    return out


if __name__ == "__main__":
    from _harness import check_and_time

    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024), np.float32)
    out = np.empty_like(a)
    reference = a.astype(np.float64) @ b
    tile = (256, 256, 64)  # a CPU holds a tile in its cache, and so takes a larger one
    check_and_time("matmul", lambda: matmul(a, b, out, tile), lambda: np.matmul(a, b, out), reference, 1e-3)
