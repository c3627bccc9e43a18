"""A kernel that is loaded on one GPU."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.errors import OutOfResources, TargetError
from terrazzo.plugin.gpu.native_launch import GRID_TOO_LARGE, NO_SCRATCH, NativeKernel, launch_function
from terrazzo.plugin.gpu.native_scratch import ScratchLender
from terrazzo.plugin.gpu.reports import Reports
from terrazzo.plugin.interfaces import Grid, Metadata, NativeEntry
from terrazzo.plugin.native import DriverError, ParameterPacker

if TYPE_CHECKING:
    from terrazzo.plugin.gpu.driver import GPUDriver

COOPERATIVE_GRID_HINT = "A cooperative grid must fit on the device at once; make it smaller"


def grid_error(kernel: str, grid: Grid, limits: Grid) -> ValueError:
    """For a grid that is over the limit along some axis."""
    axis = next(axis for axis in range(3) if grid[axis] > limits[axis])
    remedy = "; put the long dimension on axis 0" if grid[axis] <= limits[0] else ""
    return ValueError(
        f"the grid {tuple(grid)} of {kernel} is too large: this device runs at most {limits[axis]} programs "
        f"along axis {axis}{remedy}"
    )


class _PerThread(threading.local):
    """A ctypes variable for a C function to answer in. Making one for each call would slow a launch."""

    def __init__(self, type: Callable[[], Any]) -> None:
        self.variable = type()


class GPULauncher(abc.ABC):
    """A `Launcher` for a `GPUDriver`. A subclass loads the binary, and knows its library's launch call.

    A `place` is what directs a thread's calls to a device: a context in CUDA, the device's number in HIP.
    """

    #: The library's functions that read and set the thread's place.
    place_functions: tuple[str, str]
    #: What the kernel takes after its own parameters, in order: "scratch" memory and the buffer for its
    #: "reports". As in Triton there are always two pointers, since PyTorch launches cached binaries itself.
    hidden_pointers: tuple[str, str]
    #: Whether the kernel can print in a graph, where it has no buffer.
    prints_without_buffer = False
    #: What to add to the message of a launch that failed, by its status.
    hints: Mapping[int, str]
    #: The module that writes the native launch, which is given `native`.
    native_code = "terrazzo.plugin.gpu.native_launch_code"

    def __init__(
        self, driver: GPUDriver, metadata: Metadata, device: int, *, place: int, call: str, limits: Grid
    ) -> None:
        """`call` names the library's function that launches, and `limits` is the largest grid."""
        self.driver, self.device, self.place, self.call, self.limits = driver, device, place, call, limits
        self.name, self.parameters = metadata["name"], metadata["parameters"]
        self.threads, self.shared = metadata["num_warps"] * metadata["warp_size"], metadata["shared"]
        self.reports = Reports.of(metadata)
        self._scratch_bytes = metadata.get("global_scratch_size", 0)
        self._scratch_alignment = metadata.get("global_scratch_align", 1)
        self._has_buffers = bool(self._scratch_bytes or self.reports)
        given = ["*u8"] * len(self.hidden_pointers) if self._has_buffers else []
        self.packer = ParameterPacker([*self.parameters, *given], len(self.hidden_pointers) - len(given))
        self._get_place, self.launch = map(driver.api.unchecked, (self.place_functions[0], call))
        self._current = _PerThread(self._get_place.argtypes[0]._type_)

    def __index__(self) -> int:
        """The library's handle of the kernel. Programs give `int(kernel.function)` to the library."""
        return self.function

    def load(self, binary: bytes, symbol: str, advice: Callable[[int], str]) -> None:
        """Set `function`. If the driver refuses the binary, `advice(status)` ends the message."""
        try:
            self.function = self.driver.load_function(binary, symbol, self.device, owner=self)
        except DriverError as error:
            where = self.driver.describe(self.device)
            message = f"cannot load {self.name} on {where}: {error}. {advice(error.status)}"
            raise DriverError(message, error.status) from None

    def check_resources(self, static_shared: int, most_threads: int) -> None:
        most_shared = self.driver.get_device_properties(self.device)["max_shared_mem"]
        if self.shared + static_shared > most_shared:
            raise OutOfResources(self.shared + static_shared, most_shared, "shared memory")
        if self.threads > most_threads:
            raise OutOfResources(self.threads, most_threads, "threads")

    @abc.abstractmethod
    def submit(self, x: int, y: int, z: int, stream: int, args: Sequence[Any]) -> int:
        """Call `self.launch` with the `args` that `self.packer` has packed, and return its status."""

    @abc.abstractmethod
    def reporting(self, reports: Reports, stream: int) -> contextlib.AbstractContextManager[int]:
        """The address of a buffer with a zeroed header. Leaving waits for the kernel, and delivers."""

    @functools.cached_property
    def native(self) -> ctypes.Structure:
        """What native code needs to launch as `submit` does: by default, a `NativeKernel`."""
        functions = map(self.driver.api.address, (self.call, *self.place_functions))
        sizes = self.threads, self.shared, self.limits, len(self.parameters)
        native = NativeKernel(*functions, self.place, self.function, *sizes)
        if self._scratch_bytes:
            callbacks = self._lender.borrow, self._lender.give_back
            native.borrow, native.give_back = (ctypes.cast(x, ctypes.c_void_p).value for x in callbacks)
            native.scratch_position = self.hidden_pointers.index("scratch")
        return native

    @functools.cached_property
    def _lender(self) -> ScratchLender:
        """It does not refer to the launcher, whose binary is unloaded as soon as nothing does."""
        driver, size, rest = self.driver, self._scratch_bytes, (self._scratch_alignment, self.device)
        return ScratchLender(lambda programs, stream: driver.scratch(size * programs, *rest, stream))

    def __call__(self, grid: Grid, stream: int, args: Sequence[Any]) -> None:
        (x, y, z), limits, current = grid, self.limits, self._current.variable
        if x > limits[0] or y > limits[1] or z > limits[2]:
            raise grid_error(self.name, grid, limits)
        submit = self._submit_with_buffers if self._has_buffers else self.submit
        self._get_place(current)
        if current.value == self.place:
            status = submit(x, y, z, stream, args)
        else:
            with self.driver.using(self.device):
                status = submit(x, y, z, stream, args)
        if status:
            raise self.failure(status)

    def _submit_with_buffers(self, x: int, y: int, z: int, stream: int, args: Sequence[Any]) -> int:
        pointers = dict.fromkeys(self.hidden_pointers, 0)
        with contextlib.ExitStack() as held:
            if size := self._scratch_bytes * x * y * z:
                scratch = self.driver.scratch(size, self._scratch_alignment, self.device, stream)
                pointers["scratch"] = held.enter_context(scratch)
            if self.reports and not self.driver.is_capturing(stream):
                pointers["reports"] = held.enter_context(self.reporting(self.reports, stream))
            elif self.reports and self.reports.line_words and not self.prints_without_buffer:
                raise TargetError(f"{self.name} prints, so it cannot be launched while a graph is captured")
            if status := self.submit(x, y, z, stream, [*args, *pointers.values()]):
                raise self.failure(status)  # here, so that nothing waits for a kernel that never started
        return 0

    def native_entry(self) -> NativeEntry | None:
        if self.reports:
            return None
        stream = self.driver.stream_reader(self.device)
        return NativeEntry(
            launch_function(self.native_code), ctypes.addressof(self.native), stream, self._fail
        )

    def _fail(self, status: int, detail: int, grid: Grid) -> None:
        if status == NO_SCRATCH:
            self._lender.raise_error()
        raise grid_error(self.name, grid, self.limits) if status == GRID_TOO_LARGE else self.failure(status)

    def failure(self, status: int, call: str | None = None) -> DriverError:
        """The error for a status of the launch, or of the `call` that waited for the kernel."""
        error = self.driver.api.error(call or self.call, status)
        hint = f". {self.hints[status]}" if status in self.hints else ""
        return DriverError(f"cannot launch {self.name} on cuda:{self.device}: {error}{hint}", status)
