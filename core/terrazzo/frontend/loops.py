"""Loops, unrolled or as IR.

A body is compiled once, with a block argument for every variable that it might assign. The arguments that
come back unchanged are dropped afterwards, and `Semantic.invariants` records what they stood for.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.frontend.expressions import condition, evaluate, iterate
from terrazzo.frontend.frame import Frame, ImplicitJump, assigned_names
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
from terrazzo.ir import Block, Type, Value, constant_of, ops
from terrazzo.language import core as tl
from terrazzo.language.core import tensor
from terrazzo.language.values import unwrap

if TYPE_CHECKING:
    from terrazzo.frontend.semantic import Semantic

#: Compiles the statements of a loop's body.
Run = Callable[[Frame, Sequence[ast.stmt]], None]


class _ConstexprChanged(Exception):
    """The body assigns to a variable that was compiled as a constant."""


class _Loop:
    """A body, and the values that pass from each iteration to the next."""

    def __init__(self, semantic: Semantic, variables: dict[str, Any]) -> None:
        self.semantic = semantic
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
        if following is ABSENT:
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

    def close_index(self, name: str, earlier: Any) -> None:
        """Let a range's index outlive the loop. With no trips it keeps its earlier value, or else is zero."""
        last = self.end.variables.get(name, ABSENT) if not self.end.has_returned else earlier
        if unusable := [value for value in (earlier, last) if isinstance(value, Unusable)]:
            self.variables[name] = unusable[0]
        elif earlier is ABSENT and last is not ABSENT:
            self.variables[name] = map_tensors(last, self.carry_out)
        elif last is not ABSENT:
            try:
                self.variables[name] = zip_values(earlier, last, self._close_index_leaf)
            except Mismatch as mismatch:
                self.variables[name] = Unusable(
                    f"{name} has type {mismatch.first} before the loop that it indexes, and "
                    f"{mismatch.second} after a trip. Give it one type and shape, or use two names."
                )

    def _close_index_leaf(self, earlier: Any, last: Any) -> tensor:
        semantic = self.semantic
        if all(isinstance(x, tensor) and x.dtype.is_int() for x in (earlier, last)):
            type = semantic.integer_type(earlier.dtype, last.dtype)
            earlier = semantic.cast(earlier, type)
            with semantic.builder.inside(self.body):
                last = semantic.cast(last, type)
        earlier, last = same_type(semantic, earlier, last)
        return self.carry(earlier.handle, None, last)

    def carry_out(self, value: tensor) -> tensor:
        """What `value` was in the last trip, or zero if there was none."""
        return self.carry(placeholder(self.semantic, value), None, value)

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
        """The flags of the jumps that leave the loop."""
        return [flag for jump, flag in self.end.jumps.items() if jump is not Jump.CONTINUE]

    def stays(self) -> tensor:
        return ~functools.reduce(self.semantic.logical_or, self.exits, self.semantic.to_tensor(False))


def run_loop(frame: Frame, node: ast.For | ast.While, run: Run) -> None:
    if node.orelse:
        raise frame.error(node, "a loop with an `else` clause is not supported in a kernel")
    if isinstance(node, ast.While):
        _while(frame, node, run)
    elif isinstance(iterable := evaluate(frame, node.iter), tl.range):
        _count(frame, node, iterable, run)
    else:
        _unroll(frame, node, iterable, run)


def _unroll(frame: Frame, node: ast.For, iterable: Any, run: Run) -> None:
    def iteration(item: Any) -> None:
        frame.assign(node.target, item, keep_constexpr=True)
        run(frame, node.body)
        frame.scope.land(Jump.CONTINUE)

    outer, frame.loop_variables = frame.loop_variables, None
    may_leave = any(isinstance(part, ast.Break | ast.Return) for part in ast.walk(node))
    for item in iterate(frame, node.iter, iterable, to_the_end=not may_leave):
        if not frame.scope.live:
            break
        frame.unless_jumped(functools.partial(iteration, item))
    frame.scope.land(Jump.BREAK)
    frame.loop_variables = outer


