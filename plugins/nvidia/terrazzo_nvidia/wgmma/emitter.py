"""The PTX of `wgmma`: its fence, the products, their matrix descriptors, and the waits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from terrazzo.codegen.llvm import Reg
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.emitter.control import emit_for
from terrazzo.codegen.simt.emitter.products import steps
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.ir import DType, Op, OpKind, Value, ops
from terrazzo.ir.types import f16

from terrazzo_nvidia.assembly import constraint, operand_list, writer_of
from terrazzo_nvidia.factors import SharedMatrix
from terrazzo_nvidia.matrix import wgmma_name
from terrazzo_nvidia.wgmma.plan import WARPGROUP_WARPS, WgmmaPlan, can_transpose
from terrazzo_nvidia.wgmma.waits import mma_async, wait_group

if TYPE_CHECKING:
    from terrazzo_nvidia.writer import PTXWriter


def _packed(context: Context, elements: Sequence[Reg]) -> list[Reg]:
    return context.w.pack(elements) if elements[0].dtype.bytes < 4 else list(elements)


def _unpacked(context: Context, regs: Sequence[Reg], dtype: DType) -> list[Reg]:
    return context.w.unpack(regs, dtype) if dtype.bytes < 4 else list(regs)


def _shared_factor(context: Context, op: Op, plan: WgmmaPlan, which: int) -> Callable[[int], SharedMatrix]:
    """For each index into a factor, the part of it that starts there."""
    w, factor, buffer = writer_of(context), plan.factor(op, which), Buffer.of(context, op.operands[which])
    panels = factor.panels_in(buffer.shared)
    assert panels is not None
    if any(by_group := [panels.offset(bit[which]) for bit in plan.warpgroups]):
        own = context.linear([0] * gf2.log2(WARPGROUP_WARPS) + by_group, w.warp_number())
        buffer = buffer._replace(moved=w.op(ops.add, buffer.moved or w.zero(), own))
    return factor.parts(buffer, plan.n if which else plan.mma.m * WARPGROUP_WARPS)


def _through(step: Callable[[list[Reg]], list[Reg]], parts: Sequence[list[Reg]]) -> None:
    """Pass the registers of all the parts through one instruction, in place."""
    passed = iter(step([reg for part in parts for reg in part]))
    for part in parts:
        part[:] = [next(passed) for _ in part]


def _begin(w: PTXWriter, fragments: Sequence[list[Reg]], sums: Sequence[list[Reg]]) -> None:
    count = sum(map(len, fragments))
    _through(lambda regs: _fence(w, regs[:count], regs[count:]), [*fragments, *sums])


def _product(context: Context, op: Op) -> Sequence[Tile]:
    w, plan, dtype = writer_of(context), op.notes["plan"], op.result.dtype
    (held, _, acc), depths, in_c = context.operands(op), list(steps(plan.steps)), gf2.span(plan.c.elements)
    fragments: dict[int, list[Reg]] = {}
    if plan.a is not None:
        firsts = dict.fromkeys(i for i, _, _ in steps((*plan.repeats, *plan.steps)))
        fragments = {i: w.pack([held[i | x] for x in gf2.span(plan.a.elements)]) for i in firsts}
    a = fragments.__getitem__ if fragments else _shared_factor(context, op, plan, 0)
    b = _shared_factor(context, op, plan, 1)

    def chain(i: int, j: int, depths: Sequence[Sequence[int]], sums: list[Reg]) -> list[Reg]:
        for down_a, down_b, _ in depths:
            sums = _multiply(w, plan, a(i | down_a), b(j | down_b), sums)
        return sums

    blocks = {first: [acc[first[2] | x] for x in in_c] for first in steps(plan.repeats)}
    if plan.exact_every is None:
        initial = [[] if all(x.known == 0 for x in old) else _packed(context, old) for old in blocks.values()]
        source = op.operands[2].op
        may_be_running = op.attrs["in_place"] and (source is None or source.kind is mma_async)
        _begin(w, list(fragments.values()), [] if may_be_running else initial)
        for (i, j, k), sums in zip(blocks, initial, strict=True):
            blocks[i, j, k] = _unpacked(context, chain(i, j, depths, sums), dtype)
        w.perform("wgmma.commit_group.sync.aligned;")
    else:
        for (i, j, _), totals in blocks.items():
            for first in range(0, len(depths), plan.exact_every):
                _begin(w, list(fragments.values()), [])
                partial = chain(i, j, depths[first : first + plan.exact_every], [])
                w.perform("wgmma.commit_group.sync.aligned;")
                pairs = zip(totals, _wait(w, partial, 0), strict=True)
                totals[:] = [y if x.known == 0 else w.op(ops.add, x, y) for x, y in pairs]
    return [{k | x: reg for (_, _, k), sums in blocks.items() for x, reg in zip(in_c, sums, strict=True)}]


def _wait_for_sums(context: Context, values: Sequence[Value], pending: int) -> None:
    """From here on, the sums among `values` have the registers that the wait gives."""
    sums = [(x, context.layout(x).offsets) for x in values if not simt.is_buffer(x)]
    regs = [_packed(context, [context.tiles[x][k] for k in offsets]) for x, offsets in sums]
    _through(lambda running: _wait(writer_of(context), running, pending), regs)
    for (value, offsets), ready in zip(sums, regs, strict=True):
        context.tiles[value] = dict(zip(offsets, _unpacked(context, ready, value.dtype), strict=True))


def _for(context: Context, op: Op) -> Sequence[Tile]:
    if "in_flight" not in op.notes:
        return emit_for(context, op)
    sums = [op.results[k] for k in op.notes["in_flight"]]
    initial = {x: context.tiles[x] for x in (op.operands[3 + k] for k in op.notes["in_flight"])}
    context.tiles.update((value, _written_once(writer_of(context), tile)) for value, tile in initial.items())
    results = emit_for(context, op, lambda: _wait_for_sums(context, sums, 0))
    context.tiles.update(initial)
    return results


def _written_once(w: PTXWriter, tile: Tile) -> Tile:
    """Hides constants from LLVM, which would write them twice: to enter a loop, and to skip it."""
    regs = list(tile.values())
    if any(reg.known is None or reg.dtype.bytes < 4 for reg in regs):
        return tile
    hidden = w.assemble("", ",".join(_updated(regs)), [reg.dtype for reg in regs], regs, "")
    return dict(zip(tile, hidden, strict=True))


def _fence(w: PTXWriter, factors: Sequence[Reg], sums: Sequence[Reg]) -> list[Reg]:
    """`wgmma.fence`, which gives `sums` back ordered, and `factors` in registers that nothing else writes.

    If the factors only passed through, LLVM might give them and a loop's next ones the same registers.
    """
    regs = [*factors, *sums]
    letters = _updated(regs)
    letters[: len(factors)] = [f"=&{constraint(reg.dtype)}" for reg in factors]
    letters[len(regs) : len(regs) + len(factors)] = [constraint(reg.dtype) for reg in factors]
    copies = [f"mov.b32 ${k}, ${len(regs) + k};" for k in range(len(factors))]
    text = "\n".join([*copies, "wgmma.fence.sync.aligned;"])
    return w.assemble(text, ",".join(letters), [reg.dtype for reg in regs], regs, "")


def _wait(w: PTXWriter, sums: Sequence[Reg], pending: int) -> list[Reg]:
    """`sums` pass through the instruction, so that LLVM moves no work on them across it."""
    text = f"wgmma.wait_group.sync.aligned {pending};"
    return w.assemble(text, ",".join(_updated(sums)), [reg.dtype for reg in sums], sums, "")


def _multiply(
    w: PTXWriter, plan: WgmmaPlan, a: Sequence[Reg] | SharedMatrix, b: SharedMatrix, c: Sequence[Reg]
) -> list[Reg]:
    """The registers that will hold `a @ b + c`. Narrow elements are packed in words. An empty `c` is zero."""
    dtype, n = plan.mma.c_dtype, plan.n
    sums = c or ([w.zero()] * (n // 4) if dtype is f16 else [w.zero(dtype)] * (n // 2))
    letters = _updated(sums)[: None if c else len(sums)]
    matrices = [x for x in (a, b) if isinstance(x, SharedMatrix)]
    factors = [*(() if isinstance(a, SharedMatrix) else a), *(x.descriptor(w) for x in matrices)]
    first, last = len(letters), len(letters) + len(factors) - 1
    fields = [
        operand_list(0, len(sums)),
        f"${first}" if isinstance(a, SharedMatrix) else operand_list(first, len(a)),
        f"${last}",
        "1" if c else "0",
        *["1", "1"] * dtype.is_float,  # the signs of a and b
        *(str(int(x.transposed)) for x in matrices if can_transpose(plan.mma)),
    ]
    text = f"{wgmma_name(plan.mma, n)} {', '.join(fields)};"
    letters += [constraint(reg.dtype) for reg in factors]
    return w.assemble(text, ",".join(letters), [x.dtype for x in sums], [*c, *factors], "")


def _updated(regs: Sequence[Reg]) -> list[str]:
    """The constraints of registers that are both results and operands."""
    return [f"={constraint(reg.dtype)}" for reg in regs] + [str(k) for k in range(len(regs))]


EMITTERS: dict[OpKind, Emitter] = {
    mma_async: _product,
    wait_group: lambda context, op: _wait_for_sums(context, op.operands, op.attrs["pending"]),
    ops.for_: _for,
}
