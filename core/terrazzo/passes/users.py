"""Values do not know their users, since ops never change. A pass that needs them finds them first."""

from __future__ import annotations

from collections import defaultdict

from terrazzo.ir import Block, Op, Value


def find_users(block: Block) -> dict[Value, list[Op | None]]:
    """For any value, an entry for each use of it within `block`: the op, or None where it is yielded."""
    users: dict[Value, list[Op | None]] = defaultdict(list)
    yielded = list(block.results)
    for op in block.walk():
        for value in op.operands:
            users[value].append(op)
        for region in op.regions:
            yielded += region.results
    for value in yielded:
        users[value].append(None)
    return users
