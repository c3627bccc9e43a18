"""What the native function in `native_launch_code` knows of a kernel, which it launches with no Python."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int32, c_int64, c_void_p

from terrazzo.cache.native_code import load_native

GRID_TOO_LARGE, NO_SCRATCH = -1, -2


class NativeKernel(ctypes.Structure):
    """A loaded kernel, which takes two hidden pointers after its arguments. It must outlive its entry."""

    _fields_ = (
        # Like `cuLaunchKernel` and `hipModuleLaunchKernel`.
        ("launch", c_void_p),
        # The kernel's context or device, and the functions that read and change the thread's.
        ("get_place", c_void_p),
        ("set_place", c_void_p),
        ("place", c_int64),
        ("function", c_void_p),
        ("threads", c_int32),
        ("shared", c_int32),
        ("limits", c_int64 * 3),
        ("argument_count", c_int64),
        # A `ScratchLender`'s functions, and which hidden pointer is for scratch. Without them, both are null.
        ("borrow", c_void_p),
        ("give_back", c_void_p),
        ("scratch_position", c_int64),
    )


@functools.cache
def launch_function(module: str) -> int:
    """The address of the function that `module.module_text()` defines."""
    return load_native(module, ["gpu_launch"])["gpu_launch"]
