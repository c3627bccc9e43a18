"""An autotuner's choice of a config for one key: from stored times, or by compiling and measuring."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.runtime.arguments.constants import constant_key
from terrazzo.runtime.compile.asynchronous import AsyncCompileMode, FutureKernel
from terrazzo.runtime.tuning.config import UNFIT, Config, NoSafeTrial, with_schedule
from terrazzo.runtime.tuning.heuristics import layers
from terrazzo.runtime.tuning.launches import is_plain, is_tuner, launches, needs_hooks
from terrazzo.runtime.tuning.results import StoredTimings, Timings, any_ran, fastest
from terrazzo.runtime.tuning.sandbox import Sandbox
from terrazzo.runtime.tuning.search import QUANTILES, Progress, Site, spread

if TYPE_CHECKING:
    from terrazzo.runtime.autotuner import Autotuner

#: Compiling fewer kernels than this takes less time than starting worker processes.
_WORTH_WORKERS = 4


class Choice:
    """The search for the config of `key`, on the arguments of the first launch that has that key."""

    #: How many configs this process has tuned. A library has many kernels with only two or three each.
    _configs_so_far = 0

    def __init__(
        self, tuner: Autotuner, key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._tuner, self._key, self._args, self._kwargs = tuner, key, args, kwargs
        self._named = tuner.nargs | kwargs
        #: Whether the measurement is our own, as opposed to the user's.
        self._races = tuner.do_bench == tuner._race

    def best(self, configs: list[Config]) -> Config | None:
        """None if no config can run."""
        best = self._best_of(configs)
        return self._with_best_schedules(best) if best and knobs.autotuning.schedules else best

    def _best_of(self, configs: list[Config]) -> Config | None:
        site = Site.of(self._named)
        configs = site.distinct(configs, self._tuner.arg_names)
        if len(configs) == 1 or (site.device is None and self._races):
            return self.first_fit(configs)  # the interpreter's times would mean nothing
        try:
            timings = self._timings(site, configs)
        except NoSafeTrial as error:
            message = f"{self._tuner._name} takes its first config that fits, untimed: {error.args[0]}"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
            return self.first_fit(configs)
        return fastest(timings) if any_ran(timings) else None

    def _with_best_schedules(self, config: Config) -> Config:
        """`config` with one more schedule at a time, for as long as that makes it faster."""
        backend = Site.of(self._named).backend
        is_given = "schedule" in {*self._tuner.arg_names, *self._kwargs, *config.kwargs}
        if backend is None or not backend.schedules or is_given:
            return config
        # Schedules that apply alike make the same code.
        tried = {None, self._applied_schedule(config)}
        while True:
            variants = [config]
            for variant in (with_schedule(config, name) for name in backend.schedules):
                if (applied := self._applied_schedule(variant)) not in tried:
                    tried.add(applied)
                    variants.append(variant)
            if (best := self._best_of(variants) or config) is config:
                return config
            config = best

    def _applied_schedule(self, config: Config) -> str | None:
        """None if the config does not fit."""
        hooks = needs_hooks(self._args, self._kwargs)
        for launch in launches(self._tuner, config, self._args, self._kwargs, hooks):
            with contextlib.suppress(*UNFIT):
                return getattr(launch.compile().metadata, "applied_schedule", "")
        return None

    def first_fit(self, configs: list[Config]) -> Config:
        return next(filter(self._fits, configs[:-1]), configs[-1])

    def runs_nothing(self, config: Config) -> bool:
        """Whether the grid is empty, so that a time would say nothing of the config."""
        with contextlib.suppress(Exception):  # the launch reports it
            found = launches(self._tuner, config, self._args, self._kwargs)
            return next(found).is_empty() and all(launch.is_empty() for launch in found)
        return False

    def _fits(self, config: Config) -> bool:
        fits, hooks = True, needs_hooks(self._args, self._kwargs)
        with contextlib.suppress(Exception):  # the launch reports it
            for launch in launches(self._tuner, config, self._args, self._kwargs, hooks):
                with contextlib.suppress(*UNFIT):
                    fits = True
                    launch.compile()
                    break
                fits = False
        return fits

    def _timings(self, site: Site, configs: list[Config]) -> Timings:
        """Read the configs' times from the cache or measure them, and tell those who asked."""
        tuner, stored = self._tuner, self._stored(site, configs)
        timings, duration = stored and stored.load(), None
        # The release that stored them may have needed fewer resources for its choice.
        if not timings or not self._fits(fastest(timings)):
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

        def is_past(limit: float) -> bool:
            return time.perf_counter() > limit and any_ran(timings)

        with (
            tuner._trials(site, self._args, self._kwargs) as sandbox,
            Progress(tuner._name, len(configs)) as progress,
        ):
            for batch in site.batches(spread(configs) if self._races else configs):
                if is_past(deadline):
                    break
                sandbox.guard_from_hooks(batch)
                limit = deadline
                if site.device is not None:
                    compiling = time.perf_counter()
                    self._compile_ahead(sandbox, batch, lambda: progress.show(len(timings)))
                    if (now := time.perf_counter()) > deadline:  # the batch is compiled, so let some run
                        limit = now + (now - compiling) / 4
                sandbox.guard_outputs(batch)
                for config in batch:
                    if is_past(limit):
                        break
                    timings[config] = self._time(sandbox, config)
                    progress.show(len(timings))
        return timings

    def _time(self, sandbox: Sandbox, config: Config) -> Any:
        if self.runs_nothing(config):
            return [math.inf] * len(QUANTILES)
        keywords = sandbox.admit(config)
        self._tuner.nargs = dict(zip(self._tuner.arg_names, sandbox.args, strict=False))
        try:
            return self._tuner._bench(*sandbox.args, config=config, **keywords)
        finally:
            sandbox.mark_dirty()  # a subclass's `_bench` does not

    def _compile_ahead(self, sandbox: Sandbox, configs: list[Config], tick: Callable[[], None]) -> None:
        """This only fills the cache. A config that fails here fails again in its trial, which reports it."""
        from terrazzo.host.workers import compile_workers

        if not is_plain(self._tuner.fn) or any(map(is_tuner, layers(self._tuner.fn))):
            return
        Choice._configs_so_far += len(configs)
        worth_workers = len(configs) > 1 and Choice._configs_so_far >= _WORTH_WORKERS
        parallel = worth_workers and compile_workers().max_workers > 1
        with (
            AsyncCompileMode(compile_workers(), ignore_errors=True) if parallel else contextlib.nullcontext()
        ):
            kernels, hooks = [], needs_hooks(self._args, self._kwargs)
            for config in configs if parallel or self._races else ():
                with contextlib.suppress(Exception):
                    found = launches(self._tuner, config, sandbox.args, sandbox.kwargs, hooks)
                    kernels += [launch.compile() for launch in found]
            for kernel in kernels:
                if isinstance(kernel, FutureKernel):
                    kernel.result(ignore_errors=True)
                tick()
