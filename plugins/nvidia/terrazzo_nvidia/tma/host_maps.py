"""The tensor maps that the launcher can make, because their fields are products of the launch's arguments."""

from __future__ import annotations

import math

from terrazzo.codegen.simt.program import Program
from terrazzo.ir import Value, constant_of, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.ir.types import i32, i64

from terrazzo_nvidia.tensor_maps import MOST_FACTORS, Formula
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.tma.selection import is_argument

_Positions = dict[Value, int]


def leave_to_host(program: Program) -> None:
    """Note the `formulas` of each such map that the kernel would otherwise build."""
    function = program.function
    positions = {arg: position for position, arg in enumerate(function.body.args)}
    for block in all_blocks(function.body):
        for index, op in enumerate(block.ops):
            if op.kind is tma.tensor_map and not is_argument(function, op.operands):
                base, pads, *rest = op.operands
                if all(formulas := [_formula(value, positions) for value in (base, *rest, pads)]):
                    block.ops[index] = op.noted(formulas=tuple(tuple(x) for x in formulas if x))
                    program.mark_applied("tma")


def _formula(value: Value, positions: _Positions) -> Formula | None:
    if (cast := value.defined_by(ops.cast)) and value.dtype is i64 and cast.operands[0].dtype is i32:
        value = cast.operands[0]
    bits = 32 if value.dtype is i32 else 64
    factors, pending = list[Value](), [value]
    for _ in range(4 * MOST_FACTORS):
        if not pending:
            break
        if _is_transparent(factor := pending.pop(), bits, positions) and factor.op:
            pending += factor.op.operands
        else:
            factors.append(factor)
    constants = [int(number) for x in factors if (number := constant_of(x)) is not None]
    arguments = [
        positions[x] for x in factors if x in positions and (x.dtype in (i32, i64) or x.dtype.is_pointer)
    ]
    if pending or len(constants) + len(arguments) < len(factors) or len(arguments) > MOST_FACTORS:
        return None
    return Formula(math.prod(constants), tuple(sorted(arguments)), bits)


def _is_transparent(value: Value, bits: int, positions: _Positions) -> bool:
    """Whether the low `bits` of `value` are those of the product of its operands as whole numbers."""
    op = value.op
    if op is None or op.kind not in (ops.mul, ops.cast):
        return False
    return all(
        x.dtype in (i32, i64) and (x.dtype.bits >= bits or x in positions) for x in (value, *op.operands)
    )
