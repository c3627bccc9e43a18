"""A way to launch a GPU's kernel with no Python."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_int32, c_int64, c_void_p
from pathlib import Path

import llvmlite

from terrazzo.plugin import Grid, NativeEntry
from terrazzo.plugin.gpu.launcher import grid_error
from terrazzo.runtime.cache import cached_bytes

_SYMBOL = "terrazzo_gpu_launch"
_GRID_TOO_LARGE = -1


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

    def entry(self, name: str, stream: Callable[[], int], failure: Callable[[int], Exception]) -> NativeEntry:
        def fail(status: int, detail: int, grid: Grid) -> None:
            x, y, z = self.limits
            raise grid_error(name, grid, (x, y, z)) if status == _GRID_TOO_LARGE else failure(status)

        return NativeEntry(_function(), ctypes.addressof(self), stream, fail)


@functools.cache
def _function() -> int:
    from terrazzo.codegen.llvm import host, machine

    text, chip = Path(__file__).with_suffix(".ll").read_text(), host.host_machine()
    code = cached_bytes(
        f"{chip.triple} {llvmlite.__version__} {text}", lambda: machine.object_code(text, chip)
    )
    return host.load(code, [_SYMBOL], permanent=True)[_SYMBOL]
