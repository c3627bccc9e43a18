"""What a function's compiled code depends on: the functions it reaches and the globals it reads."""

from __future__ import annotations

import ast
import copy
import enum
import hashlib
import marshal
import sys
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any

from terrazzo.errors import CompilationError, Span
from terrazzo.language.builtins.core import is_builtin
from terrazzo.language.function import MISSING, ConstexprFunction, SourceFunction
from terrazzo.language.types import base_type
from terrazzo.language.values import constexpr

#: Maps `(name, id(namespace))` to the value that the name had and the namespace.
UsedGlobals = dict[tuple[str, int], tuple[Any, dict[str, Any]]]

TOO_DEEP = "the kernel's calls, branches and expressions nest too deeply to compile"

_DATA = (constexpr, base_type, int, float, str, tuple, enum.Enum, type(None))


@dataclass
class References:
    """What one function's own text refers to."""

    facts: list[str] = field(default_factory=list)
    functions: list[SourceFunction] = field(default_factory=list)
    variables: UsedGlobals = field(default_factory=dict)


def is_stable(value: object) -> bool:
    """Whether a module, class or function is part of Python or of terrazzo, and so needs no hashing."""
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    root = module.partition(".")[0]
    return root in sys.stdlib_module_names or root == "terrazzo"


def refresh(root: SourceFunction) -> None:
    """Set `hash` and `used_global_vals`, for `root` and for each function it reaches that lacks them."""
    scanned: set[SourceFunction] = set()
    for function in _reachable(root, scanned):
        if function.hash is None:
            reached = [other._references or References() for other in _reachable(function, scanned)]
            function.used_global_vals = _merge_variables(function, reached)
            facts = repr([references.facts for references in reached])
            function.hash = hashlib.sha256(facts.encode()).hexdigest()


def _reachable(root: SourceFunction, scanned: set[SourceFunction]) -> list[SourceFunction]:
    order, seen = [root], {root}
    for function in order:
        if function._references is None or (function.hash is None and function not in scanned):
            function._references = _Scanner(function).scan()
            scanned.add(function)
        for callee in function._references.functions:
            if callee not in seen:
                seen.add(callee)
                order.append(callee)
    return order


def _merge_variables(function: SourceFunction, reached: list[References]) -> UsedGlobals:
    merged: UsedGlobals = {}
    for references in reached:
        for key, (value, namespace) in references.variables.items():
            first = merged.setdefault(key, (value, namespace))[0]
            if repr(first) != repr(value):
                raise RuntimeError(
                    f"Global variable {key[0]} has value {first} in {function.__name__}, but had the value "
                    f"{value} when a function that it calls was compiled. Pass it as an argument instead."
                )
    return merged


