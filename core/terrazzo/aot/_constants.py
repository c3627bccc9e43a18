"""Compile-time constants as a bundle keeps them, in a form that owes nothing to the cache's keys."""

from __future__ import annotations

import enum
import numbers
from dataclasses import dataclass
from typing import Any

from terrazzo.language.core import constexpr, dtype
from terrazzo.runtime.cache.keys import digest
from terrazzo.runtime.constants import constant_key


@dataclass(frozen=True)
class Opaque:
    """A constant that cannot be stored. A function, a class or an enum's member is still known by name."""

    name: str | None
    #: Tells those of one bundle apart.
    digest: str

    def __repr__(self) -> str:
        return self.name or "<object>"


def storable(value: Any) -> Any:
    """`value` as it comes back from a bundle."""
    value = _plain(value)
    if isinstance(value, tuple | list):
        return tuple(map(storable, value))
    if type(value) in (bool, int, float, str, type(None), dtype):
        return value
    try:
        return Opaque(_name_of(value), digest(constant_key(value))[:16])
    except TypeError:  # a default that no kernel can be compiled for, such as a sentinel
        return Opaque(None, "")


def is_same(stored: Any, given: Any) -> bool:
    """As for a launch, 2 is not 2.0, nor 1 True."""
    if type(stored) is type(given) is int or stored is given:
        return stored == given
    given = _plain(given)
    if isinstance(stored, Opaque):
        named = stored.name is not None and stored.name == _name_of(given)
        return stored == given if isinstance(given, Opaque) else named
    if isinstance(stored, tuple):
        is_alike = isinstance(given, tuple | list) and len(given) == len(stored)
        return is_alike and all(map(is_same, stored, given))
    return type(stored) is type(given) and repr(stored) == repr(given)


def _plain(value: Any) -> Any:
    if isinstance(value, constexpr):
        return _plain(value.value)
    is_numpy_scalar = isinstance(value, numbers.Number) or getattr(value, "shape", None) == ()
    return value.item() if is_numpy_scalar and hasattr(value, "item") else value


def _name_of(value: Any) -> str | None:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return str(value) if isinstance(value, dtype) else getattr(value, "__name__", None)


def encode(value: Any) -> Any:
    match value:
        case tuple():
            return [*map(encode, value)]
        case float():  # JSON has no infinity
            return {"float": value.hex()}
        case dtype():
            return {"dtype": value.name}
        case Opaque():
            return {"opaque": value.name, "digest": value.digest}
    return value


def decode(data: Any) -> Any:
    match data:
        case list():
            return tuple(map(decode, data))
        case {"float": text}:
            return float.fromhex(text)
        case {"dtype": name}:
            return dtype(name)
        case dict():
            return Opaque(data["opaque"], data["digest"])
    return data
