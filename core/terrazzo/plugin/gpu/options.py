"""The compile options that every GPU checks."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from terrazzo.plugin.interfaces import OptionError, Options


@dataclass(frozen=True)
class GPUOptions(Options):
    """A subclass checks its own options in `__post_init__`."""

    def __post_init__(self) -> None:
        self.require_integer("num_warps", range(1, 33), power_of_two=True)
        self.require_integer("num_ctas", range(1, 17), power_of_two=True)
        self.require_integer("num_stages", range(65))

    def require_integer(self, name: str, within: range, power_of_two: bool = False) -> None:
        """Check an option, and make it a plain int."""
        given = getattr(self, name)
        value = operator.index(given) if hasattr(given, "__index__") else None
        if value is None or value not in within or (power_of_two and value & value - 1):
            kind = "a power of 2" if power_of_two else "an integer"
            raise OptionError(f"{name} must be {kind} from {within[0]} to {within[-1]}, not {given!r}")
        object.__setattr__(self, name, value)