class _Scanner(ast.NodeVisitor):
    """Looks at every branch, dead ones too, so a name that resolves to nothing is no error here."""

    def __init__(self, function: SourceFunction) -> None:
        self.function = function
        self.found = References()
        self.parameters = set(function.arg_names)
        self.assigned: set[str] = set()
        self.described: set[int] = set()

    def scan(self) -> References:
        function = self.function
        self.found.facts.append(f"{function.__module__}.{function.__name__}" if function.is_library else "")
        if not function.is_library:
            self.found.facts += [function.src, str(function.source.line)]
            for parameter in function.signature.parameters.values():
                if parameter.default is not parameter.empty:
                    self.found.facts.append(self.describe(parameter.default))
            self.found.facts += map(self.describe, function._alternatives)
            definition = function.parse().body[0]
            for statement in getattr(definition, "body", ()):
                try:
                    self.visit(statement)
                except RecursionError:
                    line = function.source.line + statement.lineno - 1
                    span = Span(function.source.file, line, function.source.indent, 999, function.__name__)
                    raise CompilationError(TOO_DEEP, span) from None
        return self.found

    def visit_Assign(self, node: ast.Assign) -> None:
        for child in (node.value, *node.targets):
            self.visit(child)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.visit(node.value)
        if isinstance(node.target, ast.Name):
            self.visit(ast.Name(node.target.id, ast.Load()))
        self.visit(node.target)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        for child in filter(None, (node.value, node.target)):
            self.visit(child)

    def visit_Name(self, node: ast.Name) -> Any:
        name = node.id
        if not isinstance(node.ctx, ast.Load):
            self.assigned.add(name)
        if name in self.parameters or not isinstance(node.ctx, ast.Load):
            return MISSING
        namespace = self.function.namespace_of(name)
        value = namespace.get(name, MISSING)
        if name not in self.assigned:
            self.record(name, value, namespace)
        elif isinstance(value, constexpr | base_type | SourceFunction):
            # The assignment may be in a dead branch, which leaves the global visible.
            self.record(name, value, None)
        return value

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if not isinstance(owner, ModuleType | type) or is_stable(owner):
            return MISSING
        value = getattr(owner, node.attr, MISSING)
        is_global = isinstance(owner, ModuleType) and node.attr in vars(owner)
        self.record(node.attr, value, vars(owner) if is_global else None)
        return value

    def record(self, name: str, value: Any, namespace: dict[str, Any] | None) -> None:
        if value is MISSING:
            return
        foreign = isinstance(value, FunctionType) and not (is_builtin(value) or is_stable(value))
        if foreign and isinstance(self.function, ConstexprFunction):
            raise RuntimeError(
                f"Unsupported function referenced: {self.function.__name__} uses {value.__qualname__}, whose "
                "result the cache cannot follow. Mark it with @terrazzo.constexpr_function."
            )
        self.found.facts.append(f"{name}={self.describe(value)}")
        if namespace is not None and isinstance(value, _DATA):
            self.found.variables[name, id(namespace)] = (copy.copy(value), namespace)

    def describe(self, value: Any) -> str:
        """Text that is the same in every process. Functions in `value` are queued to be scanned."""
        if isinstance(value, constexpr):
            return f"constexpr({self.describe(value.value)})"
        if isinstance(value, SourceFunction):
            self.found.functions.append(value)
            return f"function {value.__module__}.{value.__qualname__} #{self.found.functions.index(value)}"
        if isinstance(value, MethodType | staticmethod | classmethod):
            return self.describe(value.__func__)
        if isinstance(value, tuple | list):
            return f"{getattr(value, '_fields', '')}({', '.join(map(self.describe, value))})"
        if isinstance(value, dict):
            return self.describe(list(value.items()))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, FunctionType | type):
            body = "" if is_stable(value) else self.describe_definition(value)
            return f"{value.__module__}.{value.__qualname__}{body}"
        if hasattr(value, "_parts"):
            return self.describe([type(value), *value._parts()])
        if type(value).__repr__ is not object.__repr__:
            return repr(value)
        return self.describe([type(value), getattr(value, "__dict__", None)]) if self.is_new(value) else ""

    def is_new(self, value: object) -> bool:
        """Objects and classes may refer to themselves, so each is described only once."""
        new = id(value) not in self.described
        self.described.add(id(value))
        return new

    def describe_definition(self, value: Any) -> str:
        if isinstance(value, FunctionType):
            while hasattr(value, "__wrapped__"):
                value = value.__wrapped__
            code = value.__code__.replace(co_filename="")
            return hashlib.sha256(marshal.dumps(code, 2)).hexdigest()
        if not self.is_new(value):
            return ""
        bases = [base for base in value.__mro__ if not is_stable(base)]
        members = [(name, member) for base in bases for name, member in vars(base).items()]
        kinds = (*_DATA, SourceFunction, FunctionType, staticmethod, classmethod)
        members = [(name, getattr(member, "device_function", member)) for name, member in members]
        return self.describe([pair for pair in members if isinstance(pair[1], kinds)])
