"""What is settled about a producer warp before tiles have layouts: which loops get one, and who consumes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Function, Op, Value, ops
from terrazzo.passes import Copier, copy_function

from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.pointer_walks import asks_for_producer
from terrazzo_nvidia.wgmma.plan import WARPGROUP_ROWS, WARPGROUP_WARPS, choose_mma


def is_innermost(region: Block) -> bool:
    return not any(op.kind in ops.LOOPS for op in region.walk())


def ask_for_producers(function: Function, _: Hardware) -> Function:
    """The schedule `producer`: give each innermost `for` that has a dot the hint `warp_specialize`."""
    return copy_function(function, _Hinter)


class _Hinter(Copier):
    def copy_op(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.for_ and is_innermost(body := op.regions[0]) and any(_dots(body)):
            hints = dict(op.attrs["hints"]) | {"warp_specialize": 1}
            return self.b.create(
                ops.for_, self.lookup(op.operands), [self.copy_region(body)], hints=tuple(hints.items())
            )
        return super().copy_op(op)


def _dots(block: Block) -> Iterator[Op]:
    return (op for op in block.walk() if op.kind in simt.PRODUCTS)


def split_tiles(program: Program) -> None:
    """Have two warpgroups consume in place of one, if half of each dot's rows still fill a `wgmma`."""
    hardware = program.hardware
    if hardware.num_warps != WARPGROUP_WARPS or not hardware.roles:
        return
    loops = [op.regions[0] for op in program.function.body.walk() if asks_for_producer(op)]
    dots = [dot for loop in loops if any(op.kind is tma.load for op in loop.walk()) for dot in _dots(loop)]
    if dots and all(choose_mma(x, hardware) and x.result.shape[-2] >= 2 * WARPGROUP_ROWS for x in dots):
        program.set_attrs(num_warps=2 * WARPGROUP_WARPS)
