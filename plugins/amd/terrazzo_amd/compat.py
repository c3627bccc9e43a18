"""What libraries import from Triton about AMD's GPUs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from terrazzo.plugin import Target

from terrazzo_amd.backend import HIPBackend as HIPBackend
from terrazzo_amd.backend import HIPOptions as HIPOptions
from terrazzo_amd.driver import HIPDriver as HIPDriver


def get_min_dot_size(target: Target) -> Callable[[Any, Any], tuple[int, int, int]]:
    """The least M, N and K of a dot. Every size compiles."""
    return lambda lhs_type, rhs_type: (1, 1, 1)
