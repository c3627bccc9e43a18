"""This process's memory: what is at an address, and what is mapped."""

from __future__ import annotations

import functools
from array import array
from typing import Any

import numpy as np

from terrazzo.host.systems import system
from terrazzo.host.systems.interface import Region


class _Stretch:
    """Unlike a ctypes array, this does not leave behind a type for each length."""

    def __init__(self, address: int, length: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (length,), "typestr": "|u1"}


def bytes_at(address: int, length: int) -> Any:
    return np.asarray(_Stretch(address, length)) if length else np.empty(0, np.uint8)


def mapped_ranges() -> tuple[array[int], array[int]]:
    """The start and end of each stretch that this process can read, and of each that it can write."""
    return _joined(tuple(system.regions()))


@functools.lru_cache(maxsize=1)
def _joined(regions: tuple[Region, ...]) -> tuple[array[int], array[int]]:
    readable, writable = array("q"), array("q")
    for start, end, is_writable in regions:
        for bounds in [readable, writable][: 1 + is_writable] if end < 1 << 63 else ():
            if bounds and bounds[-1] == start:
                bounds[-1] = end
            else:
                bounds.extend((start, end))
    return readable, writable
