"""What a tracing compiler needs to know of a launch that it cannot run yet."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from terrazzo.errors import TerrazzoError
from terrazzo.runtime.driver import make_backend
from terrazzo.runtime.jit import JITFunction
from terrazzo.runtime.writes import written_parameters


class TensorToCome:
    """Stands for a tensor of which only the element type and the device are known."""

    def __init__(self, dtype: Any, device: Any) -> None:
        self.dtype, self.device = dtype, device

    @staticmethod
    def data_ptr() -> int:
        return 0


#: For each class, a number that kernels are not specialised on.
ANY_NUMBER = {bool: True, int: 3, float: 1.5}


def innermost(kernel: Any) -> JITFunction:
    """The function under a kernel's autotuners and heuristics."""
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return kernel


def written_arguments(kernel: JITFunction, launches: Iterable[Mapping[str, Any]]) -> set[str]:
    """The parameters that any of these launches may write through. Each launch is its arguments by name.

    If none compiles, the answer is all of them, and the launch itself will report why.
    """
    found = []
    for arguments in launches:
        try:
            _, variant = kernel.specialize(**{k: v for k, v in arguments.items() if k in kernel.arg_names})
            backend = make_backend(variant.target) if variant.target else None
            function = variant.src.build(variant.parsed, backend)
        except (TerrazzoError, TypeError, ValueError):
            continue
        positions = written_parameters(function, suspect_foreign_code=True)
        found.append({function.parameters[position].name.partition(".")[0] for position in positions})
    return set().union(*found) if found else set(kernel.arg_names)
