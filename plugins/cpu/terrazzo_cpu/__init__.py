"""The CPU plugin: tiles as fused loops over native vectors, run on all cores."""

from __future__ import annotations

import functools
from pkgutil import resolve_name

from terrazzo.plugin import Family, Target, hookimpl

from terrazzo_cpu.chips import CHIPS, host_chip

TERRAZZO_API_VERSION = 1


def _parse_architecture(name: str) -> Target | None:
    return Target("cpu", name, 1) if name in CHIPS else None


def _describe_devices() -> list[str]:
    from terrazzo_cpu.threads import thread_counter

    return [f"{host_chip().name}, {thread_counter()()} threads"]


@hookimpl
def terrazzo_family() -> Family:
    driver_class = functools.cache(lambda: resolve_name("terrazzo_cpu.driver:CPUDriver"))
    return Family(
        name="cpu",
        backend="cpu",
        device_types=("cpu",),
        architectures=tuple(CHIPS),
        parse_architecture=_parse_architecture,
        make_backend=lambda target: resolve_name("terrazzo_cpu.backend:CPUBackend")(target),
        driver_class=driver_class,
        exporter=lambda: resolve_name("terrazzo_cpu.export:CPUExporter")(),
        describe_devices=_describe_devices,
    )
