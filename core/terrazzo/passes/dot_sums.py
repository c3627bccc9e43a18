"""`acc + dot(a, b)` becomes `dot(a, b, acc)`, so that the sum stays where the product is computed."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.ir import Block, Builder, Function, Op, Value, constant_of, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo.passes.rewrite import Copier, copy_function
from terrazzo.passes.users import find_users


def fuse_dot_sums(function: Function) -> Function:
    """This pass leaves each original `dot` unused, so remove dead code afterwards."""
    users = find_users(function.body)
    sums = {
        total: dot for block in all_blocks(function.body) for total, dot in _sums_of_products(block, users)
    }
    return copy_function(function, lambda builder: _Fuser(builder, sums)) if sums else function


def _sums_of_products(block: Block, users: dict[Value, list[Op | None]]) -> list[tuple[Op, Op]]:
    products = {
        op.result: op
        for op in block.ops
        if op.kind is ops.dot and len(users[op.result]) == 1 and constant_of(op.operands[2]) == 0
        if not op.attrs["max_imprecise"]
    }
    return [(op, products[v]) for op in block.ops if op.kind is ops.add for v in op.operands if v in products]


class _Fuser(Copier):
    def __init__(self, builder: Builder, sums: dict[Op, Op]) -> None:
        super().__init__(builder)
        self._sums = sums

    def copy_op(self, op: Op) -> Sequence[Value]:
        dot = self._sums.get(op)
        if dot is None:
            return super().copy_op(op)
        (acc,) = (operand for operand in op.operands if operand is not dot.result)
        return self.b.create(ops.dot, self.lookup([*dot.operands[:2], acc]), **dot.attrs)
