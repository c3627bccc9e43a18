"""The AMD plugin: kernels as HSA code objects, launched through HIP."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from terrazzo.plugin import Backend, Driver, Family, Target, hookimpl

from terrazzo_amd.chips import CHIPS, chip_for, parse_architecture
from terrazzo_amd.knobs import amd_knobs

if TYPE_CHECKING:
    from terrazzo import simulator
    from terrazzo.plugin.tools import Tool

TERRAZZO_API_VERSION = 1

_DLPACK_ROCM = 10


def _make_backend(target: Target) -> Backend:
    from terrazzo_amd.backend import HIPBackend

    return HIPBackend(target)


def _driver_class() -> type[Driver]:
    from terrazzo_amd.driver import HIPDriver

    return HIPDriver


def _tools() -> Sequence[Tool]:
    from terrazzo_amd.tools import Lld

    return [Lld()]


def _simulated_chip(target: Target) -> simulator.Chip:
    from terrazzo_amd.models import simulated

    return simulated(chip_for(target.arch))


def _describe_devices() -> Sequence[str]:
    from terrazzo_amd.diagnosis import describe_devices

    return describe_devices()


@hookimpl
def terrazzo_family() -> Family:
    return Family(
        name="amd",
        backend="hip",
        device_types=("cuda",),  # ROCm's builds of torch keep that name
        architectures=tuple(CHIPS),
        parse_architecture=parse_architecture,
        make_backend=_make_backend,
        driver_class=_driver_class,
        language_extras={"hip": "terrazzo_amd.language"},
        dlpack_device_types=(_DLPACK_ROCM,),
        tools=_tools,
        simulated_chip=_simulated_chip,
        describe_devices=_describe_devices,
    )


@hookimpl
def terrazzo_knobs() -> dict[str, amd_knobs]:
    return {"amd": amd_knobs()}