def _bounds(frame: Frame, node: ast.For, bounds: tl.range) -> tuple[list[tensor], tl.dtype]:
    """The start, stop and step in one type, and the type of the index."""
    semantic = frame.semantic
    frame.at(node.iter)
    given = [semantic.to_tensor(bound) for bound in (bounds.start, bounds.end, bounds.step)]
    if not all(bound.dtype.is_int() and bound.handle.type.size == 1 for bound in given):
        raise frame.error(node.iter, f"the bounds and step of a range must be integer scalars, not {given}")
    if constant_of(given[2].handle) == 0:
        raise frame.error(node.iter, "the step of a range must not be zero")
    type = functools.reduce(semantic.integer_type, [bound.dtype for bound in given])
    known = [constant_of(bound.handle) for bound in given]
    negative = any(
        b.dtype.is_int_signed() and (k is None or k < 0) for b, k in zip(given, known, strict=True)
    )
    counted = tl.int64 if type.is_bool() or (negative and type.is_int_unsigned()) else type
    return [semantic.cast(semantic.reshape(bound, ()), counted) for bound in given], type


def _count(frame: Frame, node: ast.For, bounds: tl.range, run: Run) -> None:
    if not isinstance(node.target, ast.Name):
        raise frame.error(node.target, "the index of a range must be a single name")
    (start, stop, step), type = _bounds(frame, node, bounds)
    name, index = node.target.id, tensor(Value(Type(start.dtype.ir)), start.dtype)
    # Each trip sets the index anew, so the body may give it another type.
    earlier = frame.scope.variables.pop(name, ABSENT)

    def enter() -> None:
        frame.scope.variables[name] = frame.semantic.cast(index, type)

    loop = _compile_body(frame, node, node.body, run, enter, name)
    if name in frame.live_after[node]:
        loop.close_index(name, earlier)
    if loop.exits:
        _count_until_exit(frame, loop, index, start, stop, step)
        return
    loop.body.args.insert(0, index.handle)
    operands = [start.handle, stop.handle, step.handle, *loop.initial]
    loop.bind_outputs(frame.builder.create(ops.for_, operands, [loop.body], hints=bounds.hints))
    frame.scope = Scope(loop.variables)


def _count_until_exit(
    frame: Frame, loop: _Loop, index: tensor, start: tensor, stop: tensor, step: tensor
) -> None:
    """A range as a `while`. Distances are compared unsigned, so that an index near its limit is safe."""
    semantic, upward = frame.semantic, step > 0
    unsigned = tl.get_int_dtype(index.dtype.int_bitwidth, signed=False)
    starts = semantic.where(upward, start < stop, (step != 0) & (stop < start))
    with frame.builder.inside(loop.body):
        ahead = semantic.sub(stop, index, sanitize_overflow=False)
        distance, stride = (semantic.where(upward, x, -x).to(unsigned, bitcast=True) for x in (ahead, step))
        loop.carry(start.handle, index.handle, semantic.add(index, step, sanitize_overflow=False))
        proceeds = loop.carry(starts.handle, None, (distance > stride) & loop.stays())
    _emit_while(frame, loop, lambda: proceeds)


def _while(frame: Frame, node: ast.While, run: Run) -> None:
    body, test = node.body, node.test
    if any(isinstance(part, ast.NamedExpr) for part in ast.walk(test)):
        leave = ast.If(test, [ast.copy_location(ast.Pass(), test)], [ast.copy_location(ast.Break(), test)])
        body, test = [ast.copy_location(leave, test), *body], ast.copy_location(ast.Constant(True), test)
    loop = _compile_body(frame, node, body, run, lambda: None)

    def holds() -> tensor:
        frame.scope = Scope(dict(loop.variables))
        return frame.semantic.to_tensor(condition(frame, test))

    def holds_unless_left() -> tensor:
        # The condition may have effects, so it is not evaluated again after a jump.
        branch = Branch(frame.semantic, proceeds)
        with frame.builder.inside(branch.blocks[0]):
            value = holds()
        result = branch.join(value, tl.constexpr(False))
        branch.close()
        return result

    if loop.exits:
        entered = frame.semantic.to_tensor(True)
        with frame.builder.inside(loop.body):
            proceeds = loop.carry(entered.handle, None, loop.stays())
    _emit_while(frame, loop, holds_unless_left if loop.exits else holds)


