"""Records: frozen dataclasses that have a text form, and so can be layouts, attributes and notes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)

RECORDS: dict[str, type] = {}
RECORD_NAMES: dict[type, str] = {}


def record(name: str) -> Callable[[_Class], _Class]:
    """Print the dataclass as `name(field=value, ...)`, and read that back. A plugin prefixes `name`."""

    def register(cls: _Class) -> _Class:
        RECORDS[name], RECORD_NAMES[cls] = cls, name
        return cls

    return register
