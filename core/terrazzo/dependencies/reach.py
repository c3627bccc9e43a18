"""What plain Python may read. The front end cannot see inside it, so this follows the names in its code."""

from __future__ import annotations

import array
import builtins
import collections
import contextlib
import contextvars
import functools
import itertools
import math
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from terrazzo.dependencies.guards import Guards
from terrazzo.dependencies.names import names_in
from terrazzo.dependencies.origins import LITERALS, is_inert, is_installed, is_pure, package_of
from terrazzo.language.function import MISSING, ConstexprFunction
from terrazzo.language.tile import tensor
from terrazzo.language.types import base_type
from terrazzo.language.values import composite, constexpr

_SETTINGS = (*LITERALS, constexpr, base_type)

#: The attributes by which Python's and terrazzo's own wrappers hold what they stand for.
_WRAPPERS: list[tuple[Any, tuple[str, ...]]] = [
    (types.MethodType, ("__func__", "__self__")),
    (types.BuiltinMethodType | types.MethodWrapperType, ("__self__",)),
    (staticmethod | classmethod, ("__func__",)),
    (property, ("fget",)),
    (functools.cached_property, ("func",)),
    (functools.partial | functools.partialmethod, ("func", "args", "keywords")),
    (collections.UserDict | collections.UserList, ("data",)),
    (collections.ChainMap, ("maps",)),
]
#: Library code reads these without the user's code naming them.
_IMPLIED_NAMES = ("__wrapped__", "_value_", "__getattr__", "_alternatives", "registry", "default_factory")
_MOST_COMPARED = 1024
_MEMO = type(functools.cache(id))
_CONTAINERS = tuple | list | dict | set | frozenset | collections.deque | types.MappingProxyType
_ARRAYS = np.ndarray | array.array | bytearray


