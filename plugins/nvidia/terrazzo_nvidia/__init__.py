"""The NVIDIA plugin: kernels as PTX and cubins, launched through the CUDA driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from terrazzo.plugin import Backend, Driver, Family, Target, hookimpl

from terrazzo_nvidia.chips import CHIPS, parse_architecture
from terrazzo_nvidia.knobs import nvidia_knobs

if TYPE_CHECKING:
    from terrazzo.plugin.export import Exporter
    from terrazzo.plugin.tools import Tool
    from terrazzo.simulator import Chip

TERRAZZO_API_VERSION = 1

_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13


def _make_backend(target: Target) -> Backend:
    from terrazzo_nvidia.backend import CUDABackend

    return CUDABackend(target)


def _driver_class() -> type[Driver]:
    from terrazzo_nvidia.driver import CUDADriver

    return CUDADriver


def _tools() -> Sequence[Tool]:
    from terrazzo_nvidia.tools import Cuobjdump, Nvdisasm, Ptxas

    return Ptxas(), Nvdisasm(), Cuobjdump()


def _simulated_chip(target: Target) -> Chip:
    from terrazzo_nvidia.models import chip

    return chip(target)


def _exporter() -> Exporter:
    from terrazzo_nvidia.export import CUDAExporter

    return CUDAExporter()


def _describe_devices() -> Sequence[str]:
    from terrazzo_nvidia.diagnosis import describe_devices

    return describe_devices()


@hookimpl
def terrazzo_family() -> Family:
    return Family(
        name="nvidia",
        backend="cuda",
        device_types=("cuda",),
        architectures=tuple(f"sm{capability}" for capability in CHIPS),
        parse_architecture=parse_architecture,
        make_backend=_make_backend,
        driver_class=_driver_class,
        language_extras={"cuda": "terrazzo_nvidia.language"},
        dlpack_device_types=(_DLPACK_CUDA, _DLPACK_CUDA_MANAGED),
        tools=_tools,
        simulated_chip=_simulated_chip,
        exporter=_exporter,
        describe_devices=_describe_devices,
    )


@hookimpl
def terrazzo_knobs() -> dict[str, nvidia_knobs]:
    return {"nvidia": nvidia_knobs()}
