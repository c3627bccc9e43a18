"""What a program can ask about the threads and the multiprocessor that run it."""

from __future__ import annotations

from typing import Any

import terrazzo.language as tl
from terrazzo.language.core import builtin

_WARP_SIZE = 32


def _special_register(name: str, dtype: tl.dtype, is_steady: bool, semantic: Any) -> tl.tensor:
    bits = dtype.primitive_bitwidth
    return semantic.inline_asm(
        f"mov.u{bits} $0, %{name};", "=l" if bits == 64 else "=r", [], dtype, is_steady, 1
    )


@builtin
def globaltimer(_semantic: Any = None) -> tl.tensor:
    """The device's clock, in nanoseconds."""
    return _special_register("globaltimer", tl.int64, False, _semantic)


@builtin
def smid(_semantic: Any = None) -> tl.tensor:
    """The number of the multiprocessor that runs this program."""
    return _special_register("smid", tl.int32, True, _semantic)


@builtin
def num_warps(_semantic: Any = None) -> tl.constexpr:
    """The option `num_warps`."""
    return tl.constexpr(_semantic.options.num_warps)


@builtin
def num_threads(_semantic: Any = None) -> tl.constexpr:
    """How many threads run this program. Where there are no warps, as many as would on an NVIDIA GPU."""
    warp_size = _semantic.target.warp_size if _semantic.target else 1
    return tl.constexpr(_semantic.options.num_warps * (warp_size if warp_size > 1 else _WARP_SIZE))


@builtin
def convert_custom_float8_sm80(
    arg: tl.tensor, dst_ty: tl.dtype, fp_downcast_rounding: str | None = None, _semantic: Any = None
) -> tl.tensor:
    """A cast to or from `float8e4b15`, which `.to` does as well."""
    return tl.cast(arg, dst_ty, fp_downcast_rounding, _semantic=_semantic)


convert_custom_float8_sm70 = convert_custom_float8_sm80
