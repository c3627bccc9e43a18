"""Most of a driver for any GPU whose library is modelled on CUDA's."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from terrazzo.errors import TargetError
from terrazzo.plugin import allocator
from terrazzo.plugin.interfaces import Driver, Target, Timer
from terrazzo.plugin.native import CLibrary, DriverError


def count_visible(listed: str | None, installed: int) -> int:
    """How many devices a variable such as CUDA_VISIBLE_DEVICES leaves. It ends where an entry names none."""
    if listed is None:
        return installed

    def names_a_device(entry: str) -> bool:
        return int(entry) < installed if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))

    return min(installed, len({*itertools.takewhile(names_a_device, map(str.strip, listed.split(",")))}))


def _raw_stream_reader() -> Callable[[int], int] | None:
    """torch's public way builds a `Stream`, which takes longer than the rest of a launch."""
    return getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", None)


class GPUDriver(Driver):
    """A driver on a library in the manner of CUDA's, which follows torch's current device and stream.

    `api` must have these functions, with the parameters of CUDA's: `device_count`, `module_load`,
    `module_function`, `module_unload`, `capture_status`, `event_create` (with flags), `event_record`,
    `event_synchronize`, `event_elapsed`, `event_destroy`, `allocate`, `free`, `fill_async` (of bytes) and
    `synchronize`.
    """

    #: The attribute of `torch.version` that is set in the builds of torch for these devices.
    torch_build: str
    device_type = "cuda"
    reaches_host_memory = True

    @property
    @abc.abstractmethod
    def api(self) -> CLibrary:
        """The vendor's library, initialised."""

    @abc.abstractmethod
    def using(self, device: int) -> contextlib.AbstractContextManager[object]:
        """Direct this thread's calls to `device` for a while."""

    @abc.abstractmethod
    def device_of_thread(self) -> int:
        """The library's current device, or 0 if there is none yet."""

    @abc.abstractmethod
    def get_device_properties(self, device: int) -> dict[str, Any]:
        """At least `multiprocessor_count`, `max_shared_mem`, `max_num_regs` and `warpSize`."""

    @abc.abstractmethod
    def target_of(self, device: int) -> Target: ...

    @abc.abstractmethod
    def describe(self, device: int) -> str:
        """The device's name, its architecture and the library's version, for messages."""

    @abc.abstractmethod
    def explain_absence(self) -> str:
        """Why no device is found, and what to do about it."""

    def describe_devices(self) -> list[str]:
        """For `Family.describe_devices`."""
        if not self.is_active():
            raise TargetError(self.explain_absence())
        return [self.describe(device) for device in range(self.api.get("device_count"))]

    def get_current_target(self) -> Target:
        return self.target_of(self.get_current_device())

    @classmethod
    def takes_torch_tensors(cls) -> bool:
        """torch calls its GPUs `cuda`, whichever vendor it was built for."""
        version = getattr(sys.modules.get("torch"), "version", None)
        builds = [build for build in ("cuda", "hip") if getattr(version, build, None)]
        return not builds or cls.torch_build in builds

    def is_in_use(self) -> bool:
        """False if it is known that nothing in this process has touched a device."""
        return True

    def is_capturing(self, stream: int) -> bool:
        """Whether launches on the stream are being recorded in a graph."""
        status = self.api.signatures["capture_status"][-1]._type_()
        if stream:  # the default stream cannot be captured
            self.api.capture_status(stream, status)
        return bool(status.value)

    def _torch(self) -> Any:
        """`torch.cuda`, if the program uses these devices through torch."""
        torch: Any = sys.modules.get("torch")
        is_ours = getattr(getattr(torch, "version", None), self.torch_build, None)
        return torch.cuda if is_ours and torch.cuda.is_initialized() else None

    def get_current_device(self) -> int:
        return cuda.current_device() if (cuda := self._torch()) else self.device_of_thread()

    def get_current_stream(self, device: int | None = None) -> int:
        if not (cuda := self._torch()):
            return 0
        device = cuda.current_device() if device is None else device
        return raw(device) if (raw := _raw_stream_reader()) else cuda.current_stream(device).cuda_stream

    def stream_reader(self, device: int) -> Callable[[], int]:
        """`get_current_stream(device)`, with no Python code in it where that can be."""
        is_plain = getattr(self.get_current_stream, "__func__", None) is GPUDriver.get_current_stream
        raw = is_plain and self._torch() and _raw_stream_reader()
        return functools.partial(raw or self.get_current_stream, device)

    @contextlib.contextmanager
    def temporary(self, size: int, device: int, stream: int) -> Iterator[int]:
        """Memory for the work that is put on `stream` meanwhile. `device` must be the thread's.

        Without torch, `api` must have `allocate_async` and `free_async`.
        """
        if cuda := self._torch():
            address = cuda.caching_allocator_alloc(size, device, stream)
            release = functools.partial(cuda.caching_allocator_delete, address)
        else:
            address = self.api.get("allocate_async", size, stream)
            release = functools.partial(self.api.unchecked("free_async"), address, stream)
        try:
            yield address
        finally:
            release()

    @contextlib.contextmanager
    def scratch(self, size: int, alignment: int, device: int, stream: int) -> Iterator[int]:
        """Like `temporary`, but from the user's allocator if one is set."""
        if not allocator.has_allocator():
            with self.temporary(size, device, stream) as address:
                yield address
            return
        memory = allocator.allocate(size, alignment, stream)
        if (address := memory.data_ptr()) % alignment or getattr(memory, "is_cpu", False):
            raise ValueError(
                f"the allocator given to `set_allocator` must return memory on the device that is aligned to "
                f"{alignment} bytes, and not {type(memory).__name__} at {address:#x}"
            )
        yield address

    def synchronize(self) -> None:
        if self.is_in_use():
            with self.using(self.get_current_device()):
                self.api.synchronize()

    def load_function(self, binary: bytes, symbol: str, device: int, owner: object) -> int:
        """The handle of a kernel in `binary`, which stays loaded for as long as `owner` lives."""
        with self.using(device):
            module = self.api.get("module_load", binary)
            self.release_with(owner, "module_unload", module, device)
            return self.api.get("module_function", module, symbol.encode())

    def release_with(self, owner: object, release: str, handle: int, device: int) -> None:
        """Give `handle` to the library's function `release` when `owner` is dropped, but not in a fork."""
        weakref.finalize(owner, self._release, release, handle, device, os.getpid()).atexit = False

    def _release(self, release: str, handle: int, device: int, process: int) -> None:
        # After a kernel has faulted every call fails, and a finaliser has no caller to tell.
        if process == os.getpid():
            with contextlib.suppress(DriverError), self.using(device):
                getattr(self.api, release)(handle)

    @contextlib.contextmanager
    def timer(self, device: int | None = None) -> Iterator[Timer]:
        """Times calls with events on the current stream, each from a cold cache."""
        if not self.is_in_use():
            with super().timer(device) as by_clock:
                yield by_clock
            return
        api, device = self.api, self.get_current_device() if device is None else device
        if self.is_capturing(self.get_current_stream(device)):
            raise TargetError(
                "kernels cannot be timed while a graph is being captured; "
                "launch an autotuned kernel once before the capture, so that it is tuned by then"
            )
        # Overwriting this much empties the cache, and keeps the device busy while the call is being made.
        size = max(4 * self.get_device_properties(device).get("l2_cache_size", 0), 1 << 28)
        with self.using(device), contextlib.ExitStack() as stack:

            def acquire(make: str, argument: int, release: str) -> int:
                handle = api.get(make, argument)
                stack.callback(api.unchecked(release), handle)
                return handle

            start, end = (acquire("event_create", 0, "event_destroy") for _ in range(2))
            try:
                buffer = acquire("allocate", size, "free")
            except DriverError:  # a device that is full can still be timed
                buffer = 0

            def time(function: Callable[[], object]) -> float:
                stream = ctypes.c_void_p(self.get_current_stream(device))
                if buffer:
                    api.fill_async(buffer, 0, size, stream)
                api.event_record(start, stream)
                function()
                api.event_record(end, stream)
                api.event_synchronize(end)
                return api.get("event_elapsed", start, end)

            yield time
