"""HIP's runtime library: its bindings, which copy to load, and whether it would find a device."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import fnmatch
import functools
import glob
import os
import re
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_char, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

from terrazzo import knobs
from terrazzo.errors import TargetError
from terrazzo.host.systems import system
from terrazzo.plugin.gpu import count_visible
from terrazzo.plugin.native import CLibrary, DriverError

from terrazzo_amd.tools import in_rocm

#: On each system: the library's names, newest first; a pattern for any of them; and its folder in ROCm.
_LIBRARY = {
    "linux": (("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"), "libamdhip64.so*", "lib"),
    "windows": (("amdhip64_7.dll", "amdhip64_6.dll"), "amdhip64_*.dll", "bin"),
}
#: Linux's amdgpu driver lists each processor here, CPUs included.
TOPOLOGY = "/sys/class/kfd/kfd/topology/nodes"


class Status(enum.IntEnum):
    """Members here and in `Attribute` have the names that hip_runtime_api.h gives them."""

    hipErrorInvalidValue = 1
    hipErrorInvalidImage = 200
    hipErrorNoBinaryForGpu = 209
    hipErrorCooperativeLaunchTooLarge = 720


class Attribute(enum.IntEnum):
    HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0
    HIP_POINTER_ATTRIBUTE_DEVICE_POINTER = 3


#: The fields of `hipDeviceProp_tR0600` that are read, with their offsets.
PROPERTIES: dict[str, tuple[int, Any]] = {
    "name": (0, c_char * 256),
    "sharedMemPerBlock": (296, c_size_t),
    "regsPerBlock": (304, c_int),
    "warpSize": (308, c_int),
    "maxGridSize": (336, c_int * 3),
    "clockRate": (348, c_int),
    "multiProcessorCount": (388, c_int),
    "memoryClockRate": (608, c_int),
    "memoryBusWidth": (612, c_int),
    "l2CacheSize": (616, c_int),
    "maxThreadsPerMultiProcessor": (624, c_int),
    "gcnArchName": (1160, c_char * 256),
}
PROPERTIES_BYTES = 1472

_handle = c_void_p
_LAUNCH = (_handle, *[c_uint] * 7, _handle, POINTER(c_void_p))


class LibHIP(CLibrary):
    signatures = {  # noqa: RUF012
        "version": ("hipRuntimeGetVersion", POINTER(c_int)),
        "clear_error": ("hipGetLastError",),
        "device_count": ("hipGetDeviceCount", POINTER(c_int)),
        "current_device": ("hipGetDevice", POINTER(c_int)),
        "set_device": ("hipSetDevice", c_int),
        "device_properties": ("hipGetDevicePropertiesR0600", c_void_p, c_int),
        "synchronize": ("hipDeviceSynchronize",),
        "stream_synchronize": ("hipStreamSynchronize", _handle),
        "capture_status": ("hipStreamIsCapturing", _handle, POINTER(c_uint)),
        "module_load": ("hipModuleLoadData", POINTER(_handle), c_void_p),
        "module_function": ("hipModuleGetFunction", POINTER(_handle), _handle, c_char_p),
        "module_unload": ("hipModuleUnload", _handle),
        "function_attribute": ("hipFuncGetAttribute", POINTER(c_int), c_uint, _handle),
        "launch": ("hipModuleLaunchKernel", *_LAUNCH, POINTER(c_void_p)),
        "launch_cooperatively": ("hipModuleLaunchCooperativeKernel", *_LAUNCH),
        "pointer_attribute": ("hipPointerGetAttribute", c_void_p, c_uint, c_void_p),
        "allocate": ("hipMalloc", POINTER(c_void_p), c_size_t),
        "free": ("hipFree", c_void_p),
        "fill_async": ("hipMemsetAsync", c_void_p, c_int, c_size_t, _handle),
        "copy_to_host": ("hipMemcpyDtoHAsync", c_void_p, c_void_p, c_size_t, _handle),
        "event_create": ("hipEventCreateWithFlags", POINTER(_handle), c_uint),
        "event_record": ("hipEventRecord", _handle, _handle),
        "event_synchronize": ("hipEventSynchronize", _handle),
        "event_elapsed": ("hipEventElapsedTime", POINTER(c_float), _handle, _handle),
        "event_destroy": ("hipEventDestroy", _handle),
    }

    def explain(self, status: int) -> str:
        texts = []
        for symbol in ("hipGetErrorName", "hipGetErrorString"):
            function = self._library[symbol]
            function.argtypes, function.restype = [c_int], c_char_p
            texts.append((function(status) or b"unknown").decode(errors="replace"))
        return f"{texts[0]} ({status}): {texts[1]}"

    def error(self, name: str, status: int) -> DriverError:
        """HIP remembers a thread's last error, and torch would take it for its own."""
        self.unchecked("clear_error")()
        return super().error(name, status)

    def release(self) -> tuple[int, int]:
        version = self.get("version")
        return version // 10_000_000, version // 100_000 % 100


