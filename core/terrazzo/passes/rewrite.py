"""The driver of most passes: copy a function through the builder, offering each op to a rule.

Copying folds and merges as it goes, takes linear time, and leaves the input untouched for comparison.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from terrazzo.ir import Block, Builder, Function, Op, OpKind, Value

#: A pass takes a function and returns one with the same meaning.
Pass = Callable[[Function], Function]

#: A rule is given an op whose operands and regions are already in the new function, but which is not in
#: it itself. It builds and returns what replaces the op's results, or returns None to keep the op.
Rule = Callable[[Builder, Op], Value | Sequence[Value] | None]

_AnyRule = TypeVar("_AnyRule", bound=Callable[..., Any])


class RuleTable(dict[OpKind, _AnyRule]):
    """A rule for each kind of op. `@table.rule(*kinds)` adds one."""

    def rule(self, *kinds: OpKind) -> Callable[[_AnyRule], _AnyRule]:
        def register(rule: _AnyRule) -> _AnyRule:
            self.update(dict.fromkeys(kinds, rule))
            return rule

        return register


class Copier:
    """Copies ops into a builder. Subclass it and override `copy_op` to change whole regions."""

    def __init__(self, builder: Builder) -> None:
        self.b = builder
        self.copies: dict[Value, Value] = {}

    def lookup(self, values: Iterable[Value]) -> list[Value]:
        """The copies of `values`. One that was defined outside what is being copied stands for itself."""
        return [self.copies.get(value, value) for value in values]

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        """Copy the ops of `block` into the current block, and return what it yields."""
        self.copies.update(zip(block.args, args, strict=True))
        outer_span = self.b.span
        for op in block.ops:
            self.b.span = op.span or outer_span
            self.copies.update(zip(op.results, self.copy_op(op), strict=True))
        self.b.span = outer_span
        return self.lookup(block.results)

    def copy_region(self, block: Block) -> Block:
        return self.b.region([arg.type for arg in block.args], lambda *args: self.inline(block, args))

    def copy_op(self, op: Op) -> Sequence[Value]:
        regions = [self.copy_region(region) for region in op.regions]
        return self.b.create(op.kind, self.lookup(op.operands), regions, **op.attrs)


def copy_function(function: Function, make_copier: Callable[[Builder], Copier] = Copier) -> Function:
    body = Block(arg.type for arg in function.body.args)
    body.results = make_copier(Builder(body)).inline(function.body, body.args)
    return dataclasses.replace(function, body=body)


class _RuleCopier(Copier):
    def __init__(self, builder: Builder, rules: Mapping[OpKind, Rule]) -> None:
        super().__init__(builder)
        self._rules = rules

    def copy_op(self, op: Op) -> Sequence[Value]:
        rule = self._rules.get(op.kind)
        if rule is None:
            return super().copy_op(op)
        regions = tuple(self.copy_region(region) for region in op.regions)
        offered = Op(op.kind, tuple(self.lookup(op.operands)), op.attrs, regions, op.span)
        replacement = rule(self.b, offered)
        if replacement is None:
            return self.b.create(op.kind, offered.operands, regions, **op.attrs)
        return (replacement,) if isinstance(replacement, Value) else replacement


def rewrite(function: Function, rules: Mapping[OpKind, Rule]) -> Function:
    """Apply each rule once to the ops of its kind. What a rule builds is not offered to the rules again."""
    return copy_function(function, lambda builder: _RuleCopier(builder, rules))
