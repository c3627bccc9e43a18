"""Loading a cubin, and launching it through the CUDA driver."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.plugin import Metadata, Target
from terrazzo.plugin.gpu.launcher import COOPERATIVE_GRID_HINT, GPULauncher
from terrazzo.plugin.gpu.native_launch import NativeKernel
from terrazzo.plugin.gpu.reports import HEADER_WORDS, USED, Reports
from terrazzo.plugin.native import DriverError

from terrazzo_nvidia.chips import PORTABLE_CLUSTER_SIZE, chip_for, largest_grid
from terrazzo_nvidia.libcuda import (
    ClusterPolicy,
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
from terrazzo_nvidia.native_maps import (
    LARGE_BIT,
    LAST_FAULTY_DRIVER,
    SMALL_TENSOR_BYTES,
    NativeMap,
    native_maps,
    parameter_order,
)
from terrazzo_nvidia.tensor_maps import MAP_BYTES, MapParameter, map_parameters

if TYPE_CHECKING:
    from terrazzo_nvidia.driver import CUDADriver

#: A kernel has to ask for more dynamic shared memory than this.
_SHARED_BY_DEFAULT = 48 * 1024
#: How many tensor maps each kernel keeps, so that launches on the same tensors do not encode them again.
_MAPS_KEPT = 256
_UNFIT = (Status.INVALID_IMAGE, Status.NO_BINARY_FOR_GPU, Status.UNSUPPORTED_PTX_VERSION)


def cluster_size(metadata: Metadata) -> int:
    """The blocks that run one program. They lie along the first axis of the driver's grid."""
    return metadata.get("cluster_size", 1)


