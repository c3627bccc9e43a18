"""Saving, restoring and zeroing the arguments that `restore_value` and `reset_to_zero` name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from terrazzo.host.memory import bytes_at
from terrazzo.runtime.arguments.tensors import view_of
from terrazzo.runtime.arguments.views import HOST, View
from terrazzo.runtime.tuning.allocations import is_tensor, is_torch, torch_view, unwrapped
from terrazzo.runtime.tuning.backups import shortage_as_memory_error
from terrazzo.runtime.tuning.config import AutotunerError, NoSafeTrial


def save(name: str, argument: Any) -> list[Any]:
    with contextlib.suppress(MemoryError), shortage_as_memory_error():
        return [x.copy() if isinstance(x, np.ndarray) else x.clone() for x in _buffers(name, argument)]
    raise NoSafeTrial(f"there is no memory for a copy of `{name}`")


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
    argument = unwrapped(argument)
    if argument is None:
        return
    if isinstance(argument, tuple):
        for item in argument:
            if not isinstance(item, int | float):
                yield from _buffers(name, item)
    elif isinstance(argument, np.ndarray):
        yield argument
    elif is_torch(argument):
        # torch will not write to an expanded tensor, and one element of such an axis is all of it.
        shape = [
            size if stride else min(size, 1)
            for size, stride in zip(argument.shape, argument.stride(), strict=True)
        ]
        yield torch_view(
            argument.untyped_storage(), argument.dtype, argument.storage_offset(), shape, argument.stride()
        )
    elif hasattr(argument, "copy_") or hasattr(argument, "zero_"):
        yield argument
    elif is_tensor(argument) and (view := view_of(argument)).extent and view.location and not view.read_only:
        yield _on_host(view) if view.location == HOST else _on_device(view)
    elif getattr(argument, "base", None) is not None:
        yield from _buffers(name, argument.base)
    else:
        raise AutotunerError(
            f"cannot restore or zero the argument `{name}`, of type {type(argument).__name__}. "
            "Pass a tensor or an array, or give `autotune` a `pre_hook` and a `post_hook` that do it."
        )


def _on_host(view: View) -> Any:
    assert view.extent and view.shape is not None
    start, stop = view.extent
    memory, shape = bytes_at(start, stop - start), (*view.shape, view.item_bytes)
    return np.ndarray(shape, np.uint8, memory, view.address - start, (*view.strides, 1))


def _on_device(view: View) -> Any:
    from terrazzo.runtime.tuning.device_arrays import DeviceArray

    return DeviceArray(view)
