"""Cores and forks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from terrazzo.host.systems import system

CAN_FORK = hasattr(os, "register_at_fork")


def on_fork(**callbacks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where processes can fork."""
    if CAN_FORK:
        os.register_at_fork(**callbacks)


@functools.cache
def usable_cores() -> int:
    """As many as affinity and a container's quota allow."""
    return max(system.cores(), 1)


on_fork(after_in_child=usable_cores.cache_clear)
