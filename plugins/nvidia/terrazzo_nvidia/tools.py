"""NVIDIA's assembler, disassemblers and libdevice: from the knobs, from its wheels, or from a toolkit."""

from __future__ import annotations

import os
from collections.abc import Iterator

from terrazzo import knobs
from terrazzo.host.systems import system
from terrazzo.plugin.tools import Candidate, Tool, Version, dotted, in_packages, on_path

from terrazzo_nvidia.chips import Chip
from terrazzo_nvidia.libcuda import driver_version

_WHEELS = {"nvidia/cuda_nvcc": "the CUDA 12 wheel", "nvidia/cu13": "the CUDA 13 wheel"}
#: That of the ptxas which this plugin depends on.
_WHEELS_RELEASE = (12, 9)


def newest_ptx(release: Version) -> int:
    """The version of PTX that came with a release of CUDA, as 88 for 8.8."""
    major, minor = release[:2]
    if major == 12:
        return 80 + minor - (minor > 5)  # 12.6 brought none
    return 70 + minor if major < 12 else 90 + (min(minor, 9) if major == 13 else 0)


def _in_wheels(relative_path: str) -> Iterator[Candidate]:
    for folder, origin in _WHEELS.items():
        yield from in_packages(f"{folder}/{relative_path}", origin)


def _in_toolkits(relative_path: str) -> Iterator[Candidate]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if folder := os.environ.get(variable):
            yield Candidate(os.path.join(folder, relative_path), variable)
    yield Candidate(os.path.join("/usr/local/cuda", relative_path), "the default toolkit")


class _CUDATool(Tool):
    version_pattern = r"release \S+, V(\d+(?:\.\d+)+)"
    systems = ("linux", "windows")

    def requested(self) -> Candidate | None:
        path = getattr(knobs.nvidia, self.name)
        return Candidate(path, f"TERRAZZO_{self.name.upper()}_PATH") if path else None

    def candidates(self) -> Iterator[Candidate]:
        relative_path = f"bin/{self.name}{system.program_suffix}"
        yield from _in_wheels(relative_path)
        yield from _in_toolkits(relative_path)
        yield from on_path(self.name)


class Ptxas(_CUDATool):
    """A ptxas that knows `chip`, and whose binaries this machine's driver can load."""

    name = "ptxas"
    remedy = "install nvidia-cuda-nvcc-cu12, or set TERRAZZO_PTXAS_PATH"

    def __init__(self, chip: Chip | None = None) -> None:
        self.chip = chip

    def requested(self) -> Candidate | None:
        if self.chip and self.chip.capability >= 100 and (path := knobs.nvidia.ptxas_blackwell):
            return Candidate(path, "TERRAZZO_PTXAS_BLACKWELL_PATH")
        return super().requested()

    @property
    def is_unobtainable(self) -> bool:
        """As on macOS. There a compilation ends with the PTX, which is enough for the simulator."""
        return system.name not in self.systems and self.requested() is None

    def release(self) -> Version:
        """The release of CUDA that PTX is written for."""
        return _WHEELS_RELEASE if self.is_unobtainable else self.locate().version

    def objection(self, version: Version) -> str | None:
        if self.chip and newest_ptx(version) < self.chip.oldest_ptx:
            return f"is too old for {self.chip.name}"
        # The user's own choice may be for another machine.
        if (driver := driver_version()) and version[0] > driver[0] and not self.requested():
            return f"makes binaries that the driver, which is for CUDA {dotted(driver)}, cannot load"
        return None


class Nvdisasm(_CUDATool):
    name = "nvdisasm"
    remedy = "install terrazzo-nvidia[sass], or set TERRAZZO_NVDISASM_PATH"


class Cuobjdump(_CUDATool):
    name = "cuobjdump"
    remedy = "it is needed only where there is no nvdisasm"


TOOLS = Ptxas(), Nvdisasm(), Cuobjdump()


def disassemble(cubin: bytes) -> str:
    files = {"kernel.cubin": cubin}
    if not Nvdisasm().search().found and Cuobjdump().search().found:
        return Cuobjdump().run(["--dump-sass", *files], files).stdout
    return Nvdisasm().run(["--print-code", *files], files).stdout


def libdevice() -> str | None:
    relative_path = "nvvm/libdevice/libdevice.10.bc"
    paths = (candidate.path for find in (_in_wheels, _in_toolkits) for candidate in find(relative_path))
    return knobs.nvidia.libdevice_path or next(filter(os.path.isfile, paths), None)
