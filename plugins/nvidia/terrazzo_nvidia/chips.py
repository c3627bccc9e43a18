"""The chips that kernels can be compiled for."""

from __future__ import annotations

import re
from typing import NamedTuple

from terrazzo.errors import TargetError
from terrazzo.plugin import Target

WARP_SIZE = 32
#: A multiprocessor has 65,536 registers: 512 for each of the 32 lanes of each of its four quarters.
BLOCK_REGISTERS, _LANE_REGISTERS = 1 << 16, 512
#: The shared memory that the driver adds to each block's.
_RESERVED_BYTES = 1024
MAX_THREADS, MAX_GRID = 1024, (2**31 - 1, 65535, 65535)
#: The size of a multiprocessor's tensor memory. Each column of a lane has 32 bits.
TENSOR_LANES, TENSOR_COLUMNS = 128, 512
#: A kernel has to ask for clusters of more blocks than this.
PORTABLE_CLUSTER_SIZE = 8


class Chip(NamedTuple):
    #: The compute capability, as ten times its major version plus its minor.
    capability: int
    #: As ptxas and LLVM name it. The suffix `a` allows the instructions that later chips may lack.
    name: str
    #: The oldest version of PTX that has the chip and all that is emitted for it, as 78 for 7.8.
    oldest_ptx: int
    #: The most shared memory that one block can have.
    shared_bytes: int
    #: The multiprocessors of the whole die, which no device exceeds, and the warps and blocks that one holds.
    multiprocessors: int
    resident_warps: int
    resident_blocks: int

    @property
    def has_fp8(self) -> bool:
        """Whether it converts and multiplies e4m3 and e5m2 in hardware."""
        return self.capability >= 89

    @property
    def is_hopper(self) -> bool:
        """Whether it has `wgmma`."""
        return self.capability == 90

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def has_tensor_memory(self) -> bool:
        """Whether it has `tcgen05`, as Blackwell's chips for data centres do."""
        return self.capability // 10 == 10

    @property
    def gathers_rows(self) -> bool:
        return self.capability >= 100

    @property
    def scatters_rows(self) -> bool:
        return self.has_tensor_memory

    @property
    def scales_blocks(self) -> bool:
        return self.capability >= 100

    @property
    def max_cluster_size(self) -> int:
        """Only the chips for data centres go beyond the size that is portable."""
        return 1 if self.capability < 90 else 16 if self.capability < 120 else PORTABLE_CLUSTER_SIZE

    def limit_for_another_block(
        self, registers: int, warps: int, shared_bytes: int, ratio: float = 1.1
    ) -> int | None:
        """A limit with which a multiprocessor holds a second or third block, if it is within that `ratio`.

        ptxas takes registers freely: with 4 warps and 176 registers two blocks fit, and with 168 three do.
        """
        per_quarter = -(-warps // 4)
        blocks = _warps_in_a_quarter(registers) // per_quarter + 1
        limit = _LANE_REGISTERS // (blocks * per_quarter) // 8 * 8
        has_room = blocks <= self._blocks_sharing(shared_bytes)
        has_room &= blocks * warps <= self.resident_warps
        return limit if blocks <= 3 and has_room and registers <= ratio * limit else None

    def _blocks_sharing(self, shared_bytes: int) -> int:
        return (self.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)

    def resident_programs(self, registers: int, warps: int, shared_bytes: int) -> int:
        """How many blocks with these needs the whole die runs at once."""
        return self.multiprocessors * self.blocks_on_multiprocessor(registers, warps, shared_bytes)

    def blocks_on_multiprocessor(self, registers: int, warps: int, shared_bytes: int) -> int:
        by_warps = min(self.resident_warps, 4 * _warps_in_a_quarter(registers)) // warps
        return min(by_warps, self._blocks_sharing(shared_bytes), self.resident_blocks)

    def runs_on(self, capability: int) -> bool:
        """Whether a device loads this chip's cubins. Tegra's, such as sm_87, load no other chip's."""
        if self.name.endswith("a") or capability not in CHIPS:
            return capability == self.capability
        return capability // 10 == self.capability // 10 and capability >= self.capability


def most_registers(warps: int) -> int:
    """For each thread of a block of so many warps."""
    return min(_LANE_REGISTERS // -(-warps // 4) // 8 * 8, 255)


def _warps_in_a_quarter(registers: int) -> int:
    """A thread is given its registers in eights."""
    return _LANE_REGISTERS // (-(-registers // 8) * 8)


def largest_grid(cluster_size: int) -> tuple[int, int, int]:
    """In programs. The blocks of a cluster lie along the first axis."""
    return MAX_GRID[0] // cluster_size, *MAX_GRID[1:]


def most_threads(registers: int) -> int:
    """The largest block whose threads each have this many registers."""
    return min(4 * _warps_in_a_quarter(registers) * WARP_SIZE, MAX_THREADS)


CHIPS = {
    chip.capability: chip
    for chip in (
        Chip(80, "sm_80", 78, 163 * 1024, 128, 64, 32),
        Chip(86, "sm_86", 78, 99 * 1024, 84, 48, 16),
        Chip(89, "sm_89", 84, 99 * 1024, 144, 48, 24),
        Chip(90, "sm_90a", 84, 227 * 1024, 144, 64, 32),
        Chip(100, "sm_100a", 86, 227 * 1024, 160, 64, 32),
        Chip(103, "sm_103a", 88, 227 * 1024, 160, 64, 32),
        Chip(120, "sm_120a", 87, 99 * 1024, 192, 48, 32),
        Chip(121, "sm_121a", 88, 99 * 1024, 48, 48, 32),
    )
}


def _capability(name: object) -> int:
    match = re.fullmatch(r"(?:sm_?)?([0-9]{2,3})a?", str(name))
    return int(match[1]) if match else 0


def parse_architecture(name: str) -> Target | None:
    return Target("cuda", capability, WARP_SIZE) if (capability := _capability(name)) in CHIPS else None


def chip_for(arch: int | str) -> Chip:
    """The chip of that name or capability. A device that is not listed gets the newest one before it."""
    older = [capability for capability in CHIPS if capability <= _capability(arch)]
    if not older:
        known = ", ".join(f"sm{capability}" for capability in CHIPS)
        raise TargetError(f"cannot compile for the NVIDIA architecture {arch!r}: it must be {known} or newer")
    return CHIPS[max(older)]
