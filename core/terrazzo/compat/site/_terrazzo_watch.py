"""Calls a function of terrazzo's on each module of PyTorch that it adapts, once that is imported.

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

#: What the alias adapts.
ADAPTERS = {
    "torch._dynamo": "user_kernels:adapt_frames",
    "torch._dynamo.variables.builder": "user_kernels:adapt_dynamo",
    "torch._functorch._aot_autograd.autograd_cache": "user_kernels:adapt_cache",
    "torch._higher_order_ops.triton_kernel_wrap": "user_kernels:adapt_tracing",
    "torch._inductor.codegen.wrapper": "exported_kernels:adapt_code_generation",
    "torch._inductor.runtime.triton_heuristics": "binaries:guard",
}
if os.environ.get(CUDA_AS_CPU):
    ADAPTERS |= {
        "torch": "cuda.api:redirect",
        "torch._dynamo.device_interface": "cuda.dynamo:adapt_interface",
        "torch._dynamo.trace_rules": "cuda.dynamo:adapt_rules",
        "torch._dynamo.variables.tensor": "cuda.dynamo:adapt_tensors",
        "torch._dynamo.variables.user_defined": "cuda.dynamo:adapt_classes",
        "torch._inductor.codecache": "cuda.tracing:adapt_code_cache",
        "terrazzo.runtime.driver": "cuda.driver:disguise",
        "terrazzo.runtime.arguments.tensors": "cuda.driver:disguise_locations",
        "terrazzo.compat._runtime": "cuda.driver:disguise_backends",
    }


class Watcher:
    """`adapters` has, for each module, the function under `package` that adapts it."""

    def __init__(self, package: str, adapters: dict[str, str]) -> None:
        self._package, self._adapters = package, adapters

    def start(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
            for name in self._adapters.keys() & sys.modules.keys():
                if not getattr(sys.modules[name].__spec__, "_initializing", False):
                    self.adapt(sys.modules[name])

    def adapt(self, module: ModuleType) -> None:
        home, _, function = self._adapters[module.__name__].partition(":")
        try:
            getattr(import_module(f"{self._package}.{home}"), function)(module)
        except (AttributeError, ImportError) as error:  # another release of PyTorch, or no terrazzo
            import warnings

            message = f"terrazzo is made for PyTorch 2.9 to 2.14, and cannot adapt {module.__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._adapters:
            return None
        later = [x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _AdaptingLoader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _AdaptingLoader:
    def __init__(self, loader: object, watcher: Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[assignment, union-attr]
        self._loader.exec_module(module)  # type: ignore[attr-defined]
        self._watcher.adapt(module)


start = Watcher("terrazzo.compat._torch", ADAPTERS).start
