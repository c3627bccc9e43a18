"""Gluon's layouts. Modules build them as they are imported, so each is a record of its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from terrazzo.compat._gluon import GLUON
from terrazzo.language.values import unwrap

Sizes = Sequence[int]
Bases = Sequence[Sequence[int]]


class _Layout:
    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__hash__ = _Layout.__hash__  # type: ignore[method-assign]
            dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        vars(self).update({name: unwrap(value) for name, value in vars(self).items()})

    def __hash__(self) -> int:
        return hash(repr(self))  # the fields may be lists


class DistributedLayout(_Layout):
    pass


class AutoLayout(DistributedLayout):
    pass


class CoalescedLayout(DistributedLayout):
    pass


class BlockedLayout(DistributedLayout):
    size_per_thread: Sizes
    threads_per_warp: Sizes
    warps_per_cta: Sizes
    order: Sizes
    cga_layout: Bases = ()


class SliceLayout(DistributedLayout):
    dim: int
    parent: DistributedLayout


class DistributedLinearLayout(DistributedLayout):
    reg_bases: Bases
    lane_bases: Bases
    warp_bases: Bases
    block_bases: Bases
    shape: Sizes


class DotOperandLayout(DistributedLayout):
    operand_index: int
    parent: DistributedLayout
    k_width: int


class NVMMADistributedLayout(DistributedLayout):
    version: Sizes
    warps_per_cta: Sizes
    instr_shape: Sizes
    cga_layout: Bases = ()


class AMDMFMALayout(DistributedLayout):
    version: int
    instr_shape: Sizes
    transposed: bool
    warps_per_cta: Sizes
    element_bitwidth: int | None = None
    tiles_per_warp: Sizes | None = None
    cga_layout: Bases = ()


class AMDWMMALayout(DistributedLayout):
    version: int
    transposed: bool
    warp_bases: Bases
    reg_bases: Bases | None = None
    instr_shape: Sizes | None = None
    cga_layout: Bases = ()
    rank: int | None = None


class SharedLayout(_Layout):
    pass


class NVMMASharedLayout(SharedLayout):
    swizzle_byte_width: int
    element_bitwidth: int
    rank: int = 2
    transposed: bool = False
    fp4_padded: bool = False
    cga_layout: Bases = ()

    get_default_for = GLUON.fetch("gluon.language", "NVMMASharedLayout.get_default_for")


class SwizzledSharedLayout(SharedLayout):
    vec: int
    per_phase: int
    max_phase: int
    order: Sizes
    cga_layout: Bases = ()


class MBarrierLayout(SharedLayout):
    cga_layout: Bases | None = None


class PaddedSharedLayout(SharedLayout):
    interval_padding_pairs: Bases
    offset_bases: Bases
    cga_layout: Bases
    shape: Sizes

    with_identity_for = GLUON.fetch("gluon.language", "PaddedSharedLayout.with_identity_for")


class SharedLinearLayout(SharedLayout):
    offset_bases: Bases
    block_bases: Bases = ()
    alignment: int = 16


class PartitionedSharedLayout(SharedLayout):
    num_partitions: int
    num_groups: int
    partition_dim: int
    partition_layout: Any


class TensorMemoryLayout(_Layout):
    block: Sizes
    col_stride: int
    cga_layout: Bases = ()
    two_ctas: bool = False
    fp4_padded: bool = False


class TensorMemoryScalesLayout(_Layout):
    cga_layout: Bases = ()
    block_rep_order: str = "mnThenK"
