"""Evaluating expressions. What is known at compile time is computed by Python; the rest builds ops."""

from __future__ import annotations

import ast
import enum
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.dependencies import active_record
from terrazzo.errors import CompilationError, Span
from terrazzo.frontend import host
from terrazzo.frontend.scope import Branch, Mismatch, Scope, Unusable, is_number
from terrazzo.language import core as tl
from terrazzo.language.core import constexpr, tensor
from terrazzo.language.function import MISSING, DeviceFunction, SourceFunction
from terrazzo.language.source_key import is_stable
from terrazzo.language.values import as_constexpr, unwrap, wrap

if TYPE_CHECKING:
    from terrazzo.frontend.semantic import Semantic


def _is(lhs: Any, rhs: Any) -> bool:
    return lhs is rhs or (isinstance(lhs, tl.dtype) and lhs == rhs)


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: lambda value: value.__not__() if isinstance(value, tensor) else not value,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: _is,
    ast.IsNot: lambda lhs, rhs: not _is(lhs, rhs),
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}

MAX_UNROLLED_SIZE = 250_000

_CONVERSIONS: dict[int, Callable[[Any], Any]] = {-1: lambda value: value, 115: str, 114: repr, 97: ascii}
_UNSUPPORTED = {
    ast.FunctionDef: "a nested function definition (define it outside the kernel, with @jit)",
    ast.Lambda: "a lambda (define a function outside the kernel, with @jit)",
}