def _candidates() -> Iterator[str]:
    """A process must have only one HIP runtime, so torch's comes first even before torch is imported."""
    names, pattern, rocm_folder = system.pick("HIP", **_LIBRARY)
    yield from (
        path for path in system.loaded_libraries() if fnmatch.fnmatch(os.path.basename(path), pattern)
    )
    folders = [os.path.join(folder, "torch", "lib") for folder in sys.path if folder]
    folders += filter(None, os.environ.get(system.library_path_variable, "").split(os.pathsep))
    for folder in (*folders, *(candidate.path for candidate in in_rocm(rocm_folder))):
        yield from sorted(glob.glob(os.path.join(glob.escape(folder), pattern)))
    yield from names


@functools.cache
def _load(requested: str | None) -> LibHIP | str:
    """The library, or why it cannot be had."""
    reasons = []
    for path in [requested] if requested else _candidates():
        try:
            return LibHIP(path)
        except OSError as error:
            reasons.append(str(error))
    return reasons[0]


def library() -> LibHIP:
    loaded = _load(knobs.amd.libhip_path)
    if isinstance(loaded, str):
        raise TargetError(f"HIP cannot be loaded ({loaded}); install ROCm, or set TERRAZZO_LIBHIP_PATH")
    return loaded


def has_device() -> bool:
    """Asks Linux if it can, since a forked child cannot use a HIP that its parent has initialised."""
    build = getattr(sys.modules.get("torch"), "version", None)
    installed = _installed_devices(TOPOLOGY)
    is_expected = installed or (installed is None and (knobs.amd.libhip_path or getattr(build, "hip", None)))
    if not is_expected:
        return False
    try:
        api = library()
        if installed is None:  # as on Windows, and under WSL
            return api.get("device_count") > 0
    except TargetError:
        return False
    # ROCr filters the devices, and HIP then filters those. To both, an empty list hides them all.
    hip_list = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    return count_visible(hip_list, count_visible(os.environ.get("ROCR_VISIBLE_DEVICES"), installed)) > 0


@functools.cache
def _installed_devices(topology: str) -> int | None:
    if not os.path.isdir(topology):
        return None
    count = 0
    for path in Path(topology).glob("*/properties"):
        with contextlib.suppress(OSError):  # a container may read only those of its own devices
            count += bool(re.search(r"^simd_count [1-9]", path.read_text(), re.M))
    return count


def read_properties(api: LibHIP, device: int) -> dict[str, Any]:
    buffer = ctypes.create_string_buffer(2 * PROPERTIES_BYTES)
    api.device_properties(buffer, device)
    fields = {name: type.from_buffer(buffer, offset) for name, (offset, type) in PROPERTIES.items()}
    values = {
        name: field.value if hasattr(field, "value") else tuple(field) for name, field in fields.items()
    }
    return {name: x.decode(errors="replace") if isinstance(x, bytes) else x for name, x in values.items()}
