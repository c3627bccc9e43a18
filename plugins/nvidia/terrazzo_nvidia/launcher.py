"""A kernel that is loaded on one device."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.errors import OutOfResources, TargetError
from terrazzo.plugin import Grid, Metadata, Target
from terrazzo.plugin.gpu import grid_error
from terrazzo.plugin.native import DriverError, ParameterPacker

from terrazzo_nvidia.chips import WARP_SIZE, chip_for
from terrazzo_nvidia.libcuda import (
    DeviceAttribute,
    FunctionAttribute,
    LaunchAttribute,
    LaunchAttributeId,
    LaunchConfig,
    Status,
)

if TYPE_CHECKING:
    from terrazzo_nvidia.driver import CUDADriver

#: A kernel has to ask for more dynamic shared memory than this.
_SHARED_BY_DEFAULT = 48 * 1024
_SCRATCH_POINTERS = 2
_UNFIT = (Status.INVALID_IMAGE, Status.NO_BINARY_FOR_GPU, Status.UNSUPPORTED_PTX_VERSION)
_HINTS: dict[int, str] = {
    Status.ASSERT: "An assertion failed in an earlier kernel, which printed its message",
    Status.COOPERATIVE_LAUNCH_TOO_LARGE: "A cooperative grid must fit on the device at once; make it smaller",
}


class _CurrentContext(threading.local):
    """Where `cuCtxGetCurrent` answers."""

    def __init__(self) -> None:
        self.handle = ctypes.c_void_p()


_current = _CurrentContext()


class LoadedKernel:
    def __init__(
        self, driver: CUDADriver, binary: bytes, metadata: Metadata, target: Target, device: int
    ) -> None:
        self._driver, self._device, self._name = driver, device, metadata["name"]
        self._threads, self._shared = metadata["num_warps"] * WARP_SIZE, metadata["shared"]
        self._function = self._load(binary, metadata, target)
        self._context = driver.context(device)
        x, y, z = (driver.attribute(DeviceAttribute[f"MAX_GRID_DIM_{axis}"], device) for axis in "XYZ")
        self._limits = x, y, z
        self._packer = ParameterPacker(metadata["parameters"], _SCRATCH_POINTERS)
        self._get_context, self._launch = map(driver.api.unchecked, ("current_context", "launch"))
        switches = {
            LaunchAttributeId.COOPERATIVE: metadata["launch_cooperative_grid"],
            # Code for an older chip has no instruction to wait with, so it must not start early.
            LaunchAttributeId.PROGRAMMATIC_STREAM_SERIALIZATION: metadata["launch_pdl"]
            and chip_for(target.arch).capability >= 90,
        }
        self._attributes = [LaunchAttribute(id=id, value=(1,)) for id, on in switches.items() if on]

    def _load(self, binary: bytes, metadata: Metadata, target: Target) -> int:
        driver, api, device = self._driver, self._driver.api, self._device
        try:
            function = driver.load_function(binary, metadata["symbol"], device, owner=self)
        except DriverError as error:
            remedy = "; update the driver, or set TERRAZZO_PTXAS_PATH to an older ptxas"
            raise DriverError(
                f"cannot load {self._name} on {driver.describe(device)}: {error}. It was assembled for "
                f"sm{target.arch} by {metadata['assembler']}{remedy if error.status in _UNFIT else ''}",
                error.status,
            ) from None
        with driver.using(device):
            most_shared = driver.attribute(DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device)
            shared = self._shared + api.get(
                "function_attribute", FunctionAttribute.SHARED_SIZE_BYTES, function
            )
            if shared > most_shared:
                raise OutOfResources(shared, most_shared, "shared memory")
            most_threads = api.get("function_attribute", FunctionAttribute.MAX_THREADS_PER_BLOCK, function)
            if self._threads > most_threads:
                raise OutOfResources(self._threads, most_threads, "threads")
            if shared > _SHARED_BY_DEFAULT:
                api.set_function_attribute(
                    function, FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, self._shared
                )
        return function

    def __call__(self, grid: Grid, stream: int, args: Sequence[Any]) -> None:
        (x, y, z), limits, current = grid, self._limits, _current.handle
        if x > limits[0] or y > limits[1] or z > limits[2]:
            raise grid_error(self._name, grid, limits)
        self._get_context(current)
        if current.value != self._context:
            with self._driver.using(self._device):
                status = self._enqueue(x, y, z, stream, args)
        else:
            status = self._enqueue(x, y, z, stream, args)
        if status:
            raise self._failure(status)

    def _enqueue(self, x: int, y: int, z: int, stream: int, args: Sequence[Any]) -> int:
        function, parameters = self._function, self._packer.pack(args)
        if not self._attributes:
            return self._launch(
                function, x, y, z, self._threads, 1, 1, self._shared, stream, parameters, None
            )
        attributes = (LaunchAttribute * len(self._attributes))(*self._attributes)
        config = LaunchConfig(x, y, z, self._threads, 1, 1, self._shared, stream, attributes, len(attributes))
        return self._driver.api.unchecked("launch_with_attributes")(config, function, parameters, None)

    def _failure(self, status: int) -> TargetError:
        reason = self._driver.api.explain(status)
        hint = f". {_HINTS[status]}" if status in _HINTS else ""
        return DriverError(f"cannot launch {self._name} on cuda:{self._device}: {reason}{hint}", status)
