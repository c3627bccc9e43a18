"""What a chip has instructions for, and the rules that reduce everything else to those."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from terrazzo.codegen.simt import Hardware
from terrazzo.codegen.simt.native import gpu_rules
from terrazzo.ir import Builder, Expr, Op, OpKind, Value, ops
from terrazzo.ir.types import bf16, f8e4nv, f8e5, f16, f32
from terrazzo.passes import DECOMPOSITIONS, Rule

from terrazzo_nvidia.chips import BLOCK_REGISTERS, WARP_SIZE, Chip
from terrazzo_nvidia.matrix import group_instructions, matrix_instructions

#: By `num_warps`. From eight on, they need the registers that only a whole group of four can give up.
_PRODUCER_WARPS = {1: 1, 2: 1, 4: 1, 8: 4, 16: 4}


def hardware(chip: Chip, num_warps: int, maxnreg: int | None, has_maps: bool) -> Hardware:
    atomic_bytes = 16 if chip.capability >= 90 else 4
    instructions, copies_boxes = matrix_instructions(chip), chip.is_hopper and has_maps
    return Hardware(
        WARP_SIZE,
        num_warps,
        instructions,
        loads_matrices=True,
        atomic_bytes=atomic_bytes,
        async_copy_bytes=(4, 8, 16),
        registers=min(BLOCK_REGISTERS // (num_warps * WARP_SIZE), maxnreg or 255, 255),
        stores_matrices=chip.capability >= 90,
        group_instructions=group_instructions(chip),
        copies_boxes=copies_boxes,
        producer_warps=_PRODUCER_WARPS.get(num_warps, 0) if copies_boxes else 0,
    )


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
