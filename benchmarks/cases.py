"""What is timed: each kernel with its inputs, and the same computation in torch and in NumPy.

Inputs are standard normal. Every contender allocates its own result; where NumPy can, it takes torch's
allocator, since its own asks for huge pages and so takes far fewer page faults.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import kernels
import numpy as np
import torch
import torch.nn.functional as F
from terrazzo import cdiv, next_power_of_2

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import attention
import layer_norm
import matmul
import softmax
import vector_add

EPSILON = 1e-5


@dataclass
class Case:
    name: str
    inputs: tuple
    ours: Callable
    eager: Callable
    numpy: Callable | None = None
    #: If given, the case is bound by arithmetic. Otherwise it is bound by the bytes that it moves.
    flops: int = 0
    moved_bytes: int = 0
    #: What stands in for `eager` in float64, if that cannot.
    reference: Callable | None = None


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def label(name, tensor):
    dtype = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}.get(tensor.dtype, "int8")
    return f"{name} {dtype} {'x'.join(map(str, tensor.shape))}"


def into_new(function, **options):
    return lambda x, *rest: function(x, *rest, torch.empty_like(x), **options)


def numpy_into_new(function, **options):
    return lambda x, *rest: function(x, *rest, out=torch.empty(x.shape).numpy(), **options)


def add_case(n):
    x, y = normal(n), normal(n)
    return Case(label("vector add", x), (x, y), into_new(vector_add.add), torch.add, numpy_into_new(np.add))


def swiglu_case(n, dtype):
    def ours(gate, up):
        kernels.swiglu[(cdiv(n, 1024),)](gate, up, out := torch.empty_like(gate), n, 1024)
        return out

    inputs = normal(n, dtype=dtype), normal(n, dtype=dtype)
    return Case(label("swiglu", inputs[0]), inputs, ours, lambda gate, up: F.silu(gate) * up)


def gelu_case(rows, width, dtype):
    def ours(x, bias):
        kernels.bias_gelu[rows, cdiv(width, 1024)](x, bias, out := torch.empty_like(x), width, width, 1024)
        return out

    inputs = normal(rows, width, dtype=dtype), normal(width, dtype=dtype)
    return Case(label("bias + gelu", inputs[0]), inputs, ours, lambda x, bias: F.gelu(x + bias))


def relu_case(rows, width):
    def ours(x, bias):
        kernels.bias_relu[(cdiv(x.numel(), 1024),)](
            x, bias, out := torch.empty_like(x), x.numel(), width, 1024
        )
        return out

    inputs = normal(rows, width), normal(width)
    return Case(
        f"{label('bias + relu', inputs[0])}, flat index", inputs, ours, lambda x, bias: (x + bias).relu_()
    )


def softmax_case(*shape):
    x, eager = normal(*shape), partial(torch.softmax, dim=1)
    return Case(label("softmax", x), (x,), into_new(softmax.softmax), eager, softmax.numpy_softmax)


def layer_norm_case(rows, width):
    def eager(x, weight, bias):
        return F.layer_norm(x, (width,), weight, bias, EPSILON)

    inputs = normal(rows, width), normal(width), normal(width)
    return Case(label("layer norm", inputs[0]), inputs, into_new(layer_norm.layer_norm), eager)


def looping_layer_norm_case(rows, width, block):
    def ours(x, weight, bias):
        kernels.looping_layer_norm[(rows,)](
            x, weight, bias, out := torch.empty_like(x), width, EPSILON, block
        )
        return out

    case = layer_norm_case(rows, width)
    return replace(case, name=f"{case.name}, loops of {block}", ours=ours)


def rms_norm_case(rows, width):
    def ours(x, weight):
        out = torch.empty_like(x)
        kernels.rms_norm[(rows,)](x, weight, out, width, width, EPSILON, next_power_of_2(width))
        return out

    inputs = normal(rows, width), normal(width)
    return Case(label("rms norm", inputs[0]), inputs, ours, lambda x, w: F.rms_norm(x, (width,), w, EPSILON))


def norm_backward_case(rows, width, centred):
    def ours(dy, x, weight, means, scales):
        dx, sums = torch.empty_like(x), torch.empty(2, cdiv(rows, 64), width)
        arguments = dy, x, weight, means, scales, dx, *sums, width, rows, width
        kernels.norm_backward[(cdiv(rows, 64),)](*arguments, centred, 64, next_power_of_2(width))
        return dx, *sums[: 1 + centred].sum(1)

    def layer_norm_backward(dy, x, weight, means, scales):
        return torch.ops.aten.native_layer_norm_backward(
            dy, x, [width], means, scales, weight, weight, [True] * 3
        )

    def rms_norm_backward(dy, x, weight, means, scales):
        normal, weighted = x * scales, dy * weight
        return (weighted - normal * (normal * weighted).mean(1, keepdim=True)) * scales, (dy * normal).sum(0)

    x = normal(rows, width)
    means = x.mean(1, keepdim=True) * centred
    inputs = normal(rows, width), x, normal(width), means, ((x - means) ** 2).mean(1, keepdim=True).rsqrt()
    name, eager = ("layer", layer_norm_backward) if centred else ("rms", rms_norm_backward)
    return Case(label(f"{name} norm backward", x), inputs, ours, eager)


def cross_entropy_case(rows, classes):
    def ours(logits, targets):
        kernels.cross_entropy[(rows,)](logits, targets, out := torch.empty(rows), classes, classes, 32768)
        return out

    inputs = normal(rows, classes), torch.randint(classes, (rows,))
    return Case(label("cross-entropy", inputs[0]), inputs, ours, partial(F.cross_entropy, reduction="none"))


def rope_case(tokens, heads, half):
    def ours(x, cos, sin):
        kernels.rope[(tokens,)](x, cos, sin, out := torch.empty_like(x), heads, next_power_of_2(heads), half)
        return out

    def eager(x, cos, sin):
        first, second = x.chunk(2, dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)

    inputs = normal(tokens, heads, 2 * half), normal(tokens, 1, half), normal(tokens, 1, half)
    return Case(label("rope", inputs[0]), inputs, ours, eager)


def embedding_case(count, vocabulary, width):
    def ours(table, ids):
        out = torch.empty(count, width)
        kernels.embedding[cdiv(count, 16), 1](table, ids, out, count, width, 16, next_power_of_2(width))
        return out

    inputs = normal(vocabulary, width), torch.randint(vocabulary, (count,))
    peers = (lambda table, ids: F.embedding(ids, table)), (lambda table, ids: table[ids])
    return Case(f"embedding fp32 {count}x{width}", inputs, ours, *peers, moved_bytes=8 * count * width)


def transpose_case(rows, columns):
    def ours(x):
        out = torch.empty(columns, rows)
        kernels.transpose[cdiv(rows, 64), cdiv(columns, 64)](x, out, rows, columns, 64)
        return out

    x = normal(rows, columns)
    return Case(label("transpose", x), (x,), ours, lambda x: x.T.contiguous(), lambda x: x.T.copy())


def cumsum_case(rows, width):
    def ours(x):
        kernels.cumsum[(rows,)](x, out := torch.empty_like(x), width, width, next_power_of_2(width))
        return out

    x = normal(rows, width)
    return Case(
        label("cumsum", x), (x,), ours, partial(torch.cumsum, dim=1), numpy_into_new(np.cumsum, axis=1)
    )


def matvec_case(rows, width):
    def ours(matrix, vector):
        kernels.matvec[(cdiv(rows, 8),)](
            matrix, vector, out := torch.empty(rows), width, rows, width, 8, 1024
        )
        return out

    inputs = normal(rows, width), normal(width)
    return Case(label("matrix-vector", inputs[0]), inputs, ours, torch.mv, np.matmul)


def matmul_case(n, tile, dtype=torch.float32, rows=None):
    a, b = normal(rows or n, n, dtype=dtype), normal(n, n, dtype=dtype)
    name = f"{label('matmul', a)}, tile {'x'.join(map(str, tile))}"
    numpy = numpy_into_new(np.matmul) if dtype is torch.float32 else None
    return Case(name, (a, b), into_new(matmul.matmul, tile=tile), torch.mm, numpy, flops=2 * a.numel() * n)


def integer_matmul_case(n):
    def ours(a, b):
        out = torch.empty(n, n, dtype=torch.int32)
        kernels.integer_matmul[cdiv(n, 256), cdiv(n, 256)](a, b, out, n, n, n, 256, 256, 64)
        return out

    def reference(a, b):
        return a.double() @ b.double()

    a, b = torch.randint(-128, 128, (2, n, n), dtype=torch.int8)
    return Case(label("matmul", a), (a, b), ours, torch._int_mm, flops=2 * n**3, reference=reference)


def attention_case(heads, length, width, dtype=torch.float32, tile=(128, 64)):
    def eager(q, k, v):
        return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]

    inputs = tuple(normal(3, heads, length, width, dtype=dtype))
    ours = into_new(attention.attention, tile=tile)
    return Case(
        label("causal attention", inputs[0]), inputs, ours, eager, flops=2 * heads * length**2 * width
    )


#: Each is made only when its turn comes, since the inputs are large.
CASES = [
    partial(add_case, 1 << 20),
    partial(add_case, 1 << 24),
    partial(swiglu_case, 1 << 20, torch.float32),
    partial(swiglu_case, 1 << 22, torch.bfloat16),
    partial(gelu_case, 1024, 3072, torch.bfloat16),
    partial(relu_case, 2048, 768),
    partial(softmax_case, 256, 1024),
    partial(softmax_case, 1823, 781),
    partial(softmax_case, 4096, 4096),
    partial(layer_norm_case, 512, 768),
    partial(layer_norm_case, 4096, 4096),
    partial(looping_layer_norm_case, 2048, 768, 8192),
    partial(norm_backward_case, 2048, 768, True),
    partial(rms_norm_case, 2048, 768),
    partial(norm_backward_case, 2048, 768, False),
    partial(cross_entropy_case, 256, 50257),
    partial(rope_case, 1024, 12, 64),
    partial(embedding_case, 4096, 50257, 768),
    partial(transpose_case, 2000, 2000),
    partial(cumsum_case, 1024, 3000),
    partial(matvec_case, 4096, 4096),
    partial(matmul_case, 1024, (256, 256, 64)),
    partial(matmul_case, 1024, (128, 128, 32)),
    partial(matmul_case, 2048, (256, 256, 64)),
    partial(matmul_case, 2048, (128, 128, 32)),
    partial(matmul_case, 512, (256, 256, 64), torch.bfloat16),
    partial(integer_matmul_case, 512),
    partial(attention_case, 8, 1024, 64),
]
