"""What a chip has instructions for, the passes that use them, and the rules that reduce all else to them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from terrazzo.codegen.simt import Hardware
from terrazzo.codegen.simt.hardware import WarpRole
from terrazzo.codegen.simt.hooks import DotPlanner
from terrazzo.codegen.simt.native import gpu_rules
from terrazzo.codegen.simt.passes.longest_first import start_longest_first
from terrazzo.codegen.simt.passes.pipelining.chains import overlap_chains
from terrazzo.codegen.simt.pipeline import Pass, inserted
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Builder, Expr, Op, OpKind, Value, ops
from terrazzo.ir.types import bf16, f8e4nv, f8e5, f16, f32
from terrazzo.passes import DECOMPOSITIONS, Rule

from terrazzo_nvidia.chips import MAX_GRID, WARP_SIZE, Chip, most_registers
from terrazzo_nvidia.matrix import matrix_instructions, scaled_instructions
from terrazzo_nvidia.persistent.early_loads import start_loads_early
from terrazzo_nvidia.persistent.meetings import meet_on_overlap
from terrazzo_nvidia.persistent.store_waits import defer_store_waits
from terrazzo_nvidia.producer_releases import release_slots
from terrazzo_nvidia.producer_requests import ask_for_producers, split_tiles
from terrazzo_nvidia.proxy_fences import insert_proxy_fences
from terrazzo_nvidia.tcgen05 import waits as tcgen05_waits
from terrazzo_nvidia.tcgen05.allocation import allocate_columns
from terrazzo_nvidia.tcgen05.epilogues import slice_epilogues
from terrazzo_nvidia.tcgen05.layouts import TensorLayout
from terrazzo_nvidia.tcgen05.pairs import join_pairs
from terrazzo_nvidia.tcgen05.partial_loads import load_in_slices
from terrazzo_nvidia.tcgen05.plan import Tcgen05Planner
from terrazzo_nvidia.tcgen05.residency import use_tensor_memory
from terrazzo_nvidia.tma.host_maps import leave_to_host
from terrazzo_nvidia.tma.lowering import TMACopy, lower_copies
from terrazzo_nvidia.tma.pointer_walks import find_windows
from terrazzo_nvidia.tma.rolling import roll_starts
from terrazzo_nvidia.tma.selection import select_copies
from terrazzo_nvidia.tma.whole_tiles import split_loops
from terrazzo_nvidia.warp_specialization import specialize
from terrazzo_nvidia.wgmma.plan import WgmmaPlanner
from terrazzo_nvidia.wgmma.turns import take_turns
from terrazzo_nvidia.wgmma.waits import place_waits

#: By `num_warps`. From eight on, they need the registers that only a whole warpgroup can give up.
_PRODUCER_WARPS = {1: 1, 2: 1, 4: 1, 8: 4, 16: 4}
#: How much of an H100's 50 MiB of L2 cache the programs that run together may fill with what they share.
_CACHED_BYTES = 32 << 20
_TCGEN05 = (
    Pass("tensor_memory", use_tensor_memory),
    Pass("partial_loads", load_in_slices),
    Pass("tcgen05_waits", tcgen05_waits.place_waits),
    # A region is live until the wait for the last product that uses it.
    Pass("tensor_columns", allocate_columns),
    # After the waits, so that a meeting tells the other block of them.
    Pass("block_pairs", join_pairs),
)


def _planners(chip: Chip, is_cooperative: bool) -> tuple[DotPlanner, ...]:
    """The driver fits a cooperative grid with no thought of tensor memory, so blocks could wait for ever."""
    if chip.has_tensor_memory and not is_cooperative:
        return (Tcgen05Planner(has_integers=chip.capability == 100),)
    return (WgmmaPlanner(),) if chip.is_hopper else ()


def hardware(
    chip: Chip, num_warps: int, maxnreg: int | None, has_maps: bool, is_cooperative: bool = False
) -> Hardware:
    has_tma = chip.has_tma and has_maps
    producer_warps = _PRODUCER_WARPS.get(num_warps) if has_tma else None
    return Hardware(
        WARP_SIZE,
        num_warps,
        matrix_instructions(chip),
        loads_matrices=True,
        has_estimates=True,
        shifts_lanes=True,
        max_grid=MAX_GRID,
        atomic_bytes=16 if chip.capability >= 90 else 4,
        async_copy_bytes=(4, 8, 16),
        registers=min(most_registers(num_warps), maxnreg or 255),
        stores_matrices=chip.capability >= 90,
        dot_planners=_planners(chip, is_cooperative),
        scaled_instructions=scaled_instructions(chip),
        memory_spaces=(TensorLayout.space,) if chip.has_tensor_memory else (),
        bulk_copies=(TMACopy(),) if has_tma else (),
        roles=(WarpRole("producer", producer_warps),) if producer_warps else (),
    )


def with_asynchronous_passes(
    passes: list[Pass], chip: Chip, hardware: Hardware, schedule: Collection[str]
) -> list[Pass]:
    """Those for TMA, and for the products that run in the background."""
    if "longest_first" in schedule:
        passes = inserted(passes, "regularize", Pass("longest_first", _longest_first))
    if hardware.roles and "producer" in schedule:
        passes = inserted(passes, "regularize", Pass.rewriting("ask_for_producers", ask_for_producers))
    # These read the structure of accesses, which `regularize` expands into plain arithmetic.
    if hardware.bulk_copies and "tma" in schedule:
        passes = inserted(passes, "regularize", Pass("tma_whole_tiles", split_loops))
        passes = inserted(passes, "allocate", Pass("tma_host_maps", leave_to_host))
    if hardware.roles:
        passes = inserted(passes, "regularize", Pass.rewriting("tma_pointer_walks", find_windows))
    if hardware.bulk_copies:
        passes = inserted(
            passes, "regularize", Pass.rewriting("tma_select", functools.partial(select_copies, chip))
        )
    if chip.is_hopper:
        passes = inserted(passes, "layouts", Pass("split_tiles", split_tiles))
    if chip.has_tensor_memory:  # after `tma_select`, which would put waits between the slices of a store
        passes = inserted(passes, "layouts", Pass.rewriting("epilogues", slice_epilogues))
    # The producer has the first pick of the TMA loads, and the pipeliner takes what it leaves.
    passes = inserted(passes, "pipeline", Pass("warp_specialize", specialize))
    # After both, so that the trips that it peels off find their tiles in the same rings.
    if "overlap" in schedule:
        passes = inserted(passes, "allocate", Pass("overlap", _overlap))
    if "persistent" in schedule:
        # Before the producer is sliced out, since it must make the same tests.
        passes = inserted(passes, "warp_specialize", Pass("meet_on_overlap", meet_on_overlap))
        # After `overlap`, which looks for a loop's first copies right before it.
        passes = inserted(passes, "allocate", Pass("early_loads", start_loads_early))
        # Needs the offsets, which say when a buffer's memory is used again.
        passes = inserted(passes, "barriers", Pass("store_waits", defer_store_waits))
    passes = inserted(
        passes,
        "allocate",
        # The loads that neither took get buffers of their own.
        Pass("tma_lower", lower_copies),
        # After every buffer is made, since a product must end before its buffer is refilled.
        *(_TCGEN05 if chip.has_tensor_memory else [Pass("wgmma_waits", place_waits)]),
        # A slot's last reader ends at its wait.
        Pass("release_slots", release_slots),
    )
    # After `barriers`, since a loop that has one cannot take turns.
    if "pingpong" in schedule:
        passes = [*passes, Pass("pingpong", take_turns)]
    # Late, since a fence needs the buffers' offsets, and one serves all accesses between two barriers.
    return [*passes, Pass("proxy_fences", insert_proxy_fences)]


def with_last_passes(passes: list[Pass], hardware: Hardware) -> list[Pass]:
    """No other pass may take the loops that `tma_roll` makes for the kernel's."""
    return [*passes, Pass("tma_roll", roll_starts)] if hardware.bulk_copies else passes


