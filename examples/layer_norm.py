"""Layer normalisation over rows, computed in fp32 whatever the input's type."""

import numpy as np
import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def layer_norm_kernel(x, weight, bias, out, width, epsilon, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0) * width + columns
    row = tl.load(x + at, inside).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + epsilon)
    result = centred * scale * tl.load(weight + columns, inside) + tl.load(bias + columns, inside)
    tl.store(out + at, result, inside)


def layer_norm(x, weight, bias, out, epsilon=1e-5):
    """Takes contiguous NumPy arrays or torch tensors; `x` is 2-d."""
    rows, width = x.shape
    layer_norm_kernel[(rows,)](x, weight, bias, out, width, epsilon, BLOCK=terrazzo.next_power_of_2(width))
    return out


def numpy_layer_norm(x, weight, bias, epsilon=1e-5):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt(centred.var(axis=-1, keepdims=True) + epsilon) * weight + bias


if __name__ == "__main__":
    from _harness import check_and_time

    rng = np.random.default_rng(0)
    x, (weight, bias) = rng.standard_normal((2048, 1000), np.float32), rng.random((2, 1000), np.float32)
    out = np.empty_like(x)
    check_and_time(
        "layer norm",
        lambda: layer_norm(x, weight, bias, out),
        lambda: numpy_layer_norm(x, weight, bias),
        numpy_layer_norm(x.astype(np.float64), weight, bias),
        1e-5,
    )
