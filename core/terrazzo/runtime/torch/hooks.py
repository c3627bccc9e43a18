"""Changing PyTorch's private functions, on a release that may not have them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

#: What a hook raises on a release that has moved or renamed its target.
MISFITS = (AttributeError, ImportError)


def replace(owner: Any, **replacements: Any) -> None:
    """Set attributes that `owner` must have already. PyTorch would ignore any others, and say nothing."""
    for name in replacements:
        getattr(owner, name)
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


@contextmanager
def or_else(fall_back: Callable[[], None]) -> Iterator[None]:
    """If the hooks in the block do not fit, `fall_back` turns off what would be wrong without them."""
    try:
        yield
    except MISFITS:
        fall_back()
        raise
