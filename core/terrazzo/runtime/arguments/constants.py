"""Compile-time constants as text, for keys."""

from __future__ import annotations

import contextlib
import enum
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from terrazzo.dependencies import Guards
from terrazzo.language.core import constexpr, dtype
from terrazzo.language.definition import is_stable
from terrazzo.language.function import SourceFunction
from terrazzo.language.reflection import closure_of, code_within, members_of, state_of

_LITERALS = frozenset([bool, int, float, str, bytes, type(None)])
_DATA = int | float | str | bytes | None | tuple | enum.Enum | constexpr | dtype | SourceFunction
_CONTAINERS = list | dict | set | frozenset
_METHODS = types.FunctionType | staticmethod | classmethod | property | functools.cached_property
_FIXED = enum.Enum | types.CodeType | types.BuiltinFunctionType | staticmethod | classmethod | property
_IMMUTABLE_TYPE = 1 << 8
_MOST_MEMBER_KEYS = 1024

#: By the `id` of an enum's member: its key, what that depends on, and the member, which is thereby kept.
_member_keys: dict[int, tuple[str, Guards, enum.Enum]] = {}


def plain(value: Any) -> Any:
    """A constant without its wrapping, be that `tl.constexpr`, a NumPy scalar or a tensor with no axes."""
    if isinstance(value, constexpr):
        return plain(value.value)
    return value.item() if hasattr(value, "dtype") and getattr(value, "shape", None) == () else value


def constant_key(value: Any, seen: list[int] | None = None, met: list[Any] | None = None) -> str:
    """Text that differs for values that a kernel could tell apart, as 2 and 2.0, and has no `id` in it.

    `seen` has the ids of the objects that hold this one, and of the definitions that are spelt out already.
    `met` is given each object that the text is made from, but for literals and types of elements.
    """
    kind = type(value)
    if kind in _LITERALS:
        return repr(value)
    if kind is dtype:
        return value.name
    if isinstance(value, constexpr):
        return constant_key(value.value, seen, met)
    if isinstance(value, dtype):
        return f"dtype {value!r}"
    if met is not None:
        met.append(value)
    elif seen is None and isinstance(value, enum.Enum):
        return _member_key(value)
    if isinstance(value, SourceFunction):
        return f"function {value.cache_key}"
    seen = [] if seen is None else seen
    if id(value) in seen:
        return f"cycle {seen.index(id(value))}"
    seen.append(id(value))
    try:
        if isinstance(value, set | frozenset):  # its order differs between processes
            keys = sorted(constant_key(item, seen.copy(), met) for item in value)
        else:
            keys = [constant_key(part, seen, met) for part in _parts(value)]
        for name, item in () if kind in (tuple, list, dict) else _surroundings(value):
            with contextlib.suppress(TypeError):  # a member or a global with no key is left out
                keys.append(f"{name}={constant_key(item, seen, met)}")
    finally:
        if not isinstance(value, type | types.FunctionType) or is_stable(value):
            seen.remove(id(value))
    return f"{kind.__qualname__}({', '.join(keys)})"


def key_and_named(value: Any) -> tuple[str, list[Any]]:
    """Its key, and the @jit functions and the modules in it, of which that text cannot tell everything."""
    met: list[Any] = []
    key = constant_key(value, met=met)
    return key, [each for each in met if isinstance(each, SourceFunction | types.ModuleType)]


def _member_key(member: enum.Enum) -> str:
    """The key of an enum's member spells out its class, which takes far longer than a launch."""
    key, guards, _ = _member_keys.get(id(member), ("", None, None))
    if guards is None or not guards.hold():
        met: list[Any] = []
        key, guards = constant_key(member, met=met), Guards()
        if all(_guard(guards, each) for each in met) and len(_member_keys) < _MOST_MEMBER_KEYS:
            _member_keys[id(member)] = key, guards, member
    return key


