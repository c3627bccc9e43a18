"""NVIDIA's devices. They are used through their primary contexts, which torch, CuPy and JAX use too."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from terrazzo.errors import TargetError
from terrazzo.plugin import Launcher, Metadata, Target
from terrazzo.plugin.gpu import GPUDriver
from terrazzo.plugin.native import DriverError
from terrazzo.plugin.tools import dotted

from terrazzo_nvidia import libcuda, ptx
from terrazzo_nvidia.chips import WARP_SIZE, chip_for
from terrazzo_nvidia.libcuda import DeviceAttribute, LibCUDA, PointerAttribute, Status
from terrazzo_nvidia.tools import newest_ptx

_OLDEST_DRIVER = (12, 0)
_PROPERTIES = {
    "max_shared_mem": DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    "max_num_regs": DeviceAttribute.MAX_REGISTERS_PER_BLOCK,
    "multiprocessor_count": DeviceAttribute.MULTIPROCESSOR_COUNT,
    "max_threads_per_sm": DeviceAttribute.MAX_THREADS_PER_MULTIPROCESSOR,
    "warpSize": DeviceAttribute.WARP_SIZE,
    "sm_clock_rate": DeviceAttribute.CLOCK_RATE,
    "mem_clock_rate": DeviceAttribute.MEMORY_CLOCK_RATE,
    "mem_bus_width": DeviceAttribute.GLOBAL_MEMORY_BUS_WIDTH,
    "l2_cache_size": DeviceAttribute.L2_CACHE_SIZE,
}


class CUDADriver(GPUDriver):
    torch_build = "cuda"

    def __init__(self) -> None:
        self._contexts: dict[int, int] = {}
        #: The idle buffers of printing kernels, by their size in words, kept because pinning memory is slow.
        self.print_buffers: defaultdict[int, list[int]] = defaultdict(list)

    @classmethod
    def is_active(cls) -> bool:
        return libcuda.has_device()

    @functools.cached_property
    def api(self) -> LibCUDA:
        library, version = libcuda.library(), libcuda.driver_version() or ()
        if version < _OLDEST_DRIVER:
            raise TargetError(
                f"NVIDIA's driver is too old: it is for CUDA {dotted(version)}, and kernels need CUDA "
                f"{dotted(_OLDEST_DRIVER)}; update it to release 525 or later"
            )
        try:
            library.init(0)
        except DriverError as error:
            raise _with_hint(error) from None
        return library

    def is_in_use(self) -> bool:
        return libcuda.library().initialized_devices() is not None

    def attribute(self, attribute: DeviceAttribute, device: int) -> int:
        return self.api.get("device_attribute", attribute, self._handle(device))

    def _handle(self, device: int) -> int:
        try:
            count = self.api.get("device_count")
        except DriverError as error:
            raise _with_hint(error) from None
        if not 0 <= device < count:
            raise TargetError(f"there is no device cuda:{device}; the driver has {count}")
        return self.api.get("device", device)

    def capability(self, device: int) -> int:
        major = self.attribute(DeviceAttribute.COMPUTE_CAPABILITY_MAJOR, device)
        return 10 * major + self.attribute(DeviceAttribute.COMPUTE_CAPABILITY_MINOR, device)

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return divmod(self.capability(self.get_current_device() if device is None else device), 10)

    def target_of(self, device: int) -> Target:
        return Target("cuda", self.capability(device), WARP_SIZE)

    def get_device_properties(self, device: int) -> dict[str, Any]:
        return {name: self.attribute(attribute, device) for name, attribute in _PROPERTIES.items()}

    def describe(self, device: int) -> str:
        name = ctypes.create_string_buffer(256)
        self.api.device_name(name, len(name), self._handle(device))
        driver = f"a driver for CUDA {dotted(libcuda.driver_version() or ())}"
        return f"cuda:{device} ({name.value.decode(errors='replace')}, sm{self.capability(device)}, {driver})"

    def explain_absence(self) -> str:
        libcuda.library()  # raises if there is no driver at all
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return f"CUDA_VISIBLE_DEVICES={visible!r} names no device; unset it"
        return "the driver finds none; try nvidia-smi, and start a container with --gpus all"

    def context(self, device: int) -> int:
        if device not in self._contexts:
            self._contexts[device] = self.api.get("primary_context", self._handle(device))
        return self._contexts[device]

    def using(self, device: int) -> contextlib.AbstractContextManager[object]:
        """A green context stays current: it is the primary one, on multiprocessors that the user chose."""
        return contextlib.nullcontext() if self._is_in_green_context(device) else self._using_primary(device)

    def _is_in_green_context(self, device: int) -> bool:
        api, green = self.api, ctypes.c_void_p()
        if not api.has_green_contexts or api.get("current_context") in (None, self.context(device)):
            return False
        if api.get("context_device") == device:
            api.green_context(None, green)
        return bool(green)

    @contextlib.contextmanager
    def _using_primary(self, device: int) -> Iterator[None]:
        wanted, before = self.context(device), self.api.get("current_context")
        self.api.set_context(wanted)
        try:
            yield
        finally:
            # A thread that had no context keeps this one, unless that would change its current device.
            if before != wanted and (before or device):
                self.api.set_context(before)

    def synchronize(self) -> None:
        """The primary context waits for its green contexts too."""
        if self.is_in_use():
            with self._using_primary(self.get_current_device()):
                self.api.synchronize()

    def load_function(self, binary: bytes, symbol: str, device: int, owner: object) -> int:
        """Loads in the primary context, since a kernel may outlive the green one that first launches it."""
        with self._using_primary(device):
            return super().load_function(binary, symbol, device, owner)

    def device_of_thread(self) -> int:
        has_context = self.is_in_use() and self.api.get("current_context")
        return self.api.get("context_device") if has_context else 0

    def device_address(self, address: int, device: int) -> int | None:
        with self.using(device):
            try:
                return self.api.get("pointer_attribute", PointerAttribute.DEVICE_POINTER, address)
            except DriverError as error:
                if error.status != Status.INVALID_VALUE:
                    raise
        return None

    def binary_for(self, outputs: Mapping[str, Any], target: Target, device: int) -> bytes | None:
        """A later device is given the PTX, which its driver assembles."""
        chip, capability = chip_for(target.arch), self.capability(device)
        if chip.runs_on(capability):
            return None
        if capability < chip.capability or "ptx" not in outputs or not ptx.is_portable(outputs["ptx"]):
            raise TargetError(
                f"code for sm{chip.capability} cannot run on {self.describe(device)}; "
                "unset TERRAZZO_OVERRIDE_ARCH, or only compile the kernel, with warmup()"
            )
        version = min(ptx.version_of(outputs["ptx"]), newest_ptx(libcuda.driver_version() or ()))
        return ptx.with_header(outputs["ptx"], version, f"sm_{chip.capability}").encode()

    def load(self, binary: bytes, metadata: Metadata, target: Target, device: int) -> Launcher:
        from terrazzo_nvidia.launcher import CUDALauncher

        return CUDALauncher(self, binary, metadata, target, device)


def _with_hint(error: DriverError) -> DriverError:
    if error.status != Status.NOT_INITIALIZED:
        return error
    hint = "A process that was forked after CUDA was initialised cannot use it; start it with `spawn`."
    return DriverError(f"{error}. {hint}", error.status)
