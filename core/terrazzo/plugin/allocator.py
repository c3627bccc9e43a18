"""The allocator that a back end asks for device memory when a kernel needs some of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

#: `allocator(size, alignment, stream)` returns an object with `data_ptr()`.
Allocator = Callable[[int, int, int | None], Any]


class NullAllocator:
    def __call__(self, size: int, alignment: int, stream: int | None) -> Any:
        raise RuntimeError(
            f"the kernel needs {size} bytes of device memory, and there is no allocator: call `set_allocator`"
        )


_allocator: Allocator = NullAllocator()


def set_allocator(allocator: Allocator) -> None:
    """Set the allocator for all threads. Kernels on the CPU and in the interpreter never call it."""
    global _allocator
    if not callable(allocator):
        raise TypeError(f"an allocator is a function of (size, alignment, stream), not {allocator!r}")
    _allocator = allocator


def has_allocator() -> bool:
    return not isinstance(_allocator, NullAllocator)


def allocate(size: int, alignment: int, stream: int | None) -> Any:
    """For drivers: memory from the user's allocator."""
    return _allocator(size, alignment, stream)
