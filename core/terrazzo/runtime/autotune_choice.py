"""An autotuner's choice of a config for one key: from stored times, or by compiling and measuring."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.errors import CompileTimeAssertionFailure, OutOfResources
from terrazzo.plugin.tools import ToolError
from terrazzo.runtime._async_compile import AsyncCompileMode, FutureKernel
from terrazzo.runtime.autotune_config import Config
from terrazzo.runtime.autotune_results import StoredTimings, Timings, any_ran, fastest
from terrazzo.runtime.autotune_search import Progress, Site, Stopwatch, spread
from terrazzo.runtime.constants import constant_key
from terrazzo.runtime.heuristics import Heuristics, layers
from terrazzo.runtime.jit import JITFunction

if TYPE_CHECKING:
    from terrazzo.runtime.autotuner import Autotuner

#: These rule out one config. Any other error is the kernel's, and ends the tuning.
UNFIT = (OutOfResources, CompileTimeAssertionFailure, ToolError)
#: Compiling fewer kernels than this takes less time than starting worker processes.
_WORTH_WORKERS = 4


class Choice:
    """Made for the launch that first has `key`."""

    def __init__(
        self, tuner: Autotuner, key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._tuner, self._key, self._args, self._kwargs = tuner, key, args, kwargs
        self._named = tuner.nargs | kwargs
        #: A wrapper of another kind might launch the kernel even when asked only to compile it.
        self._is_plain = all(isinstance(fn, Heuristics | JITFunction) for fn in [*layers(tuner.fn)][:-1])
        #: Whether the measurement is our own, as opposed to the user's.
        self._races = tuner.do_bench == tuner._race

    def best(self, configs: list[Config]) -> Config | None:
        """None if no config can run."""
        site = Site.of(self._named)
        configs = site.distinct(configs, self._tuner.arg_names)
        if len(configs) == 1 or (site.device is None and self._races):
            return self.first_fit(configs)  # the interpreter's times would mean nothing
        timings = self._timings(site, configs)
        return fastest(timings) if any_ran(timings) else None

    def first_fit(self, configs: list[Config]) -> Config:
        return next(filter(self._fits, configs[:-1]), configs[-1])

    def _fits(self, config: Config) -> bool:
        with contextlib.suppress(*UNFIT):
            self._tuner._compile(self._args, self._kwargs, config)
            return True
        return False

    def _timings(self, site: Site, configs: list[Config]) -> Timings:
        """Read the configs' times from the cache or measure them, and tell those who asked."""
        tuner, stored = self._tuner, self._stored(site, configs)
        timings, duration = stored and stored.load(), None
        # The release that stored them may have needed fewer resources for its choice.
        if not timings or (self._is_plain and not self._fits(fastest(timings))):
            start = time.perf_counter()
            timings = self._measure(site, configs)
            tuner.bench_time = duration = time.perf_counter() - start
        tuner.configs_timings = timings
        if not any_ran(timings):
            return timings
        best = fastest(timings)
        if duration is not None and stored:
            stored.save(timings)
        if duration is not None and knobs.autotuning.print:
            print(
                f"Autotuning of {tuner._name} for the key {self._key} tried {len(timings)} of {len(configs)} "
                f"configs in {duration:.2f} s; best config selected: {best}"
            )
        knobs.autotuning.listener(
            fn=tuner._kernel or tuner.fn,
            key=self._key,
            best_config=best,
            configs_timings=timings,
            duration=duration,
            cache_hit=duration is None,
        )
        return timings

    def _stored(self, site: Site, configs: list[Config]) -> StoredTimings | None:
        kernel, do_bench = self._tuner._kernel, self._tuner.do_bench
        if kernel is None or not (self._tuner.cache_results or knobs.autotuning.cache):
            return None
        # Other constexprs make another kernel, which this result may not even fit.
        constants = [self._named.get(param.name) for param in kernel.params if param.is_constexpr]
        measure = "" if self._races else getattr(do_bench, "__qualname__", type(do_bench).__qualname__)
        try:
            question = constant_key([self._key, constants])
            return StoredTimings(configs, [kernel.cache_key, question, measure, site.identity()])
        except TypeError:  # some value has no name that another process would know it by
            return None

    def _measure(self, site: Site, configs: list[Config]) -> Timings:
        """Compile and time in turns, so that compiling does not disturb the times."""
        tuner, deadline = self._tuner, time.perf_counter() + site.budget()
        timings: Timings = {}
        tuner._stopwatch = Stopwatch(site)

        def is_out_of_time() -> bool:
            return time.perf_counter() > deadline and any_ran(timings)

        with Progress(tuner._name, len(configs)) as progress:
            for batch in site.batches(spread(configs) if self._races else configs):
                if is_out_of_time():
                    break
                if site.device is not None:
                    compiling = time.perf_counter()
                    self._compile_ahead(batch, lambda: progress.show(len(timings)))
                    if time.perf_counter() > deadline:  # these are paid for, so they get a chance to run
                        deadline = time.perf_counter() + (time.perf_counter() - compiling) / 4
                for config in batch:
                    if is_out_of_time():
                        break
                    timings[config] = tuner._bench(*self._args, config=config, **self._kwargs)
                    progress.show(len(timings))
        return timings

    def _compile_ahead(self, configs: list[Config], tick: Callable[[], None]) -> None:
        """This only fills the cache. A config that fails here fails again in its trial, which reports it."""
        from terrazzo.runtime.workers import compile_workers

        if not self._is_plain:
            return
        parallel = len(configs) >= _WORTH_WORKERS and compile_workers().max_workers > 1
        with (
            AsyncCompileMode(compile_workers(), ignore_errors=True) if parallel else contextlib.nullcontext()
        ):
            kernels = []
            for config in configs if parallel or self._races else ():
                with contextlib.suppress(Exception):
                    kernels.append(self._tuner._compile(self._args, self._kwargs, config))
            for kernel in kernels:
                if isinstance(kernel, FutureKernel):
                    kernel.result(ignore_errors=True)
                tick()
