"""In a process of the program: compiling each launch for the chips, before it runs where it would anyway."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from terrazzo._survey import findings, request
from terrazzo._survey.findings import Finding, Variant
from terrazzo.cache.keys import digest
from terrazzo.errors import LocatedError, TerrazzoError
from terrazzo.host.locks import unforked
from terrazzo.host.workers import compile_workers
from terrazzo.plugin.gpu.launcher import grid_error
from terrazzo.plugin.interfaces import Grid
from terrazzo.runtime.arguments.validity import Validity
from terrazzo.runtime.autotuner import Autotuner
from terrazzo.runtime.compile.asynchronous import AsyncCompileMode
from terrazzo.runtime.compile.compiler import INERT_OPTIONS, Compilation
from terrazzo.runtime.compile.specialization import Specialization
from terrazzo.runtime.driver import driver, make_backend, simulated_chip
from terrazzo.runtime.jit import JITFunction
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.mode import launch_mode
from terrazzo.runtime.sources import ASTSource
from terrazzo.runtime.tuning.config import UNFIT
from terrazzo.runtime.tuning.heuristics import Heuristics, layers
from terrazzo.runtime.tuning.launches import Launch, is_plain, launches_through, needs_hooks
from terrazzo.runtime.tuning.sandbox import in_trial

if TYPE_CHECKING:  # importing `request` may be what has led here
    from terrazzo._survey.request import Chip

    #: Starts compiling for a chip, and gives what waits for each variant.
    _Builds = Callable[[Chip, AsyncCompileMode], Iterable[Callable[[], Variant]]]

#: The function of the launch that is under way, whose inner layers and trials need no record of their own.
_covered: contextvars.ContextVar[JITFunction | None] = contextvars.ContextVar("covered", default=None)


def attach(_: object) -> None:
    """Wrapping a `run` also turns off its native shortcut, so that no launch goes unseen."""
    recorder = Recorder()
    for kind in (JITFunction, Autotuner, Heuristics):
        kind.run = _around(kind.run, recorder.launching)  # type: ignore[method-assign]
    Compilation.run = _around(Compilation.run, recorder.compiling)  # type: ignore[method-assign]


def _around(method: Callable[..., Any], context: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def wrapped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with context(self, args, kwargs):
            return method(self, *args, **kwargs)

    return wrapped


class _Outcome(NamedTuple):
    variant: Variant
    #: For a GPU's kernel, the most programs along each axis.
    largest_grid: Grid | None = None


class _Build:
    """A variant on its way. `validity` is None if the front end refused it."""

    def __init__(
        self, src: ASTSource, wait: Callable[[], _Outcome], validity: Validity | None = None
    ) -> None:
        #: Holding it keeps its function's `id` from being used again.
        self._src = src
        self._wait, self.validity = wait, validity

    def result(self, grid: Grid | None = None) -> Variant:
        variant, largest = outcome = self._wait()
        self._wait = lambda: outcome  # which lets go of the kernel
        if grid and largest and 0 not in grid and any(map(operator.gt, grid, largest)):
            return _refused(variant._replace(usage=None), grid_error(self._src.fn.__name__, grid, largest))
        return variant


class Recorder:
    def __init__(self) -> None:
        self._builds: dict[object, _Build] = {}
        self._written: set[str] = set()

    @contextlib.contextmanager
    def launching(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        """A wrapper of an unknown kind may change the arguments, so its launches are taken further in."""
        fn = next((each for each in layers(kernel) if isinstance(each, JITFunction)), None)
        if fn is None or fn is _covered.get() or not is_plain(kernel) or kwargs.get("arch"):
            yield
            return
        hooks = needs_hooks(args, kwargs)

        def builds(chip: Chip, pool: AsyncCompileMode) -> Iterator[Callable[[], Variant]]:
            for launch in launches_through(kernel, args, dict(kwargs), hooks):
                grid = None if kwargs.get("warmup") else launch.grid()
                yield functools.partial(self._of_launch(launch, chip, pool).result, grid)

        with self._recording(fn, builds, digest(fn.src, "trials") if in_trial.get() else None):
            yield

    @contextlib.contextmanager
    def compiling(self, compilation: Compilation, *_: object) -> Iterator[None]:
        """For `compile`, which Inductor calls for each config. Code for a GPU is not this run's."""
        src, options = compilation.src, compilation.given_options
        if type(src) is not ASTSource or src.fn is _covered.get() or compilation.backend.target.warp_size > 1:
            yield
            return

        def builds(chip: Chip, pool: AsyncCompileMode) -> Iterator[Callable[[], Variant]]:
            yield self._start(src, options, chip, pool).result

        with self._recording(src.fn, builds, digest(src.fn.src, repr(src.types()))):
            yield

    @contextlib.contextmanager
    def _recording(self, fn: JITFunction, builds: _Builds, family: str | None) -> Iterator[None]:
        """If the block raises, nothing is written: that error is the program's, which may well expect it."""
        token = _covered.set(fn)
        try:
            pool = AsyncCompileMode(compile_workers())
            started = {chip: _start_all(builds, chip, pool) for chip in request.received().chips}
            found = {chip: [result() for result in results] for chip, results in started.items()}
            yield
        finally:
            _covered.reset(token)
        for chip, variants in found.items():
            finding = Finding(fn.__name__, fn.source.file, fn.source.line, chip.name, variants, family)
            if (key := digest(finding)) not in self._written:
                self._written.add(key)
                findings.write(request.received().folder, finding)

    def _of_launch(self, launch: Launch, chip: Chip, pool: AsyncCompileMode) -> _Build:
        fn, keywords = launch.kernel, {k: v for k, v in launch.kwargs.items() if k not in ("grid", "warmup")}
        parts, _, arguments, options = fn._bind(*launch.args, **keywords)
        key = id(fn), fn.src, fn.debug, parts, repr(options), launch_mode(), chip
        build = self._builds.get(key)
        if build is None or (build.validity and not build.validity.holds(arguments)):
            variant = Specialization.of_launch(fn, arguments, parts, options, None)
            build = self._builds[key] = self._start(variant.src, variant.options, chip, pool)
        return build

    @unforked()
    def _start(
        self, src: ASTSource, options: Mapping[str, Any], chip: Chip, pool: AsyncCompileMode
    ) -> _Build:
        variant = Variant(_arguments(src), _plain(options))
        try:
            compilation = Compilation(src, chip.target, options)
            compilation.identify()
        except Exception as error:
            refused = _Outcome(_refused(variant, error))
            return _Build(src, lambda: refused)
        future = pool.submit(compilation, lambda _: None)

        def wait() -> _Outcome:
            try:
                kernel = future.result()
            except Exception as error:
                return _Outcome(_refused(variant, error))
            assert kernel is not None
            limits = simulated_chip(chip.target).limits(kernel.metadata) if chip.is_gpu else None
            return _Outcome(self._finished(variant, kernel), limits.grid if limits else None)

        return _Build(src, wait, compilation.validity)

    def _finished(self, variant: Variant, kernel: CompiledKernel) -> Variant:
        if request.received().wants_binaries:
            from terrazzo._survey import binaries

            binaries.keep(request.received().folder, kernel)
        usage = make_backend(kernel.metadata.target).usage(kernel.asm, kernel.metadata._asdict())
        return variant._replace(usage=usage._asdict() if usage else None)


