"""Scratch memory for a native launch. The allocators are Python's, so the launch calls back for it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from ctypes import c_uint32, c_uint64


class _Loans(threading.local):
    def __init__(self) -> None:
        self.open: list[AbstractContextManager[int]] = []
        self.error: BaseException | None = None


class ScratchLender:
    """`borrow(x, y, z, stream)` gives the address for a grid, and `give_back()` follows the launch.

    If it gives zero there is nothing to give back, and `raise_error` says why.
    """

    def __init__(self, scratch: Callable[[int, int], AbstractContextManager[int]]) -> None:
        """`scratch` takes a number of programs and a stream."""
        self._loans = loans = _Loans()

        def borrow(x: int, y: int, z: int, stream: int) -> int:
            try:
                address = (loan := scratch(x * y * z, stream)).__enter__()
            except BaseException as error:  # it cannot pass through native code
                loans.error = error
                return 0
            loans.open.append(loan)
            return address

        self.borrow = ctypes.CFUNCTYPE(c_uint64, c_uint32, c_uint32, c_uint32, c_uint64)(borrow)
        self.give_back = ctypes.CFUNCTYPE(None)(lambda: loans.open.pop().__exit__(None, None, None))

    def raise_error(self) -> None:
        error, self._loans.error = self._loans.error, None
        raise error or MemoryError("the allocator gave a null pointer for a kernel's scratch memory")
