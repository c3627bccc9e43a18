"""The devices, or why there is none, for `terrazzo targets`."""

from __future__ import annotations

import os

from terrazzo.errors import TargetError

from terrazzo_amd import libhip
from terrazzo_amd.driver import HIPDriver

_FILTERS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def describe_devices() -> list[str]:
    libhip.library()  # it says why it cannot be loaded
    if not libhip.has_device():
        if filters := [f"{name}={os.environ[name]!r}" for name in _FILTERS if name in os.environ]:
            raise TargetError(f"none is visible with {' and '.join(filters)}; unset that")
        raise TargetError("HIP finds none; load amdgpu, and give a container /dev/kfd and /dev/dri")
    driver = HIPDriver()
    return [driver.describe(device) for device in range(driver.api.get("device_count"))]
