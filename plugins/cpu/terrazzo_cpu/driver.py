"""The host processor as a device. A launch returns when its programs have run."""

from __future__ import annotations

from typing import Any

from terrazzo import knobs
from terrazzo.errors import TargetError
from terrazzo.plugin import Driver, Launcher, Metadata, Target

from terrazzo_cpu.backend import MAX_SCRATCH_BYTES
from terrazzo_cpu.chips import CHIPS, chip_named, host_chip, runs_here
from terrazzo_cpu.launcher import LoadedKernel
from terrazzo_cpu.threads import thread_counter


class CPUDriver(Driver):
    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> Target:
        override = knobs.runtime.override_arch
        return Target("cpu", override if override and override in CHIPS else host_chip().name, 1)

    def get_device_properties(self, device: int) -> dict[str, Any]:
        # Kernels work out their occupancy from these as they would on a GPU, and must get at least one.
        return {
            "multiprocessor_count": thread_counter()(),
            "max_shared_mem": MAX_SCRATCH_BYTES,
            "max_num_regs": host_chip().vector_registers * 32,
            "warpSize": 1,
        }

    def load(self, binary: bytes, metadata: Metadata, target: Target, device: int) -> Launcher:
        chip = chip_named(target.arch)
        if not runs_here(chip):
            raise TargetError(
                f"code for {chip.name} cannot run on this processor, which is {host_chip().name}; "
                "unset TERRAZZO_OVERRIDE_ARCH, or only compile the kernel, with warmup()"
            )
        if "monitored_sites" in metadata:
            from terrazzo_cpu.monitored.launcher import MonitoredKernel

            return MonitoredKernel(binary, metadata)
        if "checked" in metadata:
            from terrazzo_cpu.checked.launcher import CheckedKernel

            return CheckedKernel(binary, metadata)
        return LoadedKernel(binary, metadata)
