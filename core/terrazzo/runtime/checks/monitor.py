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
_MOST_BYTES_KEPT = 1 << 26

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

    def __init__(self, monitor: Monitor, plan: Plan, grid: Grid, is_parallel: bool) -> None:
        self.monitor, self.plan, self.address = monitor, plan, ctypes.addressof(monitor)
        self.is_trial = plan.purpose is Purpose.TRIAL
        self.most_waiting = _TRIAL_WAITERS if self.is_trial else MOST_WAITING
        self.failure: LocatedError | None = None
        self._turns, programs = 0, math.prod(grid)
        monitor.settings = Settings(
            programs,
            grid,
            _margins(grid) if self.is_trial else grid,
            plan.duties,
            clock_levels=-(-programs.bit_length() // CLOCK_BITS) if plan.ordering_lanes else 0,
            spare_turns=_SPARE_TURNS,
            is_parallel=is_parallel,
            is_trial=self.is_trial,
            keeps_journal=plan.purpose is not Purpose.FINAL,
        )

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
        final = plan_for(Purpose.FINAL)
        with self._monitor() as monitor:

            def attempt(plan: Plan, is_parallel: bool = False) -> Run:
                run = Run(monitor, plan, grid, is_parallel)
                try:
                    if native().prepare(run.address, self._slots):
                        execute(run)
                except LocatedError as error:
                    run.failure = error
                if monitor.stop == Stop.NO_MEMORY:
                    raise MemoryError("there is not enough memory to check this launch; use smaller tensors")
                if monitor.stop == Stop.RACE and plan.purpose is not Purpose.UNORDERED:
                    raise race_error(monitor.race, self._sites, grid, arguments)
                return run

            # Nothing that the kernel reads can change. If it fails, a second run finds the first failure.
            if final.is_idle and not self._prints and not attempt(final, is_parallel=True).failure:
                return
            # Clocks for each lane of a tile are costly, so first see whether they are needed.
            if final.ordering_lanes > 1 and not self._prints:
                if not (run := attempt(plan_for(Purpose.UNORDERED))).failure:
                    return
                run.roll_back()
            if final.ordering_lanes and programs > 1:
                attempt(plan_for(Purpose.TRIAL)).roll_back()
            if (run := attempt(final)).failure:
                raise self.explain(run.failure, run, grid, arguments) from None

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
            if monitor.arena.capacity + monitor.journal.capacity > _MOST_BYTES_KEPT:
                native().release(ctypes.addressof(monitor))
            _idle.append(monitor)
