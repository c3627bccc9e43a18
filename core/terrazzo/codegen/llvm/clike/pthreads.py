"""POSIX mutexes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from ctypes import c_int64

from terrazzo.codegen.llvm.clike.definitions import C
from terrazzo.codegen.llvm.clike.values import Value

#: Room for any C library's `pthread_mutex_t` or `pthread_cond_t`.
Opaque = c_int64 * 8


@contextlib.contextmanager
def locked(mutex: Value) -> Iterator[None]:
    """The code inside must run to its end, with no `return_` and no break out of it."""
    C.pthread_mutex_lock(mutex)
    yield
    C.pthread_mutex_unlock(mutex)
