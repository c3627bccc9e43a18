"""The part of the CUDA driver's API that is used, and finding a device without initialising CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import glob
import os
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

from terrazzo import knobs
from terrazzo.errors import TargetError
from terrazzo.host.systems import system
from terrazzo.plugin.gpu import count_visible
from terrazzo.plugin.native import CLibrary

# Each member has the name that cuda.h gives it after the class's prefix.


class Status(enum.IntEnum):
    """CUDA_ERROR_"""

    INVALID_VALUE = 1
    NOT_INITIALIZED = 3
    INVALID_IMAGE = 200
    NO_BINARY_FOR_GPU = 209
    UNSUPPORTED_PTX_VERSION = 222
    ASSERT = 710
    COOPERATIVE_LAUNCH_TOO_LARGE = 720
    INVALID_CLUSTER_SIZE = 912


class DeviceAttribute(enum.IntEnum):
    """CU_DEVICE_ATTRIBUTE_"""

    WARP_SIZE = 10
    MAX_REGISTERS_PER_BLOCK = 12
    CLOCK_RATE = 13
    MULTIPROCESSOR_COUNT = 16
    MEMORY_CLOCK_RATE = 36
    GLOBAL_MEMORY_BUS_WIDTH = 37
    L2_CACHE_SIZE = 38
    MAX_THREADS_PER_MULTIPROCESSOR = 39
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


class FunctionAttribute(enum.IntEnum):
    """CU_FUNC_ATTRIBUTE_"""

    MAX_THREADS_PER_BLOCK = 0
    SHARED_SIZE_BYTES = 1
    MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14


class PointerAttribute(enum.IntEnum):
    """CU_POINTER_ATTRIBUTE_"""

    DEVICE_POINTER = 3


class PinnedFlag(enum.IntEnum):
    """CU_MEMHOSTALLOC_"""

    PORTABLE = 1
    DEVICEMAP = 2


class LaunchAttributeId(enum.IntEnum):
    """CU_LAUNCH_ATTRIBUTE_"""

    COOPERATIVE = 2
    CLUSTER_DIMENSION = 4
    CLUSTER_SCHEDULING_POLICY_PREFERENCE = 5
    PROGRAMMATIC_STREAM_SERIALIZATION = 6


class ClusterPolicy(enum.IntEnum):
    """CU_CLUSTER_SCHEDULING_POLICY_"""

    SPREAD = 1


class MapType(enum.IntEnum):
    """CU_TENSOR_MAP_DATA_TYPE_"""

    # In the order in which `tensormap.replace` numbers them.
    UINT8, UINT16, UINT32, INT32, UINT64, INT64, FLOAT16, FLOAT32 = range(8)
    FLOAT32_FTZ, FLOAT64, BFLOAT16, TFLOAT32, TFLOAT32_FTZ = 10, 8, 9, 11, 12


class MapOption(enum.IntEnum):
    """CU_TENSOR_MAP_"""

    INTERLEAVE_NONE = 0
    FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA = 1
    L2_PROMOTION_L2_128B = 2


class MapSwizzle(enum.IntEnum):
    """CU_TENSOR_MAP_"""

    SWIZZLE_NONE, SWIZZLE_32B, SWIZZLE_64B, SWIZZLE_128B = range(4)


class LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        *((f"{extent}Dim{axis}", ctypes.c_uint32) for extent in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", ctypes.c_uint32),
        ("hStream", c_void_p),
        ("attrs", c_void_p),
        ("numAttrs", ctypes.c_uint32),
    )


class LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute. Its value is a union, and the members that are used are ints."""

    _fields_ = (("id", c_int), ("pad", c_ubyte * 4), ("value", c_uint64 * 8))


_handle, _address = c_void_p, c_uint64


