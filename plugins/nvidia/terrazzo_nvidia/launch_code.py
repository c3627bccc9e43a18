"""The native launch of a `CUDAKernel`, which adds attributes, maps and green contexts to the core's."""

from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_void_p
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, I64, Bool, Pointer, Value
from terrazzo.plugin.gpu.native_launch_code import RecordPointer, launch, submit_plainly

from terrazzo_nvidia.launcher import CUDAKernel
from terrazzo_nvidia.libcuda import LaunchConfig
from terrazzo_nvidia.map_code import with_encoded_maps

KernelPointer = Annotated[Value, POINTER(CUDAKernel)]
Addresses = Annotated[Value, POINTER(c_void_p)]


def launch_config(grid: Sequence[Value], threads: Value | int, **fields: Value | int) -> Value:
    """A `LaunchConfig` on the stack, with these other `fields`."""
    extents = {f"gridDim{axis}": extent for axis, extent in zip("XYZ", grid, strict=True)}
    return c.local(LaunchConfig, **extents, blockDimX=threads, blockDimY=1, blockDimZ=1, **fields)


@c.function
def must_move(cuda: KernelPointer, context: I64) -> Bool:
    """A thread stays in a green context of the kernel's device: that is the user's choice of SMs."""
    c.return_if(context == cuda.kernel.place, False)
    c.return_if(cuda.get_green_context == 0, True)
    cuda.get_device(device := c.local(c_int32, -1))
    c.return_if(device.value != cuda.device, True)
    cuda.get_green_context(None, green := c.local(c_void_p, 0))
    return green.value == 0


@c.function
def submit_to_driver(
    cuda: KernelPointer, x: I32, y: I32, z: I32, stream: Pointer, addresses: Addresses
) -> I32:
    kernel, parameters = cuda.kernel, c.local(c_void_p, addresses)
    with c.if_(cuda.map_count):
        maps, order = (cuda.maps, cuda.map_count), (cuda.order, cuda.order_length)
        encoder = cuda.encode_map, cuda.is_faulty != 0
        status, parameters.value = with_encoded_maps(addresses, kernel.argument_count, maps, order, encoder)
        c.return_if(status, status)
    with c.if_(count := cuda.attribute_count):
        blocks, attributes = (x * cuda.cluster_size, y, z), {"attrs": cuda.attributes, "numAttrs": count}
        config = launch_config(
            blocks, kernel.threads, sharedMemBytes=kernel.shared, hStream=stream, **attributes
        )
        c.return_(kernel.launch(config, kernel.function, parameters.value, None))
    return submit_plainly(kernel, (x, y, z), stream, parameters.value)


@c.function
def cuda_launch(cuda: KernelPointer, record: RecordPointer) -> I32:
    def submit(_: Value, grid: Sequence[Value], stream: Value, addresses: Value) -> Value:
        return submit_to_driver(cuda, *grid, stream, addresses)

    return launch(cuda.kernel, record, lambda context: must_move(cuda, context), submit)


def module_text() -> str:
    return c.write_module({"terrazzo_gpu_launch": cuda_launch})
