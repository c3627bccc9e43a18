"""The NVIDIA plugin: kernels as PTX and cubins, launched through the CUDA driver."""

from __future__ import annotations

import functools
from pkgutil import resolve_name

from terrazzo.plugin import Family, hookimpl

from terrazzo_nvidia.chips import CHIPS, parse_architecture
from terrazzo_nvidia.knobs import nvidia_knobs

TERRAZZO_API_VERSION = 1

_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13


@hookimpl
def terrazzo_family() -> Family:
    driver_class = functools.cache(lambda: resolve_name("terrazzo_nvidia.driver:CUDADriver"))
    return Family(
        name="nvidia",
        backend="cuda",
        device_types=("cuda",),
        architectures=tuple(f"sm{capability}" for capability in CHIPS),
        parse_architecture=parse_architecture,
        make_backend=lambda target: resolve_name("terrazzo_nvidia.backend:CUDABackend")(target),
        driver_class=driver_class,
        dlpack_device_types=(_DLPACK_CUDA, _DLPACK_CUDA_MANAGED),
        tools=lambda: resolve_name("terrazzo_nvidia.tools:TOOLS"),
        simulated_chip=lambda target: resolve_name("terrazzo_nvidia.models:simulated_chip")(target),
        exporter=lambda: resolve_name("terrazzo_nvidia.export:CUDAExporter")(),
        describe_devices=lambda: driver_class()().describe_devices(),
        compat_module="terrazzo_nvidia.compat",
    )


@hookimpl
def terrazzo_knobs() -> dict[str, nvidia_knobs]:
    return {"nvidia": nvidia_knobs()}
