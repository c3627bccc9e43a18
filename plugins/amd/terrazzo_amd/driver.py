"""AMD's devices, through the same HIP runtime that torch uses."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

from terrazzo.errors import TargetError
from terrazzo.plugin import Launcher, Metadata, Target
from terrazzo.plugin.gpu import GPUDriver
from terrazzo.plugin.native import DriverError
from terrazzo.plugin.tools import dotted

from terrazzo_amd import libhip
from terrazzo_amd.libhip import Attribute, LibHIP, Status

_OLDEST_RELEASE = (6, 0)
_FILTERS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_PROPERTIES = {
    "max_shared_mem": "sharedMemPerBlock",
    "max_num_regs": "regsPerBlock",
    "multiprocessor_count": "multiProcessorCount",
    "max_threads_per_sm": "maxThreadsPerMultiProcessor",
    "warpSize": "warpSize",
    "sm_clock_rate": "clockRate",
    "mem_clock_rate": "memoryClockRate",
    "mem_bus_width": "memoryBusWidth",
    "l2_cache_size": "l2CacheSize",
    "arch": "gcnArchName",
}


class HIPDriver(GPUDriver):
    torch_build = "hip"

    def __init__(self) -> None:
        self._properties: dict[int, dict[str, Any]] = {}

    @classmethod
    def is_active(cls) -> bool:
        return libhip.has_device()

    @functools.cached_property
    def api(self) -> LibHIP:
        library = libhip.library()
        if (release := library.release()) < _OLDEST_RELEASE:
            raise TargetError(
                f"{library.path} is too old: it is HIP {dotted(release)}, and kernels need "
                f"{dotted(_OLDEST_RELEASE)} or later; update ROCm, or set TERRAZZO_LIBHIP_PATH"
            )
        return library

    def is_in_use(self) -> bool:
        return "api" in vars(self) or self._torch() is not None

    def properties(self, device: int) -> dict[str, Any]:
        """The fields of `hipDeviceProp_t`, by HIP's own names."""
        if device not in self._properties:
            try:
                count = self.api.get("device_count")
            except DriverError as error:
                hint = "Is the user in the group that may open /dev/kfd, and was the process not forked?"
                raise DriverError(f"{error}. {hint}", error.status) from None
            if not 0 <= device < count:
                raise TargetError(f"there is no device cuda:{device}; HIP has {count}")
            self._properties[device] = libhip.read_properties(self.api, device)
        return self._properties[device]

    def target_of(self, device: int) -> Target:
        properties = self.properties(device)
        return Target("hip", properties["gcnArchName"].partition(":")[0], properties["warpSize"])

    def get_device_properties(self, device: int) -> dict[str, Any]:
        return {name: self.properties(device)[field] for name, field in _PROPERTIES.items()}

    def describe(self, device: int) -> str:
        properties, release = self.properties(device), dotted(self.api.release())
        return f"cuda:{device} ({properties['name']}, {properties['gcnArchName']}, HIP {release})"

    def explain_absence(self) -> str:
        libhip.library()  # raises if there is no HIP at all
        if filters := [f"{name}={os.environ[name]!r}" for name in _FILTERS if name in os.environ]:
            return f"none is visible with {' and '.join(filters)}; unset that"
        return "HIP finds none; load amdgpu, and give a container /dev/kfd and /dev/dri"

    @contextlib.contextmanager
    def using(self, device: int) -> Iterator[None]:
        self.properties(device)
        if (before := self.api.get("current_device")) == device:
            yield
            return
        self.api.set_device(device)
        try:
            yield
        finally:
            self.api.set_device(before)

    def device_of_thread(self) -> int:
        return self.api.get("current_device") if self._properties else 0

    def device_address(self, address: int, device: int) -> int | None:
        mapped = ctypes.c_void_p()
        with self.using(device):
            try:
                self.api.pointer_attribute(
                    ctypes.byref(mapped), Attribute.HIP_POINTER_ATTRIBUTE_DEVICE_POINTER, address
                )
            except DriverError as error:
                if error.status != Status.hipErrorInvalidValue:
                    raise
        return mapped.value

    def load(self, binary: bytes, metadata: Metadata, target: Target, device: int) -> Launcher:
        from terrazzo_amd.launcher import HIPLauncher

        return HIPLauncher(self, binary, metadata, target, device)
