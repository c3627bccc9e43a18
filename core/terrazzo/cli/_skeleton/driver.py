"""Loads binaries and launches them. Programs run one after another, on the stand-in of `machine.py`."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from terrazzo.errors import OutOfResources
from terrazzo.plugin import DebugSites, Driver, Grid, Launcher, Metadata, Target

from . import machine
from .targets import NAME, TARGETS

#: One launch at a time, whichever thread makes it, is what makes atomics atomic.
_device = threading.Lock()


class DeviceDriver(Driver):
    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> Target:
        return TARGETS[NAME]

    def load(self, binary: bytes, metadata: Metadata, target: Target, device: int) -> Launcher:
        names, sites = dict(vars(machine)), DebugSites(metadata)
        exec(binary, names)

        def launch(grid: Grid, stream: int, args: Sequence[Any]) -> None:
            if metadata["launch_cooperative_grid"] and math.prod(grid) > 1:
                raise OutOfResources(math.prod(grid), 1, "programs that run at once", "Use a smaller grid.")
            values = list(map(machine.constant, args, metadata["parameters"]))
            with _device, np.errstate(all="ignore"):
                for z, y, x in np.ndindex(grid[::-1]):
                    names["run_program"]((x, y, z), grid, sites, *values)

        return launch
