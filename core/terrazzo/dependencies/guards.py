"""Tests, cheap enough for every launch, that Python's state is as the front end found it."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from terrazzo.language.function import MISSING
from terrazzo.language.values import constexpr


class Guards:
    """A guard that fails only makes the front end run again, so one too many costs time and nothing else.

    A native launch tests `entries` and `attributes` itself, and calls back for the probes.
    """

    def __init__(self) -> None:
        #: A dict, a key, and the object under it or `MISSING`.
        self.entries: dict[Hashable, tuple[dict[Any, Any], Any, Any]] = {}
        #: An object, a name, and the object that is its attribute.
        self.attributes: dict[Hashable, tuple[Any, str, Any]] = {}
        self.probes: dict[Hashable, Callable[[], bool]] = {}

    def entry(self, table: dict[Any, Any], key: Any) -> Any:
        """Read `table[key]`, or else `MISSING`, and expect that very object from now on."""
        value = table.get(key, MISSING)
        self.entries.setdefault((id(table), key), (table, key, value))
        return value

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        """Expect the attribute to stay `value`, or to stay absent if that is `MISSING`."""
        if value is not MISSING and getattr(owner, name, MISSING) is getattr(owner, name, None):
            self.attributes.setdefault((id(owner), name), (owner, name, value))
        else:
            self.result((id(owner), name), functools.partial(getattr, owner, name, MISSING), value)

    def result(self, key: Hashable, compute: Callable[[], Any], value: Any) -> None:
        """Expect `compute()` to keep giving `value`, unless it never gives the same twice."""
        with contextlib.suppress(Exception):
            if key not in self.probes and is_same(compute(), compute()):
                self.probes[key] = lambda: is_same(compute(), value)

    def contents(self, container: Any, items: Callable[[Any], Iterable[Any]]) -> list[Any]:
        """Read `items(container)`, and expect those very objects from now on."""
        held = list(items(container))

        def probe() -> bool:
            now = list(items(container))
            return len(now) == len(held) and all(map(operator.is_, now, held))

        self.probes.setdefault(id(container), probe)
        return held

    def hold(self) -> bool:
        for table, key, value in self.entries.values():
            if table.get(key, MISSING) is not value:
                return False
        try:
            for owner, name, value in self.attributes.values():
                if getattr(owner, name) is not value:
                    return False
            return not self.probes or self.probes_hold()
        except Exception:  # the front end will meet it again, and report it with the kernel's line
            return False

    def probes_hold(self) -> bool:
        return all(probe() for probe in self.probes.values())


def is_same(first: Any, second: Any) -> bool:
    """Equality as a kernel sees it: 2 is not 2.0, 0.0 is not -0.0, and a NaN is itself."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, dict):
        return is_same([*first.items()], [*second.items()])
    if isinstance(first, float):
        return first.hex() == second.hex()
    if hasattr(first, "tolist"):
        return first.dtype == second.dtype and is_same(first.tolist(), second.tolist())
    if (isinstance(first, constexpr) or not callable(first)) and hasattr(first, "__dict__"):
        return is_same(vars(first), vars(second))
    return bool(first == second)
