"""Products that groups of warps run in the background."""

from __future__ import annotations

import typing
from collections.abc import Callable, Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import fences, gf2, overlap
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.emitter.products import steps
from terrazzo.codegen.simt.engines import EngineWriter, SharedMatrix
from terrazzo.codegen.simt.groups import Factor, GroupPlan
from terrazzo.ir import DType, Op, OpKind, ops
from terrazzo.ir.types import i32


def engines(context: Context) -> EngineWriter:
    return typing.cast(EngineWriter, context.w)


def warp_number(context: Context) -> Reg:
    """Through a shuffle, after which the assembler knows that all lanes have the same."""
    w, shift = context.w, constant(context.hardware.lane_bits, i32)
    return w.remember("warp", lambda: w.read_lane(w.instruction("lshr", context.thread, shift), w.zero()))


def _packed(context: Context, elements: Sequence[Reg]) -> list[Reg]:
    return context.w.pack(elements) if elements[0].dtype.bytes < 4 else list(elements)


def _unpacked(context: Context, regs: Sequence[Reg], dtype: DType) -> list[Reg]:
    return context.w.unpack(regs, dtype) if dtype.bytes < 4 else list(regs)


def _shared_factor(context: Context, op: Op, plan: GroupPlan, which: int) -> Callable[[int], SharedMatrix]:
    """The part that starts at each offset."""
    w, instruction, factor = context.w, plan.instruction, Factor.of(op, which)
    buffer = Buffer.of(context, op.operands[which])
    panels = factor.panels_in(buffer.shared, instruction)
    assert panels is not None
    offset = buffer.moved or w.zero()
    if any(by_group := [panels.offset(bit[which]) for bit in plan.groups]):
        matrix = [0] * gf2.log2(instruction.warps) + by_group
        offset = w.op(ops.add, offset, context.linear(matrix, warp_number(context)))
    transposed = panels.row[0] in factor.breadth
    covered = factor.breadth[: gf2.log2(plan.n if which else instruction.part.m * instruction.warps)]
    panel = panels.offset(covered[len(panels.row)]) if transposed and len(covered) > len(panels.row) else 0
    return lambda k: SharedMatrix(
        offset, buffer.start + panels.offset(k), panels.row_bytes, panel, transposed
    )


def _through(step: Callable[[list[Reg]], list[Reg]], parts: Sequence[list[Reg]]) -> None:
    """Pass the registers of all the parts through one instruction, in place."""
    passed = iter(step([reg for part in parts for reg in part]))
    for part in parts:
        part[:] = [next(passed) for _ in part]


def _begin(w: EngineWriter, fragments: Sequence[list[Reg]], sums: Sequence[list[Reg]]) -> None:
    count = sum(map(len, fragments))
    _through(lambda regs: w.begin_products(regs[:count], regs[count:]), [*fragments, *sums])


def _product(context: Context, op: Op) -> Sequence[Tile]:
    w, plan, dtype = engines(context), context.program.plans[op], op.result.dtype
    assert isinstance(plan, GroupPlan)
    (held, _, acc), depths, in_c = context.operands(op), list(steps(plan.steps)), gf2.span(plan.c.elements)
    fragments: dict[int, list[Reg]] = {}
    if plan.a is not None:
        firsts = dict.fromkeys(i for i, _, _ in steps((*plan.repeats, *plan.steps)))
        fragments = {i: w.pack([held[i | x] for x in gf2.span(plan.a.elements)]) for i in firsts}
    a = fragments.__getitem__ if fragments else _shared_factor(context, op, plan, 0)
    b = _shared_factor(context, op, plan, 1)

    def chain(i: int, j: int, depths: Sequence[Sequence[int]], sums: list[Reg]) -> list[Reg]:
        for down_a, down_b, _ in depths:
            sums = w.start_product(plan.instruction, plan.n, a(i | down_a), b(j | down_b), sums)
        return sums

    blocks = {first: [acc[first[2] | x] for x in in_c] for first in steps(plan.repeats)}
    if plan.exact_every is None:
        initial = [[] if all(x.known == 0 for x in old) else _packed(context, old) for old in blocks.values()]
        source = op.operands[2].op
        may_be_running = op.attrs["in_place"] and (source is None or source.kind is overlap.product)
        _begin(w, list(fragments.values()), [] if may_be_running else initial)
        for (i, j, k), sums in zip(blocks, initial, strict=True):
            blocks[i, j, k] = _unpacked(context, chain(i, j, depths, sums), dtype)
        w.commit_products()
    else:
        for (i, j, _), totals in blocks.items():
            for first in range(0, len(depths), plan.exact_every):
                _begin(w, list(fragments.values()), [])
                partial = chain(i, j, depths[first : first + plan.exact_every], [])
                w.commit_products()
                pairs = zip(totals, w.await_products(partial, 0), strict=True)
                totals[:] = [w.op(ops.add, x, y) for x, y in pairs]
    return [{k | x: reg for (_, _, k), sums in blocks.items() for x, reg in zip(in_c, sums, strict=True)}]


def _finish(context: Context, op: Op) -> Sequence[Tile]:
    """From here on, the sums have the registers that the wait gives."""
    sums = [(x, context.layout(x).offsets) for x in op.operands if x not in context.program.buffers]
    regs = [_packed(context, [context.tiles[x][k] for k in offsets]) for x, offsets in sums]
    _through(lambda running: engines(context).await_products(running, op.attrs["pending"]), regs)
    for (value, offsets), ready in zip(sums, regs, strict=True):
        context.tiles[value] = dict(zip(offsets, _unpacked(context, ready, value.dtype), strict=True))
    return ()


def _fence(context: Context, op: Op) -> Sequence[Tile]:
    engines(context).fence()
    return ()


EMITTERS: dict[OpKind, Emitter] = {overlap.product: _product, overlap.finish: _finish, fences.fence: _fence}
