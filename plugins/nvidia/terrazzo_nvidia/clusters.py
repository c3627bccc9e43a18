"""Thread block clusters: the passes that make one of a program, and the PTX for `PTXWriter`'s methods."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING

from terrazzo.codegen.llvm import Reg
from terrazzo.codegen.simt.clusters.division import divide
from terrazzo.codegen.simt.clusters.exchanges import keeps_step, lower_exchanges
from terrazzo.codegen.simt.clusters.rows import sizes_for_rows
from terrazzo.codegen.simt.pipeline import Pass, inserted
from terrazzo.codegen.simt.program import Program
from terrazzo.errors import OutOfResources
from terrazzo.ir.types import i32
from terrazzo.passes import decompose_optional_ops, fuse_dot_sums, remove_dead_code
from terrazzo.plugin import Retry

from terrazzo_nvidia.assembly import AssemblyWriter
from terrazzo_nvidia.chips import PORTABLE_CLUSTER_SIZE, Chip
from terrazzo_nvidia.multicast import multicast_loads
from terrazzo_nvidia.tcgen05 import pairs

if TYPE_CHECKING:
    from terrazzo_nvidia.backend import CUDAOptions

_MAPA, _REMOTE = "llvm.nvvm.mapa.shared.cluster", "ptr addrspace(7)"


def with_cluster_passes(
    passes: list[Pass], chip: Chip, options: CUDAOptions, schedule: Collection[str]
) -> list[Pass]:
    """A cooperative grid is made to fit the device, and would not with more blocks."""
    is_asked = options.num_ctas > 1 or "cluster" in schedule
    if not is_asked or chip.max_cluster_size == 1 or options.launch_cooperative_grid:
        return passes
    # First, so that every other pass sees the tiles of one block.
    passes = [Pass("cluster", functools.partial(_divide, chip, options.num_ctas)), *passes]
    # Before any pass adds a barrier that is for one block alone.
    following = passes[[each.name for each in passes].index("layouts") + 1]
    passes = inserted(passes, following.name, Pass("cluster_exchanges", lower_exchanges))
    if "multicast" in schedule:  # after the barriers within a block, which tell when it is done with a slot
        passes = [*passes, Pass("multicast", multicast_loads)]
    return [*passes, Pass("cluster_check", _check)]


def _divide(chip: Chip, num_ctas: int, program: Program) -> None:
    if num_ctas > 1:  # only a plain dot is divided among blocks
        program.function = decompose_optional_ops(program.function)
    if num_ctas > chip.max_cluster_size:
        raise OutOfResources(
            num_ctas, chip.max_cluster_size, "blocks in a cluster", "Use a smaller num_ctas."
        )
    sizes = [num_ctas] if num_ctas > 1 else sizes_for_rows(program, PORTABLE_CLUSTER_SIZE)
    blocks, *larger = (size for size in sizes if size > program.function.attrs.get("spills_on", 0))
    if may_pair := blocks == 2 and pairs.can_pair(program.function, program.hardware):
        program.function = remove_dead_code(fuse_dot_sums(program.function))  # while they are plain dots
    if blocks > 1:
        divide(program, blocks, may_pair)
    if larger and program.cluster_size == blocks:
        program.set_attrs(may_grow=True)
    if program.cluster_size > num_ctas:
        program.mark_applied("cluster")


def _check(program: Program) -> None:
    if program.cluster_size > 1 and not keeps_step(program):
        remedy = pairs.UNPAIRED if pairs.PAIRED in program.function.attrs else "one_block"
        raise Retry(program.cluster_size, 1, "blocks in a cluster", "cluster", {remedy: True})


def block_rank(w: AssemblyWriter) -> Reg:
    return w.call("llvm.nvvm.read.ptx.sreg.cluster.ctarank", i32, 1)


def cluster_barrier(w: AssemblyWriter, orders: str) -> None:
    """An arrival that releases waits for a `MEMBAR` of the whole GPU, and this fence for one of the block."""
    is_relaxed = orders == "shared" and (w.options.ptx_version or 0) >= 86
    if is_relaxed:
        w.barrier()
        w.perform("fence.release.sync_restrict::shared::cta.cluster;")
    meet_cluster(w, is_relaxed)


def meet_cluster(w: AssemblyWriter, is_relaxed: bool) -> None:
    w.call_void(f"llvm.nvvm.barrier.cluster.arrive{'.relaxed' * is_relaxed}.aligned")
    w.call_void("llvm.nvvm.barrier.cluster.wait.aligned")


def load_from_block(w: AssemblyWriter, rank: Reg, address: str, size: int) -> list[Reg]:
    there = w.raw(
        f"call {_REMOTE} {w.declare(_MAPA, _REMOTE, ['ptr addrspace(3)', 'i32'])}({address}, {rank})"
    )
    return w.load_words(f"{_REMOTE} {there}", size)
