"""Loading a code object, and launching it through HIP."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.errors import TargetError
from terrazzo.plugin import Metadata, Target
from terrazzo.plugin.gpu.launcher import COOPERATIVE_GRID_HINT, GPULauncher
from terrazzo.plugin.gpu.reports import HEADER_WORDS, Reports

from terrazzo_amd.chips import grid_limits
from terrazzo_amd.libhip import Attribute, Status

if TYPE_CHECKING:
    from terrazzo_amd.driver import HIPDriver

_UNFIT = (Status.hipErrorInvalidImage, Status.hipErrorNoBinaryForGpu)


class HIPLauncher(GPULauncher):
    place_functions = "current_device", "set_device"
    hidden_pointers = "reports", "scratch"
    hints = {Status.hipErrorCooperativeLaunchTooLarge: COOPERATIVE_GRID_HINT}  # noqa: RUF012

    def __init__(
        self, driver: HIPDriver, binary: bytes, metadata: Metadata, target: Target, device: int
    ) -> None:
        if driver.target_of(device).arch != target.arch:
            raise TargetError(
                f"{metadata['name']} is compiled for {target.arch}, which {driver.describe(device)} cannot "
                "run; unset TERRAZZO_OVERRIDE_ARCH, or set TERRAZZO_SIMULATE=1 to run it in the simulator"
            )
        cooperative = metadata["launch_cooperative_grid"]
        call = "launch_cooperatively" if cooperative else "launch"
        threads = metadata["num_warps"] * metadata["warp_size"]
        limits = grid_limits(threads, driver.properties(device)["maxGridSize"])
        super().__init__(driver, metadata, device, place=device, call=call, limits=limits)
        # Only the ordinary launch has the parameter `extra`.
        self._extra = [] if cooperative else [None]
        # HIP reads the image only when a function is first needed, and some releases keep no copy.
        self._binary = binary
        self._header, self._lock = 0, threading.Lock()

        def advice(status: int) -> str:
            remedy = "; update ROCm, or set TERRAZZO_HIP_LLD_PATH to its ld.lld" * (status in _UNFIT)
            return f"It was linked by {metadata['linker']}{remedy}"

        self.load(binary, metadata["symbol"], advice)
        with driver.using(device):
            limit = Attribute.HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
            most_threads = driver.api.get("function_attribute", limit, self.function)
        self.check_resources(metadata["static_shared"], most_threads)

    def submit(self, x: int, y: int, z: int, stream: int, args: Sequence[Any]) -> int:
        parameters, extra = self.packer.pack(args), self._extra
        return self.launch(
            self.function, x, y, z, self.threads, 1, 1, self.shared, stream, parameters, *extra
        )

    @contextlib.contextmanager
    def reporting(self, reports: Reports, stream: int) -> Iterator[int]:
        """A bare header is kept for the next launch. A buffer with room for lines is too large to keep."""
        api = self.driver.api
        with self._lock, contextlib.ExitStack() as held:
            buffer = self._header or api.get("allocate", 8 * reports.words)
            if reports.line_words:
                held.callback(api.unchecked("free"), buffer)
            elif not self._header:
                self._header = buffer
                self.driver.release_with(self, "free", buffer, self.device)
            api.fill_async(buffer, 0, 8 * HEADER_WORDS, stream)
            yield buffer
            reports.deliver(functools.partial(self._read, buffer, stream))

    def _read(self, buffer: int, stream: int, size: int) -> bytes:
        copy = ctypes.create_string_buffer(size)
        self.driver.api.copy_to_host(copy, buffer, size, stream)
        self.driver.api.stream_synchronize(stream)
        return copy.raw
