"""The names by which a Python function's code can read state."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import re
import textwrap
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from terrazzo.language.reflection import nested_code

_GETTERS = frozenset(["getattr", "hasattr"])
#: These give attributes that the code does not name.
_REFLECTIVE = _GETTERS | {"vars", "__dict__", "__subclasses__"}


class Names(NamedTuple):
    globals: frozenset[str]
    closure: frozenset[str]
    modules: frozenset[str]
    #: Whatever could be used as an attribute's name, the words of string constants included.
    attributes: frozenset[str]
    is_reflective: bool


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    variables, modules, attributes = set(), set(), set()
    words = {word for each in nested_code(code) for word in _words(each.co_consts)}
    for each in nested_code(code):
        for step in dis.get_instructions(each):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                variables.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                modules |= {step.argval, step.argval.partition(".")[0]}
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                attributes.add(step.argval)
    idle = _idle_names(code)
    return Names(
        frozenset(variables - idle),
        frozenset(code.co_freevars) - idle,
        frozenset(modules),
        frozenset(attributes - idle | words),
        bool(_REFLECTIVE & (variables | attributes) - idle),
    )


def _words(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield from re.findall(r"\w+", constant)
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _words(item)


def _idle_names(code: types.CodeType) -> set[str]:
    """Names that need no guard, such as a counter or a log that the code adds to and never reads."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):
        return set()
    idle = {use for node in nodes for use in _idle_uses(node)}
    return set(map(_name, idle)) - {_name(node) for node in nodes if node not in idle}


def _idle_uses(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.AugAssign(target) | ast.Expr(ast.Call(ast.Attribute(target, "append"))):
            return [_container(target)]
        case ast.Assign([target], ast.BinOp()):  # such as `tally[n] = tally.get(n, 0) + 1`
            text = ast.unparse(_container(target))
            return [each for each in ast.walk(node) if _name(each) and ast.unparse(each) == text]
        case ast.Call(ast.Name(name) as getter, [_, ast.Constant(), *_]) if name in _GETTERS:
            return [getter]  # it reads the attribute that the constant names
    return []


def _container(target: ast.AST) -> ast.AST:
    return _container(target.value) if isinstance(target, ast.Subscript) else target


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
