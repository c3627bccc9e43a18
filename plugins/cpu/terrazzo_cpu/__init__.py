"""The CPU plugin: tiles as fused loops over native vectors, run on all cores."""

from __future__ import annotations

from terrazzo.plugin import Backend, Driver, Family, Target, hookimpl

from terrazzo_cpu.chips import CHIPS

TERRAZZO_API_VERSION = 1


def _parse_architecture(name: str) -> Target | None:
    return Target("cpu", name, 1) if name in CHIPS else None


def _make_backend(target: Target) -> Backend:
    from terrazzo_cpu.backend import CPUBackend

    return CPUBackend(target)


def _driver_class() -> type[Driver]:
    from terrazzo_cpu.driver import CPUDriver

    return CPUDriver


@hookimpl
def terrazzo_family() -> Family:
    return Family("cpu", "cpu", ("cpu",), tuple(CHIPS), _parse_architecture, _make_backend, _driver_class)
