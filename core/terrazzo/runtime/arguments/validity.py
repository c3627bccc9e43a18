"""Whether a kernel in memory is still what compiling its function would give."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from terrazzo.dependencies import Record
from terrazzo.dependencies.guards import NEVER, is_same
from terrazzo.language.function import SourceFunction
from terrazzo.runtime.arguments.constants import key_and_named
from terrazzo.runtime.arguments.paths import Path, follow


class Validity:
    """Whether the guards hold, and a launch passes the very functions and modules that they watch.

    Two functions with the same source have one key, but need not have the same globals.
    """

    def __init__(self, record: Record, constants: Mapping[Path, Any]) -> None:
        self.guards, self.global_constants = record.guards, record.constants
        self._calls = record.calls
        #: The constexpr arguments that are or hold functions and modules, with those.
        self._passed = [(path, x, named) for path, x in constants.items() if (named := key_and_named(x)[1])]

    def holds(self, arguments: Any, find: Callable[[Any, Path], Any] = follow) -> bool:
        """`find(arguments, path)` is one of the launch's constants."""
        for path, constant, named in self._passed:
            if (given := find(arguments, path)) is not constant and key_and_named(given)[1] != named:
                return False
        return self.guards.hold() or self._renew()

    def _renew(self) -> bool:
        if self._calls is None:
            return False
        self.guards = self._calls.renewed()
        return self.guards is not NEVER

    def __reduce__(self) -> tuple[Any, ...]:
        return unconditional, ()


def unconditional() -> Validity:
    """That of a kernel that has no function in this process, such as one that was pickled."""
    return Validity(Record(), {})


def check_global_constants(fn: SourceFunction) -> None:
    """A global constant that changes is an error, as in Triton: each change would cost a compilation."""
    for (name, _), (old, namespace) in list(fn.used_global_vals.items()):
        if not is_same(new := namespace.get(name, old), old):
            raise RuntimeError(
                f"Global variable {name} has changed since we compiled this kernel, from {old!r} to {new!r}. "
                f"Pass it to {fn.__name__} as a `tl.constexpr` argument instead."
            )
