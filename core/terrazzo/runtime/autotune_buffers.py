"""Saving, restoring and zeroing the arguments that an autotuner's trials write to."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from terrazzo.runtime.autotune_config import AutotunerError


def save(name: str, argument: Any) -> list[Any]:
    return [
        buffer.copy() if isinstance(buffer, np.ndarray) else buffer.clone()
        for buffer in _buffers(name, argument)
    ]


def restore(name: str, argument: Any, saved: list[Any]) -> None:
    for buffer, copy in zip(_buffers(name, argument), saved, strict=True):
        if isinstance(buffer, np.ndarray):
            buffer[...] = copy
        else:
            buffer.copy_(copy)


def zero(name: str, argument: Any) -> None:
    for buffer in _buffers(name, argument):
        if isinstance(buffer, np.ndarray):
            buffer.fill(0)
        else:
            buffer.zero_()


def _buffers(name: str, argument: Any) -> Iterator[Any]:
    """The memory behind an argument: NumPy arrays, and objects with torch's methods."""
    torch = sys.modules.get("torch")
    if argument is None:
        return
    if isinstance(argument, tuple):
        for item in argument:
            if not isinstance(item, int | float):
                yield from _buffers(name, item)
    elif isinstance(argument, np.ndarray):
        yield argument
    elif torch is not None and isinstance(argument, torch.Tensor):
        yield argument.data  # autograd must not see these writes, as it does not see a kernel's
    elif getattr(argument, "base", None) is not None:  # a reinterpreted tensor, or a descriptor
        yield from _buffers(name, argument.base)
    elif hasattr(argument, "copy_") or hasattr(argument, "zero_"):
        yield argument
    elif hasattr(argument, "__dlpack__") and (view := np.from_dlpack(argument)).flags.writeable:
        yield view
    else:
        raise AutotunerError(
            f"cannot restore or zero the argument `{name}`, of type {type(argument).__name__}. "
            "Pass a tensor or an array, or give `autotune` a `pre_hook` and a `post_hook` that do it."
        )