def _emit_while(frame: Frame, loop: _Loop, test: Callable[[], tensor]) -> None:
    after, span = Scope(loop.variables), frame.builder.span
    if (returned := loop.end.jumps.get(Jump.RETURN)) is not None:
        after.jumps[Jump.RETURN] = loop.carry_out(frame.semantic.to_tensor(returned))
        after.result = map_tensors(loop.end.result, loop.carry_out)
    with frame.builder.inside(Block(value.type for value in loop.initial)) as region:
        loop.bind_outputs(region.args)
        region.results = [test().handle]
    frame.builder.span = span
    loop.bind_outputs(frame.builder.create(ops.while_, loop.initial, [region, loop.body]))
    frame.scope = after


def _compile_body(
    frame: Frame,
    node: ast.stmt,
    body: Sequence[ast.stmt],
    run: Run,
    enter: Callable[[], None],
    index: str = "",
) -> _Loop:
    """Constexprs are taken to be constant. If one changes after all, the body is compiled again.

    So it is when an inner loop's index is read after this loop: its type is known only after one attempt.
    """
    before, outer = frame.scope.variables, frame.loop_variables
    assigned, indices = assigned_names([node]), _indices_read_after(frame, node)
    frame.loop_variables = [name for name in assigned if name in before or name in indices]
    varying = frame.varying.setdefault(node, set())
    while True:
        frame.at(node)
        names = [name for name in assigned if name in before]
        varied = {name: _vary(frame, name, before[name]) for name in names if name in varying}
        loop = _Loop(frame.semantic, before | varied)
        entry = {name: map_tensors(loop.variables[name], loop.add_argument) for name in names}
        frame.scope = Scope(loop.variables | entry)
        with frame.builder.inside(loop.body):
            enter()
            run(frame, ImplicitJump.after(body, Jump.CONTINUE))
        frame.at(node)
        loop.end = frame.scope
        unbound = [name for name in indices if name != index and name not in before]
        if zeros := _zeros_like(frame, unbound):
            before = before | zeros
            continue
        changed = {name for name, argument in entry.items() if not loop.close_variable(name, argument)}
        if not changed:
            break
        if changed <= varying:
            raise TypeError(f"the loop changes the structure of {min(changed)}, which must stay the same")
        varying |= changed
    frame.semantic.invariants.update((argument, value.handle) for argument, value in loop.unchanged.items())
    frame.loop_variables = outer
    return loop


def _indices_read_after(frame: Frame, loop: ast.stmt) -> list[str]:
    """The indices of `loop` and of the loops inside it that may be read after it."""
    targets = [node.target for node in ast.walk(loop) if isinstance(node, ast.For)]
    return [name for name in assigned_names(targets) if name in frame.live_after[loop]]


def _zeros_like(frame: Frame, names: Sequence[str]) -> dict[str, tensor]:
    """A zero of the type of each of these variables that holds a tensor or a number."""
    values = {name: frame.materialise(frame.scope.variables.get(name)) for name in names}
    return {
        name: tensor(placeholder(frame.semantic, value), value.dtype)
        for name, value in values.items()
        if isinstance(value, tensor)
    }


def _vary(frame: Frame, name: str, value: Any) -> Any:
    """What stands for a constexpr in a loop that changes it."""

    def can_vary(value: Any) -> bool:
        if isinstance(value, tl.tuple):
            return all(map(can_vary, value))
        return is_number(value) or isinstance(value, tensor)

    if can_vary(value):
        return frame.materialise(value)
    return Unusable(f"{name} is {unwrap(value)!r} before a loop that changes it; only tensors can change.")
