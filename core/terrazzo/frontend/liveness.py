"""Which variables may be read after each loop of a function: backward liveness, on the syntax tree.

Both sides of every `if` count, since its condition has not been evaluated yet.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence

Names = frozenset[str]
_NONE: Names = frozenset()


def live_after_loops(body: Sequence[ast.stmt]) -> dict[ast.stmt, Names]:
    found: dict[ast.stmt, Names] = {}

    def before(statements: Sequence[ast.stmt], live: Names, on_break: Names, on_continue: Names) -> Names:
        for node in reversed(statements):
            match node:
                case ast.If():
                    sides = (before(side, live, on_break, on_continue) for side in (node.body, node.orelse))
                    live = _reads(node.test).union(*sides)
                case ast.For() | ast.While():
                    found[node], between_trips = live, live | read_by_a_trip(node)
                    before(node.body, between_trips, live, between_trips)
                    live = between_trips | _reads(node.iter) if isinstance(node, ast.For) else between_trips
                case ast.Break():
                    live = on_break
                case ast.Continue():
                    live = on_continue
                case ast.Return():
                    live = _reads(node)
                case ast.Assign():
                    live = live.difference(*map(_names, node.targets)) | _reads(node.value)
                case ast.AnnAssign(value=ast.expr() as value):
                    live = live - _names(node.target) | _reads(value)
                case ast.AugAssign():
                    live |= _names(node.target) | _reads(node.value)
                case _:
                    live |= _reads(node)
        return live

    @functools.cache
    def read_by_a_trip(loop: ast.For | ast.While) -> Names:
        """This leaves too little in `found` for inner loops; the walk that follows it puts that right."""
        read = before(loop.body, _NONE, _NONE, _NONE)
        return read - _names(loop.target) if isinstance(loop, ast.For) else read | _reads(loop.test)

    before(body, _NONE, _NONE, _NONE)
    return found


def _names(target: ast.expr) -> Names:
    return frozenset(node.id for node in ast.walk(target) if isinstance(node, ast.Name))


def _reads(node: ast.AST) -> Names:
    if isinstance(node, ast.Name):
        return frozenset([node.id]) if isinstance(node.ctx, ast.Load) else _NONE
    if isinstance(node, ast.ListComp | ast.GeneratorExp):
        read = _reads(node.elt)
        for clause in reversed(node.generators):
            read = read.union(*map(_reads, clause.ifs)) - _names(clause.target) | _reads(clause.iter)
        return read
    return _NONE.union(*map(_reads, ast.iter_child_nodes(node)))