def _guard(guards: Guards, value: Any) -> bool:
    """Guard what `constant_key` has read of an object itself. False if that cannot be done."""
    if isinstance(value, types.FunctionType) and not value.__closure__:
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            guards.watch(value, name)
        for name in _names(value.__code__):
            guards.entry(value.__globals__, name)
    elif isinstance(value, type):
        for base in value.__mro__:
            if not is_stable(base):
                guards.contents(base, lambda each: vars(each).values())
    elif type(value) is dict:
        guards.contents(value, lambda table: [*table, *table.values()])
    elif type(value) in (list, set):
        guards.contents(value, iter)
    else:
        return type(value) in (tuple, frozenset) or isinstance(value, _FIXED)
    return True


def _parts(value: Any) -> Any:
    """What an object holds. Each part must have a key."""
    if isinstance(value, tuple | list):
        return [*getattr(value, "_fields", ()), *value]
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, enum.Enum):
        return value.name, value.value
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.BuiltinFunctionType):
        return value.__module__, value.__qualname__
    if isinstance(value, type | types.FunctionType):
        has_code = isinstance(value, types.FunctionType) and not is_stable(value)
        return value.__module__, value.__qualname__, value.__name__, not has_code or _code(value)
    if code := code_within(value):
        return code
    if hasattr(value, "__dlpack__") or hasattr(value, "data_ptr"):
        if getattr(value, "shape", None) != ():
            raise TypeError("a tensor cannot be a compile-time constant; remove `tl.constexpr`")
        return str(value.dtype), value.item()
    # A repr may leave things out or hold an address, so it counts only where there is nothing else.
    text = "" if _is_written_in_python(type(value)) else repr(value)
    if " at 0x" in text:
        raise TypeError(f"{value!r} cannot be a compile-time constant: it has no content to key on")
    return [type(value), text, *state_of(value).items()]


def _is_written_in_python(kind: type) -> bool:
    """A class in C that cannot be called, such as `torch.dtype`, has no `__new__` of its own either."""
    bases = kind.__mro__[:-1] or [object]
    return kind.__new__ is object.__new__ and not any(base.__flags__ & _IMMUTABLE_TYPE for base in bases)


def _code(function: Any) -> list[Any]:
    cells = [*closure_of(function).values()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells]


def _surroundings(value: Any) -> Iterable[tuple[str, Any]]:
    """What else a kernel can reach through an object, by name: members, and the globals of a function."""
    if isinstance(value, tuple | enum.Enum | _CONTAINERS):
        state = {} if isinstance(value, enum.Enum) else getattr(value, "__dict__", {})
        return [*_added_members(type(value)), *state.items()]
    if not isinstance(value, type | types.FunctionType | types.ModuleType) or is_stable(value):
        return ()
    if isinstance(value, type):
        return _members(value)
    if isinstance(value, types.ModuleType):
        return [item for item in vars(value).items() if item[0][:2] != "__" and isinstance(item[1], _DATA)]
    read = [name for name in dict.fromkeys(_names(value.__code__)) if name in value.__globals__]
    return [(name, item) for name in read if _is_followed(item := value.__globals__[name], value.__module__)]


def _is_followed(item: Any, module: str) -> bool:
    """Objects from other modules are not, or a key would take in whole libraries."""
    return isinstance(item, _DATA | _CONTAINERS) or getattr(item, "__module__", None) == module


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    for base, name, member in members_of(kind, is_stable):
        member = getattr(member, "device_function", member)
        is_code = isinstance(member, _METHODS | SourceFunction)
        if is_code or (not name.startswith("__") and _is_followed(member, base.__module__)):
            yield name, member


@functools.lru_cache(maxsize=256)
def _added_members(kind: type) -> list[tuple[str, Any]]:
    """What its author gave to a class of tuples or an enum, as opposed to what Python generates."""
    return [
        (name, member)
        for name, member in _members(kind)
        if not isinstance(member, kind)
        and (name[0] != "_" or getattr(member, "__module__", None) == kind.__module__)
    ]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
