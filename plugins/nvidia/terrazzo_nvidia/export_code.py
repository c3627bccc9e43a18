"""The native code that launches an exported kernel. Its cubin is loaded once, for all contexts."""

from collections.abc import Sequence
from ctypes import POINTER, Array, c_int32, c_int64, c_void_p
from typing import Annotated, Any

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, C, Pointer, Value
from terrazzo.codegen.llvm.systems.calls import Opaque, locked
from terrazzo.plugin.export import Binary
from terrazzo.plugin.gpu.native_launch_code import parameter_addresses

from terrazzo_nvidia.chips import WARP_SIZE, largest_grid
from terrazzo_nvidia.launch_code import launch_config
from terrazzo_nvidia.launcher import cluster_size, function_attributes, launch_attributes
from terrazzo_nvidia.libcuda import Status
from terrazzo_nvidia.map_code import with_encoded_maps
from terrazzo_nvidia.native_maps import LAST_FAULTY_DRIVER, native_maps, parameter_order
from terrazzo_nvidia.tensor_maps import MapParameter, map_parameters

mutex, loaded_kernel = c.Global("mutex", Opaque), c.Global("loaded_kernel", c_void_p)


def _check(status: Value) -> None:
    c.return_if(status, status)


def _find_kernel(cubin: Value, symbol: Value) -> Value:
    """The `CUkernel`. After a failure, the next launch tries again."""
    status, library = c.local(c_int32, 0), c.local(c_void_p)
    with locked(mutex):
        kernel = c.local(c_void_p, loaded_kernel.value)
        with c.if_(kernel.value == 0):
            status.value = C.cuLibraryLoadData(library, cubin, None, None, 0, None, None, 0)
            with c.if_(status.value == 0):
                status.value = C.cuLibraryGetKernel(kernel, library.value, symbol)
                with c.if_(status.value) as else_:
                    C.cuLibraryUnload(library.value)
                    else_()
                    loaded_kernel.value = kernel.value
    _check(status.value)
    return kernel.value


def _with_maps(addresses: Value, maps: Sequence[MapParameter], types: Sequence[str]) -> Value:
    def table(array: Array[Any]) -> tuple[Value, int]:
        return c.data(bytes(array), align=8).cast(POINTER(array._type_)), len(array)

    _check(C.cuDriverGetVersion(version := c.local(c_int32)))
    encoder = C.cuTensorMapEncodeTiled, version.value <= LAST_FAULTY_DRIVER
    known, order = table(native_maps(maps, types)), table(parameter_order(maps, len(types)))
    status, parameters = with_encoded_maps(addresses, len(types), known, order, encoder)
    _check(status)
    return parameters


@c.function
def explain(status: I32) -> Pointer:
    C.cuGetErrorString(status, text := c.local(c_void_p, 0))
    return text.value


def launcher_text(binary: Binary) -> str:
    """A `CLauncher`'s code."""
    target, outputs, metadata = binary
    size = cluster_size(metadata)
    shared, attributes = metadata["shared"], launch_attributes(metadata, target)

    @c.function
    def launch(stream: Pointer, x: I32, y: I32, z: I32, arguments: Annotated[Value, POINTER(c_int64)]) -> I32:
        kernel = _find_kernel(c.data(outputs["cubin"], align=64), c.data(metadata["symbol"]))
        _check(C.cuKernelGetFunction(in_context := c.local(c_void_p), kernel))
        for attribute, value in function_attributes(metadata, metadata["static_shared"]).items():
            _check(C.cuFuncSetAttribute(in_context.value, attribute, value))
        c.return_if(x > largest_grid(size)[0], Status.INVALID_VALUE)  # its blocks would wrap round
        config = launch_config(
            (x * size, y, z),
            metadata["num_warps"] * WARP_SIZE,
            sharedMemBytes=shared,
            hStream=stream,
            attrs=c.data(b"".join(map(bytes, attributes)), align=8),
            numAttrs=len(attributes),
        )
        parameters = parameter_addresses(arguments, len(metadata["parameters"]))
        if maps := map_parameters(metadata):
            parameters = _with_maps(parameters, maps, metadata["parameters"])
        return C.cuLaunchKernelEx(config, in_context.value, parameters, None)

    return c.write_module({}, [launch, explain])
