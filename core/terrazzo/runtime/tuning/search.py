"""How tuning spends its time: which configs are tried, in what order, and for how long."""

from __future__ import annotations

import contextlib
import math
import shutil
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from terrazzo import knobs
from terrazzo.host.processes import usable_cores
from terrazzo.plugin import Backend
from terrazzo.plugin.interfaces import Timer, time_once
from terrazzo.runtime.arguments.tensors import view_of
from terrazzo.runtime.arguments.views import HOST, NOWHERE
from terrazzo.runtime.driver import Device, active_device, current_target, device_holding, make_backend
from terrazzo.runtime.mode import launch_mode
from terrazzo.runtime.tuning.allocations import tensors_in
from terrazzo.runtime.tuning.config import Config

T = TypeVar("T")

#: The default budget, in seconds, where kernels run on the host. Elsewhere there is none.
HOST_BUDGET = 7.0
#: What is recorded of each config's times.
QUANTILES = (0.5, 0.2, 0.8)


@dataclass(frozen=True)
class Site:
    """Where a launch runs. The interpreter has neither a device nor a back end."""

    device: Device | None = None
    backend: Backend | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Site:
        if launch_mode().interpret:
            return cls()
        places = (view_of(tensor).location for tensor in tensors_in(arguments.values()))
        # The host's memory may be pinned, and then go along to another tensor's device.
        place = min((x for x in places if x and x != NOWHERE), key=HOST.__eq__, default=None)
        device = device_holding(*place) if place else active_device()
        return cls(device, make_backend(current_target(device)))

    def distinct(self, configs: Sequence[Config], parameters: Collection[str]) -> list[Config]:
        """The first of each set of configs that differ only in options that mean nothing here."""
        ignored = (self.backend.ignored_options if self.backend else frozenset()).difference(parameters)
        first: dict[Config, Config] = {}
        for config in configs:
            settings = {name: value for name, value in config.all_kwargs().items() if name not in ignored}
            first.setdefault(Config(settings, None, None, None, pre_hook=config.pre_hook), config)
        return list(first.values())

    def budget(self) -> float:
        if knobs.autotuning.budget is not None:
            return knobs.autotuning.budget
        return HOST_BUDGET if self.backend is None or self.backend.target.backend == "cpu" else math.inf

    def batches(self, configs: list[Config]) -> Iterator[list[Config]]:
        """Groups to compile together: enough to keep every core busy, and few enough to keep to a budget."""
        size = {0: 1, math.inf: len(configs)}.get(self.budget(), 4 * max(min(usable_cores(), 8), 2))
        return (configs[start : start + size] for start in range(0, len(configs), size))

    def identity(self) -> object:
        """The hardware and the settings. It must stay the same from one release to the next."""
        if self.device is None or self.backend is None:
            return "interpreter"
        target, mode = self.backend.target, launch_mode()
        cores = self.device.driver.get_device_properties(self.device.index).get("multiprocessor_count")
        return target.backend, target.arch, cores, mode.simulate, mode.debug, mode.code_settings

    @property
    def is_host(self) -> bool:
        """Whether the host's memory is the device's own."""
        return self.device is None or not self.device.driver.reaches_host_memory

    def settle(self) -> None:
        """Wait for the work on every stream. A device that cannot be timed now says why, before any copy."""
        if not self.is_host:
            with self.timer():
                self.synchronize()

    def synchronize(self) -> None:
        if self.device is not None:
            self.device.driver.synchronize()

    def timer(self) -> contextlib.AbstractContextManager[Timer]:
        if self.device is None:
            return contextlib.nullcontext(lambda launch: time_once(launch, self.synchronize))
        return self.device.driver.timer(self.device.index)


def spread(items: Sequence[T]) -> list[T]:
    """The first item, then others from all over: config lists are sorted, and time may run out early.

    Positions are sorted by their reversed bits, so eight items come as 0, 4, 2, 6, 1, 5, 3, 7.
    """
    width = len(items).bit_length()
    return [items[i] for i in sorted(range(len(items)), key=lambda i: f"{i:0{width}b}"[::-1])]


class Stopwatch:
    """The default `do_bench` of one tuning. It gives up on a config that cannot beat the best so far.

    `prepare` is called before each run. Its time counts toward `ENOUGH`, but is no part of the result.
    """

    #: A config is hopeless if its fastest run takes this many times the best median.
    HOPELESS = 1.5
    #: A run this long (ms) is its own measurement: loading code and cold caches hardly show in it.
    LONG_RUN = 200.0
    #: A contender is measured for this long (ms), within these numbers of runs.
    ENOUGH, FEWEST_RUNS, MOST_RUNS = 30.0, 3, 200

    def __init__(self, site: Site, prepare: Callable[[], object] = lambda: None) -> None:
        self.site = site
        self.prepare = prepare
        self.best = math.inf

    def __call__(self, launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
        with self.site.timer() as timer:
            self.prepare()
            times, preparing = [timer(launch)], 0.0
            # The first run of all also pays for page faults and for starting threads.
            if times[0] < self.LONG_RUN or self.best == math.inf:
                times.clear()
                while not self._settled(times, preparing):
                    start = time.perf_counter()
                    self.prepare()
                    preparing += (time.perf_counter() - start) * 1e3
                    times.append(timer(launch))
        self.best = min(self.best, float(np.median(times)))
        return np.quantile(times, quantiles).tolist()

    def _settled(self, times: list[float], preparing: float) -> bool:
        if len(times) < self.FEWEST_RUNS:
            return sum(times) >= self.LONG_RUN
        hopeless = min(times) > self.HOPELESS * self.best
        return hopeless or sum(times) + preparing >= self.ENOUGH or len(times) >= self.MOST_RUNS


class Progress:
    """One line on a terminal, shown once tuning has gone on for long enough to be noticed."""

    PATIENCE = 1.0

    def __init__(self, kernel: str, total: int) -> None:
        self.kernel = kernel
        self.total = total
        self.start = time.perf_counter()
        self.width = 0

    def show(self, done: int) -> None:
        elapsed = time.perf_counter() - self.start
        if elapsed >= self.PATIENCE and _on_terminal():
            line = f"autotuning {self.kernel}: {done} of {self.total} configs, {elapsed:.0f} s"
            self._write(line[: shutil.get_terminal_size().columns - 1])

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.width:
            self._write("")

    def _write(self, line: str) -> None:
        print(f"\r{line.ljust(self.width)}\r", end="", file=sys.stderr, flush=True)
        self.width = len(line)


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
