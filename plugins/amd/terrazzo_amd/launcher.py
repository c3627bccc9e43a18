"""A kernel that is loaded on one device."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.errors import OutOfResources, TargetError
from terrazzo.plugin import Grid, Metadata, NativeEntry, Target
from terrazzo.plugin.gpu import COOPERATIVE_GRID_HINT, grid_error
from terrazzo.plugin.native import DriverError, ParameterPacker
from terrazzo.plugin.reports import HEADER_WORDS, Reports
from terrazzo.runtime.replay.gpu import NativeKernel

from terrazzo_amd.chips import grid_limits
from terrazzo_amd.libhip import Attribute, Status

if TYPE_CHECKING:
    from terrazzo_amd.driver import HIPDriver

_UNFIT = (Status.hipErrorInvalidImage, Status.hipErrorNoBinaryForGpu)


class _CurrentDevice(threading.local):
    """Where `hipGetDevice` answers."""

    def __init__(self) -> None:
        self.number = ctypes.c_int()


_current = _CurrentDevice()


class LoadedKernel:
    def __init__(
        self, driver: HIPDriver, binary: bytes, metadata: Metadata, target: Target, device: int
    ) -> None:
        self._driver, self._device, self._name = driver, device, metadata["name"]
        self._threads, self._shared = metadata["num_warps"] * metadata["warp_size"], metadata["shared"]
        # HIP reads the image only when a function is first needed, and some releases keep no copy.
        self._binary = binary
        self._function = self._load(metadata, target)
        self._limits = grid_limits(self._threads, driver.properties(device)["maxGridSize"])
        self._packer = ParameterPacker(metadata["parameters"], null_pointers=2)
        self._argument_count = len(metadata["parameters"])
        cooperative = metadata["launch_cooperative_grid"]
        self._call = "launch_cooperatively" if cooperative else "launch"
        self._extra = [] if cooperative else [None]
        self._get_device, self._launch = map(driver.api.unchecked, ("current_device", self._call))

    def _load(self, metadata: Metadata, target: Target) -> int:
        driver, device = self._driver, self._device
        if driver.target_of(device).arch != target.arch:
            raise TargetError(
                f"{self._name} is compiled for {target.arch}, which {driver.describe(device)} cannot run; "
                "unset TERRAZZO_OVERRIDE_ARCH, or set TERRAZZO_SIMULATE=1 to run it in the simulator"
            )
        most_shared = driver.properties(device)["sharedMemPerBlock"] - metadata["static_shared"]
        if self._shared > most_shared:
            raise OutOfResources(self._shared, most_shared, "shared memory")
        try:
            function = driver.load_function(self._binary, metadata["symbol"], device, owner=self)
        except DriverError as error:
            remedy = "; update ROCm, or set TERRAZZO_HIP_LLD_PATH to its ld.lld" * (error.status in _UNFIT)
            raise DriverError(
                f"cannot load {self._name} on {driver.describe(device)}: {error}. "
                f"It was linked by {metadata['linker']}{remedy}",
                error.status,
            ) from None
        with driver.using(device):
            limit = Attribute.HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
            if self._threads > (most_threads := driver.api.get("function_attribute", limit, function)):
                raise OutOfResources(self._threads, most_threads, "threads")
        return function

    def __call__(self, grid: Grid, stream: int, args: Sequence[Any]) -> None:
        (x, y, z), limits, current = grid, self._limits, _current.number
        if x > limits[0] or y > limits[1] or z > limits[2]:
            raise grid_error(self._name, grid, limits)
        call = self._function, x, y, z, self._threads, 1, 1, self._shared, stream, self._packer.pack(args)
        self._get_device(current)
        if current.value == self._device:
            status = self._launch(*call, *self._extra)
        else:
            with self._driver.using(self._device):
                status = self._launch(*call, *self._extra)
        if status:
            raise self._failure(status)

    def native_entry(self) -> NativeEntry | None:
        return self._native.entry(self._name, self._driver.stream_reader(self._device), self._failure)

    @functools.cached_property
    def _native(self) -> NativeKernel:
        return NativeKernel(
            *map(self._driver.api.address, (self._call, "current_device", "set_device")),
            *(self._device, self._function, self._threads, self._shared, self._limits, self._argument_count),
        )

    def _failure(self, status: int) -> DriverError:
        is_too_large = status == Status.hipErrorCooperativeLaunchTooLarge
        hint = f". {COOPERATIVE_GRID_HINT}" * is_too_large
        error = self._driver.api.error(self._call, status)
        return DriverError(f"cannot launch {self._name} on cuda:{self._device}: {error}{hint}", status)


class ReportingKernel(LoadedKernel):
    """One that prints or asserts. Each launch waits for it to end, and then reads its buffer."""

    def __init__(
        self, driver: HIPDriver, binary: bytes, metadata: Metadata, target: Target, device: int
    ) -> None:
        super().__init__(driver, binary, metadata, target, device)
        self._packer = ParameterPacker([*metadata["parameters"], "*u64"], null_pointers=1)
        self._reports = Reports(metadata)
        self._header, self._lock = 0, threading.Lock()

    def __call__(self, grid: Grid, stream: int, args: Sequence[Any]) -> None:
        driver = self._driver
        if driver.is_capturing(stream):
            if self._reports.line_words:
                raise TargetError(f"{self._name} prints, so it cannot be launched while a graph is captured")
            super().__call__(grid, stream, [*args, 0])
            return
        with self._lock, driver.using(self._device), self._lend_buffer() as buffer:
            driver.api.fill_async(buffer, 0, 8 * HEADER_WORDS, stream)
            super().__call__(grid, stream, [*args, buffer])
            self._reports.deliver(functools.partial(self._read, buffer, stream))

    @contextlib.contextmanager
    def _lend_buffer(self) -> Iterator[int]:
        """A header alone is kept for the next launch. The room for lines is too large for that."""
        driver, size = self._driver, 8 * self._reports.words
        if self._reports.line_words:
            buffer = driver.api.get("allocate", size)
            try:
                yield buffer
            finally:
                driver.api.unchecked("free")(buffer)
            return
        if not self._header:
            self._header = driver.api.get("allocate", size)
            weakref.finalize(self, _free, driver, self._header, os.getpid()).atexit = False
        yield self._header

    def native_entry(self) -> None:
        """Only Python can deliver its reports."""

    def _read(self, buffer: int, stream: int, size: int) -> bytes:
        copy = ctypes.create_string_buffer(size)
        self._driver.api.copy_to_host(copy, buffer, size, stream)
        self._driver.api.stream_synchronize(stream)
        return copy.raw


def _free(driver: HIPDriver, buffer: int, process: int) -> None:
    if process == os.getpid():
        driver.api.unchecked("free")(buffer)
