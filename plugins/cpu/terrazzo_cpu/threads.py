"""How many threads a launch has, and whose they are."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path

from terrazzo import knobs
from terrazzo.host.processes import on_fork, usable_cores

_FORKED_WITHOUT_EXEC = 0x40
_forked = False


def thread_counter() -> Callable[[], int]:
    """What gives the count: the knob, or else torch's setting, or else what the system lets us use."""
    if count := knobs.runtime.num_threads:
        return count.__int__
    return getattr(sys.modules.get("torch"), "get_num_threads", usable_cores)


def openmp_functions() -> tuple[int, ...]:
    """The addresses of `GOMP_parallel` and `omp_get_thread_num` in torch's OpenMP runtime, or zeros.

    torch's workers spin for milliseconds after each op. Threads of our own would have to fight them for
    the cores, so launches run on torch's. They do not survive a fork, so a child has its own.
    """
    extension = sys.modules.get("torch._C")
    return (0, 0) if extension is None or _forked else _find_openmp(extension.__file__)


@functools.cache
def _find_openmp(library: str) -> tuple[int, ...]:
    try:
        # The fork may have come before this module was imported, which only the kernel remembers.
        if int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            return 0, 0
        functions = (ctypes.CDLL(library)[name] for name in ("GOMP_parallel", "omp_get_thread_num"))
        return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    except (OSError, AttributeError):
        return 0, 0


def _after_fork() -> None:
    global _forked
    _forked = True


on_fork(after_in_child=_after_fork)
