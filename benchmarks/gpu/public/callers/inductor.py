"""The kernels that Inductor writes for the parts of a transformer and of a convolutional net."""

from functools import partial

import torch
import torch.nn.functional as F

from callers import leaf, tensor, train


def block(x, gain, qkv, up, down, cos, sin):
    def rotate(part):
        left, right = part.chunk(2, -1)
        return part * cos + torch.cat([-right, left], -1) * sin

    q, k, v = (F.rms_norm(x, gain.shape, gain) @ qkv).unflatten(-1, (3, -1, 128)).permute(1, 2, 0, 3)
    scores = (rotate(q) @ rotate(k).mT * 128**-0.5).masked_fill(
        tensor(len(x), len(x)).triu(1) > 0, -torch.inf
    )
    x = x + (scores.float().softmax(-1).to(v.dtype) @ v).transpose(0, 1).flatten(1)
    gate, value = (F.layer_norm(x, gain.shape, gain, gain) @ up).chunk(2, -1)
    return x + F.dropout((F.silu(gate) * value) @ down, 0.1)


def ends(table, tokens):
    return F.cross_entropy((F.gelu(F.embedding(tokens, table)) @ table.T).float(), tokens)


def vision(x, gain):
    x = F.max_pool2d(F.batch_norm(x, None, None, gain, gain, training=True).relu(), 3, 2, 1)
    return F.interpolate(F.group_norm(x, 8, gain, gain), scale_factor=2.0, mode="bilinear").mean((2, 3))


def adam(weight, gradient, mean, square):
    mean.lerp_(gradient, 0.1)
    square.lerp_(gradient * gradient, 0.001)
    weight -= 1e-3 * mean / (square.sqrt() + 1e-8)


def routing(logits):
    weights, chosen = logits.softmax(-1).sort(-1)
    return weights.cumsum(-1), chosen, logits.argmax(0)


def calls():
    torch.compiler.config.force_disable_caches = True
    settings = {"cpu_backend": "triton", "compile_threads": 1}
    compiled = partial(torch.compile, options=settings)
    weights = leaf(2048), leaf(2048, 6144), leaf(2048, 11264), leaf(5632, 2048)
    yield "block", partial(train, compiled(block), leaf(1024, 2048), *weights, *tensor(2, 1024, 128))
    yield "ends", partial(train, compiled(ends), leaf(50257, 768), tensor(1024, dtype=torch.long))
    yield "vision", partial(train, compiled(vision), leaf(8, 64, 112, 112), leaf(64))
    yield "adam", partial(compiled(adam), *(tensor(1024, 4096, dtype=torch.float32) for _ in range(4)))
    yield "routing", partial(compiled(routing), tensor(4096, 64, dtype=torch.float32))
