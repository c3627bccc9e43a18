"""A back end that writes kernels as C, builds them with the system's compiler, and runs them on the host.

Every program that uses terrazzo imports this module, so the others are imported only when they are needed.
"""

from __future__ import annotations

from terrazzo.plugin import Backend, Driver, Family, Target, hookimpl

from terrazzo_c99.tools import CCompiler, c99_knobs

TERRAZZO_API_VERSION = 1

TARGET = Target(backend="c99", arch="c99", warp_size=1)


def _make_backend(target: Target) -> Backend:
    from terrazzo_c99.backend import C99Backend

    return C99Backend(target)


def _driver_class() -> type[Driver]:
    from terrazzo_c99.driver import C99Driver

    return C99Driver


@hookimpl
def terrazzo_family() -> Family:
    return Family(
        name="c99",
        backend=TARGET.backend,
        device_types=("cpu",),
        architectures=("c99",),
        parse_architecture={"c99": TARGET}.get,
        make_backend=_make_backend,
        driver_class=_driver_class,
        tools=lambda: [CCompiler()],
    )


@hookimpl
def terrazzo_knobs() -> dict[str, c99_knobs]:
    return {"c99": c99_knobs()}
