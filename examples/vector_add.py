"""The smallest useful kernel: each program adds one block, and a mask covers the last."""

import numpy as np
import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    tl.store(out + i, tl.load(x + i, inside) + tl.load(y + i, inside), inside)


def add(x, y, out, block=1024):
    """Takes contiguous 1-d NumPy arrays or torch tensors."""
    (n,) = x.shape
    add_kernel[(terrazzo.cdiv(n, block),)](x, y, out, n, BLOCK=block)
    return out


if __name__ == "__main__":
    from _harness import check_and_time

    x, y = np.random.default_rng(0).standard_normal((2, 1_000_003), np.float32)
    out = np.empty_like(x)
    reference = x.astype(np.float64) + y
    check_and_time("vector add", lambda: add(x, y, out), lambda: np.add(x, y, out), reference, 1e-6)
