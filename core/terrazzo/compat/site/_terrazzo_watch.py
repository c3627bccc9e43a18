"""Calls a function of terrazzo's on each module of PyTorch that the alias adapts, once it is imported.

It imports nothing of terrazzo until then, so a process that never imports torch pays nothing.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

TYPE_CHECKING = False  # `typing` is slow to import, and this module is in every child's start
if TYPE_CHECKING:
    from collections.abc import Sequence

#: Set by `terrazzo run --cuda-as-cpu`, for the program and its children.
CUDA_AS_CPU = "_TERRAZZO_CUDA_AS_CPU"

#: For each module, the function under `terrazzo.compat._torch` that adapts it.
ADAPTERS = {
    "torch._higher_order_ops.triton_kernel_wrap": "user_kernels:adapt_tracing",
    "torch._inductor.codegen.wrapper": "user_kernels:adapt_code_generation",
    "torch._inductor.runtime.triton_heuristics": "binaries:guard",
}
if os.environ.get(CUDA_AS_CPU):
    ADAPTERS["torch"] = "cuda_api:redirect"
    ADAPTERS["torch._dynamo.trace_rules"] = "cuda_api:adapt_rules"
    ADAPTERS["torch._dynamo.variables.tensor"] = "cuda_tensors:adapt_tracing"
    ADAPTERS["terrazzo.runtime.driver"] = "cuda_driver:disguise"


def start() -> None:
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)
        for name in ADAPTERS.keys() & sys.modules.keys():
            _adapt(sys.modules[name])


def _adapt(module: ModuleType) -> None:
    home, _, function = ADAPTERS[module.__name__].partition(":")
    try:
        getattr(import_module(f"terrazzo.compat._torch.{home}"), function)(module)
    except (AttributeError, ImportError) as error:  # another release of PyTorch, or a Python without terrazzo
        import warnings

        message = f"terrazzo is made for PyTorch 2.13, and cannot adapt {module.__name__}: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


class _Watcher:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in ADAPTERS:
            return None
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _AdaptingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _AdaptingLoader:
    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[assignment, union-attr]
        self._loader.exec_module(module)  # type: ignore[attr-defined]
        _adapt(module)
