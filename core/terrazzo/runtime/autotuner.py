"""`@autotune`: time a kernel's configs on its first launch, and use the fastest from then on."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from terrazzo import knobs
from terrazzo.dependencies import Guards
from terrazzo.errors import OutOfResources
from terrazzo.host.locks import exclusive
from terrazzo.language.function import MISSING
from terrazzo.runtime.jit import JITFunction, KernelInterface, MockTensor
from terrazzo.runtime.mode import launch_mode
from terrazzo.runtime.replay import Shortcut, Tuning
from terrazzo.runtime.tuning import buffers, timing
from terrazzo.runtime.tuning.choice import Choice
from terrazzo.runtime.tuning.config import UNFIT, AutotunerError, Config, NoSafeTrial, hashable, with_config
from terrazzo.runtime.tuning.heuristics import Heuristics, argument_names, forward, heuristics, layers
from terrazzo.runtime.tuning.sandbox import Sandbox, in_trial
from terrazzo.runtime.tuning.search import QUANTILES, Site, Stopwatch

__all__ = ["Autotuner", "AutotunerError", "Config", "Heuristics", "OutOfResources", "autotune", "heuristics"]

_dtype_name = functools.lru_cache(maxsize=None, typed=True)(str)


class _PerThread:
    """An attribute that each thread has its own value of. Unlike a `threading.local`, it can be copied."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, tuner: object, owner: type | None = None) -> Any:
        return self if tuner is None else vars(tuner).get(self.name, {}).get(threading.get_ident())

    def __set__(self, tuner: object, value: Any) -> None:
        values = vars(tuner).setdefault(self.name, {})
        values[threading.get_ident()] = value
        if value is None:
            del values[threading.get_ident()]


