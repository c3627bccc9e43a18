"""terrazzo's plugin for skeleton.

Every program that uses terrazzo imports this module, so the others are imported only when they are needed.
"""

from __future__ import annotations

from terrazzo.plugin import Backend, Driver, Family, Target, hookimpl

from .targets import NAME, TARGETS

#: The version of the plugin API that this was written for. terrazzo checks it when it loads the plugin.
TERRAZZO_API_VERSION = 1


def _make_backend(target: Target) -> Backend:
    from .backend import Compiler

    return Compiler(target)


def _driver_class() -> type[Driver]:
    from .driver import DeviceDriver

    return DeviceDriver


@hookimpl
def terrazzo_family() -> Family:
    return Family(
        name=NAME,
        backend=NAME,
        device_types=("cpu",),  # its kernels take the host's tensors
        architectures=tuple(TARGETS),
        parse_architecture=TARGETS.get,
        make_backend=_make_backend,
        driver_class=_driver_class,
    )
