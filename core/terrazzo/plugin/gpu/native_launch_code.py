"""The native function that launches a `NativeKernel`, and its parts for a plugin that needs more."""

from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint32, c_void_p
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, Value
from terrazzo.plugin.gpu.native_launch import GRID_TOO_LARGE, NO_SCRATCH, NativeKernel
from terrazzo.plugin.launch_record import LaunchRecord

RecordPointer = Annotated[Value, POINTER(LaunchRecord)]
#: Takes the kernel, the grid, the stream and the parameters, and gives the driver's status.
Submit = Callable[[Value, Sequence[Value], Value, Value], Value]


def parameter_addresses(arguments: Value, count: Value | int) -> Value:
    """The array that a driver takes: the address of each of the 8-byte `arguments`, then of two nulls."""
    addresses = c.stack_array(c_void_p, count + 2)
    with c.for_(0, count) as k:
        addresses[k] = arguments + k
    addresses[count] = addresses[count + 1] = c.local(c_void_p, 0)
    return addresses


def submit_plainly(kernel: Value, grid: Sequence[Value], stream: Value, parameters: Value) -> Value:
    return kernel.launch(
        kernel.function, *grid, kernel.threads, 1, 1, kernel.shared, stream, parameters, None
    )


def launch(kernel: Value, record: Value, must_move: Callable[[Value], Value], submit: Submit) -> Value:
    """The body of a `NativeEntry`, whose setting is the stream.

    `must_move(place)` tells whether a thread in that context or device has to change it for the launch.
    """
    for axis in range(3):
        c.return_if(record.grid[axis] > kernel.limits[axis], GRID_TOO_LARGE)
    grid, stream = [record.grid[axis].cast(c_uint32) for axis in range(3)], record.setting.cast(c_void_p)
    parameters = parameter_addresses(record.arguments, kernel.argument_count)
    kernel.get_place(before := c.local(c_int64, 0))  # a device's number fills only half of it
    with c.if_(moves := must_move(before.value)):
        c.return_if(refusal := kernel.set_place(kernel.place), refusal)
    status, scratch = c.local(c_int32, NO_SCRATCH), c.local(c_int64, 0)
    with c.if_(kernel.borrow != 0):
        scratch.value = kernel.borrow(*grid, stream, returns=c_int64)
        parameters[kernel.argument_count + kernel.scratch_position] = scratch
    with c.if_((kernel.borrow == 0) | (scratch.value != 0)):
        status.value = submit(kernel, grid, stream, parameters)
    with c.if_(scratch.value):
        kernel.give_back(returns=None)
    with c.if_(moves):
        kernel.set_place(before.value)
    return status.value


@c.function
def gpu_launch(kernel: Annotated[Value, POINTER(NativeKernel)], record: RecordPointer) -> I32:
    return launch(kernel, record, lambda place: place != kernel.place, submit_plainly)


def module_text() -> str:
    return c.write_module({"terrazzo_gpu_launch": gpu_launch})