class Autotuner(KernelInterface):
    """A kernel wrapped by `autotune`, which describes the parameters.

    `cache` maps each key to its config. `best_config` is the config of the latest launch, and
    `configs_timings` and `bench_time` tell of the latest tuning.
    """

    configs_timings: dict[Config, Any]
    bench_time: float

    #: The positional arguments of the launch being tuned, by name.
    nargs = _PerThread()
    #: The saved contents of the arguments in `restore_value`, during a trial.
    restore_copies = _PerThread()
    _stopwatch = _PerThread()
    _sandbox = _PerThread()

    def __init__(
        self,
        fn: Any,
        arg_names: Sequence[str],
        configs: Iterable[Config] | None,
        key: Sequence[str],
        reset_to_zero: Iterable[str] | None,
        restore_value: Iterable[str] | None,
        pre_hook: Callable[..., object] | None = None,
        post_hook: Callable[..., object] | None = None,
        prune_configs_by: dict[str, Any] | None = None,
        warmup: float | None = None,
        rep: float | None = None,
        use_cuda_graph: bool = False,
        do_bench: Callable[..., Any] | None = None,
        cache_results: bool = False,
    ) -> None:
        self.fn = fn
        self.arg_names = arg_names
        self.configs = list(configs or ()) or [Config({})]
        self.keys = key
        self.cache: dict[tuple[Any, ...], Config] = {}
        self.cache_results = cache_results
        self.reset_to_zero = list(reset_to_zero or ())
        self.restore_value = list(restore_value or ())
        self.restore_copies = {}
        self.pre_hook = pre_hook or self._prepare_buffers
        self.post_hook = post_hook or self._restore_buffers
        self.user_defined_pre_hook = pre_hook is not None
        self.user_defined_post_hook = post_hook is not None
        pruning = prune_configs_by or {}
        self.early_config_prune = pruning.get("early_config_prune")
        self.perf_model: Any = pruning.get("perf_model")
        self.configs_top_k = pruning.get("top_k", 1.0)
        self.num_warmups, self.num_reps, self.use_cuda_graph = warmup, rep, use_cuda_graph
        self._do_bench = do_bench
        self.base_fn = [*layers(fn)][-1]
        self._first_place: object = None

    @functools.cached_property
    def _shortcut(self) -> Shortcut:
        return Shortcut()

    @functools.cached_property
    def _owing_reset(self) -> dict[tuple[Any, ...], Config]:
        """The choices made in an outer autotuner's trials, which undo what `reset_to_zero` did."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_shortcut"}

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        launch = self._shortcut.launch
        return super().__getitem__(grid) if launch is None or grid is None else types.MethodType(launch, grid)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        config, key = self.configs[0], None
        if len(self.configs) > 1:
            key = self._key(args, kwargs)
            config = self.cache.get(key) or self._choose(key, args, kwargs)
        self.best_config = config
        if config.pre_hook is not None:
            config.pre_hook(self._named(args, kwargs, config))
        kernel = forward(self.fn, args, with_config(kwargs, config))
        if self._shortcut.is_due() and kwargs.get("warmup") is False:
            self._record(args, kwargs, key, config, kernel)
        return kernel

    def _record(self, args: Any, kwargs: dict[str, Any], key: Any, config: Config, kernel: Any) -> None:
        """Guard what `run` has read on its way to `config`, and record the launch as one of `fn`."""
        guards = Guards()
        own_run, fn, configs, keys, cache = (
            guards.entry(vars(self), name) for name in ("run", "fn", "configs", "keys", "cache")
        )
        is_plain = [*map(type, (self, fn, config, cache))] == [Autotuner, JITFunction, Config, dict]
        if not is_plain or own_run is not MISSING or guards.watch(Autotuner, "run") is not _RUN:
            return
        if guards.length(configs) == 1:
            keys, chosen = (), guards.contents(configs, iter)[0]
        else:
            keys, chosen = (
                keys if type(keys) is tuple else guards.contents(keys, iter),
                guards.entry(cache, key),
            )
        if chosen is not config or config.pre_hook:
            return
        for table in (vars(config), config.kwargs):
            guards.length(table)
            for name in table:
                guards.entry(table, name)
        kwargs = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        parts, _, arguments, options = fn._bind(*args, **with_config(kwargs, config))
        if route := fn._route(parts, fn._plan(parts, arguments, options)[0], kernel, guards):
            tuning = Tuning(config.all_kwargs(), keys, (vars(self), "best_config", config))
            self._shortcut.record(self, args, kwargs, route, tuning)

    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Compile every config that pruning leaves, and return the kernels."""
        with self._launch_of(args):
            configs = self.prune_configs(kwargs)
        args = tuple(map(MockTensor.wrap_dtype, args))
        return [self._compile(args, kwargs, config) for config in configs]

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Config]:
        """The configs that `prune_configs_by` leaves for the launch with `self.nargs` and these keywords."""
        configs = list(self.configs)
        if self.early_config_prune is not None:
            configs = list(self.early_config_prune(configs, self.nargs, **kwargs) or ())
            if not configs:
                raise AutotunerError(
                    "No valid autotuner configs after pruning. "
                    "`early_config_prune` should return at least one config."
                )
        if self.perf_model is None:
            return configs
        count = self.configs_top_k
        if isinstance(count, float) and 0 <= count <= 1:
            count = int(count * len(self.configs))
        elif not isinstance(count, int) or count < 0:
            raise TypeError(f"top_k must be a number of configs, or a share of them up to 1.0, not {count!r}")
        if len(configs) > count:
            configs.sort(key=lambda config: self.perf_model(**self.nargs | kwargs | config.all_kwargs()))
        return configs[: max(count, 1)]

    @functools.cached_property
    def do_bench(self) -> Callable[..., Any]:
        """`do_bench(launch, quantiles=...)` times one config."""
        if self._do_bench is not None:
            return self._do_bench
        given = {"warmup": self.num_warmups, "rep": self.num_reps}
        if durations := {name: value for name, value in given.items() if value is not None}:
            return functools.partial(timing.do_bench, **durations)  # type: ignore[arg-type]
        return self._race

    def _race(self, launch: Callable[[], object], quantiles: Sequence[float] = QUANTILES) -> list[float]:
        return (self._stopwatch or Stopwatch(Site.of(self.nargs or {})))(launch, quantiles)

    def _bench(self, *args: Any, config: Config, **meta: Any) -> Any:
        """What `do_bench` says of `config`, or infinities if it does not fit the device."""
        if (sandbox := self._sandbox) is None:
            return self._bench_alone(args, config, meta)
        keywords, named = with_config(meta, config), self._named(args, meta, config)

        def trial() -> None:
            sandbox.reset()
            sandbox.mark_dirty()
            if config.pre_hook is not None:
                config.pre_hook(named)
            self.pre_hook(named)
            try:
                self.fn.run(*args, **keywords)
            except BaseException as error:
                self.post_hook(named, exception=error)
                raise
            self.post_hook(named, exception=None)

        try:
            return self.do_bench(trial, quantiles=QUANTILES)
        except UNFIT as error:
            if knobs.autotuning.print:
                print(f"Autotuning of {self._name} skips the config {config}: {error}")
            return [math.inf] * len(QUANTILES)
        except KeyboardInterrupt as interrupt:
            if not self.user_defined_post_hook:  # it may have come in the middle of restoring
                self._restore_buffers(named, interrupt)
            raise

    def _bench_alone(self, args: Sequence[Any], config: Config, meta: dict[str, Any]) -> Any:
        """For a subclass with a search of its own. Configs that cannot be tried all take the longest time."""
        with self._trials(Site.of(self._named(args, meta, config)), args, meta) as sandbox:
            sandbox.guard_from_hooks([config])
            sandbox.guard_outputs([config])
            with contextlib.suppress(NoSafeTrial):
                keywords = sandbox.admit(config)
                return Autotuner._bench(self, *sandbox.args, config=config, **keywords)
        return [sys.float_info.max] * len(QUANTILES)

    @contextlib.contextmanager
    def _trials(self, site: Site, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Sandbox]:
        named = self.nargs
        try:
            with Sandbox(self, site, args, kwargs) as sandbox:
                self._sandbox, self._stopwatch = sandbox, Stopwatch(site, sandbox.reset)
                yield sandbox
        finally:
            self.nargs, self.restore_copies = named, {}
            self._sandbox = self._stopwatch = None

    def _restores_plainly(self) -> bool:
        """Whether each trial is sure to run between the default hooks, and after no other."""
        has_defaults = (self.pre_hook, self.post_hook) == (self._prepare_buffers, self._restore_buffers)
        has_hooks = any(config.pre_hook for config in self.configs)
        return has_defaults and not has_hooks and not self._has_own_bench()

    def _has_own_bench(self) -> bool:
        return getattr(self._bench, "__func__", None) is not _BENCH

    def _key(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The values of `keys`, then the tensors' dtypes. Libraries fill `cache` with keys of this form."""
        named = dict(zip(self.arg_names, args, strict=False), **kwargs)
        key, device = [], None
        for name in self.keys:
            if name in named and name in self.arg_names:
                key.append(value if type(value := named[name]) is int else hashable(value))
        for value in named.values():
            if type(value) is not int and (dtype := getattr(value, "dtype", None)) is not None:
                key.append(_dtype_name(dtype))
                device = device or getattr(value, "device", None)
        place = "interpreter" if launch_mode().interpret else getattr(device, "type", "cpu")
        self._first_place = self._first_place or place
        return tuple(key) if place == self._first_place else (*key, place)

    def _choose(self, key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Config:
        with exclusive((id(self), key)), self._launch_of(args):
            if key in self.cache:
                return self.cache[key]
            if key in self._owing_reset and (in_trial.get() or kwargs.get("warmup")):
                return self._owing_reset[key]
            configs = self.prune_configs(kwargs)
            choice = Choice(self, key, args, kwargs)
            # Nothing runs, so the choice is left to the first launch that does.
            if kwargs.get("warmup") or all(map(choice.runs_nothing, configs)):
                return choice.first_fit(configs)
            if len(configs) == 1 and not knobs.autotuning.schedules:
                return self.cache.setdefault(key, configs[0])
            if (best := self._owing_reset.pop(key, None) or choice.best(configs)) is None:
                return configs[0]  # its launch raises the error that they all had
            # Also when no trial ran: a result must not depend on what the cache holds.
            self.pre_hook(self._named(args, kwargs, best), reset_only=True)
            owes_reset = in_trial.get() and (self.reset_to_zero or self.user_defined_pre_hook)
            return (self._owing_reset if owes_reset else self.cache).setdefault(key, best)

    def _compile(self, args: Sequence[Any], kwargs: dict[str, Any], config: Config) -> Any:
        if config.pre_hook is not None:  # it may set a descriptor's block shape, which is part of its type
            config.pre_hook(self._named(args, kwargs, config))
        return self.fn.run(*args, **with_config(kwargs, config) | {"warmup": True})

    def _prepare_buffers(self, named: dict[str, Any], reset_only: bool = False) -> None:
        for name in (*self.reset_to_zero, *self.restore_value):
            if name not in self.arg_names:
                raise AutotunerError(f"{self._name} has no parameter {name!r} to reset or to restore")
        for name in self.reset_to_zero:
            buffers.zero(name, named.get(name))
        if not reset_only:
            self.restore_copies = {name: buffers.save(name, named.get(name)) for name in self.restore_value}

    def _restore_buffers(self, named: dict[str, Any], exception: BaseException | None) -> None:
        for name, saved in (self.restore_copies or {}).items():
            buffers.restore(name, named.get(name), saved)
        self.restore_copies = {}

    def _named(self, args: Sequence[Any], kwargs: dict[str, Any], config: Config) -> dict[str, Any]:
        return dict(zip(self.arg_names, args, strict=False)) | kwargs | config.all_kwargs()

    @contextlib.contextmanager
    def _launch_of(self, args: Sequence[Any]) -> Iterator[None]:
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        try:
            yield
        finally:
            self.nargs = None

    @property
    def _kernel(self) -> JITFunction | None:
        return next((fn for fn in layers(self.fn) if isinstance(fn, JITFunction)), None)

    @property
    def _name(self) -> str:
        return getattr(self.base_fn, "__name__", "a kernel")


_RUN, _BENCH = Autotuner.run, Autotuner._bench


def autotune(
    configs: Iterable[Config] | None,
    key: Sequence[str],
    prune_configs_by: dict[str, Any] | None = None,
    reset_to_zero: Iterable[str] | None = None,
    restore_value: Iterable[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
) -> Callable[[Any], Autotuner]:
    """Decorate a kernel to pick the fastest of `configs`, for each value of the arguments named in `key`.

    Tuning runs the kernel many times, and leaves memory as one launch would. The arguments named in
    `reset_to_zero` are zeroed before each trial and before the launch that follows; those in `restore_value`
    are put back after each trial.
    `pre_hook(arguments, reset_only=False)` and `post_hook(arguments, exception)` replace these two steps.

    `prune_configs_by` may hold `early_config_prune(configs, arguments, **keywords)`, which returns those to
    keep, and `perf_model(**arguments)`, which estimates a time so that only the `top_k` best are tried.

    `do_bench(launch, quantiles)` replaces the measurement; `warmup` and `rep` fix its length in milliseconds.
    `cache_results` keeps results on disk even when `knobs.autotuning.cache` is off.
    """

    def decorate(fn: Any) -> Autotuner:
        return Autotuner(
            fn,
            argument_names(fn, "autotune"),
            configs,
            key,
            reset_to_zero,
            restore_value,
            pre_hook,
            post_hook,
            prune_configs_by,
            warmup,
            rep,
            use_cuda_graph,
            do_bench,
            cache_results,
        )

    return decorate
