"""Softmax over rows. One program takes a whole row, so memory is read once and written once."""

import numpy as np
import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def softmax_kernel(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0) * width + columns
    logits = tl.load(x + at, inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp(logits - tl.max(logits))
    tl.store(out + at, weights / tl.sum(weights), inside)


def softmax(x, out):
    """Takes contiguous 2-d NumPy arrays or torch tensors."""
    rows, width = x.shape
    softmax_kernel[(rows,)](x, out, width, BLOCK=terrazzo.next_power_of_2(width))
    return out


def numpy_softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


if __name__ == "__main__":
    from _harness import check_and_time

    x = np.random.default_rng(0).standard_normal((1823, 781), np.float32)
    out = np.empty_like(x)
    reference = numpy_softmax(x.astype(np.float64))
    check_and_time("softmax", lambda: softmax(x, out), lambda: numpy_softmax(x), reference, 1e-6)
