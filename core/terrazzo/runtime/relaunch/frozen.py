"""Compile-time constants as a compiled kernel remembers them: immutable, and comparable in any process.

Bundles store these, so unlike the cache's keys they owe nothing to the release or to where files lie.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import enum
import functools
import hashlib
import inspect
import numbers
import re
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from terrazzo.errors import CompilationError
from terrazzo.language.core import constexpr, dtype
from terrazzo.language.function import SourceFunction
from terrazzo.language.reflection import closure_of, code_within, globals_of, nested_code, state_of
from terrazzo.runtime.arguments.constants import plain
from terrazzo.runtime.arguments.paths import Path
from terrazzo.runtime.arguments.tensors import is_array_type, is_tensor_type

_LITERALS = (bool, int, float, str, type(None))
#: What these packages define is known by its name.
_LIBRARIES = sys.stdlib_module_names | {"terrazzo", "triton", "numpy", "torch", "ml_dtypes"}
#: The most plain functions and classes to follow, nearest first, or one call would take in a package.
_MOST_DEFINITIONS = 64
#: What is nested deeper than this is opaque, for a list may hold itself.
DEEPEST = 12
_METHODS = types.FunctionType | SourceFunction | staticmethod | classmethod | property


@dataclass(frozen=True)
class Opaque:
    """A constant that is kept only as its `fingerprint`, such as a function or an enum's member."""

    name: str | None
    digest: str
    #: Early bundles have digests that cannot be made again, which leaves only the name to go by.
    is_comparable: bool = True

    def __repr__(self) -> str:
        return self.name or "<object>"


def freeze_constants(constants: Mapping[Path, Any]) -> dict[Path, Any]:
    return {path: freeze(value) for path, value in constants.items()}


def freeze(value: Any, depth: int = 0) -> Any:
    """A literal, a dtype, an `Opaque`, or a tuple of those. Named tuples lose the names of their fields."""
    value = plain(value)
    if type(value) in (*_LITERALS, dtype, Opaque):
        return value
    if isinstance(value, tuple | list) and depth < DEEPEST and not any(_members(type(value))):
        return tuple(freeze(item, depth + 1) for item in value)
    return Opaque(_name_of(value), fingerprint(value))


def is_same(frozen: Any, given: Any) -> bool:
    """As for a launch, 2 is not 2.0, nor 1 True, nor 0.0 -0.0."""
    if type(frozen) is type(given) is int:
        return frozen == given
    if frozen is given:
        return True
    given = plain(given)
    if isinstance(frozen, tuple):
        is_alike = isinstance(given, tuple | list) and len(given) == len(frozen)
        return is_alike and all(map(is_same, frozen, given))
    if not isinstance(frozen, Opaque):
        return type(frozen) is type(given) and repr(frozen) == repr(given)
    if frozen.name != _name_of(given):
        return False
    if isinstance(given, Opaque):
        return frozen == given
    return frozen.digest == fingerprint(given) if frozen.is_comparable else frozen.name is not None


def _name_of(value: Any) -> str | None:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, Opaque):
        return value.name
    return str(value) if isinstance(value, dtype) else getattr(value, "__name__", None)


def fingerprint(value: Any) -> str:
    """A digest of what a value holds and, for functions and classes, of their code and all that it names."""
    words: list[str] = []
    #: Each object's place among the words. The object is kept too, or another could take its id.
    seen: dict[int, tuple[int, Any]] = {}
    pending, definitions = collections.deque([value]), 0
    while pending:
        item = pending.popleft()
        item = item.value if isinstance(item, constexpr) else item
        if type(item) in (*_LITERALS, bytes) or isinstance(item, dtype):
            words.append(repr(item))
        elif id(item) in seen:
            words.append(f"as {seen[id(item)][0]}")
        else:
            if not isinstance(item, tuple):  # whether equal tuples are one object is Python's choice
                seen[id(item)] = len(words), item
            is_python = isinstance(item, type | types.FunctionType) and not _is_library(item.__module__)
            definitions += is_python
            parts = [item.__name__] if is_python and definitions > _MOST_DEFINITIONS else list(_parts(item))
            words.append(f"{len(parts)} parts")
            pending += parts
    return hashlib.sha256("\0".join(words).encode(errors="backslashreplace")).hexdigest()[:32]


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, type | SourceFunction | types.FunctionType | types.BuiltinFunctionType):
        if _is_library(module := value.__module__ or "builtins"):
            # A library may move a function between its modules. `tl.extra` has namesakes of those in `tl`.
            return module.partition(".")[0], ".extra" in module, value.__name__
        return [value.__name__, *(_members(value) if isinstance(value, type) else _definition(value))]
    if isinstance(value, types.ModuleType):
        public = [name for name in vars(value) if name[:2] != "__"]
        return [value.__name__] if _is_library(value.__name__) else _attributes(value, public)
    if code := code_within(value):
        return code
    if isinstance(value, enum.Enum):
        return type(value), value.name, value.value
    if isinstance(value, set | frozenset):  # its order differs between processes
        return sorted(map(fingerprint, value))
    if isinstance(value, tuple | list | dict):
        items = value.items() if isinstance(value, dict) else value
        return type(value), *getattr(value, "_fields", ()), *items
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return _state(value)


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in _LIBRARIES or package.startswith("terrazzo_")


