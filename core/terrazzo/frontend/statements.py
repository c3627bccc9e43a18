"""Running statements: assignments, branches and jumps."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from typing import Any

from terrazzo.frontend import loops
from terrazzo.frontend.expressions import call, condition, evaluate, operate
from terrazzo.frontend.frame import Frame, ImplicitJump
from terrazzo.frontend.scope import ABSENT, Branch, Jump
from terrazzo.ir import ops
from terrazzo.language.core import constexpr, tensor
from terrazzo.language.values import unwrap


def run_function(frame: Frame) -> Any:
    frame.at(frame.definition)
    run(frame, ImplicitJump.after(frame.definition.body, Jump.RETURN))
    return constexpr(None) if frame.scope.result is ABSENT else frame.scope.result


def run(frame: Frame, statements: Sequence[ast.stmt]) -> None:
    pending = list(reversed(statements))
    while pending and frame.scope.live:
        if frame.scope.jumps:
            frame.unless_jumped(functools.partial(run, frame, pending[::-1]))
            return
        statement = pending.pop()
        if isinstance(statement, ast.If):
            _run_if(frame, statement, pending)
        else:
            _execute(frame, statement)


def _execute(frame: Frame, node: ast.stmt) -> None:
    frame.grow(node)
    match node:
        case ast.Assign():
            value = evaluate(frame, node.value)
            frame.at(node)
            for target in node.targets:
                frame.assign(target, value)
        case ast.AugAssign():
            operands = evaluate(frame, node.target), evaluate(frame, node.value)
            frame.assign(node.target, operate(frame, node, node.op, *operands))
        case ast.AnnAssign():
            _annotated(frame, node)
        case ast.Expr():
            _discard(frame, node)
        case ast.Return():
            frame.jump(Jump.RETURN, evaluate(frame, node.value) if node.value else constexpr(None))
        case ImplicitJump():
            frame.jump(node.jump)
        case ast.Break():
            frame.jump(Jump.BREAK)
        case ast.Continue():
            frame.jump(Jump.CONTINUE)
        case ast.For() | ast.While():
            loops.run_loop(frame, node, run)
        case ast.Assert():
            _assert(frame, node)
        case ast.Raise():
            raised = f" {unwrap(evaluate(frame, node.exc))!r}" if node.exc else ""
            raise frame.error(
                node, f"the kernel raises{raised} while it compiles. At run time, use tl.device_assert."
            )
        case ast.Pass():
            pass
        case _:
            raise frame.unsupported(node)


def _run_if(frame: Frame, node: ast.If, pending: list[ast.stmt]) -> None:
    test = condition(frame, node.test)
    if isinstance(test, bool):
        pending += reversed(node.body if test else node.orelse)
        return
    before, branch = frame.scope, Branch(frame.semantic, test)
    sides = [
        frame.run_side(branch, side, before.fork(), functools.partial(run, frame, body))
        for side, body in enumerate((node.body, node.orelse))
    ]
    if sides[0].live != sides[1].live:
        # One side always jumps, so the rest of the block belongs to the other.
        side = 0 if sides[0].live else 1
        sides[side] = frame.run_side(branch, side, sides[side], functools.partial(run, frame, pending[::-1]))
        pending.clear()
    frame.at(node)
    frame.join(branch, before, (sides[0], sides[1]))


def _discard(frame: Frame, node: ast.Expr) -> None:
    if not isinstance(node.value, ast.Call):
        evaluate(frame, node.value)
        return
    callee = unwrap(evaluate(frame, node.value.func))
    if reason := getattr(callee, "_must_use_result", False):
        message = f"The result of {ast.unparse(node.value.func)} is not being used."
        raise frame.error(node, message if reason is True else f"{message} {reason}")
    _keep_hint(frame, call(frame, node.value, callee))


def _keep_hint(frame: Frame, result: Any) -> None:
    """After `tl.multiple_of(x, n)` as a statement, `x` carries the promise."""
    handle = result.handle if isinstance(result, tensor) else None
    while handle is not None and (hint := handle.defined_by(ops.hint)):
        handle = hint.operands[0]
        for name, value in frame.scope.variables.items():
            if isinstance(value, tensor) and value.handle is handle:
                frame.scope.variables[name] = tensor(result.handle, value.dtype)


def _annotated(frame: Frame, node: ast.AnnAssign) -> None:
    is_constexpr = _names_constexpr(frame, node.annotation)
    if node.value is not None:
        value = evaluate(frame, node.value)
        frame.at(node)
        frame.assign(node.target, value, is_constexpr)
    elif is_constexpr and isinstance(node.target, ast.Name):
        frame.declared_constexpr.add(node.target.id)


def _names_constexpr(frame: Frame, annotation: ast.expr) -> bool:
    """As in Python, the annotation of a local variable is not evaluated."""
    if isinstance(annotation, ast.Name):
        return frame.record.name(frame.function, annotation.id) is constexpr
    return ast.unparse(annotation).strip("'").rpartition(".")[2] == "constexpr"


def _assert(frame: Frame, node: ast.Assert) -> None:
    holds = unwrap(evaluate(frame, node.test))
    message = unwrap(evaluate(frame, node.msg)) if node.msg else ast.unparse(node.test)
    frame.at(node)
    check = frame.semantic.check if frame.semantic.interpreting else frame.semantic.device_assert
    check(holds if isinstance(holds, tensor) else bool(holds), message)
