"""What a program can ask about the threads and the compute unit that run it."""

from __future__ import annotations

from typing import Any

import terrazzo.language as tl
from terrazzo.language.core import builtin


def _require_amd(name: str, semantic: Any) -> None:
    if semantic.target is None or semantic.target.backend != "hip":
        raise ValueError(f"tl.extra.hip.{name} works only in kernels compiled for an AMD GPU")


@builtin
def memrealtime(_semantic: Any = None) -> tl.tensor:
    """The device's clock, which ticks at a steady rate."""
    _require_amd("memrealtime", _semantic)
    return _semantic.extern_elementwise([], {(): ("hip.memrealtime", tl.int64)}, False)


@builtin
def smid(_semantic: Any = None) -> tl.tensor:
    """A number for the compute unit, or on RDNA the pair of them, that runs this program. Some are unused."""
    _require_amd("smid", _semantic)
    return _semantic.extern_elementwise([], {(): ("hip.smid", tl.int32)}, True)


@builtin
def num_warps(_semantic: Any = None) -> tl.constexpr:
    """The option `num_warps`."""
    return tl.constexpr(_semantic.options.num_warps)


@builtin
def num_threads(_semantic: Any = None) -> tl.constexpr:
    """How many threads run this program."""
    _require_amd("num_threads", _semantic)
    return tl.constexpr(_semantic.options.num_warps * _semantic.target.warp_size)
