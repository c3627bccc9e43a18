"""Timing a function that launches kernels."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from terrazzo.errors import TargetError
from terrazzo.plugin import Driver
from terrazzo.runtime.driver import INTERPRETER, driver

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "all": list,
}


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The time of one call of `fn`, in milliseconds.

    After a first call, which may compile, `fn` runs for `warmup` ms unmeasured and then for `rep` ms, at
    least once. The `grad` of each tensor in `grad_to_none` is cleared before each call. The result is a list
    of the `quantiles` (a number if there is just one), or else what `return_mode` names: "min", "max",
    "mean", "median", or "all" for every time.
    """
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode must be one of {', '.join(_SUMMARIES)}, not {return_mode!r}")
    tensors = list(grad_to_none) if grad_to_none is not None else []

    def clear_gradients() -> None:
        for tensor in tensors:
            tensor.grad = None

    def measure() -> float:
        clear_gradients()
        return timer(fn)

    def repeat(milliseconds: float) -> list[float]:
        end = time.perf_counter() + milliseconds / 1e3
        times = []
        while time.perf_counter() < end:
            times.append(measure())
        return times

    clear_gradients()
    fn()
    with _timing_driver().timer() as timer:
        repeat(warmup)
        times = repeat(rep) or [measure()]
    return summarize(times, quantiles, return_mode)


def summarize(times: list[float], quantiles: Sequence[float] | None, return_mode: str) -> Any:
    """What `do_bench` returns for these times."""
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = np.quantile(times, quantiles).tolist()
    return values[0] if len(values) == 1 else values


def _timing_driver() -> Driver:
    try:
        return driver.active
    except TargetError:  # with no device there is nothing to wait for
        return INTERPRETER


def synchronizer() -> Callable[[], None]:
    return _timing_driver().synchronize
