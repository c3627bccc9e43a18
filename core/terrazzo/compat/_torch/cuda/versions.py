"""`torch.version.cuda` and `.hip`. Libraries tell NVIDIA's GPUs from AMD's by them, and parse them."""

from __future__ import annotations

import os
import sys
from types import ModuleType

import torch

from terrazzo import _survey, knobs
from terrazzo.compat._torch.cuda.driver import shown_target

#: For a build of torch that has none.
_CUDA_VERSION, _HIP_VERSION = "12.8", "7.0.0"


def disguise_versions() -> None:
    # Asking for the target loads the plugins, which most programs have no need of yet.
    may_be_amd = _survey.VARIABLE in os.environ or knobs.runtime.override_arch
    if may_be_amd and shown_target().backend == "hip":
        _show(cuda=None, hip=torch.version.hip or _HIP_VERSION)
    else:
        torch.version.cuda = torch.version.cuda or _CUDA_VERSION


def _show(**answers: str | None) -> None:
    """To the program, and to Dynamo, which reads for it. Inductor would give CPU kernels AMD's options."""

    def attribute(name: str) -> property:
        truth = getattr(torch.version, name)

        def get(module: ModuleType) -> str | None:
            reader = sys._getframe(1).f_globals.get("__name__") or ""
            is_torch = reader.partition(".")[0] == "torch" and not reader.startswith("torch._dynamo")
            return truth if is_torch else vars(module)[name]

        return property(get, lambda module, value: vars(module).update({name: value}))

    torch.version.__class__ = type("module", (ModuleType,), {name: attribute(name) for name in answers})
    vars(torch.version).update(answers)
