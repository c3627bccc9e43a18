"""FlagGems' operators, beside the ones of torch that they stand for."""

import torch
import torch.nn.functional as F

from workloads import BF16, F16, F32, Workload, public


def gem(name, shapes, dtype, eager, *args, **more):
    def inputs(random):
        return *(random(*shape) for shape in shapes), *args

    title = " ".join([name, "x".join(map(str, shapes[0])), *map(str, args)])
    return Workload(title, dtype, inputs, public(f"flag_gems:{name}"), lambda *args: eager(*args), **more)


X, BATCH = (1024, 4096), (16, 256, 256)
ALL = [
    gem("gelu", [X], F32, F.gelu),
    gem("silu_and_mul", [X, X], BF16, lambda x, y: F.silu(x) * y),
    gem("add", [X, X[1:]], F16, torch.add),
    gem("softmax", [X], F32, torch.softmax, 1),
    gem("softmax", [(64, 256, 256)], BF16, torch.softmax, 1),
    gem("sum_dim", [X], F32, torch.sum, [0]),
    gem("amax", [X], BF16, torch.amax, [1]),
    gem("argmax", [X], F32, torch.argmax, 1),
    gem("cumsum", [X], F32, torch.cumsum, 1),
    gem("mm", [(512, 1024), (1024, 1024)], F32, torch.mm, compiles=False),
    gem("bmm", [BATCH, BATCH], BF16, torch.bmm, compiles=False),
    gem("mv", [(2048, 2048), (2048,)], F32, torch.mv),
    gem("tanh", [X], F16, torch.tanh),
    gem("log_softmax", [(256, 10000)], F32, torch.log_softmax, 1),
    gem("var_mean", [X], F32, torch.var_mean, [1]),
    gem("triu", [(2000, 2000)], F32, torch.triu),
    gem("sigmoid", [(3000, 1500)], BF16, torch.sigmoid, aside=True),
    gem("softmax", [(6000, 700)], F16, torch.softmax, 1, aside=True),
    gem("bmm", [(8, 300, 300)] * 2, F32, torch.bmm, compiles=False, aside=True),
]
