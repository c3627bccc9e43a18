"""Values do not know their users, since ops never change. A pass that needs them finds them first."""

from __future__ import annotations

from collections import defaultdict

from terrazzo.ir import Block, Op, Value
from terrazzo.ir.nodes import all_blocks


def find_users(block: Block) -> dict[Value, list[Op | None]]:
    """For any value, an entry for each use of it within `block`: the op, or None where it is yielded."""
    users: dict[Value, list[Op | None]] = defaultdict(list)
    for op in block.walk():
        for value in op.operands:
            users[value].append(op)
    for each in all_blocks(block):
        for value in each.results:
            users[value].append(None)
    return users
