"""How many threads a launch has, and whose they are."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

from terrazzo import knobs

_FORKED_WITHOUT_EXEC = 0x40
_forked = False


def thread_counter() -> Callable[[], int]:
    """What gives the count: the knob, or else torch's setting, or else what the system lets us use."""
    if count := knobs.runtime.num_threads:
        return count.__int__
    return getattr(sys.modules.get("torch"), "get_num_threads", _available_cores)


@functools.cache
def _available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cores, _cgroup_quota() or cores), 1)


def _cgroup_quota(root: Path = Path("/sys/fs/cgroup")) -> int | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in files).split())
        except (OSError, ValueError):
            continue
        return math.ceil(quota / period) if quota > 0 else None
    return None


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
    _available_cores.cache_clear()


os.register_at_fork(after_in_child=_after_fork)
