"""The devices, or why there is none, for `terrazzo targets`."""

from __future__ import annotations

import os

from terrazzo.errors import TargetError

from terrazzo_nvidia import libcuda
from terrazzo_nvidia.driver import CUDADriver


def describe_devices() -> list[str]:
    libcuda.library()  # it says why it cannot be loaded
    if not libcuda.has_device():
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            raise TargetError(f"CUDA_VISIBLE_DEVICES={visible!r} names no device; unset it")
        raise TargetError("the driver finds none; try nvidia-smi, and start a container with --gpus all")
    driver = CUDADriver()
    return [driver.describe(device) for device in range(driver.api.get("device_count"))]