class LibCUDA(CLibrary):
    # cuda.h renames many functions by macro. Without their `_v2`, these would be the 32-bit ones.
    signatures = {  # noqa: RUF012
        "init": ("cuInit", c_uint),
        "version": ("cuDriverGetVersion", POINTER(c_int)),
        "error_name": ("cuGetErrorName", c_int, POINTER(c_char_p)),
        "error_text": ("cuGetErrorString", c_int, POINTER(c_char_p)),
        "device_count": ("cuDeviceGetCount", POINTER(c_int)),
        "device": ("cuDeviceGet", POINTER(c_int), c_int),
        "device_name": ("cuDeviceGetName", c_char_p, c_int, c_int),
        "device_attribute": ("cuDeviceGetAttribute", POINTER(c_int), c_int, c_int),
        "primary_context": ("cuDevicePrimaryCtxRetain", POINTER(_handle), c_int),
        "current_context": ("cuCtxGetCurrent", POINTER(_handle)),
        "set_context": ("cuCtxSetCurrent", _handle),
        "context_device": ("cuCtxGetDevice", POINTER(c_int)),
        "green_context": ("cuStreamGetGreenCtx", _handle, POINTER(_handle)),
        "synchronize": ("cuCtxSynchronize",),
        "module_load": ("cuModuleLoadData", POINTER(_handle), c_void_p),
        "module_function": ("cuModuleGetFunction", POINTER(_handle), _handle, c_char_p),
        "module_unload": ("cuModuleUnload", _handle),
        "function_attribute": ("cuFuncGetAttribute", POINTER(c_int), c_int, _handle),
        "set_function_attribute": ("cuFuncSetAttribute", _handle, c_int, c_int),
        "pointer_attribute": ("cuPointerGetAttribute", POINTER(_address), c_int, _address),
        "launch": ("cuLaunchKernel", _handle, *[c_uint] * 7, _handle, c_void_p, c_void_p),
        "launch_with_attributes": ("cuLaunchKernelEx", POINTER(LaunchConfig), _handle, c_void_p, c_void_p),
        "stream_synchronize": ("cuStreamSynchronize", _handle),
        "capture_status": ("cuStreamIsCapturing", _handle, POINTER(c_int)),
        "allocate": ("cuMemAlloc_v2", POINTER(_address), c_size_t),
        "free": ("cuMemFree_v2", _address),
        "allocate_pinned": ("cuMemHostAlloc", POINTER(c_void_p), c_size_t, c_uint),
        "allocate_async": ("cuMemAllocAsync", POINTER(_address), c_size_t, _handle),
        "free_async": ("cuMemFreeAsync", _address, _handle),
        "encode_map": (
            "cuTensorMapEncodeTiled",
            *(c_void_p, c_int, c_uint, c_void_p),  # the map, then the tensor's type, rank and address
            *[POINTER(c_uint64)] * 2,  # its shape and strides
            *[POINTER(c_uint)] * 2,  # the box and its strides
            *[c_int] * 4,  # interleave, swizzle, L2 promotion and fill
        ),
        "fill_async": ("cuMemsetD8Async", _address, c_ubyte, c_size_t, _handle),
        "event_create": ("cuEventCreate", POINTER(_handle), c_uint),
        "event_record": ("cuEventRecord", _handle, _handle),
        "event_synchronize": ("cuEventSynchronize", _handle),
        # Drivers before CUDA 12.8 lack its `_v2`, which has the same parameters.
        "event_elapsed": ("cuEventElapsedTime", POINTER(c_float), _handle, _handle),
        "event_destroy": ("cuEventDestroy_v2", _handle),
    }

    def explain(self, status: int) -> str:
        name, text = c_char_p(b"an unknown error"), c_char_p()
        self.unchecked("error_name")(status, ctypes.byref(name))
        self.unchecked("error_text")(status, ctypes.byref(text))
        return f"{(name.value or b'error').decode()} ({status}): {(text.value or b'unknown').decode()}"

    @functools.cached_property
    def has_green_contexts(self) -> bool:
        """Green contexts came with CUDA 12.4."""
        return hasattr(self._library, self.signatures["green_context"][0])

    def initialized_devices(self) -> int | None:
        """How many devices there are, or None if nothing in this process has initialised CUDA."""
        count = c_int()
        status = self.unchecked("device_count")(ctypes.byref(count))
        return None if status == Status.NOT_INITIALIZED else count.value


def _path(**names: str) -> str:
    return os.path.join(knobs.nvidia.libcuda_path or "", system.pick("NVIDIA's driver", **names))


@functools.cache
def _load(path: str) -> LibCUDA | str:
    """The library, or why it cannot be had. A toolkit's stub loads, but answers nothing."""
    try:
        library = LibCUDA(path)
        library.get("version")
    except (OSError, TargetError) as error:
        return str(error)
    return library


def library() -> LibCUDA:
    loaded = _load(_path(linux="libcuda.so.1", windows="nvcuda.dll"))
    if isinstance(loaded, str):
        raise TargetError(
            f"NVIDIA's driver cannot be loaded ({loaded}); install it, or set TERRAZZO_LIBCUDA_PATH"
        )
    return loaded


def driver_version() -> tuple[int, int] | None:
    """The newest release of CUDA that the driver serves, or None if there is no driver."""
    try:
        version = library().get("version")
    except TargetError:
        return None
    return version // 1000, version % 1000 // 10


def has_device() -> bool:
    """Does not call `cuInit`, after which a forked child could never use CUDA."""
    if driver_version() is None:
        return False
    if (count := library().initialized_devices()) is not None:
        return count > 0
    installed = _installed_devices(_path(linux="libnvidia-ml.so.1", windows="nvml.dll"))
    return count_visible(os.environ.get("CUDA_VISIBLE_DEVICES"), installed) > 0


@functools.cache
def _installed_devices(management_library: str) -> int:
    with contextlib.suppress(OSError, AttributeError):
        nvml, count = ctypes.CDLL(management_library), c_uint()
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
            nvml.nvmlShutdown()
            return count.value
    return len(glob.glob("/dev/nvidia[0-9]*"))
