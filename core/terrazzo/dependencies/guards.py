"""Tests, cheap enough for every launch, that Python's state is as it was when it was read."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from terrazzo.language.function import MISSING
from terrazzo.language.values import constexpr

#: For each table of `Guards`, the test of one row.
_TESTS = {
    "entries": "{}.get({}, MISSING) is {}",
    "attributes": "getattr({}, {}) is {}",
    "lengths": "len({}) == {}",
    "elements": "{}[{}] is {}",
    "probes": "{}() is {}",
}
#: A longer list is compared by one probe, which loops in C.
_MOST_ELEMENTS = 16


class Guards:
    """A guard that fails only makes the slow path run again, so one too many costs time and nothing else.

    Each table's rows end with what is expected, which but for a length is that very object. `hold` tests
    the rows in Python, and a native recipe has an instruction for each kind.
    """

    def __init__(self) -> None:
        #: A dict and a key. An absent key gives `MISSING`.
        self.entries: dict[Hashable, tuple[dict[Any, Any], Any, Any]] = {}
        #: An object and a name.
        self.attributes: dict[Hashable, tuple[Any, str, Any]] = {}
        #: A plain list or dict.
        self.lengths: dict[Hashable, tuple[Any, int]] = {}
        #: One of the lists in `lengths`, and an index.
        self.elements: dict[Hashable, tuple[list[Any], int, Any]] = {}
        #: A function to call.
        self.probes: dict[Hashable, tuple[Callable[[], Any], Any]] = {}

    def update(self, other: Guards) -> None:
        for name in _TESTS:
            # Two guards on one thing may expect different objects, and then both must be kept.
            vars(self)[name].update((tuple(map(id, row)), row) for row in vars(other)[name].values())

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

    def watch(self, owner: Any, name: str) -> Any:
        """Read an attribute, and expect it to stay."""
        self.attribute(owner, name, value := getattr(owner, name))
        return value

    def probe(self, function: Callable[[], Any]) -> None:
        """Call `function`, and expect that very result from now on."""
        self.probes.setdefault(function, (function, function()))

    def expect(self, test: Callable[[], bool]) -> None:
        self.probes[id(test)] = test, True

    def length(self, container: Any) -> int:
        if type(container) in (list, dict):
            self.lengths.setdefault(id(container), (container, len(container)))
        elif type(container) is not tuple:
            self.result((id(container), len), container.__len__, len(container))
        return len(container)

    def result(self, key: Hashable, compute: Callable[[], Any], value: Any) -> None:
        """Expect `compute()` to keep giving `value`, unless it never gives the same twice."""
        with contextlib.suppress(Exception):
            if key not in self.probes and is_same(compute(), compute()):
                self.probes[key] = lambda: is_same(compute(), value), True

    def contents(self, container: Any, items: Callable[[Any], Iterable[Any]]) -> list[Any]:
        """Read `items(container)`, and expect those very objects from now on."""
        held = list(items(container))
        if type(container) is list and items is iter and len(held) <= _MOST_ELEMENTS:
            self.lengths.setdefault(id(container), (container, len(held)))
            for index, item in enumerate(held):
                self.elements.setdefault((id(container), index), (container, index, item))
            return held

        def probe() -> bool:
            now = list(items(container))
            return len(now) == len(held) and all(map(operator.is_, now, held))

        self.probes.setdefault(id(container), (probe, True))
        return held

    @functools.cached_property
    def hold(self) -> Callable[[], bool]:
        """Tells whether every guard holds. Once this is read, no guard can be added."""
        tables = {name: types.MappingProxyType(vars(self)[name]) for name in _TESTS}
        vars(self).update(tables)
        operands = [operand for rows in tables.values() for row in rows.values() for operand in row]
        return _unrolled(*map(len, tables.values()))(*operands)


NEVER = Guards()
NEVER.expect(lambda: False)


@functools.lru_cache(maxsize=256)
def _unrolled(*counts: int) -> Callable[..., Callable[[], bool]]:
    """Makes `hold` from the operands of so many rows of each table. Loops would take twice as long.

    For one entry and one probe it tests `x0.get(x1, MISSING) is x2 and x3() is x4`.
    """
    tests = [test for test, count in zip(_TESTS.values(), counts, strict=True) for _ in range(count)]
    condition = " and ".join(tests) or "True"
    names = [f"x{number}" for number in range(condition.count("{}"))]
    source = f"""
def make({", ".join(names)}):
    def hold():
        try:
            return {condition.format(*names)}
        except Exception:  # the slow path will meet it again, and report it
            return False
    return hold
"""
    exec(source, namespace := {"MISSING": MISSING})
    return namespace["make"]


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
