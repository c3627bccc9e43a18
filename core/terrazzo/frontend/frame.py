"""The state of one inlined call: the place in its source, its variables, and the paths that have jumped."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo.dependencies import active_record
from terrazzo.errors import CompilationError, Span
from terrazzo.frontend.liveness import Names, live_after_loops
from terrazzo.frontend.scope import ABSENT, Branch, Jump, Mismatch, Scope, is_number
from terrazzo.language import core as tl
from terrazzo.language.function import DeviceFunction
from terrazzo.language.values import as_constexpr, wrap

if TYPE_CHECKING:
    from terrazzo.frontend.semantic import Semantic

MAX_UNROLLED_SIZE = 250_000

_UNSUPPORTED = {
    ast.FunctionDef: "a nested function definition (define it outside the kernel, with @jit)",
    ast.Lambda: "a lambda (define a function outside the kernel, with @jit)",
}


class Frame:
    """An error is located by the builder's span at the moment that it is raised."""

    def __init__(self, semantic: Semantic, function: DeviceFunction, variables: dict[str, Any]) -> None:
        self.semantic = semantic
        self.builder = semantic.builder
        self.function = function
        self.scope = Scope(variables)
        self.caller = semantic.builder.span
        self.source = function.source
        #: Every read of Python's state goes through this.
        self.record = active_record()
        self.record.body(function)
        self._utf8_lines = None if self.source.text.isascii() else self.source.text.encode().split(b"\n")
        #: Names declared as `name: tl.constexpr` that have not been given their value yet.
        self.declared_constexpr: set[str] = set()
        #: The variables of the innermost loop, unless it is unrolled.
        self.loop_variables: Container[str] | None = None
        #: For each loop, the constexprs that it was found to change, so that a nest never finds one twice.
        self.varying: dict[ast.stmt, set[str]] = {}

    @functools.cached_property
    def definition(self) -> ast.FunctionDef:
        definition = self.function.parse().body[0]
        assert isinstance(definition, ast.FunctionDef)
        return definition

    @functools.cached_property
    def live_after(self) -> dict[ast.stmt, Names]:
        """For each loop, the variables that may be read after it."""
        return live_after_loops(self.definition.body)

    def at(self, node: ast.expr | ast.stmt) -> Span:
        """Attribute the ops and errors that follow to `node`."""
        start, end = node.col_offset, (node.end_lineno == node.lineno and node.end_col_offset) or 999
        if self._utf8_lines:  # `ast` counts columns in bytes, and a span in characters
            line = self._utf8_lines[node.lineno - 1]
            start, end = (len(line[:offset].decode(errors="ignore")) for offset in (start, end))
        _, file, first, indent = self.source
        span = Span(
            file, first + node.lineno - 1, start + indent, end + indent, self.function.__name__, self.caller
        )
        self.builder.span = span
        return span

    def error(self, node: ast.expr | ast.stmt, message: str) -> CompilationError:
        return CompilationError(message, self.at(node))

    def unsupported(self, node: ast.expr | ast.stmt) -> CompilationError:
        what = _UNSUPPORTED.get(type(node), f"Python's {type(node).__name__} syntax")
        return self.error(node, f"{what} is not supported in a kernel")

    def grow(self, node: ast.expr | ast.stmt, still_to_come: int = 0) -> None:
        """Count `node` toward the limit on a kernel's size."""
        self.semantic.unrolled_size += 1
        if self.semantic.unrolled_size + still_to_come > MAX_UNROLLED_SIZE:
            raise self.error(
                node,
                f"with its calls inlined and its loops unrolled, the kernel has over {MAX_UNROLLED_SIZE} "
                "statements and expressions. Loop with `range`, which is not unrolled, or use larger tiles.",
            )

    def assign(self, target: ast.expr, value: Any, keep_constexpr: bool = False) -> None:
        """Bind names. Numbers become tensors, unless the name is declared a constexpr."""
        if isinstance(target, ast.Name):
            keep = keep_constexpr or target.id in self.declared_constexpr
            self.declared_constexpr.discard(target.id)
            self.scope.variables[target.id] = as_constexpr(value) if keep else self.materialise(value)
        elif isinstance(target, ast.Tuple | ast.List):
            for element, item in zip(target.elts, self._unpack(target, value), strict=True):
                self.assign(
                    element.value if isinstance(element, ast.Starred) else element, item, keep_constexpr
                )
        else:
            remedy = (
                "tl.aggregate_replace" if isinstance(target, ast.Attribute) else "tl.where or a new tuple"
            )
            raise self.error(target, f"values in a kernel are immutable; assign to a name, using {remedy}")

    def _unpack(self, target: ast.Tuple | ast.List, value: Any) -> list[Any]:
        value = wrap(value)
        if not isinstance(value, tuple):
            raise self.error(target, f"only a tuple can be unpacked, not {value!r}")
        items, count = list(value), len(target.elts)
        for position, element in enumerate(target.elts):
            if isinstance(element, ast.Starred) and len(items) >= count - 1:
                rest = slice(position, position + len(items) - count + 1)
                items[rest] = [tl.tuple(items[rest])]
        if len(items) != count:
            raise self.error(target, f"cannot unpack {len(items)} values into {count} names")
        return items

    def materialise(self, value: Any) -> Any:
        if isinstance(value, tl.tuple):
            return value._with_parts([self.materialise(item) for item in value])
        return self.semantic.to_tensor(value) if is_number(value) else value

    def jump(self, jump: Jump, result: Any = ABSENT) -> None:
        self.scope = Scope(self.scope.variables, {jump: True}, live=False, result=result)

    def unless_jumped(self, action: Callable[[], None]) -> None:
        """Compile `action` for the paths that have not jumped."""
        before = self.scope
        if not before.jumps:
            action()
            return
        branch = Branch(self.semantic, functools.reduce(self.semantic.logical_or, before.jumps.values()))
        jumps = dict.fromkeys(before.jumps, True) if len(before.jumps) == 1 else before.jumps
        jumped = Scope(before.variables, jumps, live=False, result=before.result)
        self.join(branch, before, (jumped, self.run_side(branch, 1, before.fork(), action)))

    def run_side(self, branch: Branch, side: int, scope: Scope, action: Callable[[], None]) -> Scope:
        self.scope = scope
        with self.builder.inside(branch.blocks[side]):
            action()
        return self.scope

    def join(self, branch: Branch, before: Scope, sides: tuple[Scope, Scope]) -> None:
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
            raise self.error(self.definition, message) from None
        branch.close()


class ImplicitJump(ast.stmt):
    """Ends the body of a function or a loop, so that a branch at its end need not yield every variable."""

    jump: Jump

    @classmethod
    def after(cls, body: Sequence[ast.stmt], jump: Jump) -> list[ast.stmt]:
        end = cls()
        end.jump = jump
        return [*body, ast.copy_location(end, body[-1])]


def assigned_names(statements: Sequence[ast.AST]) -> list[str]:
    """The names that the statements may bind, in a fixed order."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    return list(
        {node.id: None for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    )