class Reach:
    """Guards all that some objects lead to: code, closures, globals, items, and attributes that are named.

    Any name in the code may be an attribute of any object, so each object is searched for each name.
    """

    def __init__(self, guards: Guards, packages: Iterable[str], most: float = math.inf) -> None:
        """The code of an installed package is followed only if it is among `packages`.

        The search gives up, incomplete, after `most` objects and items.
        """
        self._guards, self._packages, self._budget = guards, set(packages), most
        #: Some code computes the names of attributes.
        self._is_reflective = False
        self._seen: dict[int, Any] = {}
        self._names = set(_IMPLIED_NAMES)
        #: Each object that has attributes, and the names that it has been searched for.
        self._holders: list[tuple[Any, set[str]]] = []
        #: False once something may rest on what no guard covers, such as a file or another package's state.
        self.is_complete = True

    def search(self, classes: Iterable[type]) -> Reach:
        """Have `follow` look for attributes in classes that are never called, so no special method runs."""
        self._holders += [(kind, set()) for kind in classes]
        return self

    def follow(self, values: Iterable[Any], names: Iterable[str] = ()) -> Reach:
        pending = list(values)
        self._names.update(names)
        while pending:
            while pending:
                if id(value := pending.pop()) not in self._seen:
                    self._seen[id(value)] = value
                    if not self._spend(_size(value)):
                        return self
                    pending += self._inside(value)
            if self._is_reflective:
                self._names.update(name for holder, _ in self._holders for name in self._settings(holder))
            for holder, searched in self._holders:
                pending += self._attributes(holder, self._names - searched)
                searched |= self._names
        return self

    @property
    def reached(self) -> Iterable[Any]:
        return self._seen.values()

    def _spend(self, count: int) -> bool:
        self._budget -= count
        self.is_complete &= self._budget >= 0
        return self._budget >= 0

    def _settings(self, holder: Any) -> list[str]:
        """The attributes that hold plain data. A computed name most likely means one of these."""
        state = getattr(holder, "__dict__", {}) if self._is_users(holder) else {}
        return [name for name in state if name[:2] != "__" and isinstance(state[name], _SETTINGS)]

    def _is_users(self, holder: Any) -> bool:
        return self._is_followed(holder) or isinstance(holder, types.SimpleNamespace)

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
        if isinstance(value, contextvars.ContextVar):
            self._guards.probe(read := functools.partial(value.get, MISSING))
            return [read()]
        held = [
            getattr(value, name) for kind, names in _WRAPPERS if isinstance(value, kind) for name in names
        ]
        if isinstance(value, types.BuiltinMethodType):
            self.is_complete &= is_pure(value)
        if held and not self._is_followed(value):
            return held
        if isinstance(value, _MEMO):  # once it is cleared, it may remember something else
            size = value.cache_info().currsize
            self._guards.expect(lambda: value.cache_info().currsize >= size)
        self._holders.append((value, set()))
        if isinstance(value, types.ModuleType):
            return ()
        is_followed = self._is_followed(value)
        if isinstance(value, types.FunctionType) and is_followed:
            return self._function(value)
        is_transparent = isinstance(value, _CONTAINERS | _ARRAYS | composite | types.SimpleNamespace)
        self.is_complete &= is_followed or is_inert(value) or (is_transparent and is_pure(value))
        if isinstance(value, type):
            # Python calls special methods itself, with no name in the code to show it.
            members = vars(value).items() if is_followed else ()
            self._names.update(name for name, member in members if name[:2] == "__" and callable(member))
            return [*self._bases(value), *self._bases(type(value))]
        if is_followed and not isinstance(value, composite):
            self._guards.attribute(value, "__class__", type(value))
        return [*held, *self._items(value), *[type(value)] * is_followed]

    def _items(self, value: Any) -> Iterable[Any]:
        if isinstance(value, tuple | frozenset):
            return value
        if isinstance(value, composite):
            return value._parts()
        if isinstance(value, dict | types.MappingProxyType):
            return self._guards.contents(value, lambda table: itertools.chain(table, table.values()))
        if isinstance(value, list | set | collections.deque):
            return self._guards.contents(value, iter)
        if isinstance(value, np.ndarray) and value.dtype == object:
            return self._guards.contents(value, lambda cells: cells.flat)
        if isinstance(value, _ARRAYS):
            self._snapshot(value, lambda: (np.shape(value), np.asarray(value).tobytes()))
        elif hasattr(value, "__dlpack__") and hasattr(value, "tolist"):
            # Reading a large tensor would take longer than the kernel, so its own count of writes stands in.
            is_counted = _size(value) > _MOST_COMPARED and isinstance(_version(value), int)
            self._snapshot(value, (lambda: (value.shape, _version(value))) if is_counted else value.tolist)
        return ()

    def _snapshot(self, value: Any, take: Callable[[], Any]) -> None:
        self._guards.result(id(value), take, take())

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._guards.attribute(function, name, getattr(function, name))
        yield from (function.__defaults__, function.__kwdefaults__)
        names = names_in(function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # its variable is not bound yet
                if name in names.closure:
                    yield self._guards.watch(cell, "cell_contents")
        self._names |= names.attributes
        self._is_reflective |= names.is_reflective
        self.is_complete &= not names.is_reflective
        for name in names.globals:
            value = self._guards.entry(function.__globals__, name)
            yield vars(builtins).get(name) if value is MISSING else value
        yield from map(sys.modules.get, names.modules)

    def _bases(self, kind: type) -> list[type]:
        return [base for base in kind.__mro__ if self._is_followed(base)]

    def _attributes(self, holder: Any, names: set[str]) -> Iterator[Any]:
        """No property or `__getattr__` is run: the guards on its code stand for its result."""
        bases = self._bases(holder if isinstance(holder, type) else type(holder))
        members = names & {name for base in bases for name in vars(base)}
        if isinstance(holder, type):
            for name in members:
                yield (member := _member(holder, name))
                if not (self._is_followed(type(member)) and hasattr(member, "__get__")):
                    self._guards.attribute(holder, name, getattr(holder, name, MISSING))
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
            if self._is_users(holder):
                self._guards.length(state)  # code may look for an attribute that is set only later
            # An attribute that is set later would hide its class's, so its absence is guarded too.
            for name in (names & state.keys()) | {name for name in members if name[:2] != "__"}:
                yield self._guards.entry(state, name)


def _version(tensor: Any) -> int | None:
    try:
        return tensor._version
    except (AttributeError, RuntimeError):  # torch counts nothing in inference mode
        return None


def _size(value: Any) -> int:
    """Roughly what guarding it costs a launch, in guards."""
    if isinstance(value, _CONTAINERS):
        return 1 + len(value)
    if isinstance(value, _ARRAYS):
        return 1 + np.size(value) // 64
    return math.prod(getattr(value, "shape", ())) if hasattr(type(value), "__dlpack__") else 1


def _member(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)
