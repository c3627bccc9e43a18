"""`cache_key`: a digest of a function's text and of what it names, made without running the front end.

Tuning results and specialisation data are stored under it, so for a given program it must never change.
It cannot see all that a kernel reads, so compiled code is keyed on `terrazzo.dependencies` instead.
"""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import hashlib
import marshal
from dataclasses import dataclass, field, is_dataclass
from inspect import ismemberdescriptor, unwrap
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from terrazzo.errors import CompilationError, Span
from terrazzo.language.builtins.core import is_builtin
from terrazzo.language.definition import TOO_DEEP, Definition, is_stable, package_of
from terrazzo.language.reflection import closure_of, globals_of, members_of
from terrazzo.language.types import base_type
from terrazzo.language.values import constexpr

_UNRESOLVED = object()
_DATA = (constexpr, base_type, int, float, str, tuple, enum.Enum, type(None))
_CONTAINERS = (list, dict, set, frozenset)


@dataclass
class References:
    """What one function's own text refers to."""

    facts: list[str] = field(default_factory=list)
    functions: list[Definition] = field(default_factory=list)


def source_key(root: Definition) -> str:
    reached, facts = [root], []
    for function in reached:
        references = _Scanner(function).scan()
        facts.append(references.facts)
        reached += [callee for callee in dict.fromkeys(references.functions) if callee not in reached]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class _Scanner(ast.NodeVisitor):
    """Looks at every branch, dead ones too, so a name that resolves to nothing is no error here."""

    def __init__(self, function: Definition) -> None:
        self.function = function
        self.found = References()
        self.parameters = set(function.arg_names)
        self.assigned: set[str] = set()
        #: The objects met so far, by id. Holding them keeps Python from using an id again.
        self.described: dict[int, object] = {}
        #: Where the function and its builtins are from. Other code is not followed: it may be all of torch.
        self.packages = {package_of(function)}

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
            return _UNRESOLVED
        value = self.function.namespace_of(name).get(name, _UNRESOLVED)
        # An assignment may be in a dead branch, which leaves the global visible.
        if name not in self.assigned or isinstance(value, constexpr | base_type | Definition):
            self.record(name, value)
        return value

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if not isinstance(owner, ModuleType | type) or is_stable(owner):
            return _UNRESOLVED
        value = getattr(owner, node.attr, _UNRESOLVED)
        self.record(node.attr, value)
        return value

    def record(self, name: str, value: Any) -> None:
        if value is not _UNRESOLVED:
            self.found.facts.append(f"{name}={self.describe(value)}")

    def describe(self, value: Any) -> str:
        """Text that is the same in every process. Functions in `value` are queued to be scanned."""
        if isinstance(value, constexpr):
            return f"constexpr({self.describe(value.value)})"
        if isinstance(value, Definition):
            self.found.functions.append(value)
            return f"function {value.__module__}.{value.__qualname__} #{self.found.functions.index(value)}"
        if isinstance(value, MethodType | staticmethod | classmethod):
            return self.describe(value.__func__)
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, tuple | list):
            return f"{getattr(value, '_fields', '')}({', '.join(map(self.describe, value))})"
        if isinstance(value, dict):
            return self.describe(list(value.items()))
        if isinstance(value, set | frozenset):
            return self.describe(sorted(value, key=repr))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, FunctionType | type):
            name = f"{value.__module__}.{value.__qualname__}"
            if is_stable(value):
                return name
            return name + (
                self.describe_class(value) if isinstance(value, type) else self.describe_function(value)
            )
        if hasattr(value, "_parts"):
            return self.describe([type(value), *value._parts()])
        return self.describe_object(value)

    def describe_object(self, value: Any) -> str:
        """A repr rounds and elides, and shows a function only by its name, so the contents count too."""
        if hasattr(value, "__dlpack__"):
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot read it
                array = np.asarray(value)
                return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
        if isinstance(value, functools.partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, enum.Enum):
            plain = isinstance(value.value, int | float | str)
            return repr(value) + ("" if plain else self.describe(value.value))
        kind: Any = type(value)
        is_users = kind.__new__ is object.__new__ and package_of(kind) in self.packages
        is_record = kind is SimpleNamespace or (not is_stable(kind) and (is_users or is_dataclass(kind)))
        if not is_record and kind.__repr__ is not object.__repr__:
            return repr(value)
        slots = [
            getattr(value, name, None)
            for _, name, slot in members_of(kind, is_stable)
            if ismemberdescriptor(slot)
        ]
        return self.describe([kind, getattr(value, "__dict__", None), *slots]) if self.is_new(value) else ""

    def is_new(self, value: object) -> bool:
        """Objects, classes and functions may refer to themselves, so each is looked into only once."""
        new = id(value) not in self.described
        self.described[id(value)] = value
        return new

    def describe_function(self, function: FunctionType) -> str:
        if is_builtin(function):
            self.packages.add(package_of(function))
        function = unwrap(function)
        digest = hashlib.sha256(marshal.dumps(function.__code__.replace(co_filename=""), 2)).hexdigest()
        reached = (
            _reached_by(function) if package_of(function) in self.packages and self.is_new(function) else []
        )
        return digest + (self.describe(reached) if any(value is not None for value in reached) else "")

    def describe_class(self, cls: type) -> str:
        if not self.is_new(cls):
            return ""
        kinds = (*_DATA, Definition, FunctionType, staticmethod, classmethod, property)
        members = [
            (name, getattr(member, "device_function", member))
            for _, name, member in members_of(cls, is_stable)
        ]
        return self.describe(
            [
                (name, member)
                for name, member in members
                if isinstance(member, kinds) or (isinstance(member, _CONTAINERS) and not name.startswith("_"))
            ]
        )


def _reached_by(function: FunctionType) -> list[Any]:
    """What the result of a plain Python function rests on besides its code: defaults, closure and globals."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values += [*closure_of(function).values(), *(value for _, value in globals_of(function))]
    # Python's other objects, such as locks, have an address in their text and no say in the result.
    kinds = (*_DATA, *_CONTAINERS, Definition, FunctionType, type, functools.partial, SimpleNamespace)
    return [value for value in values if isinstance(value, kinds) or not is_stable(type(value))]
