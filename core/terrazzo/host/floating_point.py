"""The thread's floating-point environment, which `torch.set_flush_denormal` and `fesetround` change."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from terrazzo.host.systems import system


@contextlib.contextmanager
def default_environment() -> Iterator[None]:
    """Round to nearest and keep denormals, so that a constant folds to the same bits in every thread."""
    state = system.reset_floating_point()
    try:
        yield
    finally:
        system.restore_floating_point(state)
