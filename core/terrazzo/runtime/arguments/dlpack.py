"""Reading a DLPack capsule, for any device and element type, without another library's help."""

from __future__ import annotations

import ctypes
import math
from typing import Any

from terrazzo.plugin.registry import registry
from terrazzo.runtime.arguments.views import HOST, Location, View
from terrazzo.runtime.driver import device_at

#: The host's memory: plain, pinned by CUDA, and pinned by ROCm.
_HOST_DEVICES = (1, 3, 11)
_READ_ONLY, _COPIED = 1, 2
_TYPE_NAMES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    5: "complex{}",
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Address(int):
    """An address that keeps its memory alive. The capsule is never consumed, so dropping it frees it."""

    capsule: Any


def import_view(exporter: Any) -> View:
    ordering = {"stream": stream} if (stream := _launch_stream(exporter)) else {}
    try:
        capsule = exporter.__dlpack__(**ordering, max_version=(1, 0), copy=False)
    except TypeError:  # the exporter is older than these keywords
        capsule = exporter.__dlpack__(**ordering)
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        if versioned.major != 1:
            raise TypeError(f"version {versioned.major} of DLPack is not supported")
        tensor, read_only = versioned.tensor, bool(versioned.flags & (_READ_ONLY | _COPIED))
    elif name == b"dltensor":
        tensor, read_only = _Tensor.from_address(_capsule_pointer(capsule, name)), False
    else:
        raise TypeError(f"__dlpack__ returned a capsule named {name!r}")

    dtype = _TYPE_NAMES.get(tensor.code, f"DLPack code {tensor.code}").format(tensor.bits)
    if tensor.bits < 8:
        raise TypeError(f"kernels cannot use {tensor.bits}-bit elements ({dtype}); pass their bytes as uint8")
    if tensor.lanes != 1:
        dtype += f"x{tensor.lanes}"
    address = _Address(tensor.data + tensor.byte_offset)
    address.capsule = capsule
    size, shape = tensor.bits // 8, tensor.shape[: tensor.ndim]
    dense = [math.prod(shape[axis + 1 :]) for axis in range(tensor.ndim)]
    strides = [stride * size for stride in (tensor.strides[: tensor.ndim] if tensor.strides else dense)]
    location = _location(tensor.device_type, tensor.device_id)
    return View(address, dtype, location, read_only, shape, strides, size)


def _launch_stream(exporter: Any) -> int:
    """The stream that must wait for the exporter's work. Unless told, it assumes the default stream, 0."""
    if not hasattr(exporter, "__dlpack_device__"):
        return 0
    location = _location(*exporter.__dlpack_device__())
    device = None if location == HOST else device_at(location)
    return device.driver.get_current_stream(device.index) if device else 0


def _location(device_type: int, index: int) -> Location:
    """A device goes by its family's name, since torch's `cuda` does not say which vendor's it is."""
    if device_type in _HOST_DEVICES:
        return HOST
    for family in registry().families:
        if device_type in family.dlpack_device_types:
            return family.name, index
    return f"DLPack device type {device_type}", index
