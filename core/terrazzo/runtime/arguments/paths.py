"""Arguments may be nested tuples. A path is a parameter's position, and then an index into each tuple."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Path = tuple[int, ...]


def nodes(items: Iterable[Any], at: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every item at every depth, with its path. A tuple comes before its own items."""
    for index, item in enumerate(items):
        yield (*at, index), item
        if isinstance(item, tuple):
            yield from nodes(item, (*at, index))


def leaves(items: Iterable[Any]) -> dict[Path, Any]:
    """The items that are not tuples, in order."""
    return {path: item for path, item in nodes(items) if not isinstance(item, tuple)}


def follow(arguments: Any, path: Path) -> Any:
    for index in path:
        arguments = arguments[index]
    return arguments


def argument_name(names: Sequence[str], path: Path) -> str:
    return names[path[0]] + "".join(f"[{index}]" for index in path[1:])


def like_tuple(kind: type, items: Sequence[Any]) -> tuple[Any, ...]:
    """A tuple of `items`, which has the field names of `kind` if that has any."""
    return tuple.__new__(kind, items) if hasattr(kind, "_fields") else tuple(items)
