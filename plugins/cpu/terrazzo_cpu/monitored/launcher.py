"""Run a kernel that reports to the monitor."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from terrazzo.errors import DeviceAssertionError, LocatedError
from terrazzo.interpreter.turns import Abandoned, Turns
from terrazzo.plugin import Grid, Metadata
from terrazzo.runtime.checks.monitor import Run, Supervisor
from terrazzo.runtime.checks.nans import STORES_A_NAN
from terrazzo.runtime.checks.plans import Arguments
from terrazzo.runtime.checks.races import program_id
from terrazzo.runtime.checks.sites import Site

from terrazzo_cpu.checked.launcher import CheckedKernel
from terrazzo_cpu.launcher import LoadedKernel

_MORE_TYPES = ("*u8", "*u8", "*i64")
_Callback = ctypes.CFUNCTYPE(None)
#: The interpreter rounds in its own way. If it makes no NaN in the program that did, it tries this many more.
_MORE_PROGRAMS = 32


class MonitoredKernel(Supervisor):
    """A `Launcher` that also takes, for each argument, the memory that it may reach and its name."""

    def __init__(self, code: bytes, metadata: Metadata) -> None:
        sites, checks = [*map(Site.from_json, metadata["monitored_sites"])], metadata["checks"]
        super().__init__(sites, "check_races" in checks, "unmonitored" in metadata, metadata["prints"])
        self._types, self._source = metadata["parameters"], metadata.get("unmonitored", ())
        self._lane_bytes = max((math.prod(site.shape) * (8 + site.width) for site in sites), default=0)
        # The pool must start no threads for programs that wait: here they take turns.
        inner = metadata | {"parameters": [*self._types, *_MORE_TYPES], "waits": False, "cooperative": False}
        self._checks_bounds = "check" in checks
        self._kernel: Any = (CheckedKernel if self._checks_bounds else LoadedKernel)(code, inner)

    def __call__(
        self,
        grid: Grid,
        stream: int,
        args: Sequence[Any],
        extents: Sequence[Any] = (),
        names: Sequence[str] = (),
    ) -> None:
        names = names or [*map(str, range(len(args)))]
        arguments = Arguments(args, extents or [None] * len(args), names, self._types)
        self.launch(functools.partial(self._execute, grid, arguments), grid, arguments)

    def _execute(self, grid: Grid, arguments: Arguments, run: Run) -> None:
        monitor, bounds = run.monitor, {}
        if self._checks_bounds:
            bounds = {"extents": [*arguments.extents, *[(0, 0)] * len(_MORE_TYPES)], "names": arguments.names}

        def run_the_rest(thread_count: int = 1) -> None:
            """Every program that has not started, but for those that others take while one of these waits."""
            lanes = np.empty(self._lane_bytes, np.uint8)
            more = run.address, ctypes.addressof(run.plan.watched), lanes.ctypes.data
            self._kernel(grid, 0, [*arguments.values, *more], thread_count=thread_count, **bounds)

        if monitor.settings.is_parallel:
            return run_the_rest(0)
        if not run.plan.gives_way:
            return run_the_rest()
        turns = Turns(
            iter(lambda: monitor.started < monitor.settings.programs, False),
            lambda _: run_the_rest(),
            run.most_waiting,
        )
        interruptions: list[BaseException] = []
        callback = _Callback(functools.partial(_give_way, run, turns.give_way, interruptions))
        monitor.give_way = ctypes.cast(callback, ctypes.c_void_p)
        try:
            turns.run()
        except DeviceAssertionError:
            if interruptions and not isinstance(interruptions[0], Abandoned):
                raise interruptions[0] from None
            raise

    def explain(self, failure: LocatedError, run: Run, grid: Grid, arguments: Arguments) -> LocatedError:
        if not failure.message.endswith(STORES_A_NAN):
            return failure
        from terrazzo.runtime.checks.births import unexplained_nan
        from terrazzo.runtime.checks.interpreted import first_birth, unpacked

        monitor, settings, culprit = run.monitor, run.monitor.settings, run.monitor.actor.program
        run.roll_back()
        end = settings.programs
        if not settings.keeps_journal:  # no program has waited for a later one
            end = min(culprit + 1 + _MORE_PROGRAMS, end)
        function = unpacked(*self._source)
        found = first_birth(function, grid, arguments, range(monitor.checkpoint, end))
        return found or unexplained_nan(function, failure.span, program_id(culprit, grid))


def _give_way(run: Run, let_others_run: Callable[[], None], interruptions: list[BaseException]) -> None:
    """No exception can pass through the kernel that has called this."""
    try:
        run.give_way(let_others_run)
    except BaseException as error:
        interruptions.append(error)
        run.monitor.resumed, run.monitor.started = False, run.monitor.settings.programs
    else:
        run.monitor.resumed = True
