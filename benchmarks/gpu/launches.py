"""The launches whose code is compared: small enough to simulate, and specialised as large ones are."""

import sys
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "examples")]
import attention
import kernels
import layer_norm
import matmul
import products
import softmax
import vector_add

F32, BF16, FP8 = np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2


def normal(*shape, dtype=np.float16):
    """Aligned as a GPU's allocator would."""
    size = np.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 256, np.uint8)
    array = buffer[-buffer.ctypes.data % 256 :][:size].view(dtype).reshape(shape)
    array[...] = np.random.default_rng(size).standard_normal(shape)
    return array


def product(tile, dtype=np.float16, transposed=False, **options):
    m, n, k = tile[0], tile[1], 8 * tile[2]
    a, b = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype).T if transposed else normal(k, n, dtype=dtype)
    out = normal(m, n, dtype=np.float16 if dtype is FP8 else dtype)
    strides = [stride for x in (a, b, out) for stride in matmul.strides(x)]
    matmul.matmul_kernel[1, 1](a, b, out, m, n, k, *strides, *tile, **options)
    return out


def described_product(function, tile, *more, **options):
    m, n, k = tile[0], tile[1], 8 * tile[2]
    return function(normal(m, k), normal(n, k), normal(m, n), tile, *more, **options)


def attend(width, tile, causal=True, **options):
    q, k, v, out = normal(4, 1, 256, width)
    attention.attention_kernel[256 // tile[0], 1](
        q, k, v, out, 256, width**-0.5, width, causal, *tile, **options
    )
    return out


def attend_backward():
    tensors, sums = normal(8, 1, 256, 64), normal(2, 256, dtype=F32)
    sums += 8
    return np.stack(products.attention_backward(*tensors[:5], *sums, *tensors[5:]))


def swiglu():
    gate, up, out = normal(3, 4096, dtype=BF16)
    kernels.swiglu[(4,)](gate, up, out, 4096, 1024)
    return out


def transpose():
    x, out = normal(2, 128, 128, dtype=F32)
    kernels.transpose[2, 2](x, out, 128, 128, 64)
    return out


def matvec():
    out = normal(16, dtype=F32)
    kernels.matvec[(2,)](normal(16, 4096, dtype=F32), normal(4096, dtype=F32), out, 4096, 16, 4096, 8, 1024)
    return out


#: Each returns its result.
LAUNCHES = {
    "add": lambda: vector_add.add(*normal(3, 4096, dtype=F32)),
    "softmax": lambda: softmax.softmax(*normal(2, 4, 1024)),
    "softmax-ragged": lambda: softmax.softmax(normal(4, 781), normal(4, 781)),
    "layer-norm": lambda: layer_norm.layer_norm(normal(4, 2048), *normal(2, 2048), normal(4, 2048)),
    "swiglu": swiglu,
    "transpose": transpose,
    "matvec": matvec,
    "matmul": partial(product, (128, 64, 32)),
    "matmul-large": partial(product, (128, 256, 64), num_warps=8),
    "matmul-transposed": partial(product, (128, 128, 64), BF16, transposed=True),
    "matmul-tf32": partial(product, (128, 64, 32), F32),
    "matmul-fp8": partial(product, (128, 128, 128), FP8, transposed=True, num_warps=8),
    "descriptors": partial(described_product, products.descriptor_matmul, (128, 128, 64)),
    "descriptors-specialised": partial(
        described_product, products.persistent_matmul, (128, 128, 64), 1, True
    ),
    "descriptors-persistent": partial(described_product, products.persistent_matmul, (128, 128, 64), 1),
    "attention": partial(attend, 64, (64, 64)),
    "attention-large": partial(attend, 128, (128, 64), causal=False, num_warps=8),
    "attention-backward": attend_backward,
}
