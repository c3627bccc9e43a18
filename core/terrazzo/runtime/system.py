"""All that the runtime needs from the operating system and from the insides of CPython."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import os
import re
import sys
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

#: Keeps a terminal's Ctrl-C from reaching a child process, whose parent decides what becomes of it.
DETACHED: dict[str, Any] = {"creationflags": 0x200} if os.name == "nt" else {"start_new_session": True}

_SIGKILL = 9
_word_at = ctypes.c_size_t.from_address

# Where fields lie in objects, in bytes. CPython's and NumPy's ABIs fix these.
OBJECT_CLASS_OFFSET = object.__basicsize__ - 8
CLASS_VECTORCALL_OFFSET = object.__basicsize__ + 40
LIST_LENGTH_OFFSET = ARRAY_DATA_OFFSET = object.__basicsize__
ARRAY_FLAGS_OFFSET = object.__basicsize__ + 48
ARRAY_WRITEABLE = 0x400
_TENSOR_IMPL_BYTES = 208


def array_address(ndarray: Any) -> int:
    """`ndarray.ctypes.data`, ten times as fast."""
    return _word_at(id(ndarray) + ARRAY_DATA_OFFSET).value


def dispatch_keys(tensor: Any) -> int:
    """A torch tensor's `DispatchKeySet`, as a signed word."""
    return ctypes.c_int64(sys.modules["torch"]._C._dispatch_keys(tensor).raw_repr()).value


@functools.cache
def dispatch_key_offsets() -> tuple[int, int] | None:
    """Where a tensor holds its `TensorImpl`, and that its keys. No ABI fixes these, so samples show them."""
    torch = sys.modules["torch"]
    plain = torch.Tensor()
    samples = plain, plain._neg_view()

    def find(size: int, holds: Callable[[Any, int], bool]) -> int | None:
        return next((at for at in range(0, size, 8) if all(holds(each, at) for each in samples)), None)

    word = ctypes.c_int64.from_address
    impl = find(torch._C.TensorBase.__basicsize__, lambda x, at: word(id(x) + at).value == x._cdata)
    keys = find(_TENSOR_IMPL_BYTES, lambda x, at: word(x._cdata + at).value == dispatch_keys(x))
    return None if impl is None or keys is None else (impl, keys)


#: The dict behind `os.environ`, whose own `get` encodes the name, and raises twice if it is unset.
ENVIRONMENT: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]

#: Gives the last key of `ENVIRONMENT`. While that is the same object no variable has been added, so one test
#: stands for all those that are unset. It runs no bytecode, and so no other thread gets in between its steps.
newest_variable = map(next, map(reversed, itertools.repeat(ENVIRONMENT)), itertools.repeat(None)).__next__


def variables_set(names: Iterable[str]) -> dict[Any, Any]:
    """The entries of `ENVIRONMENT` for those of these variables that are set."""
    keys = map(os.environ.encodekey, names)
    return {key: value for key in keys if (value := ENVIRONMENT.get(key)) is not None}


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


def free_memory(root: Path = Path("/")) -> float:
    """The bytes that this process can take before it or the machine runs out. Infinite if none will say."""

    def number(file: str, label: str = "") -> int:
        return int(re.findall(rf"(?m)^{label}\s*(\d+)", (root / file).read_text())[0])

    free = math.inf
    with contextlib.suppress(OSError, IndexError):
        free = number("proc/meminfo", "MemAvailable:") * 1024
    for folder, *names in (("", "max", "current"), ("memory/", "limit_in_bytes", "usage_in_bytes")):
        stem = f"sys/fs/cgroup/{folder}memory."
        with contextlib.suppress(OSError, IndexError):
            limit, used = (number(stem + name) for name in names)
            free = min(free, limit - used + number(stem + "stat", "inactive_file"))
    return free


def mapped_ranges() -> tuple[array[int], array[int]]:
    """The start and end of each stretch that this process can read, and of each that it can write."""
    try:
        return _parse_maps(Path("/proc/self/maps").read_bytes())
    except OSError:  # the system does not say, so all but the first page may be
        return _parse_maps(b"1000-7fffffffffffffff rw")


@functools.lru_cache(maxsize=1)
def _parse_maps(text: bytes) -> tuple[array[int], array[int]]:
    readable, writable = array("q"), array("q")
    for first, last, writes in re.findall(rb"(?m)^(\w+)-(\w+) r(w?)", text):
        start, end = int(first, 16), int(last, 16)
        for bounds in [readable, writable][: 1 + len(writes)] if end < 1 << 63 else ():
            if bounds and bounds[-1] == start:
                bounds[-1] = end
            else:
                bounds.extend((start, end))
    return readable, writable


def kill_detached(process: Any) -> None:
    """Kill a `DETACHED` process, and the programs that it has started."""
    if hasattr(os, "killpg") and process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, _SIGKILL)
    process.kill()


def describe_exit(status: int) -> str:
    """A child process's return code in words."""
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
