"""The chips that kernels can be compiled for."""

from __future__ import annotations

import re
from typing import NamedTuple

from terrazzo.errors import TargetError
from terrazzo.plugin import Grid, Target

_SIMDS = 4


class Processor(NamedTuple):
    """Four SIMDs and their LDS: a compute unit on CDNA, and a pair of them on RDNA."""

    #: What each SIMD has: room for waves, and vector registers for each lane.
    simd_waves: int
    registers: int
    #: The units in which a wave is given registers, and a workgroup LDS.
    register_unit: int
    shared_unit: int
    shared_bytes: int

    @property
    def waves(self) -> int:
        return _SIMDS * self.simd_waves

    def workgroups(self, waves: int, shared_bytes: int, registers: int = 0) -> int:
        """How many with these needs it holds."""
        by_registers = self.registers // _rounded_up(registers, self.register_unit)
        by_shared = self.shared_bytes // _rounded_up(shared_bytes, self.shared_unit)
        return min(_SIMDS * min(self.simd_waves, by_registers) // waves, by_shared)


def _rounded_up(count: int, unit: int) -> int:
    return max(-(-count // unit), 1) * unit


class Chip(NamedTuple):
    #: As LLVM and HIP name it.
    name: str
    #: The chip of `CHIPS` whose instructions it has.
    isa: str
    warp_size: int
    #: The most LDS that one workgroup can have, and the banks that it is in.
    shared_bytes: int
    shared_banks: int
    #: The IR's names for what its instructions call `fp8` and `bf8`, if it has any.
    float8: tuple[str, ...] = ()
    #: The compute units of the whole die, which no device exceeds, if they are known.
    compute_units: int | None = None

    @property
    def is_cdna(self) -> bool:
        return self.warp_size == 64

    @property
    def packs_program_ids(self) -> bool:
        """Whether one register has a workgroup's Y id in its low half, and its Z id in its high half."""
        return self.isa.startswith("gfx12")

    @property
    def processor(self) -> Processor:
        if self.is_cdna:
            return Processor(8, 512, 8, 1280 if self.isa == "gfx950" else 512, self.shared_bytes)
        registers = (1024, 16) if self.name in _FEWER_REGISTERS else (1536, 24)
        return Processor(16, *registers, 512, max(self.shared_bytes, 128 * 1024))

    def resident_programs(self, waves: int, shared_bytes: int) -> int | None:
        """How many workgroups the whole die has waves and LDS for."""
        if self.compute_units is None:
            return None
        processors = self.compute_units // (1 if self.is_cdna else 2)
        return processors * self.processor.workgroups(waves, shared_bytes)


def grid_limits(threads: int, reported: Grid = (2**31 - 1, 2**16, 2**16)) -> Grid:
    """`reported` is HIP's `maxGridSize`. A dispatch also counts the threads along an axis in 32 bits."""
    x, y, z = reported
    return min(x, (2**32 - 1) // threads), y, z


_FNUZ, _OCP = ("f8e4b8", "f8e5b16"), ("f8e4nv", "f8e5")

CHIPS = {
    name: Chip(name, name, warp_size, kibibytes * 1024, banks, float8, units)
    for name, warp_size, kibibytes, banks, float8, units in (
        ("gfx90a", 64, 64, 32, (), 112),
        ("gfx942", 64, 64, 32, _FNUZ, 320),
        ("gfx950", 64, 160, 64, _OCP, 288),
        ("gfx1100", 32, 64, 32, (), 96),
        ("gfx1201", 32, 64, 32, _OCP, 64),
        ("gfx1250", 32, 320, 64, _OCP, None),
    )
}
#: Chips that differ from one of `CHIPS` only in ways that LLVM takes care of.
RELATIVES = dict.fromkeys(["gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"], "gfx1100") | {
    "gfx1200": "gfx1201"
}
_FEWER_REGISTERS = ("gfx1102", "gfx1103", "gfx1150", "gfx1250")


def _find(arch: int | str) -> Chip | None:
    """Features, as in `gfx942:sramecc+:xnack-`, are dropped: code that names none runs under any setting."""
    match = re.fullmatch(r"(gfx[0-9a-f]+)(?::(?:sramecc|xnack)[+-])*", str(arch))
    chip = CHIPS.get(RELATIVES.get(match[1], match[1])) if match else None
    return chip._replace(name=match[1]) if match and chip else None


def parse_architecture(name: str) -> Target | None:
    return Target("hip", chip.name, chip.warp_size) if (chip := _find(name)) else None


def chip_for(arch: int | str) -> Chip:
    if chip := _find(arch):
        return chip
    known = ", ".join([*CHIPS, *RELATIVES])
    raise TargetError(f"cannot compile for the AMD architecture {arch!r}: it must be one of {known}")
