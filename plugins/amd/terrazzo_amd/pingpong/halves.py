"""Turns for a loop whose factors go through one buffer. It has two barriers, so its product is cut along K:

    write the factors of trip i to LDS; start the loads for trip i + 1
    turn: the second half of product i - 1
    read the fragments of trip i
    turn: the first half of product i

The first trip starts with half a product of zeros, and the last half follows the loop.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from terrazzo.codegen.simt import Program
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.layouts import gf2
from terrazzo.codegen.simt.layouts.views import closing_up
from terrazzo.codegen.simt.mma import Axes, MatrixPlan, Operand
from terrazzo.ir import Block, Op, Value, ops
from terrazzo.ir.nodes import all_ops, used_values
from terrazzo.passes.dce import must_run

from terrazzo_amd.pingpong.turns import is_matrix_product, staggered, touches_memory, turn


def with_two_turns(program: Program, loop: Op) -> list[Op] | None:
    """What replaces the loop, if it has one dot, and no effects but two barriers."""
    (body,) = loop.regions
    barriers = [
        op for op in body.walk() if must_run(op) or ("offset" in op.notes and op.kind is not simt.share)
    ]
    dot, *others = filter(is_matrix_product, body.walk())
    if others or [op.kind for op in barriers] != [ops.barrier] * 2 or not set(barriers) <= set(body.ops):
        return None
    first, second = map(body.ops.index, barriers)
    if any(map(touches_memory, all_ops(body.ops[:first]))) or not _only_accumulates(dot, body):
        return None
    if (plan := _halved(dot)) is None:
        return None
    uses, position = (plan.a, plan.b), body.results.index(dot.result)
    before, late, early, after = (Editor(program, dot.span) for _ in range(4))

    def half(which: int, number: int) -> Value:
        factor, axis = dot.operands[which], len(dot.result.shape) - 1 - which
        size = factor.shape[axis] // 2
        cut: dict[str, Any] = {"axis": axis, "start": number * size, "size": size, "step": 1}
        return early.add(ops.slice_, [factor], uses[which].layout, **cut).result

    def multiply(e: Editor, factors: list[Value], sums: Value) -> Value:
        return e.add(ops.dot, [*factors, sums], plan.c.layout, notes={"plan": plan}, **dot.attrs).result

    firsts, seconds = ([half(which, number) for which in (0, 1)] for number in (0, 1))
    # Each product of these is -0, which is the one number that changes no sum.
    signed = (-0.0, 0.0) if dot.result.dtype.is_float else (0, 0)
    consts = (before.add(ops.const, (), value=n, dtype=x.dtype) for n, x in zip(signed, seconds, strict=True))
    zeros = [before.spread(const.result, x) for const, x in zip(consts, seconds, strict=True)]
    carried = [Value(x.type) for x in seconds]
    body.results[position] = multiply(early, firsts, multiply(late, carried, dot.operands[2]))
    body.args += carried
    body.results += seconds
    reading = [op for op in body.ops[second + 1 :] if op is not dot]
    body.ops = [*body.ops[:first], *body.ops[first + 1 : second], *turn(late.ops), *reading, *turn(early.ops)]

    total, results = loop.results[position], list(loop.results)
    results[position] = Value(total.type)
    left = [
        Value(x.type.placed(use.layout.placement(use.registers)))
        for x, use in zip(seconds, uses, strict=True)
    ]
    loop = loop.replaced(operands=(*loop.operands, *zeros), results=(*results, *left))
    after.redefine(total, multiply(after, left, results[position]))
    return [*before.ops, *staggered(loop), *after.ops]


def _only_accumulates(dot: Op, body: Block) -> bool:
    """Whether nothing but the dot sees its sums, from one trip to the next."""
    sums, uses = dot.operands[2], [*(x for op in body.ops for x in used_values(op)), *body.results]
    is_carried = (sums, dot.result) in zip(body.args[1:], body.results, strict=True)
    return dot.kind is ops.dot and is_carried and uses.count(sums) == uses.count(dot.result) == 1


def _halved(dot: Op) -> MatrixPlan | None:
    """The plan for either half of K, if the dot takes them one after the other."""
    plan, last = dot.notes["plan"], Axes(dot).k[-1]
    if plan.repeats[-1:] != (last,):
        return None
    in_a, in_b = (closing_up(dot.operands[which].type.size, last[which]) for which in (0, 1))
    a, b = (
        Operand(
            use.layout.mapped(matrix, use.layout.size // 2), tuple(gf2.apply(matrix, x) for x in use.elements)
        )
        for use, matrix in ((plan.a, in_a), (plan.b, in_b))
    )
    repeats = tuple((gf2.apply(in_a, i), gf2.apply(in_b, j), k) for i, j, k in plan.repeats[:-1])
    return replace(plan, a=a, b=b, repeats=repeats)
