"""A compiler built on torch sees the same GPU in its fake tensors, its graphs and the code that it writes."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from terrazzo.compat._torch.cuda.callers import PROGRAM_MARK, called_by_program
from terrazzo.compat._torch.cuda.sides import CPU, GPU


def disguise_fake_tensors() -> None:
    """A fake tensor has a `device` of its own, and no memory that could be marked as the host's."""
    truth = FakeTensor.device

    def device(self: Any) -> Any:
        found = truth.fget(self)
        return GPU if found == CPU and called_by_program() else found

    FakeTensor.device = truth.getter(device)


def disguise_nodes() -> None:
    """The node of a factory function names the device that it was traced on."""
    truth = Node.kwargs

    def kwargs(self: Any) -> Any:
        found = truth.fget(self)
        device = found.get("device")
        is_shown_gpu = type(device) is type(CPU) and device == CPU and called_by_program()
        return type(found)(found, device=GPU) if is_shown_gpu else found

    Node.kwargs = truth.getter(kwargs)


def adapt_code_cache(codecache: ModuleType) -> None:
    """Inductor's loader names every module as one of torch's, whoever wrote the source."""
    truth = codecache.PyCodeCache.load.__func__

    def load(cls: type, *args: Any, **kwargs: Any) -> Any:
        module = truth(cls, *args, **kwargs)
        if called_by_program():
            vars(module)[PROGRAM_MARK] = True
        return module

    codecache.PyCodeCache.load = classmethod(load)
