"""Linux, whose /proc and /sys also tell of a container's limits."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import re
from ctypes import c_int, c_uint64, c_void_p

from terrazzo.host.systems.interface import REQUEST_TILES, Region
from terrazzo.host.systems.posix import Posix

_FORKED_WITHOUT_EXEC = 0x40


class _SignalAction(ctypes.Structure):
    _fields_ = (("handler", c_void_p), ("mask", c_uint64 * 16), ("flags", c_int), ("restorer", c_void_p))


class Linux(Posix):
    name = "linux"
    library_path_variable = "LD_LIBRARY_PATH"
    _signal_action, _fault_flags = _SignalAction, 0x4 | 0x08000000 | 0x40000000
    _default_environment = c_void_p(-1)

    def __init__(self, root: str = "/") -> None:
        """`root` holds `proc` and `sys`."""
        super().__init__()
        self._root = root

    def _read(self, path: str) -> bytes:
        with open(os.path.join(self._root, path), "rb") as file:
            return file.read()

    def cores(self) -> int:
        cores = len(os.sched_getaffinity(0))
        return min(cores, self.cpu_quota() or cores)

    def cpu_quota(self) -> int | None:
        """The cgroup's, in cores."""
        for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
            try:
                text = b" ".join(self._read(f"sys/fs/cgroup/{name}") for name in files)
                quota, period = map(int, text.split())
            except (OSError, ValueError):
                continue
            return math.ceil(quota / period) if quota > 0 else None
        return None

    def cpu_features(self) -> frozenset[str]:
        """A process that has not been granted the tile registers is killed when it uses them."""
        features = super().cpu_features()
        if "amx-tile" in features and self.c_library.syscall(*map(ctypes.c_long, REQUEST_TILES)):
            return features - {"amx-tile"}
        return features

    def total_memory(self) -> int:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def free_memory(self) -> float:
        """Infinite if no file will say."""

        def number(file: str, label: str = "") -> int:
            return int(re.findall(rf"(?m)^{label}\s*(\d+)", self._read(file).decode())[0])

        free = math.inf
        with contextlib.suppress(OSError, IndexError):
            free = number("proc/meminfo", "MemAvailable:") * 1024
        for folder, *names in (("", "max", "current"), ("memory/", "limit_in_bytes", "usage_in_bytes")):
            stem = f"sys/fs/cgroup/{folder}memory."
            with contextlib.suppress(OSError, IndexError):
                limit, used = (number(stem + name) for name in names)
                free = min(free, limit - used + number(stem + "stat", "inactive_file"))
        return free

    def regions(self) -> tuple[Region, ...]:
        # Where /proc does not say, all but the first page may be mapped.
        return _parse_maps(self._maps() or b"1000-7fffffffffffffff rw")

    def loaded_libraries(self) -> list[str]:
        return [*map(os.fsdecode, dict.fromkeys(re.findall(rb"(?m) (/.*)$", self._maps())))]

    def _maps(self) -> bytes:
        try:
            return self._read("proc/self/maps")
        except OSError:
            return b""

    def openmp_functions(self, extension: str) -> tuple[int, ...]:
        """GCC's runtime hangs after a fork. Only the kernel remembers one that came before our import."""
        try:
            flags = int(self._read("proc/self/stat").rpartition(b")")[2].split()[6])
        except OSError:
            return ()
        return () if flags & _FORKED_WITHOUT_EXEC else super().openmp_functions(extension)


@functools.lru_cache(maxsize=1)
def _parse_maps(text: bytes) -> tuple[Region, ...]:
    lines = re.findall(rb"(?m)^(\w+)-(\w+) r(w?)", text)
    return tuple(Region(int(start, 16), int(end, 16), bool(writes)) for start, end, writes in lines)