def _state(value: Any) -> Iterator[Any]:
    kind = type(value)
    yield kind
    if is_array_type(kind):
        yield str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()
    if is_tensor_type(kind):
        return
    if _is_library(kind.__module__) and kind is not types.SimpleNamespace:  # its state is private
        yield getattr(value, "__wrapped__", None) or re.sub(r" at 0x\w+", "", repr(value))
        return
    for name, item in sorted(state_of(value).items()):
        if not isinstance(getattr(kind, name, None), functools.cached_property):
            yield name, item
    if isinstance(value, numbers.Number | str):
        yield repr(value)


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """What its authors gave to a class, as opposed to what Python generates."""
    for base in kind.__mro__:
        for name, member in () if _is_library(base.__module__) else sorted(vars(base).items()):
            if name.startswith("__") or (name[0] == "_" and issubclass(kind, tuple | enum.Enum)):
                code = getattr(member, "__code__", None)
                is_own = code and code.co_filename[0] != "<" and not _is_library(member.__module__)
                if is_own or isinstance(member, SourceFunction):
                    yield name, member
            elif name[:4] != "_abc" and (isinstance(member, _METHODS) or not _is_accessor(member)):
                yield name, member


def _is_accessor(member: Any) -> bool:
    return inspect.isdatadescriptor(member) and _is_library(type(member).__module__)


def _definition(function: Any) -> Iterator[Any]:
    """A function's code, its defaults, and the values of the names that it takes from outside."""
    is_kernel_code = isinstance(function, SourceFunction)
    python = inspect.unwrap(function.fn) if is_kernel_code else function
    if is_kernel_code:
        with contextlib.suppress(CompilationError):  # one whose source is gone then equals no other
            yield _syntax(function.src)
        yield from function._alternatives
    if not isinstance(python, types.FunctionType):
        return
    if not is_kernel_code:
        yield python.__code__
    yield python.__defaults__, python.__kwdefaults__
    attributes = {name for code in nested_code(python.__code__) for name in code.co_names}
    for name, item in sorted((dict(globals_of(python)) | closure_of(python)).items()):
        yield name, _attributes(item, attributes) if isinstance(item, types.ModuleType) else item


def _attributes(module: types.ModuleType, names: Collection[str], within: tuple[Any, ...] = ()) -> list[Any]:
    """A module's attributes that have these names, and likewise those of the modules among them."""
    if _is_library(module.__name__) or module in within:
        return [module.__name__.rpartition(".")[2]]
    found = [(name, vars(module)[name]) for name in sorted(names) if name in vars(module)]
    return [
        (name, _attributes(item, names, (*within, module)) if isinstance(item, types.ModuleType) else item)
        for name, item in found
    ]


@functools.lru_cache(maxsize=256)
def _syntax(source: str) -> str:
    """Source without its comments and layout. Unlike `ast.dump`, it is the same in every Python."""

    def spell(node: Any) -> Any:
        if isinstance(node, ast.AST):
            fields = [(name, spell(item)) for name, item in ast.iter_fields(node) if item not in (None, [])]
            return type(node).__name__, sorted(fields)
        return [*map(spell, node)] if isinstance(node, list) else node

    return repr(spell(ast.parse(source)))
