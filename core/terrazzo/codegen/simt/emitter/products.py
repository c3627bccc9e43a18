"""Matrix products: by matrix instructions on fragments, or by a loop of multiply-adds on shared tiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.emitter.buffers import Buffer
from terrazzo.codegen.simt.emitter.context import Context, Emitter, Tile
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.mma import MatrixPlan, plan_scalar, scale_bits
from terrazzo.ir import Op, OpKind, ops
from terrazzo.ir.types import i32


def steps(repeats: Sequence[tuple[int, int, int]]) -> Iterator[tuple[int, ...]]:
    """The offsets in (a, b, c) for each setting of the bits."""
    return zip(*(gf2.span(bit[which] for bit in repeats) for which in range(3)), strict=True)


def _by_matrices(context: Context, op: Op, plan: MatrixPlan) -> Tile:
    a, b, acc, *scales = context.operands(op)
    matrices = [scale_bits(op, which) for which in range(len(scales))]
    in_a, in_b, in_c = (gf2.span(operand.elements) for operand in (plan.a, plan.b, plan.c))
    # A fragment that is larger than the tile holds copies, and carries each from one step to the next.
    sums: dict[int, list[Reg]] = {}
    for i, j, k in steps(plan.repeats):
        factors = [a[i | x] for x in in_a], [b[j | x] for x in in_b]
        lhs, rhs = reversed(factors) if plan.swapped else factors
        old = sums.get(k) or [acc[k | x] for x in in_c]
        if scales:
            parts = zip(scales, map(gf2.apply, matrices, (i, j)), plan.scales, strict=True)
            own = [[tile[first | x] for x in gf2.span(operand.elements)] for tile, first, operand in parts]
            sums[k] = context.w.multiply_scaled(
                plan.instruction, lhs, rhs, old, own[:: -1 if plan.swapped else 1]
            )
        else:
            sums[k] = context.w.multiply(plan.instruction, lhs, rhs, old)
    return {k | x: reg for k, fragment in sums.items() for x, reg in zip(in_c, fragment, strict=True)}


def _by_scalars(context: Context, op: Op) -> Tile:
    w, layout = context.w, context.layout(op.result)
    plan, acc = plan_scalar(op, layout), context.tiles[op.operands[2]]

    def trip(state: list[Reg]) -> list[Reg]:
        sums = dict(zip(layout.offsets, state[1:], strict=True))
        a, b = (
            Buffer.of(context, op.operands[n]).read(
                use.layout, use.elements, 0, (state[0], [x[n] for x in plan.trips])
            )
            for n, use in enumerate((plan.a, plan.b))
        )
        for i, j, k in steps(plan.repeats):
            if op.result.dtype.is_float:
                sums[k] = w.op(ops.fma, a[i], b[j], sums[k])
            else:
                sums[k] = w.op(ops.add, w.op(ops.mul, a[i], b[j]), sums[k])
        return [w.op(ops.add, state[0], 1), *sums.values()]

    initial = [constant(0, i32), *(acc[k] for k in layout.offsets)]
    final = w.loop(initial, lambda state: w.op(ops.lt, state[0], 1 << len(plan.trips)), trip, rolled=True)
    return dict(zip(layout.offsets, final[1:], strict=True))


def _dot(context: Context, op: Op) -> Sequence[Tile]:
    plan = op.notes.get("plan")
    return [_by_matrices(context, op, plan) if isinstance(plan, MatrixPlan) else _by_scalars(context, op)]


EMITTERS: dict[OpKind, Emitter] = dict.fromkeys(simt.PRODUCTS, _dot)
