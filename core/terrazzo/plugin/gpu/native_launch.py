"""What the native function in `native_launch_code` knows of a kernel, which it launches with no Python."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int32, c_int64, c_uint32, c_void_p

from terrazzo.cache.native_code import load_native

GRID_TOO_LARGE = -1


class LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        *((f"{extent}Dim{axis}", c_uint32) for extent in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_uint32),
        ("hStream", c_void_p),
        ("attrs", c_void_p),
        ("numAttrs", c_uint32),
    )


class NativeKernel(ctypes.Structure):
    """A loaded kernel, which takes two null pointers after its arguments. It must outlive its entry."""

    _fields_ = (
        # Like `cuLaunchKernel`, or like `cuLaunchKernelEx` if there are attributes.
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
        ("attributes", c_void_p),
        ("attribute_count", c_int32),
        # A thread that is in a partition of the kernel's device stays there. The functions are like
        # `cuCtxGetDevice` and `cuStreamGetGreenCtx`, and the second is null if there are no partitions.
        ("device", c_int32),
        ("get_device", c_void_p),
        ("get_partition", c_void_p),
    )


@functools.cache
def launch_function() -> int:
    return load_native("terrazzo.plugin.gpu.native_launch_code", ["gpu_launch"])["gpu_launch"]
