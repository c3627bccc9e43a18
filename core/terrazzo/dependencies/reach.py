"""What plain Python may read. The front end cannot see inside it, so this follows the names in its code."""

from __future__ import annotations

import array
import builtins
import collections
import contextlib
import dis
import functools
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from terrazzo.dependencies.guards import Guards
from terrazzo.dependencies.origins import is_installed, is_pure, package_of
from terrazzo.language.function import MISSING, ConstexprFunction
from terrazzo.language.reflection import nested_code
from terrazzo.language.tile import tensor
from terrazzo.language.types import base_type
from terrazzo.language.values import composite, constexpr

LITERALS = (bool, int, float, complex, str, bytes, type(None), np.generic)

#: The attributes by which Python's and terrazzo's own wrappers hold what they stand for.
_WRAPPERS: list[tuple[Any, tuple[str, ...]]] = [
    (types.MethodType, ("__func__", "__self__")),
    (types.BuiltinMethodType | types.MethodWrapperType, ("__self__",)),
    (staticmethod | classmethod, ("__func__",)),
    (property, ("fget",)),
    (functools.cached_property, ("func",)),
    (functools.partial, ("func", "args", "keywords")),
]
#: Library code reads these without the user's code naming them.
_IMPLIED_NAMES = ("__wrapped__", "_value_", "__getattr__", "_alternatives")


class Reach:
    """Guards all that some objects lead to: code, closures, globals, items, and attributes that are named.

    Any name in the code may be an attribute of any object, so each object is searched for each name.
    """

    def __init__(self, guards: Guards, packages: Iterable[str]) -> None:
        """The code of an installed package is followed only if it is among `packages`."""
        self._guards, self._packages = guards, set(packages)
        self._seen: dict[int, Any] = {}
        self._names = set(_IMPLIED_NAMES)
        #: Each object that has attributes, and the names that it has been searched for.
        self._holders: list[tuple[Any, set[str]]] = []
        #: False once something may rest on what no guard covers, such as a file or another package's state.
        self.is_complete = True

    def follow(self, values: Iterable[Any], names: Iterable[str] = ()) -> Reach:
        pending = list(values)
        self._names.update(names)
        while pending:
            while pending:
                if id(value := pending.pop()) not in self._seen:
                    self._seen[id(value)] = value
                    pending += self._inside(value)
            for holder, searched in self._holders:
                pending += self._attributes(holder, self._names - searched)
                searched |= self._names
        return self

    def _is_followed(self, value: Any) -> bool:
        package = package_of(value)
        return package != "terrazzo" and (package in self._packages or not is_installed(package))

    def _inside(self, value: Any) -> Iterable[Any]:
        if value is MISSING or type(value) in LITERALS or isinstance(value, np.generic | base_type | tensor):
            return ()
        if isinstance(value, constexpr):
            return [self._guards.entry(vars(value), "value")]
        if isinstance(value, ConstexprFunction):
            return () if value.is_library else [value.fn]
        if value is os.environ or value is os.getenv:
            return [os.environ._data]  # type: ignore[attr-defined]
        for kind, names in _WRAPPERS:
            if isinstance(value, kind):
                self.is_complete &= not isinstance(value, types.BuiltinMethodType) or is_pure(value)
                return [getattr(value, name) for name in names]
        if isinstance(value, types.FunctionType) and self._is_followed(value):
            return self._function(value)
        self._holders.append((value, set()))
        if isinstance(value, types.ModuleType):
            return ()
        self.is_complete &= self._is_followed(value) or is_pure(value)
        if isinstance(value, type):
            # Python calls special methods itself, with no name in the code to show it.
            members = vars(value).items() if self._is_followed(value) else ()
            self._names.update(name for name, member in members if name[:2] == "__" and callable(member))
            return self._bases(value)
        return [*self._items(value), *[type(value)] * self._is_followed(value)]

    def _items(self, value: Any) -> Iterable[Any]:
        if isinstance(value, tuple | frozenset):
            return value
        if isinstance(value, composite):
            return value._parts()
        if isinstance(value, dict | types.MappingProxyType):
            return self._guards.contents(value, lambda table: itertools.chain(table, table.values()))
        if isinstance(value, list | set | collections.deque):
            return self._guards.contents(value, iter)
        if isinstance(value, np.ndarray | array.array | bytearray):
            self._snapshot(value, lambda: (np.shape(value), np.asarray(value).tobytes()))
        elif hasattr(value, "__dlpack__") and hasattr(value, "tolist"):
            self._snapshot(value, value.tolist)
        return ()

    def _snapshot(self, value: Any, take: Callable[[], Any]) -> None:
        self._guards.result(id(value), take, take())

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._guards.attribute(function, name, getattr(function, name))
        yield from (function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # its variable is not bound yet
                self._guards.attribute(cell, "cell_contents", cell.cell_contents)
                yield cell.cell_contents
        variables, modules, names = _names_in(function.__code__)
        self._names |= names
        for name in variables:
            value = self._guards.entry(function.__globals__, name)
            yield vars(builtins).get(name) if value is MISSING else value
        yield from map(sys.modules.get, modules)

    def _bases(self, kind: type) -> list[type]:
        return [base for base in kind.__mro__ if self._is_followed(base)]

    def _attributes(self, holder: Any, names: set[str]) -> Iterator[Any]:
        """No property or `__getattr__` is run: the guards on its code stand for its result."""
        bases = self._bases(holder if isinstance(holder, type) else type(holder))
        members = names & {name for base in bases for name in vars(base)}
        if isinstance(holder, type):
            for name in members:
                yield (member := _member(holder, name))
                if getattr(holder, name, MISSING) is member:
                    self._guards.attribute(holder, name, member)
                else:
                    look = functools.partial(_member, holder, name)
                    self._guards.result((id(holder), name), look, member)
            return
        state = getattr(holder, "__dict__", None)
        if isinstance(holder, composite):  # it never changes, and a guard would keep its IR alive
            return
        for name in members:
            if isinstance(_member(type(holder), name), types.MemberDescriptorType):
                self._guards.attribute(holder, name, value := getattr(holder, name, MISSING))
                yield value
        if type(state) is dict:
            # An attribute that is set later would hide its class's, so its absence is guarded too.
            for name in (names & state.keys()) | {name for name in members if name[:2] != "__"}:
                yield self._guards.entry(state, name)


def _member(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The globals that `code` reads, the modules that it imports, and whatever it could use as attributes."""
    variables, modules, names = set(), set(), set()
    for each in nested_code(code):
        names |= {constant for constant in each.co_consts if isinstance(constant, str)}
        for step in dis.get_instructions(each):
            if step.opname == "LOAD_GLOBAL":
                variables.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                modules |= {step.argval, step.argval.partition(".")[0]}
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                names.add(step.argval)
    return frozenset(variables), frozenset(modules), frozenset(names)
