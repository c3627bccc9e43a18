"""The AMD plugin: kernels as HSA code objects, launched through HIP."""

from __future__ import annotations

import functools
from pkgutil import resolve_name

from terrazzo.plugin import Family, hookimpl

from terrazzo_amd.chips import CHIPS, parse_architecture
from terrazzo_amd.knobs import amd_knobs

TERRAZZO_API_VERSION = 1

_DLPACK_ROCM = 10


@hookimpl
def terrazzo_family() -> Family:
    driver_class = functools.cache(lambda: resolve_name("terrazzo_amd.driver:HIPDriver"))
    return Family(
        name="amd",
        backend="hip",
        device_types=("cuda",),  # ROCm's builds of torch keep that name
        architectures=tuple(CHIPS),
        parse_architecture=parse_architecture,
        make_backend=lambda target: resolve_name("terrazzo_amd.backend:HIPBackend")(target),
        driver_class=driver_class,
        language_extras={"hip": "terrazzo_amd.language"},
        dlpack_device_types=(_DLPACK_ROCM,),
        tools=lambda: [resolve_name("terrazzo_amd.tools:Lld")()],
        simulated_chip=lambda target: resolve_name("terrazzo_amd.models:simulated_chip")(target),
        describe_devices=lambda: driver_class()().describe_devices(),
        compat_module="terrazzo_amd.compat",
    )


@hookimpl
def terrazzo_knobs() -> dict[str, amd_knobs]:
    return {"amd": amd_knobs()}
