"""Cores, forks and child processes."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

#: Keeps a terminal's Ctrl-C from reaching a child process, whose parent decides what becomes of it.
DETACHED: dict[str, Any] = {"creationflags": 0x200} if os.name == "nt" else {"start_new_session": True}

_SIGKILL = 9


def on_fork(**callbacks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where processes can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**callbacks)


@functools.cache
def usable_cores() -> int:
    """As many as affinity and the cgroup's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cores, _cgroup_quota() or cores), 1)


on_fork(after_in_child=usable_cores.cache_clear)


def _cgroup_quota(root: Path = Path("/sys/fs/cgroup")) -> int | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in files).split())
        except (OSError, ValueError):
            continue
        return math.ceil(quota / period) if quota > 0 else None
    return None


def kill_detached(process: Any) -> None:
    """Kill a `DETACHED` process, and the programs that it has started."""
    if hasattr(os, "killpg") and process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, _SIGKILL)
    process.kill()


def describe_exit(status: int) -> str:
    """A child process's return code in words."""
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