def function_attributes(metadata: Metadata, static_shared: int) -> dict[FunctionAttribute, int]:
    """What a kernel has to ask for before it is launched."""
    attributes = {}
    if metadata["shared"] + static_shared > _SHARED_BY_DEFAULT:
        attributes[FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES] = metadata["shared"]
    if cluster_size(metadata) > PORTABLE_CLUSTER_SIZE:
        attributes[FunctionAttribute.NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
    return attributes


def launch_attributes(metadata: Metadata, target: Target) -> list[LaunchAttribute]:
    switches = {
        LaunchAttributeId.COOPERATIVE: metadata["launch_cooperative_grid"],
        # Code for an older chip has no instruction to wait with, so it must not start early.
        LaunchAttributeId.PROGRAMMATIC_STREAM_SERIALIZATION: metadata["launch_pdl"]
        and chip_for(target.arch).capability >= 90,
    }
    values: dict[LaunchAttributeId, tuple[int, ...]] = {id: (1,) for id, on in switches.items() if on}
    if (size := cluster_size(metadata)) > 1:
        values[LaunchAttributeId.CLUSTER_DIMENSION] = size | 1 << 32, 1  # x, y and z have 32 bits each
        values[LaunchAttributeId.CLUSTER_SCHEDULING_POLICY_PREFERENCE] = (ClusterPolicy.SPREAD,)
    return [LaunchAttribute(id=id, value=value) for id, value in values.items()]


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
    steps = parameter.element_bytes, *tensor.stride_bytes
    last = sum(step * (size - 1) for step, size in zip(steps, tensor.shape, strict=True))
    if api.get("version") <= LAST_FAULTY_DRIVER and last + parameter.element_bytes < SMALL_TENSOR_BYTES:
        map[1] &= ~LARGE_BIT
    return map


class CUDAKernel(ctypes.Structure):
    """What `launch_code` knows of a kernel. With attributes, `kernel.launch` is `cuLaunchKernelEx`."""

    _fields_ = (
        ("kernel", NativeKernel),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_int32),
        ("cluster_size", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("get_device", ctypes.c_void_p),
        # Null if the driver has no green contexts.
        ("get_green_context", ctypes.c_void_p),
        # The rest is for `map_code`, if the kernel takes tensor maps.
        ("maps", ctypes.POINTER(NativeMap)),
        ("map_count", ctypes.c_int64),
        ("order", ctypes.POINTER(ctypes.c_int64)),
        ("order_length", ctypes.c_int64),
        ("encode_map", ctypes.c_void_p),
        ("is_faulty", ctypes.c_int32),
    )


class CUDALauncher(GPULauncher):
    driver: CUDADriver
    native_code = "terrazzo_nvidia.launch_code"
    place_functions = "current_context", "set_context"
    hidden_pointers = "scratch", "reports"
    prints_without_buffer = True
    hints = {  # noqa: RUF012
        Status.ASSERT: "An assertion failed in this kernel or an earlier one, which printed its message",
        Status.COOPERATIVE_LAUNCH_TOO_LARGE: COOPERATIVE_GRID_HINT,
        Status.INVALID_CLUSTER_SIZE: "The device cannot run a cluster of this size; use a smaller num_ctas",
    }

    def __init__(
        self, driver: CUDADriver, binary: bytes, metadata: Metadata, target: Target, device: int
    ) -> None:
        api, attributes = driver.api, launch_attributes(metadata, target)
        call = "launch_with_attributes" if attributes else "launch"
        self._cluster_size = cluster_size(metadata)
        limits = largest_grid(self._cluster_size)
        super().__init__(driver, metadata, device, place=driver.context(device), call=call, limits=limits)
        self._scratch_bytes *= self._cluster_size  # the metadata gives one block's
        self._attributes = (LaunchAttribute * len(attributes))(*attributes)
        self._maps = map_parameters(metadata)
        self._order = parameter_order(self._maps, len(self.parameters))
        self._encode = functools.lru_cache(_MAPS_KEPT)(functools.partial(_encode, api, self.name))

        def advice(status: int) -> str:
            remedy = "; update the driver, or set TERRAZZO_PTXAS_PATH to an older ptxas" * (status in _UNFIT)
            return f"It was assembled for sm{target.arch} by {metadata['assembler']}{remedy}"

        self.load(binary, metadata["symbol"], advice)
        function = self.function
        with driver.using(device):
            static_shared = api.get("function_attribute", FunctionAttribute.SHARED_SIZE_BYTES, function)
            most_threads = api.get("function_attribute", FunctionAttribute.MAX_THREADS_PER_BLOCK, function)
            self.check_resources(static_shared, most_threads)
            for attribute, value in function_attributes(metadata, static_shared).items():
                api.set_function_attribute(function, attribute, value)

    def submit(self, x: int, y: int, z: int, stream: int, args: Sequence[Any]) -> int:
        function, parameters, attributes = self.function, self.packer.pack(args), self._attributes
        if self._maps:
            maps = [self._encode(each, *each.numbers(args)) for each in self._maps]
            addresses = [*parameters[:], *map(ctypes.addressof, maps)]
            parameters = (ctypes.c_void_p * len(self._order))(*map(addresses.__getitem__, self._order))
        if not attributes:
            return self.launch(function, x, y, z, self.threads, 1, 1, self.shared, stream, parameters, None)
        first, count = ctypes.addressof(attributes), len(attributes)
        config = LaunchConfig(
            x * self._cluster_size, y, z, self.threads, 1, 1, self.shared, stream, first, count
        )
        return self.launch(config, function, parameters, None)

    @contextlib.contextmanager
    def reporting(self, reports: Reports, stream: int) -> Iterator[int]:
        """The buffer is in pinned memory, which stays readable after a fault has ended the context."""
        api, spares = self.driver.api, self.driver.print_buffers[reports.words]
        try:
            buffer = spares.pop()
        except IndexError:
            buffer = api.get("allocate_pinned", 8 * reports.words, PinnedFlag.PORTABLE | PinnedFlag.DEVICEMAP)
            ctypes.memset(buffer, 0, 8 * reports.words)
        try:
            yield buffer
            status = api.unchecked("stream_synchronize")(stream)
            reports.deliver(functools.partial(ctypes.string_at, buffer))
        finally:
            # All that was used is cleared, since a fault may leave a line that has its room but no words.
            used = (ctypes.c_uint64 * HEADER_WORDS).from_address(buffer)[USED]
            ctypes.memset(buffer, 0, 8 * min(HEADER_WORDS + used, reports.words))
            spares.append(buffer)
        if status:
            raise self.failure(status, "stream_synchronize")

    @functools.cached_property
    def native(self) -> CUDAKernel:
        api, attributes = self.driver.api, (ctypes.addressof(self._attributes), len(self._attributes))
        green = api.address("green_context") if api.has_green_contexts else None
        place = self.device, api.address("context_device"), green
        native = CUDAKernel(super().native, *attributes, self._cluster_size, *place)
        if self._maps:
            native.maps, native.map_count = native_maps(self._maps, self.parameters), len(self._maps)
            native.order, native.order_length = self._order, len(self._order)
            native.encode_map, native.is_faulty = (
                api.address("encode_map"),
                api.get("version") <= LAST_FAULTY_DRIVER,
            )
        return native
