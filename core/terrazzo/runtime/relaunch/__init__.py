"""Launching a kernel that is compiled already, which holds a call to what it was compiled for."""

from collections.abc import Callable
from typing import Any


def relaunch(launch: Callable[..., None], grid: Any, /, *args: Any, **kwargs: Any) -> None:
    """Every launch of a compiled kernel or a bundle passes here, which is where `torch.compile` stops."""
    launch(grid, args, kwargs)
