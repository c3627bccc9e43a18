"""What the core's passes are told of a chip, and the passes that the plugin adds to them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from terrazzo.codegen.simt import Hardware, Pass
from terrazzo.codegen.simt.hardware import TransposingRead
from terrazzo.codegen.simt.pipeline import inserted

from terrazzo_amd.chips import Chip
from terrazzo_amd.lds.copies import DirectCopy, count_copies
from terrazzo_amd.lds.swizzles import swizzle_rings
from terrazzo_amd.matrix import matrix_instructions, scaled_instructions
from terrazzo_amd.pingpong.schedule import take_turns
from terrazzo_amd.windows import find_windows

if TYPE_CHECKING:
    from terrazzo_amd.backend import HIPOptions

#: ds_read_b64_tr_b16 and ds_read_b64_tr_b8.
_TRANSPOSING_READS = TransposingRead(2, lanes=16, size=8), TransposingRead(1, lanes=16, size=8)


def hardware(chip: Chip, options: HIPOptions) -> Hardware:
    is_cdna4 = chip.isa == "gfx950"
    return Hardware(
        chip.warp_size,
        options.num_warps,
        matrix_instructions(chip, options.matrix_instr_nonkdim),
        shared_banks=chip.shared_banks,
        # A program's waves share four SIMDs, and on CDNA a SIMD has 512 registers for each lane.
        registers=min(2048 // options.num_warps, 256) if chip.is_cdna else 256,
        has_estimates=True,
        rematerializes=False,
        async_copy_bytes=(4, 16) if is_cdna4 else (),
        scaled_instructions=scaled_instructions(options.matrix_instr_nonkdim) if is_cdna4 else (),
        thread_copy=DirectCopy(),
        transposing_reads=_TRANSPOSING_READS if is_cdna4 else (),
    )


def with_own_passes(passes: list[Pass], chip: Chip, options: HIPOptions) -> list[Pass]:
    if not chip.is_cdna:
        return passes
    if chip.isa == "gfx950":
        copies = Pass("swizzle_rings", swizzle_rings), Pass("count_copies", count_copies)
        passes = inserted(passes, "allocate", *copies)
    passes = inserted(passes, "allocate", Pass("windows", find_windows))
    return [*passes, Pass("pingpong", take_turns)] if "pingpong" in options.schedule.split("+") else passes