class ExpressionVisitor:
    """Compiles one call of a function. An error is located by the builder's span when it is raised."""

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
        self._wide_lines = None if self.source.text.isascii() else self.source.text.encode().split(b"\n")
        #: Names declared as `name: tl.constexpr` that have not been given their value yet.
        self.declared_constexpr: set[str] = set()

    def at(self, node: ast.expr | ast.stmt) -> Span:
        """Attribute the ops and errors that follow to `node`."""
        start, end = node.col_offset, (node.end_lineno == node.lineno and node.end_col_offset) or 999
        if self._wide_lines:  # the tree counts bytes
            line = self._wide_lines[node.lineno - 1]
            start, end = (len(line[:offset].decode(errors="ignore")) for offset in (start, end))
        _, file, first, indent = self.source
        span = Span(
            file, first + node.lineno - 1, start + indent, end + indent, self.function.__name__, self.caller
        )
        self.builder.span = span
        return span

    def error(self, node: ast.expr | ast.stmt, message: str) -> CompilationError:
        return CompilationError(message, self.at(node))

    def visit(self, node: ast.expr | ast.stmt) -> Any:
        self._grow(node)
        method = getattr(self, f"visit_{type(node).__name__}", None)
        if method is None:
            what = _UNSUPPORTED.get(type(node), f"Python's {type(node).__name__} syntax")
            raise self.error(node, f"{what} is not supported in a kernel")
        return method(node)

    def _grow(self, node: ast.expr | ast.stmt, still_to_come: int = 0) -> None:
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

    def condition(self, node: ast.expr) -> tensor | bool:
        value = unwrap(self.visit(node))
        self.at(node)
        value = unwrap(value.condition) if isinstance(value, tl.condition) else value
        if not isinstance(value, tensor):
            return bool(value)
        if value.handle.type.size > 1:
            raise self.error(node, f"a condition must be a scalar, not {value}; use tl.where, or reduce it")
        return self.semantic.to_bool(self.semantic.reshape(value, ()))

    def visit_Constant(self, node: ast.Constant) -> Any:
        return constexpr(node.value)

    def visit_Name(self, node: ast.Name) -> Any:
        value = self.scope.variables.get(node.id, MISSING)
        if isinstance(value, Unusable):
            raise self.error(node, value.reason)
        return self._global(node) if value is MISSING else value

    def _global(self, node: ast.Name) -> Any:
        name = node.id
        value = self.record.name(self.function, name)
        if value is MISSING:
            assigned = name in assigned_names(self.function.parse().body)
            why = " here: it must be assigned on every path that leads to this line" if assigned else ""
            raise self.error(node, f"{name} is not defined{why}")
        trusted = self.function.is_library or knobs.compilation.allow_non_constexpr_globals
        if trusted or _may_be_global(value):
            return wrap(value)
        if isinstance(value, FunctionType):
            remedy = "Decorate it with @jit, or with @constexpr_function if it only computes on constexprs."
        else:
            remedy = f"Define it as `{name} = tl.constexpr(...)`, or pass it as an argument."
        raise self.error(node, f"Cannot access global variable {name} from a kernel. {remedy}")

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, self.visit(node.value))
        return self.visit_Name(node.target)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.visit(node.value), node.attr
        self.at(node)
        if isinstance(owner, tl.tuple):
            if name in owner._fields:
                return wrap(owner[owner._fields.index(name)])
            if name == "value":
                return owner
        elif is_number(owner) and not hasattr(owner, name) and not hasattr(owner.value, name):
            # An integer argument that equals one is a constexpr, and is still used as a tensor.
            owner = self.semantic.to_tensor(owner)
        elif isinstance(owner, constexpr) and not hasattr(owner, name):
            owner = owner.value
        return wrap(getattr(owner, name) if self.function.is_library else self.record.attribute(owner, name))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        owner, index = self.visit(node.value), self.visit(node.slice)
        self.at(node)
        if isinstance(owner, constexpr):
            owner = self.semantic.to_tensor(owner) if is_number(owner) else owner.value
        if getattr(owner, "__triton_aggregate__", False):
            return self.semantic.call(owner.__getitem__, [index])
        return wrap(owner[unwrap(index)])

    def visit_Slice(self, node: ast.Slice) -> slice:
        return slice(*[part and unwrap(self.visit(part)) for part in (node.lower, node.upper, node.step)])

    def elements(self, nodes: Sequence[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self.iterate(node.value)
            else:
                values.append(self.visit(node))
        return values

    def iterate(self, node: ast.expr, value: Any = MISSING, to_the_end: bool = True) -> Iterator[Any]:
        """The items of something that is unrolled."""
        value = self.visit(node) if value is MISSING else value
        self.at(node)
        if isinstance(value, tensor):
            raise self.error(node, f"cannot iterate over {value}; loop over a range, or over a tuple")
        items = iter(value)
        for item in items:
            self._grow(node, operator.length_hint(items) if to_the_end else 0)
            yield wrap(item)

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> tl.tuple:
        return tl.tuple(self.elements(node.elts))

    visit_List = visit_Tuple

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> tl.tuple:
        def generate(clauses: Sequence[ast.comprehension]) -> Iterator[Any]:
            if not clauses:
                yield self.visit(node.elt)
                return
            for item in self.iterate(clauses[0].iter):
                self.assign(clauses[0].target, item, keep_constexpr=True)
                if all(map(self.condition, clauses[0].ifs)):
                    yield from generate(clauses[1:])

        outer = dict(self.scope.variables)
        items = tl.tuple(list(generate(node.generators)))
        self.scope.variables = outer
        return items

    visit_GeneratorExp = visit_ListComp

    def visit_JoinedStr(self, node: ast.JoinedStr) -> constexpr:
        fields: list[Any] = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                spec = unwrap(self.visit(part.format_spec)) if part.format_spec else ""
                fields.append((unwrap(self.visit(part.value)), _CONVERSIONS[part.conversion], spec))
            else:
                fields.append((unwrap(self.visit(part)), str, ""))
        self.at(node)
        return constexpr(host.format_fields(fields))

    def operate(self, node: ast.expr | ast.stmt, op: ast.AST, *operands: Any) -> Any:
        self.at(node)
        return wrap(OPERATORS[type(op)](*map(unwrap, operands)))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(node, node.op, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.operate(node, node.op, self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> Any:
        def comparisons() -> Iterator[Any]:
            lhs = self.visit(node.left)
            for op, comparator in zip(node.ops, node.comparators, strict=True):
                rhs = self.visit(comparator)
                yield self.operate(node, op, lhs, rhs)
                lhs = rhs

        return self._connect(node, comparisons(), is_and=True)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._connect(node, map(self.visit, node.values), isinstance(node.op, ast.And))

    def _connect(self, node: ast.expr, operands: Iterator[Any], is_and: bool) -> Any:
        """A constexpr short-circuits as in Python. Tensors are all evaluated, and combine by element."""
        combined = None
        for operand in operands:
            self.at(node)
            if not isinstance(operand, tensor):
                if bool(operand) != is_and:
                    return operand
            elif combined is None:
                combined = operand
            else:
                combined = (self.semantic.logical_and if is_and else self.semantic.logical_or)(
                    combined, operand
                )
        return operand if combined is None else combined

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.condition(node.test)
        if isinstance(condition, bool):
            return self.visit(node.body if condition else node.orelse)
        branch, outer, values = Branch(self.semantic, condition), self.scope, []
        for block, side in zip(branch.blocks, (node.body, node.orelse), strict=True):
            self.scope = outer.fork()
            with self.builder.inside(block):
                values.append(self.visit(side))
        self.scope = outer
        self.at(node)
        try:
            result = branch.join(*values)
        except Mismatch as mismatch:
            message = f"Ternary expression with dynamic condition has inconsistent types {mismatch}"
            raise self.error(node, message) from None
        branch.close()
        return self.materialise(result)

    def visit_Call(self, node: ast.Call, callee: Any = MISSING) -> Any:
        callee = unwrap(self.visit(node.func) if callee is MISSING else callee)
        args = self.elements(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            kwargs.update({keyword.arg: value} if keyword.arg else unwrap(value))
        span = self.at(node)
        if callee is breakpoint:
            if not self.semantic.interpreting:
                raise self.error(node, "breakpoint() works only in the interpreter; set TERRAZZO_INTERPRET=1")
            usable = {name: x for name, x in self.scope.variables.items() if not isinstance(x, Unusable)}
            host.emit_breakpoint(self.builder, span, usable, self.function.__globals__)
            return constexpr(None)
        return self.semantic.call(callee, args, kwargs)


def _may_be_global(value: Any) -> bool:
    """Plain data is refused: a kernel would keep the value that it had when the kernel was compiled."""
    kinds = (ModuleType, type, SourceFunction, tl.base_value, tl.base_type, enum.Enum)
    return isinstance(value, kinds) or tl.is_builtin(value) or (callable(value) and is_stable(value))


def assigned_names(statements: Sequence[ast.AST]) -> list[str]:
    """The names that the statements may bind, in a fixed order."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    return list(
        {node.id: None for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    )
