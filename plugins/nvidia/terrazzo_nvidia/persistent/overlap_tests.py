"""A test at run time that some code does not write what some loads read, so that they may overtake it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from terrazzo.codegen.simt.analysis.aliasing import Origins
from terrazzo.codegen.simt.analysis.footprints import ModularFootprints
from terrazzo.codegen.simt.editor import Editor
from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Block, Op, Type, Value, ops
from terrazzo.ir.types import i1, i32


def block_of(code: Iterable[Op], *args: Type) -> Block:
    block = Block(args)
    block.ops = list(code)
    return block


def writes_in(code: Iterable[Op], program: Program) -> list[Op]:
    return [op for op in block_of(code).walk() if op.kind.writes and program.hardware.accesses_memory(op)]


def emit_apart(e: Editor, origins: Origins, loads: Sequence[Op], code: Sequence[Op]) -> Value | None:
    """Whether `code` writes no byte that `loads` read. None if they share an argument, or have no bounds.

    It is the test for a loop of one trip, so it computes for itself the scalars that `code` does.
    """
    read, written = (
        dict.fromkeys(origins.roots(op.operands[0]) for op in accesses)
        for accesses in (loads, writes_in(code, e.program))
    )
    if not all(one.isdisjoint(other) for one in read for other in written):
        return None
    bounds = tuple(map(e.const, (0, 1, 1)))
    once = Op(ops.for_, bounds, {"hints": ()}, (block_of([*code, *loads], Type(i32)),), e.span)
    footprints = ModularFootprints(once, origins, e.program.hardware)
    tests = [footprints.apart(one, other) for one in read for other in written]
    if None in tests:
        return None
    testing, verdict = footprints.finish([e.const(True, i1), *filter(None, tests)])
    e.ops += testing
    return verdict