def _longest_first(program: Program) -> None:
    if start_longest_first(program, _CACHED_BYTES):
        program.mark_applied("longest_first")


def _overlap(program: Program) -> None:
    if "no_overlap" not in program.function.attrs and overlap_chains(program):
        program.mark_applied("overlap")


@functools.cache
def rules(chip: Chip) -> dict[OpKind, Rule]:
    own: dict[OpKind, Rule] = {ops.atomic_rmw: functools.partial(_atomic, chip)}
    casts = {(f16, f32, "rtne")} | {(f32, half, mode) for half in (f16, bf16) for mode in ("rtne", "rtz")}
    if chip.has_fp8:
        own[ops.cast] = _widen_e4m3
        casts |= {(f32, f8e5, "rtne"), (f32, f8e4nv, "rtne"), (f8e4nv, f16, "rtne")}
    return gpu_rules(own, (f16, bf16) if chip.capability >= 90 else (f16,), casts, has_exp=True)


def _widen_e4m3(b: Builder, op: Op) -> Value | None:
    """The instruction makes f16, which holds every value."""
    value = Expr(b, op.operands[0])
    if value.dtype is not f8e4nv or op.result.dtype is f16:
        return None
    return value.cast(f16).apply(ops.cast, **op.attrs).value


def _atomic(chip: Chip, b: Builder, op: Op) -> Value | Sequence[Value] | None:
    dtype, update = op.result.dtype, op.attrs["update"]
    if not dtype.is_float or update == "xchg":
        return None
    is_missing = dtype is bf16 and chip.capability < 90 if update == "add" else dtype.bits < 32
    return DECOMPOSITIONS[ops.atomic_rmw](b, op) if is_missing else None
