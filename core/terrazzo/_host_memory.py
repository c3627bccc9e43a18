"""This process's memory, by address."""

from __future__ import annotations

import ctypes
import os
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
