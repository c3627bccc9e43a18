"""The native function that launches a `NativeKernel`, on any GPU whose library is in the manner of CUDA's."""

from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint32, c_void_p
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, I64, Bool, Value
from terrazzo.plugin.gpu.native_launch import GRID_TOO_LARGE, LaunchConfig, NativeKernel
from terrazzo.plugin.launch_record import LaunchRecord

KernelPointer = Annotated[Value, POINTER(NativeKernel)]


def parameter_addresses(arguments: Value, count: Value | int) -> Value:
    """The array that a driver takes: the address of each of the 8-byte `arguments`, then of two nulls."""
    addresses = c.stack_array(c_void_p, count + 2)
    with c.for_(0, count) as k:
        addresses[k] = arguments + k
    addresses[count] = addresses[count + 1] = c.local(c_void_p, 0)
    return addresses


def launch_config(grid: Sequence[Value], threads: Value | int, **fields: Value | int) -> Value:
    """A `LaunchConfig` on the stack, with these other `fields`."""
    extents = {f"gridDim{axis}": extent for axis, extent in zip("XYZ", grid, strict=True)}
    return c.local(LaunchConfig, **extents, blockDimX=threads, blockDimY=1, blockDimZ=1, **fields)


@c.function
def must_move(kernel: KernelPointer, place: I64) -> Bool:
    """Whether a thread that is in the context or device `place` must change it to launch the kernel."""
    c.return_if(place == kernel.place, False)
    c.return_if(kernel.get_partition == 0, True)
    kernel.get_device(device := c.local(c_int32, -1))
    c.return_if(device.value != kernel.device, True)
    kernel.get_partition(None, partition := c.local(c_void_p, 0))
    return partition.value == 0


@c.function
def gpu_launch(kernel: KernelPointer, record: Annotated[Value, POINTER(LaunchRecord)]) -> I32:
    """A `NativeEntry`, whose setting is the stream."""
    for axis in range(3):
        c.return_if(record.grid[axis] > kernel.limits[axis], GRID_TOO_LARGE)
    grid, stream = [record.grid[axis].cast(c_uint32) for axis in range(3)], record.setting.cast(c_void_p)
    parameters = parameter_addresses(record.arguments, kernel.argument_count)
    kernel.get_place(before := c.local(c_int64, 0))  # HIP fills only half of it
    with c.if_(moves := must_move(kernel, before.value)):
        c.return_if(refusal := kernel.set_place(kernel.place), refusal)
    status, threads, shared = c.local(c_int32), kernel.threads, kernel.shared
    with c.if_(count := kernel.attribute_count) as else_:
        config = launch_config(
            grid, threads, sharedMemBytes=shared, hStream=stream, attrs=kernel.attributes, numAttrs=count
        )
        status.value = kernel.launch(config, kernel.function, parameters, None)
        else_()
        status.value = kernel.launch(kernel.function, *grid, threads, 1, 1, shared, stream, parameters, None)
    with c.if_(moves):
        kernel.set_place(before.value)
    return status.value


def module_text() -> str:
    return c.write_module({"terrazzo_gpu_launch": gpu_launch})
