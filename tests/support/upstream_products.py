"""A product for the peer to compile, its inputs, and ways to damage its code."""

import re

import ml_dtypes
import numpy as np
import terrazzo
import terrazzo.language as tl

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def whole(*shape, dtype=np.float16, seed=0):
    """Numbers whose products and sums are exact in every type."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def wide(x):
    return x.astype(np.float64)


@terrazzo.jit
def product(
    a, b, out, a_row, a_column, b_row, b_column,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, NEGATE: tl.constexpr,
):  # fmt: skip
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    left, right = (
        tl.load(a + m * a_row + k[None, :] * a_column),
        tl.load(b + k[:, None] * b_row + n * b_column),
    )
    if NEGATE:  # by a first product, whose result stays in registers
        left = tl.dot(left, tl.where(k[:, None] == k[None, :], -1.0, 0.0).to(left.dtype)).to(left.dtype)
    tl.store(out + m * N + n, tl.dot(left, right, out_dtype=out.dtype.element_ty))


def multiply(peer, a, b, result=np.float32, negate=False, edit=None, **options):
    out = np.zeros((len(a), b.shape[1]), result)
    strides = [stride // x.itemsize for x in (a, b) for stride in x.strides]
    with peer.compiling(edit) as launched:
        product[(1,)](a, b, out, *strides, *out.shape, len(b), negate, **options)
    assert "wgmma.mma_async" in launched[0].llir or "tcgen05.mma" in launched[0].llir
    return out, launched[0].llir


def removing(call):
    return lambda llir: re.sub(rf"^.* call void .*{call}.*\n", "", llir, flags=re.M)


def replacing(old, new):
    return lambda llir: re.sub(old, new, llir)
