"""PyTorch can launch a GPU binary itself, with Triton's argument layout. It may only where that is ours.

Its static launcher does so for binaries that it finds in the cache; AOTInductor and `cpp_wrapper` always do.
"""

from __future__ import annotations

import functools
import re
from types import ModuleType
from typing import Any

from terrazzo.errors import TargetError

#: The scalars that PyTorch passes as we do. It widens narrower floats, and we do not.
_SCALARS = frozenset(
    ["i1", "fp32", "fp64", *(f"{sign}{bits}" for sign in "iu" for bits in (1, 8, 16, 32, 64))]
)
_SCRATCH = ("global_scratch_size", "profile_scratch_size")


def guard(heuristics: ModuleType) -> None:
    result, tuner = heuristics.StaticTritonCompileResult, heuristics.CachingAutotuner
    can_launch, save = result.can_statically_launch, tuner.save_gpu_kernel

    @functools.wraps(can_launch)
    def can_statically_launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return None if layout_difference(kernel) else can_launch(kernel, *args, **kwargs)

    @functools.wraps(save)
    def save_gpu_kernel(self: Any, stream: Any, launcher: Any) -> None:
        if difference := layout_difference(launcher.bin):
            raise TargetError(
                f"PyTorch's C++ wrapper cannot launch {launcher.bin.name}: {difference}. "
                "Use torch.compile without `cpp_wrapper`"
            )
        save(self, stream, launcher)

    result.can_statically_launch = staticmethod(can_statically_launch)
    tuner.save_gpu_kernel = save_gpu_kernel


def layout_difference(kernel: Any) -> str | None:
    """Why a launcher written for Triton's binaries would go wrong with this one, if it would."""
    metadata = kernel.metadata
    if metadata.target.backend not in ("cuda", "hip"):
        return "it is not for an NVIDIA or AMD GPU"
    if metadata.symbol != kernel.name:
        return f"its symbol is {metadata.symbol}"
    if getattr(metadata, "print_formats", None):
        return "it prints through a buffer of its launcher's"
    if getattr(metadata, "cluster_size", 1) > 1:
        return "each of its programs is a cluster of blocks"
    types = [type for type in kernel.src.types() if type != "constexpr"]
    for type in types:
        if not isinstance(type, str) or not (type.startswith("*") or type in _SCALARS):
            return f"it takes a {type} in another form than Triton's kernels do"
    # Null pointers follow the arguments: on NVIDIA, one for each kind of scratch that the metadata names.
    trailing = sum(hasattr(metadata, name) for name in _SCRATCH) if metadata.target.backend == "cuda" else 2
    if _parameter_count(kernel.asm.get("llir", "")) != len(types) + trailing:
        return "it has other parameters than its signature lists"
    return None


def _parameter_count(llir: str) -> int | None:
    header = re.search(r"^define [^@]*_kernel void @.*$", llir, re.M)
    return header and header[0].count("%")
