"""The native launch of a `CUDAKernel`, which adds launch attributes and green contexts to the core's."""

from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_void_p
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, I64, Bool, Value
from terrazzo.plugin.gpu.native_launch_code import RecordPointer, launch, submit_plainly

from terrazzo_nvidia.launcher import CUDAKernel
from terrazzo_nvidia.libcuda import LaunchConfig

KernelPointer = Annotated[Value, POINTER(CUDAKernel)]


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
def cuda_launch(cuda: KernelPointer, record: RecordPointer) -> I32:
    def submit(kernel: Value, grid: Sequence[Value], stream: Value, parameters: Value) -> Value:
        status = c.local(c_int32)
        with c.if_(count := cuda.attribute_count) as else_:
            attributes = {"attrs": cuda.attributes, "numAttrs": count}
            blocks = grid[0] * cuda.cluster_size, *grid[1:]
            config = launch_config(
                blocks, kernel.threads, sharedMemBytes=kernel.shared, hStream=stream, **attributes
            )
            status.value = kernel.launch(config, kernel.function, parameters, None)
            else_()
            status.value = submit_plainly(kernel, grid, stream, parameters)
        return status.value

    return launch(cuda.kernel, record, lambda context: must_move(cuda, context), submit)


def module_text() -> str:
    return c.write_module({"terrazzo_gpu_launch": cuda_launch})
