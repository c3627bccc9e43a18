"""Compile-time constants as text, for keys, and the check that those read from globals still hold."""

from __future__ import annotations

import enum
import types
from typing import Any

from terrazzo.language.core import constexpr, dtype
from terrazzo.language.dependencies import is_stable
from terrazzo.language.function import SourceFunction

_LITERALS = frozenset([bool, int, float, str, bytes, type(None)])
#: The members of a class, and the globals of a function, that count as a part of it.
_FOLLOWED = int | float | str | constexpr | dtype | SourceFunction


def constant_key(value: Any, within: tuple[int, ...] = ()) -> str:
    """Text that differs for values that a kernel could tell apart, as 2 and 2.0, and has no `id` in it."""
    kind = type(value)
    if kind in _LITERALS:
        return repr(value)
    if kind is dtype:
        return value.name
    if isinstance(value, constexpr):
        return constant_key(value.value, within)
    if isinstance(value, dtype):
        return f"dtype {value!r}"
    if isinstance(value, SourceFunction):
        return f"function {function_key(value)}"
    if id(value) in within:
        return f"cycle {within.index(id(value))}"
    within = (*within, id(value))
    return f"{kind.__qualname__}({', '.join([constant_key(part, within) for part in _parts(value)])})"


def _parts(value: Any) -> Any:
    """What an object's meaning rests on."""
    if isinstance(value, tuple | list):
        return [*getattr(value, "_fields", ()), *value]
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, set | frozenset):
        return sorted(map(constant_key, value))
    if isinstance(value, enum.Enum):
        return value.name, value.value
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.BuiltinFunctionType):
        return value.__module__, value.__qualname__
    if isinstance(value, type | types.FunctionType):
        return value.__module__, value.__qualname__, value.__name__, is_stable(value) or _definition(value)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if hasattr(value, "__dlpack__") or hasattr(value, "data_ptr"):
        if getattr(value, "shape", None) != ():
            raise TypeError("a tensor cannot be a compile-time constant; remove `tl.constexpr`")
        return str(value.dtype), value.item()
    # A repr may leave things out or hold an address, so it counts only where there is nothing else.
    slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ())]
    state = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    state |= getattr(value, "__dict__", {})
    is_python_class = type(value).__new__ is object.__new__ and type(value) is not object
    text = "" if is_python_class else repr(value)
    if " at 0x" in text:
        raise TypeError(f"{value!r} cannot be a compile-time constant: it has no content to key on")
    return [type(value), text, *state.items()]


def _definition(value: type | types.FunctionType) -> list[Any]:
    if isinstance(value, type):
        members = [item for base in value.__mro__ if not is_stable(base) for item in vars(base).items()]
        members = [(name, getattr(member, "device_function", member)) for name, member in members]
        kinds = _FOLLOWED | types.FunctionType | staticmethod | classmethod
        return [item for item in members if isinstance(item[1], kinds)]
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    read = [value.__globals__.get(name) for name in value.__code__.co_names]
    return [value.__code__, value.__defaults__, cells, [item for item in read if isinstance(item, _FOLLOWED)]]


def check_globals(fn: SourceFunction) -> None:
    """Raise if a global that went into `fn.cache_key` has changed: kernels have its old value."""
    for (name, _), (old, namespace) in fn.used_global_vals.items():
        new = namespace.get(name, old)
        if new is old or (type(new) is type(old) is constexpr and new.value is old.value):
            continue
        if type(new) is not type(old) or constant_key(new) != constant_key(old):
            raise RuntimeError(
                f"Global variable {name} has changed since we compiled this kernel, from {old!r} to {new!r}. "
                f"Pass it to {fn.__name__} as a `tl.constexpr` argument instead."
            )


def function_key(fn: SourceFunction) -> str:
    key = fn.cache_key
    check_globals(fn)
    return key
