"""From a launch's arguments to its specialisation key and the flat list of numbers that a launcher takes.

Every way to launch binds here. A @jit function's readers infer the types, and those of a compiled kernel's
`Signature` convert to the types that it has.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from keyword import iskeyword
from typing import Any

from terrazzo.plugin import Grid
from terrazzo.runtime.arguments.constants import constant_key
from terrazzo.runtime.arguments.readers import Reader, Readers, readers
from terrazzo.runtime.arguments.tensors import SIGNATURE_NAMES

#: The key's part for each parameter, the flat numbers, each parameter's argument, and the keywords that name
#: no parameter.
Bound = tuple[tuple[Any, ...], list[Any], tuple[Any, ...], dict[str, Any]]
#: Called as the kernel is.
Binder = Callable[..., Bound]

_MAX_GRID = 2**31 - 1


class KernelParam:
    """One parameter of a kernel, and how its arguments are specialised."""

    def __init__(
        self,
        num: int,
        param: inspect.Parameter,
        do_not_specialize: bool,
        do_not_specialize_on_alignment: bool,
    ) -> None:
        self.num = num
        self.name = param.name
        self.default = param.default
        self.has_default = param.default is not param.empty
        self.kind = param.kind
        self.do_not_specialize = do_not_specialize
        self.do_not_specialize_on_alignment = do_not_specialize_on_alignment
        written = "" if param.annotation is param.empty else _written(param.annotation)
        self.annotation = _canonical(written)
        self.is_constexpr = "constexpr" in self.annotation
        self.is_const = self.annotation == "const" or self.annotation.startswith("*k")
        self._is_python_int = written == "int"

    @cached_property
    def annotation_type(self) -> str:
        """The annotation if it is the name of a type in signatures, else the empty string."""
        return self.annotation if self.annotation.lstrip("*k") in SIGNATURE_NAMES else ""

    @property
    def readers(self) -> Readers | None:
        if self.is_constexpr:
            return None
        annotation = "int" if self._is_python_int else self.annotation_type or "const" * self.is_const
        return readers(annotation, not self.do_not_specialize, not self.do_not_specialize_on_alignment)


def _written(annotation: Any) -> str:
    if isinstance(annotation, type):
        return annotation.__name__
    if hasattr(annotation, "element_ty"):
        return ("*k" if annotation.const else "*") + _written(annotation.element_ty)
    return str(annotation).strip("'\" ")


def _canonical(text: str) -> str:
    """A signature's name for a type, from the ways to write it: `tl.int32`, `const float*`, `*fp16`."""
    text = text.strip()
    if "constexpr" in text:
        return "constexpr"
    if text.endswith(")") and "pointer_type(" in text:
        element, _, rest = text.partition("pointer_type(")[2][:-1].partition(",")
        return ("*k" if "True" in rest else "*") + _canonical(element)
    if text.startswith(("const ", "*k")):
        return "*k" + _canonical(text.removeprefix("const ").removeprefix("*k").strip("* "))
    if text.startswith("*") or text.endswith("*"):
        return "*" + _canonical(text.strip("*"))
    name = text.rpartition(".")[2]
    return SIGNATURE_NAMES.get(name, name) if text.replace(".", "_").isidentifier() else text


def make_binder(
    kernel: str,
    parameters: Sequence[tuple[str, Any, Any]],
    tables: Sequence[Mapping[type, Reader] | None],
    explain: Callable[[Sequence[Any]], None] | None = None,
) -> Binder:
    """Generate a function with the kernel's parameters, so that Python itself does the matching.

    `parameters` has the name, kind and default of each, as `inspect` gives them. A parameter with no table
    of readers is a constexpr. If a reader fails, `explain(arguments)` has the first chance to raise.
    """
    names = [name for name, _, _ in parameters]
    # The generated code's own names must differ from every parameter's.
    own = "_" * (1 + max([len(name) - len(name.lstrip("_")) for name in names], default=0))
    # A kernel that was compiled from IR may have any names, such as `pair.0`.
    variables = [
        name if name.isidentifier() and not iskeyword(name) and names.index(name) == at else f"{own}{at}x"
        for at, name in enumerate(names)
    ]

    def blame(arguments: Sequence[Any]) -> None:
        if explain:
            explain(arguments)
        for name, table, argument in zip(names, tables, arguments, strict=True):
            try:
                constant_key(argument) if table is None else table[type(argument)](argument, [])
            except Exception as error:
                kind = type(error) if type(error) in (OverflowError, RuntimeError) else TypeError
                raise kind(f"argument {name!r} of {kernel}: {error}") from None

    scope: dict[str, Any] = {
        "type": type,
        "int": int,
        "key": constant_key,
        "blame": blame,
        "Error": Exception,
    }
    header: list[str] = []
    parts = []
    for position, ((_, kind, default), table) in enumerate(zip(parameters, tables, strict=True)):
        name = variables[position]
        scope[f"default{position}"], scope[f"read{position}"] = default, table
        if kind is inspect.Parameter.VAR_KEYWORD:
            raise TypeError(
                f"{kernel} cannot be launched: a kernel must name its parameters, not take **{name}"
            )
        if kind is inspect.Parameter.KEYWORD_ONLY and not any(entry[0] == "*" for entry in header):
            header.append("*")
        if kind is inspect.Parameter.VAR_POSITIONAL:
            header.append(f"*{name}")
        else:
            header.append(name if default is inspect.Parameter.empty else f"{name}={own}default{position}")
        if table is None:
            parts.append(f"{name} if {own}type({name}) is {own}int else {own}key({name})")
        else:
            parts.append(f"{own}read{position}[{own}type({name})]({name}, {own}values)")
    source = f"""
def bind({_each(header)}**{own}options):
    {own}values = []
    {own}arguments = ({_each(variables)})
    try:
        return ({_each(parts)}), {own}values, {own}arguments, {own}options
    except {own}Error:
        {own}blame({own}arguments)
        raise
"""
    namespace = {own + name: value for name, value in scope.items()}
    exec(compile(source, f"<arguments of {kernel}>", "exec"), namespace)
    bind = namespace["bind"]
    bind.__qualname__ = kernel
    return bind


def _each(items: Sequence[str]) -> str:
    return "".join(f"{item}, " for item in items)


def complete_grid(grid: Any) -> Grid:
    """Three extents, from the one to three that a launch gives. Libraries also append a fourth of 1."""
    try:
        count = len(grid)
        if count > 3 and all(extent == 1 for extent in grid[3:]):
            grid = grid[:3]
        x, y, z = (grid[0], 1, 1) if count == 1 else (grid[0], grid[1], 1) if count == 2 else grid
        if not type(x) is type(y) is type(z) is int:
            x, y, z = operator.index(x), operator.index(y), operator.index(z)
    except (TypeError, ValueError, LookupError):
        raise TypeError(
            f"the grid must be a tuple of one to three integers, such as (8,), and not {grid!r}"
        ) from None
    if not 0 <= x | y | z <= _MAX_GRID:
        raise ValueError(f"each extent of the grid must be from 0 to {_MAX_GRID}, unlike {(x, y, z)}")
    return x, y, z
