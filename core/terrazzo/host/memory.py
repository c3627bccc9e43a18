"""This process's memory: what is at an address, what is mapped, and how much more it can have."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import re
from array import array
from pathlib import Path
from typing import Any

import numpy as np


class _Stretch:
    """Unlike a ctypes array, this does not leave behind a type for each length."""

    def __init__(self, address: int, length: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (length,), "typestr": "|u1"}


def bytes_at(address: int, length: int) -> Any:
    return np.asarray(_Stretch(address, length)) if length else np.empty(0, np.uint8)


def accessible(address: int, writing: bool) -> bool:
    """Pass the byte through a pipe, and back if `writing`: a system call fails where we would crash."""
    byte = (ctypes.c_char * 1).from_address(address)
    reader, writer = os.pipe()
    try:
        os.write(writer, byte)
        if writing:
            os.readv(reader, [byte])
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
    return True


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
