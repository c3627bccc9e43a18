"""A kernel that is loaded on one device."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.errors import OutOfResources, TargetError
from terrazzo.plugin import Grid, Metadata, NativeEntry, Target
from terrazzo.plugin.gpu import COOPERATIVE_GRID_HINT, grid_error
from terrazzo.plugin.native import DriverError, ParameterPacker
from terrazzo.plugin.reports import HEADER_WORDS, USED, Reports
from terrazzo.runtime.replay.gpu import NativeKernel, scratch

from terrazzo_nvidia.chips import MAX_GRID, WARP_SIZE, chip_for
from terrazzo_nvidia.libcuda import (
    DeviceAttribute,
    FunctionAttribute,
    LaunchAttribute,
    LaunchAttributeId,
    LaunchConfig,
    LibCUDA,
    MapOption,
    MapSwizzle,
    MapType,
    PinnedFlag,
    Status,
)
from terrazzo_nvidia.tensor_maps import MAP_BYTES, MapParameter, map_parameters

if TYPE_CHECKING:
    from terrazzo_nvidia.driver import CUDADriver

#: A kernel has to ask for more dynamic shared memory than this.
SHARED_BY_DEFAULT = 48 * 1024
SCRATCH_POINTERS = 2
#: Of each kernel, so that launches on the same tensors do not encode them again.
_MAPS_KEPT = 256
_SMALL_TENSOR_BYTES = 128 * 1024
_UNFIT = (Status.INVALID_IMAGE, Status.NO_BINARY_FOR_GPU, Status.UNSUPPORTED_PTX_VERSION)
_HINTS: dict[int, str] = {
    Status.ASSERT: "An assertion failed in this kernel or an earlier one, which printed its message",
    Status.COOPERATIVE_LAUNCH_TOO_LARGE: COOPERATIVE_GRID_HINT,
}


class _CurrentContext(threading.local):
    """Where `cuCtxGetCurrent` answers."""

    def __init__(self) -> None:
        self.handle = ctypes.c_void_p()


_current = _CurrentContext()


def launch_attributes(metadata: Metadata, target: Target) -> list[LaunchAttribute]:
    switches = {
        LaunchAttributeId.COOPERATIVE: metadata["launch_cooperative_grid"],
        # Code for an older chip has no instruction to wait with, so it must not start early.
        LaunchAttributeId.PROGRAMMATIC_STREAM_SERIALIZATION: metadata["launch_pdl"]
        and chip_for(target.arch).capability >= 90,
    }
    return [LaunchAttribute(id=id, value=(1,)) for id, on in switches.items() if on]


def _encode(api: LibCUDA, kernel: str, parameter: MapParameter, *numbers: int) -> ctypes.Array[Any]:
    tensor, rank = parameter.tensor(numbers), len(parameter.box)
    storage = ctypes.create_string_buffer(2 * MAP_BYTES)
    map = (ctypes.c_uint64 * (MAP_BYTES // 8)).from_buffer(storage, -ctypes.addressof(storage) % MAP_BYTES)
    try:
        api.encode_map(
            *(map, [*MapType][parameter.element_type], rank, tensor.address),
            *((ctypes.c_uint64 * rank)(*sizes) for sizes in (tensor.shape, tensor.stride_bytes)),
            *((ctypes.c_uint * rank)(*sizes) for sizes in (parameter.box, [1] * rank)),
            *(MapOption.INTERLEAVE_NONE, MapSwizzle(parameter.swizzle), MapOption.L2_PROMOTION_L2_128B),
            MapOption.FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA * tensor.pads_with_nan,
        )
    except DriverError as error:
        raise DriverError(
            f"cannot launch {kernel} with a tensor descriptor of shape {[*tensor.shape[::-1]]} and strides "
            f"{[*numbers[1 + rank : -1]]}: {error}. Strides must be from 0 to 2**40 bytes",
            error.status,
        ) from None
    # Up to CUDA 13.1, the driver may set a bit with which Blackwell reads past a small tensor.
    steps = parameter.element_bytes, *tensor.stride_bytes
    last = sum(step * (size - 1) for step, size in zip(steps, tensor.shape, strict=True))
    if api.get("version") <= 13010 and last + parameter.element_bytes < _SMALL_TENSOR_BYTES:
        map[1] &= ~(1 << 21)
    return map


class LoadedKernel:
    def __init__(
        self, driver: CUDADriver, binary: bytes, metadata: Metadata, target: Target, device: int
    ) -> None:
        self._driver, self._device, self._name = driver, device, metadata["name"]
        self._threads, self._shared = metadata["num_warps"] * WARP_SIZE, metadata["shared"]
        self._function = self._load(binary, metadata, target)
        self._context = driver.context(device)
        self._maps = map_parameters(metadata.get("tensordesc_meta"))
        self._encode = functools.lru_cache(_MAPS_KEPT)(functools.partial(_encode, driver.api, self._name))
        self._scratch_bytes = metadata.get("global_scratch_size", 0)
        self._scratch_alignment = metadata.get("global_scratch_align", 1)
        self._argument_count, given = len(metadata["parameters"]), ["*u8"] * bool(self._scratch_bytes)
        self._packer = ParameterPacker([*metadata["parameters"], *given], SCRATCH_POINTERS - len(given))
        attributes = launch_attributes(metadata, target)
        self._attributes = (LaunchAttribute * len(attributes))(*attributes)
        self._call = "launch_with_attributes" if attributes else "launch"
        self._get_context, self._launch = map(driver.api.unchecked, ("current_context", self._call))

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
            if shared > SHARED_BY_DEFAULT:
                api.set_function_attribute(
                    function, FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, self._shared
                )
        return function

    def __call__(self, grid: Grid, stream: int, args: Sequence[Any]) -> None:
        (x, y, z), limits, current = grid, MAX_GRID, _current.handle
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
        if not self._scratch_bytes:
            return self._submit(x, y, z, stream, args)
        size = self._scratch_bytes * x * y * z
        with scratch(self._driver, size, self._scratch_alignment, self._device, stream) as address:
            return self._submit(x, y, z, stream, [*args, address])

    def _submit(self, x: int, y: int, z: int, stream: int, args: Sequence[Any]) -> int:
        function, parameters, attributes = self._function, self._packer.pack(args), self._attributes
        if self._maps:
            maps = [self._encode(each, *args[each.span]) for each in self._maps]
            parameters = self._with_maps(parameters, maps)
        if not attributes:
            return self._launch(
                function, x, y, z, self._threads, 1, 1, self._shared, stream, parameters, None
            )
        config = LaunchConfig(x, y, z, self._threads, 1, 1, self._shared, stream, attributes, len(attributes))
        return self._launch(config, function, parameters, None)

    def _with_maps(self, parameters: Any, maps: Sequence[ctypes.Array[Any]]) -> Any:
        addresses = parameters[:]
        for parameter, map in zip(reversed(self._maps), reversed(maps), strict=True):
            parameter.substitute(addresses, ctypes.addressof(map))
            del addresses[parameter.padding_position]
        return (ctypes.c_void_p * len(addresses))(*addresses)

    def native_entry(self) -> NativeEntry | None:
        if self._maps or self._scratch_bytes:
            return None
        return self._native.entry(self._name, self._driver.stream_reader(self._device), self._failure)

    @functools.cached_property
    def _native(self) -> NativeKernel:
        api = self._driver.api
        return NativeKernel(
            *map(api.address, (self._call, "current_context", "set_context")),
            *(self._context, self._function, self._threads, self._shared, MAX_GRID, self._argument_count),
            *(ctypes.addressof(self._attributes), len(self._attributes)),
            device=self._device,
            get_device=api.address("context_device"),
            get_partition=api.address("green_context") if api.has_green_contexts else None,
        )

    def _failure(self, status: int) -> TargetError:
        reason = self._driver.api.explain(status)
        hint = f". {_HINTS[status]}" if status in _HINTS else ""
        return DriverError(f"cannot launch {self._name} on cuda:{self._device}: {reason}{hint}", status)


class PrintingKernel(LoadedKernel):
    """Each launch waits for it to end, and prints its lines. They are in pinned memory, where a fault of the
    kernel leaves them readable."""

    def __init__(
        self, driver: CUDADriver, binary: bytes, metadata: Metadata, target: Target, device: int
    ) -> None:
        super().__init__(driver, binary, metadata, target, device)
        self._packer = ParameterPacker([*metadata["parameters"], *["*u8"] * SCRATCH_POINTERS])
        self._reports = Reports(metadata)

    def _submit(self, x: int, y: int, z: int, stream: int, args: Sequence[Any]) -> int:
        api, words = self._driver.api, self._reports.words
        args = args if self._scratch_bytes else [*args, 0]
        if self._driver.is_capturing(stream):  # with no buffer, the kernel calls the driver's `printf`
            return super()._submit(x, y, z, stream, [*args, 0])
        spares = self._driver.print_buffers[words]
        try:
            buffer = spares.pop()
        except IndexError:
            buffer = api.get("allocate_pinned", 8 * words, PinnedFlag.PORTABLE | PinnedFlag.DEVICEMAP)
            ctypes.memset(buffer, 0, 8 * words)
        try:
            status = super()._submit(x, y, z, stream, [*args, buffer])
            status = status or api.unchecked("stream_synchronize")(stream)
            self._reports.deliver(functools.partial(ctypes.string_at, buffer))
        finally:
            # All that was used is cleared, since a fault may leave a line that has its room but no words.
            used = (ctypes.c_uint64 * HEADER_WORDS).from_address(buffer)[USED]
            ctypes.memset(buffer, 0, 8 * min(HEADER_WORDS + used, words))
            spares.append(buffer)
        return status

    def native_entry(self) -> None:
        """Only Python can print its lines."""
