"""The CPU plugin: tiles as fused loops over native vectors, run on all cores."""

from __future__ import annotations

from typing import TYPE_CHECKING

from terrazzo.plugin import Backend, Driver, Family, Target, hookimpl

from terrazzo_cpu.chips import CHIPS, host_chip

if TYPE_CHECKING:
    from terrazzo.plugin.export import Exporter

TERRAZZO_API_VERSION = 1


def _parse_architecture(name: str) -> Target | None:
    return Target("cpu", name, 1) if name in CHIPS else None


def _make_backend(target: Target) -> Backend:
    from terrazzo_cpu.backend import CPUBackend

    return CPUBackend(target)


def _driver_class() -> type[Driver]:
    from terrazzo_cpu.driver import CPUDriver

    return CPUDriver


def _exporter() -> Exporter:
    from terrazzo_cpu.export import CPUExporter

    return CPUExporter()


def _describe_devices() -> list[str]:
    from terrazzo_cpu.threads import thread_counter

    return [f"{host_chip().name}, {thread_counter()()} threads"]


@hookimpl
def terrazzo_family() -> Family:
    return Family(
        name="cpu",
        backend="cpu",
        device_types=("cpu",),
        architectures=tuple(CHIPS),
        parse_architecture=_parse_architecture,
        make_backend=_make_backend,
        driver_class=_driver_class,
        exporter=_exporter,
        describe_devices=_describe_devices,
    )
