"""A module for each package, whose `ALL` lists its workloads. Only our side imports the package itself."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name

import torch

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
_SHORT_NAMES = {F32: "fp32", F16: "fp16", BF16: "bf16"}


@dataclass
class Workload:
    title: str
    dtype: torch.dtype
    #: Takes a function like `torch.randn`, and returns the arguments.
    inputs: Callable
    #: Returns the package's function, and `eager` is the same in plain torch.
    ours: Callable
    eager: Callable
    #: Whether the backward pass is timed too.
    trains: bool = False
    #: Whether `torch.compile` of `eager` is a peer.
    compiles: bool = True
    dynamic: bool = False
    #: Whether the package overwrites inputs. Each side then has them put back before each call, untimed.
    overwrites: bool = False
    #: Such a workload is timed only for the record, and never to find what to improve.
    aside: bool = False

    @property
    def name(self):
        return f"{self.title} {_SHORT_NAMES[self.dtype]}{', training' * self.trains}{', aside' * self.aside}"

    def make_inputs(self, widened=False):
        def random(*shape, scale=1, shift=0, learnt=True):
            tensor = (torch.randn(shape) * scale + shift).to(self.dtype)
            return (tensor.float() if widened else tensor).requires_grad_(self.trains and learnt)

        torch.manual_seed(0)
        return [on_device(each) if torch.is_tensor(each) else each for each in self.inputs(random)]


def on_device(tensor):
    """The packages refuse a tensor that does not say "cuda", if they believe that there is a GPU."""
    moved = tensor.detach().to("cuda" if torch.cuda.is_available() else "cpu")
    return moved.requires_grad_(tensor.requires_grad)


def public(path, **keywords):
    """For `Workload.ours`."""
    return lambda: partial(resolve_name(path), **keywords)
