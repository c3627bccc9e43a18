"""Running statements: assignments, branches and jumps."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

from terrazzo.frontend.expressions import ExpressionVisitor
from terrazzo.frontend.scope import ABSENT, Branch, Jump, Mismatch, Scope
from terrazzo.ir import ops
from terrazzo.language.core import constexpr, tensor
from terrazzo.language.values import unwrap


class ImplicitJump(ast.stmt):
    """Ends the body of a function or a loop, so that a branch at its end need not yield every variable."""

    jump: Jump

    @classmethod
    def after(cls, body: Sequence[ast.stmt], jump: Jump) -> list[ast.stmt]:
        end = cls()
        end.jump = jump
        return [*body, ast.copy_location(end, body[-1])]


class StatementVisitor(ExpressionVisitor):
    #: The variables of the innermost loop, unless it is unrolled.
    loop_variables: Container[str] | None = None

    def run(self, statements: Sequence[ast.stmt]) -> None:
        pending = list(reversed(statements))
        while pending and self.scope.live:
            if self.scope.jumps:
                self.unless_jumped(functools.partial(self.run, pending[::-1]))
                return
            statement = pending.pop()
            if isinstance(statement, ast.If):
                self._run_if(statement, pending)
            else:
                self.visit(statement)

    def unless_jumped(self, action: Callable[[], None]) -> None:
        """Compile `action` for the paths that have not jumped."""
        before = self.scope
        if not before.jumps:
            action()
            return
        branch = Branch(self.semantic, functools.reduce(self.semantic.logical_or, before.jumps.values()))
        jumps = dict.fromkeys(before.jumps, True) if len(before.jumps) == 1 else before.jumps
        jumped = Scope(before.variables, jumps, live=False, result=before.result)
        self._join(branch, before, (jumped, self._run_side(branch, 1, before.fork(), action)))

    def _run_side(self, branch: Branch, side: int, scope: Scope, action: Callable[[], None]) -> Scope:
        self.scope = scope
        with self.builder.inside(branch.blocks[side]):
            action()
        return self.scope

    def _run_if(self, node: ast.If, pending: list[ast.stmt]) -> None:
        condition = self.condition(node.test)
        if isinstance(condition, bool):
            pending += reversed(node.body if condition else node.orelse)
            return
        before, branch = self.scope, Branch(self.semantic, condition)
        sides = [
            self._run_side(branch, side, before.fork(), functools.partial(self.run, body))
            for side, body in enumerate((node.body, node.orelse))
        ]
        if sides[0].live != sides[1].live:
            # One side always jumps, so the rest of the block belongs to the other.
            side = 0 if sides[0].live else 1
            sides[side] = self._run_side(
                branch, side, sides[side], functools.partial(self.run, pending[::-1])
            )
            pending.clear()
        self.at(node)
        self._join(branch, before, (sides[0], sides[1]))

    def _join(self, branch: Branch, before: Scope, sides: tuple[Scope, Scope]) -> None:
        first, second = sides
        self.scope = Scope(
            branch.join_variables(before, sides, self.loop_variables), live=first.live or second.live
        )
        for jump in {**first.jumps, **second.jumps}:
            self.scope.jumps[jump] = branch.join_flags(
                first.jumps.get(jump, False), second.jumps.get(jump, False)
            )
        try:
            self.scope.result = branch.join(first.result, second.result)
        except Mismatch as mismatch:
            message = f"Return type mismatch: {mismatch}. Every `return` must give the same types and shapes."
            raise self.error(self.function.parse().body[0], message) from None
        branch.close()

    def _jump(self, jump: Jump, result: Any = ABSENT) -> None:
        self.scope = Scope(self.scope.variables, {jump: True}, live=False, result=result)

    def visit_ImplicitJump(self, node: ImplicitJump) -> None:
        self._jump(node.jump)

    def visit_Return(self, node: ast.Return) -> None:
        self._jump(Jump.RETURN, self.visit(node.value) if node.value else constexpr(None))

    def visit_Break(self, node: ast.Break) -> None:
        self._jump(Jump.BREAK)

    def visit_Continue(self, node: ast.Continue) -> None:
        self._jump(Jump.CONTINUE)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Expr(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Call):
            self.visit(node.value)
            return
        callee = unwrap(self.visit(node.value.func))
        if reason := getattr(callee, "_must_use_result", False):
            message = f"The result of {ast.unparse(node.value.func)} is not being used."
            raise self.error(node, message if reason is True else f"{message} {reason}")
        self._keep_hint(self.visit_Call(node.value, callee))

    def _keep_hint(self, result: Any) -> None:
        """After `tl.multiple_of(x, n)` as a statement, `x` carries the promise."""
        handle = result.handle if isinstance(result, tensor) else None
        while handle is not None and (hint := handle.defined_by(ops.hint)):
            handle = hint.operands[0]
            for name, value in self.scope.variables.items():
                if isinstance(value, tensor) and value.handle is handle:
                    self.scope.variables[name] = tensor(result.handle, value.dtype)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        self.at(node)
        for target in node.targets:
            self.assign(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.assign(node.target, self.operate(node, node.op, self.visit(node.target), self.visit(node.value)))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        is_constexpr = self._names_constexpr(node.annotation)
        if node.value is not None:
            value = self.visit(node.value)
            self.at(node)
            self.assign(node.target, value, is_constexpr)
        elif is_constexpr and isinstance(node.target, ast.Name):
            self.declared_constexpr.add(node.target.id)

    def _names_constexpr(self, annotation: ast.expr) -> bool:
        """As in Python, the annotation of a local variable is not evaluated."""
        if isinstance(annotation, ast.Name):
            return self.record.name(self.function, annotation.id) is constexpr
        return ast.unparse(annotation).strip("'").rpartition(".")[2] == "constexpr"

    def visit_Assert(self, node: ast.Assert) -> None:
        condition = unwrap(self.visit(node.test))
        message = unwrap(self.visit(node.msg)) if node.msg else ast.unparse(node.test)
        self.at(node)
        check = self.semantic.check if self.semantic.interpreting else self.semantic.device_assert
        check(condition if isinstance(condition, tensor) else bool(condition), message)

    def visit_Raise(self, node: ast.Raise) -> None:
        raised = f" {unwrap(self.visit(node.exc))!r}" if node.exc else ""
        raise self.error(
            node, f"the kernel raises{raised} while it compiles. At run time, use tl.device_assert."
        )
