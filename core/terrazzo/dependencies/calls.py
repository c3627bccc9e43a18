"""Calls of plain Python on compile-time values, which a launch can make again without the front end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from terrazzo.dependencies.guards import NEVER, Guards, is_same
from terrazzo.dependencies.origins import LITERALS
from terrazzo.dependencies.reach import Reach
from terrazzo.language.builtins.core import active_semantic
from terrazzo.language.values import unwrap

#: Beyond so many objects, guards take longer than most calls do.
_MOST_OBJECTS = 256
#: State that has changed so often is not worth new guards.
_MOST_RENEWALS = 16


class Call(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    target: Any
    result: Any

    def again(self) -> Any:
        """Make the call where `tl.target_info` answers as it did while the kernel compiled."""
        token = active_semantic.set(SimpleNamespace(target=self.target))
        try:
            return self.function(*self.args, **self.kwargs)
        finally:
            active_semantic.reset(token)

    def holds(self) -> bool:
        return is_same(self.again(), self.result)

    def is_repeatable(self) -> bool:
        """False if it gives another result each time, as when it makes a closure."""
        try:
            return self.holds() or is_same(self.again(), self.again())
        except Exception:
            return False


class Calls:
    """Guards the results of calls. `reads` guard all else that the front end has read.

    A call is made again only if something within its reach has changed, or if no guard can cover that.
    """

    def __init__(self, calls: Iterable[Call], reads: Guards, packages: set[str], names: set[str]) -> None:
        self._calls, self._packages, self._names = list(calls), packages, names
        self._reads = Guards()
        self._reads.update(reads)
        self._renewals = 0

    def guard(self, guards: Guards) -> None:
        is_covered: dict[tuple[int, ...], bool] = {}
        reached = []
        for call in self._calls:
            given = [call.function, *call.args, *call.kwargs.values()]
            objects = [each for each in given if type(unwrap(each)) not in LITERALS]
            if (key := tuple(map(id, objects))) not in is_covered:
                is_covered[key] = self._renewals < _MOST_RENEWALS and self._can_cover(objects)
            if is_covered[key] or not call.is_repeatable():
                reached += objects
            else:
                guards.expect(call.holds)
        Reach(guards, self._packages).follow(reached, self._names)

    def _can_cover(self, objects: list[Any]) -> bool:
        return Reach(Guards(), self._packages, _MOST_OBJECTS).follow(objects, self._names).is_complete

    def renewed(self) -> Guards:
        """Guards in place of those that failed, or `NEVER` if a result has changed.

        The old ones cannot stay even then: a call may put back what failed, as when it fills a memo.
        """
        with contextlib.suppress(Exception):  # the front end will meet it too, and report it
            if self._reads.hold():
                self._renewals += 1
                (guards := Guards()).update(self._reads)
                self.guard(guards)  # first, so that they notice a change that is made meanwhile
                return guards if all(map(Call.holds, self._calls)) else NEVER
        return NEVER
