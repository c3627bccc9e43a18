"""Loops, unrolled or as IR.

A body is compiled once, with a block argument for every variable that it might assign. The arguments that
come back unchanged are dropped afterwards, and `Semantic.invariants` records what they stood for.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.frontend.expressions import assigned_names
from terrazzo.frontend.scope import (
    ABSENT,
    Branch,
    Jump,
    Mismatch,
    Scope,
    Unusable,
    is_number,
    map_tensors,
    placeholder,
    same_type,
    zip_values,
)
from terrazzo.frontend.statements import ImplicitJump, StatementVisitor
from terrazzo.ir import Block, Type, Value, constant_of, ops
from terrazzo.language import core as tl
from terrazzo.language.core import tensor
from terrazzo.language.values import type_of, unwrap

if TYPE_CHECKING:
    from terrazzo.frontend.semantic import Semantic


class _ConstexprChanged(Exception):
    """The body assigns to a variable that was compiled as a constant."""


class _Loop:
    """A body, and the values that pass from each iteration to the next."""

    def __init__(self, semantic: Semantic, variables: dict[str, Any], index: str) -> None:
        self.semantic = semantic
        #: The name of a range's index.
        self.index = index
        self.body = Block()
        #: The arguments that are not known to change, with their values before the loop.
        self.unchanged: dict[Value, tensor] = {}
        self.initial: list[Value] = []
        #: The variables after the loop. Those that it carries hold one of `outputs`.
        self.variables = variables
        self.outputs: list[tensor] = []
        #: The jumps and the result at the end of the body.
        self.end = Scope({})

    def add_argument(self, initial: tensor) -> tensor:
        argument = Value(initial.handle.type)
        self.unchanged[argument] = initial
        return tensor(argument, initial.dtype)

    def close_variable(self, name: str, argument: Any) -> bool:
        """Carry the parts of a variable that the body changed. False if one of them is a constexpr."""
        following = argument if self.end.has_returned else self.end.variables.get(name, ABSENT)
        # Each iteration sets the index anew, so the body may retype it. It then ends with the loop.
        retyped = name == self.index and not is_number(following) and type_of(following) != type_of(argument)
        if following is ABSENT or retyped:
            del self.variables[name]
        elif isinstance(following, Unusable) and isinstance(argument, tensor):
            raise TypeError(following.reason)
        elif not isinstance(argument, Unusable):
            try:
                joined = zip_values(argument, following, self._close_leaf)
            except _ConstexprChanged:
                return False
            except Mismatch as mismatch:
                raise TypeError(
                    f"Loop-carried variable {name} has initial type {mismatch.first} but is re-assigned to "
                    f"{mismatch.second} in the loop. Give it that type and shape before the loop."
                ) from None
            self.variables[name] = map_tensors(joined, lambda value: self.unchanged.get(value.handle, value))
        return True

    def _close_leaf(self, argument: Any, following: Any) -> tensor:
        if not isinstance(argument, tensor):
            raise _ConstexprChanged
        _, following = same_type(self.semantic, argument, following)
        if following.handle is argument.handle:
            return argument
        return self.carry(self.unchanged.pop(argument.handle).handle, argument.handle, following)

    def carry(self, initial: Value, argument: Value | None, following: tensor) -> tensor:
        self.initial.append(initial)
        self.body.args.append(argument or Value(initial.type))
        self.body.results.append(following.handle)
        self.outputs.append(tensor(initial, following.dtype))
        return self.outputs[-1]

    def bind_outputs(self, values: Sequence[Value]) -> None:
        for output, value in zip(self.outputs, values, strict=True):
            output.handle = value

    @property
    def exits(self) -> list[Any]:
        return [flag for jump, flag in self.end.jumps.items() if jump is not Jump.CONTINUE]


class FunctionVisitor(StatementVisitor):
    @functools.cached_property
    def _varying(self) -> dict[ast.stmt, set[str]]:
        """For each loop, the constexprs that it was found to change. A nest never finds one twice."""
        return {}

    def run_function(self) -> Any:
        definition = self.function.parse().body[0]
        assert isinstance(definition, ast.FunctionDef)
        self.at(definition)
        self.run(ImplicitJump.after(definition.body, Jump.RETURN))
        return tl.constexpr(None) if self.scope.result is ABSENT else self.scope.result

    def visit_For(self, node: ast.For) -> None:
        self._refuse_else(node)
        iterable = self.visit(node.iter)
        if isinstance(iterable, tl.range):
            self._count(node, iterable)
        else:
            self._unroll(node, iterable)

    def _refuse_else(self, node: ast.For | ast.While) -> None:
        if node.orelse:
            raise self.error(node, "a loop with an `else` clause is not supported in a kernel")

    def _unroll(self, node: ast.For, iterable: Any) -> None:
        def iteration(item: Any) -> None:
            self.assign(node.target, item, keep_constexpr=True)
            self.run(node.body)
            self.scope.land(Jump.CONTINUE)

        outer, self.loop_variables = self.loop_variables, None
        may_leave = any(isinstance(part, ast.Break | ast.Return) for part in ast.walk(node))
        for item in self.iterate(node.iter, iterable, to_the_end=not may_leave):
            if not self.scope.live:
                break
            self.unless_jumped(functools.partial(iteration, item))
        self.scope.land(Jump.BREAK)
        self.loop_variables = outer

    def _bounds(self, node: ast.For, bounds: tl.range) -> tuple[list[tensor], tl.dtype]:
        """The start, stop and step in one type, and the type of the index."""
        semantic = self.semantic
        self.at(node.iter)
        given = [semantic.to_tensor(bound) for bound in (bounds.start, bounds.end, bounds.step)]
        if not all(bound.dtype.is_int() and bound.handle.type.size == 1 for bound in given):
            raise self.error(
                node.iter, f"the bounds and step of a range must be integer scalars, not {given}"
            )
        if constant_of(given[2].handle) == 0:
            raise self.error(node.iter, "the step of a range must not be zero")
        type = functools.reduce(semantic.integer_type, [bound.dtype for bound in given])
        known = [constant_of(bound.handle) for bound in given]
        negative = any(
            b.dtype.is_int_signed() and (k is None or k < 0) for b, k in zip(given, known, strict=True)
        )
        counted = tl.int64 if type.is_bool() or (negative and type.is_int_unsigned()) else type
        return [semantic.cast(semantic.reshape(bound, ()), counted) for bound in given], type

    def _count(self, node: ast.For, bounds: tl.range) -> None:
        if not isinstance(node.target, ast.Name):
            raise self.error(node.target, "the index of a range must be a single name")
        (start, stop, step), type = self._bounds(node, bounds)
        name, index = node.target.id, tensor(Value(Type(start.dtype.ir)), start.dtype)
        # The index outlives the loop only if it has a value of its type when the loop runs no iteration.
        if type_of(self.scope.variables.get(name)) != type:
            self.scope.variables.pop(name, None)

        def enter() -> None:
            self.scope.variables[name] = self.semantic.cast(index, type)

        loop = self._compile_body(node, node.body, enter, name)
        if loop.exits:
            self._count_until_exit(loop, index, start, stop, step)
            return
        loop.body.args.insert(0, index.handle)
        operands = [start.handle, stop.handle, step.handle, *loop.initial]
        loop.bind_outputs(self.builder.create(ops.for_, operands, [loop.body], hints=bounds.hints))
        self.scope = Scope(loop.variables)

    def _count_until_exit(
        self, loop: _Loop, index: tensor, start: tensor, stop: tensor, step: tensor
    ) -> None:
        """A range as a `while`. Distances are compared unsigned, so that an index near its limit is safe."""
        semantic, upward = self.semantic, step > 0
        unsigned = tl.get_int_dtype(index.dtype.int_bitwidth, signed=False)
        starts = semantic.where(upward, start < stop, (step != 0) & (stop < start))
        with self.builder.inside(loop.body):
            ahead = semantic.sub(stop, index, sanitize_overflow=False)
            distance, stride = (
                semantic.where(upward, x, -x).to(unsigned, bitcast=True) for x in (ahead, step)
            )
            loop.carry(start.handle, index.handle, semantic.add(index, step, sanitize_overflow=False))
            proceeds = loop.carry(starts.handle, None, (distance > stride) & self._stays(loop))
        self._emit_while(loop, lambda: proceeds)

    def _stays(self, loop: _Loop) -> tensor:
        return ~functools.reduce(self.semantic.logical_or, loop.exits, self.semantic.to_tensor(False))

    def visit_While(self, node: ast.While) -> None:
        self._refuse_else(node)
        body, test = node.body, node.test
        if any(isinstance(part, ast.NamedExpr) for part in ast.walk(test)):
            leave = ast.If(
                test, [ast.copy_location(ast.Pass(), test)], [ast.copy_location(ast.Break(), test)]
            )
            body, test = [ast.copy_location(leave, test), *body], ast.copy_location(ast.Constant(True), test)
        loop = self._compile_body(node, body, lambda: None)

        def holds() -> tensor:
            self.scope = Scope(dict(loop.variables))
            return self.semantic.to_tensor(self.condition(test))

        def holds_unless_left() -> tensor:
            # The condition may have effects, so it is not evaluated again after a jump.
            branch = Branch(self.semantic, proceeds)
            with self.builder.inside(branch.blocks[0]):
                value = holds()
            result = branch.join(value, tl.constexpr(False))
            branch.close()
            return result

        if loop.exits:
            entered = self.semantic.to_tensor(True)
            with self.builder.inside(loop.body):
                proceeds = loop.carry(entered.handle, None, self._stays(loop))
        self._emit_while(loop, holds_unless_left if loop.exits else holds)

    def _emit_while(self, loop: _Loop, test: Callable[[], tensor]) -> None:
        after, span = Scope(loop.variables), self.builder.span
        if (returned := loop.end.jumps.get(Jump.RETURN)) is not None:

            def carry_out(value: tensor) -> tensor:
                return loop.carry(placeholder(self.semantic, value), None, value)

            after.jumps[Jump.RETURN] = carry_out(self.semantic.to_tensor(returned))
            after.result = map_tensors(loop.end.result, carry_out)
        with self.builder.inside(Block(value.type for value in loop.initial)) as condition:
            loop.bind_outputs(condition.args)
            condition.results = [test().handle]
        self.builder.span = span
        loop.bind_outputs(self.builder.create(ops.while_, loop.initial, [condition, loop.body]))
        self.scope = after

    def _compile_body(
        self, node: ast.stmt, body: Sequence[ast.stmt], enter: Callable[[], None], index: str = ""
    ) -> _Loop:
        """Constexprs are taken to be constant. If one changes after all, the body is compiled again."""
        before, outer = self.scope.variables, self.loop_variables
        self.loop_variables = names = [name for name in assigned_names([node]) if name in before]
        varying = self._varying.setdefault(node, set())
        while True:
            self.at(node)
            varied = {name: self._vary(name, before[name]) for name in names if name in varying}
            loop = _Loop(self.semantic, before | varied, index)
            entry = {name: map_tensors(loop.variables[name], loop.add_argument) for name in names}
            self.scope = Scope(loop.variables | entry)
            with self.builder.inside(loop.body):
                enter()
                self.run(ImplicitJump.after(body, Jump.CONTINUE))
            self.at(node)
            loop.end = self.scope
            changed = {name for name, argument in entry.items() if not loop.close_variable(name, argument)}
            if not changed:
                break
            if changed <= varying:
                raise TypeError(f"the loop changes the structure of {min(changed)}, which must stay the same")
            varying |= changed
        self.semantic.invariants.update(
            (argument, value.handle) for argument, value in loop.unchanged.items()
        )
        self.loop_variables = outer
        return loop

    def _vary(self, name: str, value: Any) -> Any:
        """What stands for a constexpr in a loop that changes it."""

        def can_vary(value: Any) -> bool:
            if isinstance(value, tl.tuple):
                return all(map(can_vary, value))
            return is_number(value) or isinstance(value, tensor)

        if can_vary(value):
            return self.materialise(value)
        return Unusable(
            f"{name} is {unwrap(value)!r} before a loop that changes it; only tensors can change."
        )
