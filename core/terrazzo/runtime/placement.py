"""Where a launch runs, as its tensors decide, and what about them could forbid it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from terrazzo.plugin import Grid
from terrazzo.runtime.arguments import Path, Spec, leaves, views
from terrazzo.runtime.driver import Device, device_holding
from terrazzo.runtime.tensors import HOST, NOWHERE, Location


def argument_name(names: Sequence[str], path: Path) -> str:
    return names[path[0]] + "".join(f"[{index}]" for index in path[1:])


class Placement:
    """Follows from a launch's key. `device` is None if no tensor names one, and for the interpreter."""

    def __init__(
        self,
        kernel: str,
        names: Sequence[str],
        arguments: Sequence[Any],
        parts: Sequence[Any],
        interpret: bool,
    ) -> None:
        located: dict[Location, str] = {}
        #: The names of read-only arguments, by their positions among the flat values.
        self._read_only: dict[int, str] = {}
        position = 0
        for path, argument, part in leaves(arguments, parts):
            if isinstance(part, Spec):
                if part.location:
                    located.setdefault(part.location, argument_name(names, path))
                if part.read_only:
                    self._read_only[position] = argument_name(names, path)
                position += len(views(argument, part))
        self._without_memory = located.pop(NOWHERE, None)
        #: Whether `check` has anything to do.
        self.is_doubtful = bool(self._read_only or self._without_memory)

        places = [f"{name!r} is on {kind}" + f":{i}" * (kind != "cpu") for (kind, i), name in located.items()]
        if len(located) > 1:
            raise ValueError(f"the tensors of {kernel} must be on one device, but {' and '.join(places)}")
        if interpret and located.keys() - {HOST}:
            raise ValueError(f"the interpreter runs {kernel} on the host's memory, but {places[0]}")
        self.device: Device | None = None
        if located and not interpret:
            self.device = device_holding(*next(iter(located)))

    def check(self, kernel: str, written: Sequence[int], grid: Grid) -> None:
        if 0 in grid:
            return
        if self._without_memory:
            raise ValueError(
                f"argument {self._without_memory!r} of {kernel} has no memory, so only `warmup` can take it"
            )
        for position in written:
            if position in self._read_only:
                name = self._read_only[position]
                raise ValueError(f"argument {name!r} of {kernel} is read-only, and the kernel writes to it")