def _start_all(builds: _Builds, chip: Chip, pool: AsyncCompileMode) -> list[Callable[[], Variant]]:
    """Pruning, heuristics and constexpr functions may ask which GPU they have, and may fail on it."""
    with driver.showing(chip) if chip.is_gpu else contextlib.nullcontext():
        try:
            return list(builds(chip, pool))
        except Exception as error:
            refused = _refused(Variant({}, {}), error)
            return [lambda: refused]


def _refused(variant: Variant, error: Exception) -> Variant:
    text = str(error) if isinstance(error, TerrazzoError) else f"{type(error).__name__}: {error}"
    if isinstance(error, LocatedError):
        text = f"{error.message} ({error.span.file}, line {error.span.line})" if error.span else error.message
    return variant._replace(refused=text, is_fatal=not isinstance(error, UNFIT))


def _arguments(src: ASTSource) -> dict[str, str]:
    """As `terrazzo compile --signature` takes them."""
    divisors = src.divisibility()

    def entry(index: int, type: Any) -> str:
        if type == "constexpr":
            return repr(value) if isinstance(value := src.constants[index,], str) else str(value)
        return f"{type}:{divisors[index,]}" if (index,) in divisors else str(type)

    return {src.arg_names[index]: entry(index, type) for index, type in enumerate(src.types())}


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if name not in INERT_OPTIONS}
    return {name: x if isinstance(x, int | float | None) else str(x) for name, x in given.items()}
