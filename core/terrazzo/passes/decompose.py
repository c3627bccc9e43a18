"""Replace ops by simpler ones until no rule applies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from terrazzo.errors import IRError
from terrazzo.ir import Block, Builder, Function, Op, OpKind, Value
from terrazzo.ir.simplify import simplify
from terrazzo.passes.rewrite import Copier, Rule, copy_function

_MAX_DEPTH = 32


def decompose(function: Function, rules: Mapping[OpKind, Rule]) -> Function:
    """Apply `rules` to every op, in regions too, and to each op that a rule builds, as it is built.

    A rule that returns None keeps its op. Ops are folded before they are offered to a rule.
    """
    return copy_function(function, lambda builder: Copier(_DecomposingBuilder(builder.block, rules)))


def chain_rules(*tables: Mapping[OpKind, Rule]) -> dict[OpKind, Rule]:
    """One table that tries the rules for a kind in the order given, until one answers."""
    chained: dict[OpKind, Rule] = {}
    for table in tables:
        for kind, rule in table.items():
            chained[kind] = _either(chained[kind], rule) if kind in chained else rule
    return chained


def _either(first: Rule, second: Rule) -> Rule:
    def rule(b: Builder, op: Op) -> Value | Sequence[Value] | None:
        replacement = first(b, op)
        return second(b, op) if replacement is None else replacement

    return rule


class _DecomposingBuilder(Builder):
    def __init__(self, block: Block, rules: Mapping[OpKind, Rule]) -> None:
        super().__init__(block)
        self._rules = rules
        self._depth = 0

    def create(
        self, kind: OpKind, operands: Sequence[Value], regions: Sequence[Block] = (), /, **attrs: Any
    ) -> tuple[Value, ...]:
        rule = self._rules.get(kind)
        if rule is not None:
            op = Op(kind, tuple(operands), kind.complete(attrs), tuple(regions), self.span)
            replacement = simplify(self, op) or self._apply(rule, op)
            if replacement is not None:
                results = (replacement,) if isinstance(replacement, Value) else tuple(replacement)
                if [value.type for value in results] != [value.type for value in op.results]:
                    raise IRError(f"a rule replaced {op} by {list(results)}", op.span)
                return results
        return super().create(kind, operands, regions, **attrs)

    def _apply(self, rule: Rule, op: Op) -> Value | Sequence[Value] | None:
        if self._depth == _MAX_DEPTH:
            raise IRError(f"the rules never finish decomposing {op}", op.span)
        self._depth += 1
        try:
            return rule(self, op)
        finally:
            self._depth -= 1
