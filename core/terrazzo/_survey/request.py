"""What the command asks of the program's processes, through the environment."""

from __future__ import annotations

import functools
import json
import os
from typing import Any, NamedTuple

from terrazzo._survey import VARIABLE
from terrazzo.errors import TargetError
from terrazzo.plugin import Target
from terrazzo.plugin.registry import registry
from terrazzo.runtime.driver import SimulatorDriver


class Chip(SimulatorDriver):
    """A chip to compile for, as the driver that answers a program's questions about it.

    It is written as an architecture's name, or as `sm90@132` for a device of that many multiprocessors.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.name, has_count, count = text.partition("@")
        self.target = registry().parse_architecture(self.name)
        if has_count and not (count.isdecimal() and int(count)):
            raise TargetError(f"in {text!r}, a number of multiprocessors must follow the @, as in sm90@132")
        self._properties = {"multiprocessor_count": int(count)} if count else {}
        self.is_gpu = registry().family_of(self.target).simulated_chip is not None

    def get_current_target(self) -> Target:
        return self.target

    def get_device_properties(self, device: int) -> dict[str, Any]:
        return super().get_device_properties(device) | self._properties


class Request(NamedTuple):
    #: Where the findings go.
    folder: str
    chips: list[Chip]
    wants_binaries: bool

    def publish(self) -> None:
        """To the processes that start from now on."""
        os.environ[VARIABLE] = json.dumps([self.folder, [x.text for x in self.chips], self.wants_binaries])


#: The program may clear its environment.
_INHERITED = os.environ.get(VARIABLE, "")


@functools.cache
def received() -> Request:
    """A process that was asked nothing has no chips."""
    folder, chips, wants_binaries = json.loads(_INHERITED) if _INHERITED else ("", [], False)
    return Request(folder, [*map(Chip, chips)], wants_binaries)
