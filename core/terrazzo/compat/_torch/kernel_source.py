"""A kernel and all that it refers to as text, which Inductor pastes into a module of its own.

Inductor writes the kernel's decorators just before the text, in a module that has imported `triton` and `tl`.
"""

from __future__ import annotations

import ast
import builtins
import enum
import inspect
import math
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import terrazzo.language as tl
from terrazzo.errors import TerrazzoError
from terrazzo.language.function import ConstexprFunction, SourceFunction


def standalone_source(kernel: SourceFunction, text: str) -> str:
    """`text`, which is the kernel's source or an edit of it, followed by its globals."""
    names = _Names(kernel)
    names.collect(kernel)
    return "\n".join([_with_closed_header(kernel, text), *names.bindings, *names.functions]) + "\n"


class _Names:
    """The globals and closures of several functions, merged into one namespace."""

    def __init__(self, kernel: SourceFunction) -> None:
        self._kernel = kernel
        self._meanings: dict[str, Any] = {kernel.__name__: kernel, "tl": tl}
        self.bindings: list[str] = []
        #: These come last, since their defaults and annotations may need the bindings.
        self.functions: list[str] = []

    def collect(self, function: SourceFunction) -> None:
        for name in _free_names(function):
            value = function.lookup(name)
            if isinstance(value, SourceFunction) and not value.is_library:
                self._define(value)
                if self._claim(name, value):
                    self.functions.append(f"{name} = {value.__name__}")
            elif (spelling := _spell(value)) and self._claim(name, spelling if value is not tl else tl):
                annotation = function.__globals__.get("__annotations__", {}).get(name)
                is_constexpr = annotation is tl.constexpr or str(annotation).endswith("constexpr")
                self.bindings.append(f"{name}{': tl.constexpr' * is_constexpr} = {spelling}")

    def _define(self, function: SourceFunction) -> None:
        if self._claim(function.__name__, function):
            self.collect(function)
            decorator = "constexpr_function" if isinstance(function, ConstexprFunction) else "jit"
            self.functions.append(f"\n@triton.{decorator}\n{function.src.strip()}\n")

    def _claim(self, name: str, meaning: Any) -> bool:
        """Whether `name` is new. It cannot have two meanings."""
        if name not in self._meanings:
            self._meanings[name] = meaning
            return True
        known = self._meanings[name]
        if known != meaning:
            raise TerrazzoError(
                f"torch.compile copies {self._kernel.__name__} and what it uses into one module, but there "
                f"{name!r} would mean both {known} and {meaning}; rename one of them"
            )
        return False


def _free_names(function: SourceFunction) -> Iterator[str]:
    code = inspect.unwrap(function.fn).__code__
    used = dict.fromkeys(node.id for node in ast.walk(function.parse()) if isinstance(node, ast.Name))
    for name in used:
        if name not in code.co_varnames + code.co_cellvars and name in function.namespace_of(name):
            yield name


def _spell(value: Any) -> str | None:
    """An expression for a constant, or for something that can be imported."""
    if isinstance(value, tl.constexpr):
        return (inner := _spell(value.value)) and f"tl.constexpr({inner})"
    if isinstance(value, tl.pointer_type):
        return f"tl.pointer_type({_spell(value.element_ty)}, {value.address_space!r}, {value.const})"
    if isinstance(value, tl.dtype):
        return repr(value)
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if type(value) in (tuple, list, tl.tuple):
        items = [_spell(item) for item in value]
        listed = "".join(f"{item}, " for item in items)
        return None if None in items else f"[{listed}]" if type(value) is list else f"({listed})"
    if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
        kind = f"{_importing('collections')}.namedtuple({type(value).__name__!r}, {fields!r})"
        return (inner := _spell(tuple(value))) and f"{kind}._make({inner})"
    if isinstance(value, enum.Enum):
        return (inner := _spell(type(value))) and f"{inner}[{value.name!r}]"
    if isinstance(value, ModuleType):
        return _importing(value.__name__)
    home = getattr(value, "__module__", None)
    members = vars(sys.modules[home]).items() if home in sys.modules and home != "__main__" else ()
    return next((f"{_importing(str(home))}.{name}" for name, member in members if member is value), None)


def _importing(module: str) -> str:
    return f"__import__('importlib').import_module({module!r})"


def _with_closed_header(kernel: Any, text: str) -> str:
    """The kernel is defined before its globals are, so its parameters must not refer to any."""
    tree = ast.parse(text)
    header = tree.body[0].args  # type: ignore[attr-defined]
    needed = {node.id for node in ast.walk(header) if isinstance(node, ast.Name)}
    if needed <= {"tl", "triton", *vars(builtins)}:
        return text.strip()
    params = {param.name: param for param in kernel.params}
    positional = header.posonlyargs + header.args
    for argument in positional + header.kwonlyargs:
        argument.annotation = argument.annotation and ast.Constant(params[argument.arg].annotation)

    def default(argument: ast.arg, written: ast.expr | None) -> ast.expr | None:
        spelling = written and _spell(params[argument.arg].default)
        return ast.parse(spelling, mode="eval").body if spelling else written

    header.defaults = [*map(default, positional[len(positional) - len(header.defaults) :], header.defaults)]
    header.kw_defaults = [*map(default, header.kwonlyargs, header.kw_defaults)]
    return ast.unparse(tree)
