"""Run a launch under the native monitor: one program at a time, in an order that never varies."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from ctypes import CFUNCTYPE, c_bool, c_int32, c_int64, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

from terrazzo.cache.native_code import load_native
from terrazzo.errors import LocatedError, OutOfResources
from terrazzo.host.locks import unforked
from terrazzo.interpreter.turns import MOST_WAITING
from terrazzo.plugin import Grid
from terrazzo.runtime.checks.layout import CLOCK_BITS, ENTRIES, Actor, Monitor, Settings, Stop
from terrazzo.runtime.checks.plans import Arguments, Plan, Purpose
from terrazzo.runtime.checks.races import race_error
from terrazzo.runtime.checks.sites import Site

_MOST_PROGRAMS = 2**32 - 1
#: Each turn costs a switch of threads. So programs yield only a few times in a run, and a trial, in which all
#: may be waiting for the ones that run last, takes few turns among few programs.
_SPARE_TURNS, _TRIAL_TURNS, _TRIAL_WAITERS = 2, 8, 2
#: A trial runs every program of a grid up to this size, and one in `_TRIAL_SHARE` of a much larger one.
_WHOLE_TRIAL, _TRIAL_SHARE = 128, 8
_FEWEST_SLOTS = 256
#: Fresh memory costs a fault for each page, so a monitor keeps up to this much for the next launch.
_MOST_BYTES_KEPT = 1 << 25

_idle: list[Monitor] = []

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "prepare": (c_bool, c_void_p, c_uint64),
    "release": (None, c_void_p),
    "roll_back": (None, c_void_p),
    "begin": (c_int32, c_void_p, c_int64),
    "touch_box": (c_int32, c_void_p, *[c_int64] * 8),
    "touch_lanes": (c_int32, c_void_p, c_int64, c_void_p, c_int64),
}


@functools.cache
@unforked()
def native() -> SimpleNamespace:
    addresses = load_native("terrazzo.runtime.checks.native.entries", list(_SIGNATURES))
    return SimpleNamespace(**{name: CFUNCTYPE(*_SIGNATURES[name])(at) for name, at in addresses.items()})


def _margins(grid: Grid) -> tuple[int, ...]:
    """A trial leaves out the middle of a large grid. Programs with a task of their own are at its edges."""
    kept = list(grid)
    while math.prod(kept) > max(_WHOLE_TRIAL, math.prod(grid) // _TRIAL_SHARE):
        longest = kept.index(max(kept))
        kept[longest] = -(-kept[longest] // 2)
    return tuple(-(-size // 2) for size in kept)


class Run:
    """One pass over a launch's grid."""

    def __init__(self, monitor: Monitor, plan: Plan) -> None:
        self.monitor, self.plan, self.address = monitor, plan, ctypes.addressof(monitor)
        self.is_trial: bool = monitor.settings.is_trial
        self.most_waiting = _TRIAL_WAITERS if self.is_trial else MOST_WAITING
        self._turns = 0

    def give_way(self, let_others_run: Callable[[], None]) -> None:
        self._turns += 1
        if self.is_trial and self._turns > _TRIAL_TURNS:
            raise LocatedError("the trial is given up")
        actor = Actor.from_buffer_copy(self.monitor.actor)
        self.monitor.settings.keeps_journal = True
        let_others_run()
        self.monitor.actor = actor

    def roll_back(self) -> None:
        """Put memory back as it was when the program `monitor.checkpoint` began."""
        native().roll_back(self.address)


class Supervisor:
    """Decides which runs a kernel's launches need.

    `replays` says that the last run must be able to go back to the start of a program that fails.
    """

    def __init__(self, sites: Sequence[Site], races: bool, replays: bool, prints: bool) -> None:
        self._sites, self._prints = sites, prints
        self._plan = functools.lru_cache(maxsize=16)(functools.partial(Plan, sites, races, replays))
        self._slots = _FEWEST_SLOTS

    def launch(self, execute: Callable[[Run], None], grid: Grid, arguments: Arguments) -> None:
        """`execute` runs the grid, and raises a `LocatedError` if a program fails or is told to stop."""
        if (programs := math.prod(grid)) > _MOST_PROGRAMS:
            raise OutOfResources(programs, _MOST_PROGRAMS, "programs to check", "Use a smaller grid.")
        plan_for = functools.partial(self._plan, arguments.groups())
        plan = plan_for(Purpose.FINAL)
        levels = max(-(-(programs - 1).bit_length() // CLOCK_BITS), 1) if plan.ordering_lanes else 0
        with self._monitor() as monitor:

            def attempt(plan: Plan, **settings: Any) -> tuple[Run, LocatedError | None]:
                monitor.settings, failure = (
                    Settings(programs, grid, duties=plan.duties, spare_turns=_SPARE_TURNS, **settings),
                    None,
                )
                run = Run(monitor, plan)
                try:
                    if native().prepare(run.address, self._slots):
                        execute(run)
                except LocatedError as error:
                    failure = error
                if monitor.stop == Stop.NO_MEMORY:
                    raise MemoryError("there is not enough memory to check this launch; use smaller tensors")
                return run, failure

            def raise_race() -> None:
                if monitor.stop == Stop.RACE:
                    raise race_error(monitor.race, self._sites, grid, arguments)

            # Nothing that the kernel reads can change. If it fails, a second run finds the first failure.
            if plan.is_idle and not self._prints and not attempt(plan, is_parallel=True)[1]:
                return
            # Clocks for each lane are costly, and are not needed if no two programs share a byte.
            if plan.ordering_lanes > 1 and not self._prints:
                run, failure = attempt(plan_for(Purpose.UNORDERED), keeps_journal=True)
                if not failure:
                    return
                run.roll_back()
            # Programs that take a lock in one order may happen to be ordered in all else that they do.
            if plan.ordering_lanes and programs > 1:
                backwards = {"is_trial": True, "keeps_journal": True, "clock_levels": levels}
                attempt(plan_for(Purpose.TRIAL), margins=_margins(grid), **backwards)[0].roll_back()
                raise_race()
            run, failure = attempt(plan, clock_levels=levels)
            raise_race()
            if failure:
                raise self.explain(failure, run, grid, arguments) from None

    def explain(self, failure: LocatedError, run: Run, grid: Grid, arguments: Arguments) -> LocatedError:
        """The error to raise for a failure that is no race."""
        return failure

    @contextlib.contextmanager
    def _monitor(self) -> Iterator[Monitor]:
        try:
            monitor = _idle.pop()
        except IndexError:
            monitor = Monitor(*(ctypes.cast(getattr(native(), name), c_void_p) for name in ENTRIES))
        try:
            yield monitor
        finally:
            self._slots = max(1 << (2 * monitor.filled).bit_length(), _FEWEST_SLOTS)
            if monitor.arena.used + monitor.journal.capacity > _MOST_BYTES_KEPT:
                native().release(ctypes.addressof(monitor))
            _idle.append(monitor)
