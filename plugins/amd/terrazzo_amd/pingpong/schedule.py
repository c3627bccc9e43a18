"""The pass. It runs once the barriers are placed."""

from __future__ import annotations

import itertools

from terrazzo.codegen.simt import Program
from terrazzo.ir import Op, ops
from terrazzo.ir.nodes import all_blocks

from terrazzo_amd.pingpong.halves import with_two_turns
from terrazzo_amd.pingpong.rings import with_one_turn
from terrazzo_amd.pingpong.turns import is_matrix_product, with_priority

#: A compute unit has so many SIMDs, and deals a program's waves to them in turn.
_SIMDS = 4


def take_turns(program: Program) -> None:
    for block in all_blocks(program.function.body):
        block.ops = [new for op in block.ops for new in _scheduled(program, op)]


def _scheduled(program: Program, loop: Op) -> list[Op]:
    if loop.kind is not ops.for_ or not any(map(is_matrix_product, loop.regions[0].ops)):
        return [loop]
    program.mark_applied("pingpong")
    is_paired = program.hardware.num_warps == 2 * _SIMDS
    if is_paired and (replacement := with_one_turn(loop) or with_two_turns(program, loop)):
        return replacement
    runs = itertools.groupby(loop.regions[0].ops, is_matrix_product)
    loop.regions[0].ops = [op for is_run, run in runs for op in (with_priority([*run]) if is_run else run)]
    return [loop]
