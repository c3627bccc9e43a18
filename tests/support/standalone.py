"""A kernel and all that it uses, as the text of one module that imports only `triton`.

The kernel's own modules may need torch, or a GPU. This text needs neither, so any compiler can be given it.
"""

import ast
import enum
import functools
import inspect
import math
import operator
import sys
from types import FunctionType, ModuleType

import terrazzo
import terrazzo.language as tl
from terrazzo.language.function import MISSING, ConstexprFunction, SourceFunction

HEADER = """\
import collections
import triton
import triton.language as tl
import triton.language.extra.libdevice
"""
_HOMES = (
    "triton tl tl.math tl.extra.libdevice tl.extra.cuda tl.extra.hip tl.extra tl.target_info tl.random "
    "tl.standard tl.core"
)


class UnspellableError(Exception):
    pass


class Module:
    def __init__(self):
        self._names, self._statements = {}, []

    def __str__(self):
        return "\n\n".join([HEADER, *self._statements]) + "\n"

    def spell(self, value):
        """An expression for `value`. What that needs is added to the module."""
        if isinstance(value, enum.Enum) and type(value).__module__.startswith("terrazzo"):
            return f"{self.spell(type(value))}.{value.name}"
        if isinstance(value, enum.Enum):
            return self.spell(value.value)
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if type(value) is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if isinstance(value, tl.constexpr):
            return f"tl.constexpr({self.spell(value.value)})"
        if isinstance(value, tuple | list):
            return self._sequence(value)
        if path := _library_paths().get(id(value)):
            return path
        if isinstance(value, tl.pointer_type):
            return f"tl.pointer_type({self.spell(value.element_ty)})"
        if type(value) is tl.dtype:
            return f"tl.dtype({value.name!r})"
        if isinstance(value, SourceFunction):
            return self._function(value)
        if isinstance(value, ModuleType) and value.__name__ in sys.stdlib_module_names:
            return self._global(value.__name__, f"__import__({value.__name__!r})")
        if isinstance(value, FunctionType):
            return self._function(SourceFunction(value))
        raise UnspellableError(f"cannot copy {value!r} into a module")

    def _sequence(self, items):
        listed = "".join(f"{self.spell(item)}, " for item in items)
        if fields := getattr(items, "_fields", None):
            return f"collections.namedtuple({type(items).__name__!r}, {fields})({listed})"
        return f"[{listed}]" if isinstance(items, list) else f"({listed})"

    def _fresh(self, name, key):
        """Two modules may each have a global of one name, and a kernel a local one."""
        self._names[key] = f"{name}_{len(self._names)}" if self._names else name
        return self._names[key]

    def _global(self, name, expression):
        if expression not in self._names:
            self._statements.append(f"{self._fresh(name, expression)} = {expression}")
        return self._names[expression]

    def _function(self, function):
        if function.fn not in self._names:
            name = self._fresh(function.__name__, function.fn)
            tree = _Relink(self, function).visit(ast.parse(function.src).body[0])
            tree.name, tree.returns = name, None
            self._statements.append(_decorator(function) + ast.unparse(tree))
        return self._names[function.fn]


def _decorator(function):
    if isinstance(function, terrazzo.JITFunction):
        return f"@triton.jit(noinline={bool(function.noinline)})\n"
    return "@triton.constexpr_function\n" if isinstance(function, ConstexprFunction) else ""


class _Relink(ast.NodeTransformer):
    """Points a function's globals at the module's."""

    def __init__(self, module, function):
        self._module, self._function = module, function
        code = inspect.unwrap(function.fn).__code__
        self._locals = {*code.co_varnames, *code.co_cellvars}

    def _value(self, node):
        if isinstance(node, ast.Name) and node.id not in self._locals:
            return self._function.namespace_of(node.id).get(node.id, MISSING)
        if isinstance(node, ast.Attribute):
            owner = self._value(node.value)
            if isinstance(owner, ModuleType | type) and not _is_importable(owner):
                return getattr(owner, node.attr, MISSING)
        return MISSING

    def _relink(self, node):
        value = self._value(node)
        if value is MISSING:
            return self.generic_visit(node)
        try:
            text = self._module.spell(value)
        except UnspellableError:  # no fault, if only a branch that is not compiled names it
            return node
        if not all(map(str.isidentifier, text.split("."))) or text in ("None", "True", "False"):
            text = self._module._global(ast.unparse(node).rpartition(".")[2], text)
        return ast.parse(text, mode="eval").body

    visit_Name = visit_Attribute = _relink

    def visit_arguments(self, node):
        """A default was evaluated once, and its expression may name anything."""
        parameters = self._function.signature.parameters.values()
        values = [x.default for x in parameters if x.default is not x.empty and x.kind is not x.KEYWORD_ONLY]
        node.defaults = []
        self.generic_visit(node)
        node.defaults = [ast.parse(self._module.spell(value), mode="eval").body for value in values]
        return node

    def visit_arg(self, node):
        is_constexpr = node.annotation and "constexpr" in ast.unparse(node.annotation)
        node.annotation = ast.parse("tl.constexpr", mode="eval").body if is_constexpr else None
        return node


def _is_importable(owner):
    return id(owner) in _library_paths() or owner.__name__ in sys.stdlib_module_names


@functools.cache
def _library_paths():
    """What Triton calls each of the language's modules and functions, by its id."""
    roots, paths = {"triton": terrazzo, "tl": tl}, {}
    for path in _HOMES.split():
        root, _, rest = path.partition(".")
        home = operator.attrgetter(rest)(roots[root]) if rest else roots[root]
        paths.setdefault(id(home), path)
        for name in dir(home) if home is not terrazzo else ("cdiv", "next_power_of_2"):
            if not name.startswith("__") and not isinstance(member := getattr(home, name), ModuleType):
                paths.setdefault(id(member), f"{path}.{name}")
    for vendor in (tl.extra.cuda, tl.extra.hip):
        paths.setdefault(id(vendor.libdevice), "tl.extra.libdevice")
    if alias := sys.modules.get("triton"):
        paths[id(alias)] = "triton"
    return paths
