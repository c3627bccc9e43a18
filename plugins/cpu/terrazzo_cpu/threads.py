"""How many threads a launch has, and whose they are."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

from terrazzo import knobs
from terrazzo.host.processes import on_fork, usable_cores
from terrazzo.host.systems import system

_forked = False


def thread_counter() -> Callable[[], int]:
    """What gives the count: the knob, or else torch's setting, or else what the system lets us use."""
    if count := knobs.runtime.num_threads:
        return count.__int__
    return getattr(sys.modules.get("torch"), "get_num_threads", usable_cores)


def openmp_functions() -> tuple[int, ...]:
    """The addresses of what the pool calls in torch's OpenMP runtime, or ().

    torch's workers spin for milliseconds after each op. Threads of our own would have to fight them for
    the cores, so launches run on torch's. They do not survive a fork, so a child has its own.
    """
    extension = sys.modules.get("torch._C")
    return () if extension is None or _forked else _find_openmp(extension.__file__)


_find_openmp = functools.cache(system.openmp_functions)


def _after_fork() -> None:
    global _forked
    _forked = True


on_fork(after_in_child=_after_fork)
