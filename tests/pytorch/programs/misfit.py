"""A compiled launch, on a PyTorch in which terrazzo does not find the name that is the program's argument."""

import pkgutil
import sys

import torch
import torch._dynamo

home, _, name = sys.argv[1].rpartition(".")
members = vars(pkgutil.resolve_name(home))
hidden = members.pop(name)

import terrazzo  # noqa: E402
import terrazzo.language as tl  # noqa: E402

if name.startswith("_"):  # Dynamo needs it too, and by now terrazzo has looked
    members[name] = hidden


@terrazzo.jit
def increment(x):
    tl.store(x, tl.load(x) + 1)


def function(x):
    y = x + 1
    increment[(1,)](y)
    return y * 1


print(torch.compile(function, backend="aot_eager")(torch.ones(1)).item())
torch.compiler.reset()
try:
    torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(1))
except torch._dynamo.exc.Unsupported:
    print("refused")
