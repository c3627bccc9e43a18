"""`tl.target_info`: constexpr predicates on the target that the kernel is being compiled for."""

from __future__ import annotations

from typing import Any

from terrazzo.language.builtins.core import active_semantic
from terrazzo.language.function import constexpr_function


@constexpr_function
def current_target() -> Any:
    """The target being compiled for. On the host and in the interpreter: the active driver's, or None."""
    if (semantic := active_semantic.get()) is not None and semantic.target is not None:
        return semantic.target
    import terrazzo

    try:
        return getattr(terrazzo, "driver").active.get_current_target()  # noqa: B009  (`driver` is in a higher layer)
    except RuntimeError:
        return None


def _architecture(backend: str) -> Any:
    target = current_target()
    return target.arch if target is not None and target.backend == backend else None


@constexpr_function
def is_cpu() -> bool:
    return _architecture("cpu") is not None


@constexpr_function
def is_cuda() -> bool:
    return _architecture("cuda") is not None


@constexpr_function
def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    return is_cuda() and int(_architecture("cuda")) >= 10 * major + minor


@constexpr_function
def is_hip() -> bool:
    return _architecture("hip") is not None


@constexpr_function
def is_hip_cdna3() -> bool:
    return _architecture("hip") == "gfx942"


@constexpr_function
def is_hip_cdna4() -> bool:
    return _architecture("hip") == "gfx950"


@constexpr_function
def is_hip_gfx1250() -> bool:
    return _architecture("hip") == "gfx1250"
