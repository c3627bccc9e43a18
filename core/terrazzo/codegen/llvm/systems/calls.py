"""Threads, locks, clocks and faults for code that is written with `clike`.

    with locked(mutex):
        started.value = OS.now()

`OS` is the system that the module is being written for: see `write_module`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from ctypes import c_int64
from typing import Any, cast

from terrazzo.codegen.llvm.clike import Value
from terrazzo.codegen.llvm.clike.writer import current
from terrazzo.codegen.llvm.systems import calls_of
from terrazzo.codegen.llvm.systems.interface import SystemCalls

#: Room for any system's mutex, condition variable or floating-point environment.
Opaque = c_int64 * 8


class _Current:
    def __getattr__(self, name: str) -> Any:
        return getattr(calls_of(current.get().system), name)


OS = cast(SystemCalls, _Current())


@contextlib.contextmanager
def locked(mutex: Value) -> Iterator[None]:
    """The code inside must run to its end, with no `return_` and no break out of it."""
    OS.lock(mutex)
    yield
    OS.unlock(mutex)
