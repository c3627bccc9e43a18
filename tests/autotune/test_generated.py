"""Generated kernels give the same memory tuned as launched plainly."""

import dataclasses
import warnings

import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.runtime.tuning import sandbox as autotune_sandbox

from ..differential.cases import REACH, Pointer
from ..differential.compare import examine_each
from ..differential.kernels import generate

pytestmark = pytest.mark.needs("fork")

SEEDS = range(24)
#: Which programs a config runs. Neither value is specialised on, so that both share one compilation.
ALL, FIRST = 2, 3


def with_one_answer(cases):
    """A losing config runs all of a case's programs and the winner only the first, so both must be valid."""
    variants = [dataclasses.replace(case, programs=count) for case in cases for count in (case.programs, 1)]
    agreed = [verdict.outcome == "agreed" for verdict in examine_each(variants, {}, ["the reference"])]
    return [case for k, case in enumerate(cases) if agreed[2 * k] and agreed[2 * k + 1]]


def memory_after(launch, case, **keywords):
    """Each pointer is a view of one element, from which the kernel reaches both ways."""
    buffers = {number: array.copy() for number, array in case.memory()[0].items()}

    def argument(given):
        if not isinstance(given, Pointer):
            return given
        return terrazzo.reinterpret(
            buffers[given.buffer][REACH + given.offset :][:1], getattr(tl, given.dtype)
        )

    launch(*[argument(given) for name, given in case.arguments.items() if name != "programs"], **keywords)
    return {number: array.tobytes() for number, array in buffers.items()}


@pytest.fixture(scope="module")
def kernels():
    cases = with_one_answer([generate(seed) for seed in SEEDS])
    cases = [dataclasses.replace(case, arguments=case.arguments | {"programs": 0}) for case in cases]
    return [(case, case.kernel()) for case in cases]


@pytest.mark.parametrize("guard", ["a stand-in", "a backup", "a dry run"])
def test_tuned_as_plain(guard, kernels, monkeypatch):
    monkeypatch.setenv("TERRAZZO_NUM_THREADS", "1")  # programs that race must do so in one order
    monkeypatch.setenv("TERRAZZO_CACHE_AUTOTUNING", "0")
    if guard != "a stand-in":
        monkeypatch.setattr(autotune_sandbox.Allocation, "is_movable", False)
        monkeypatch.setattr(autotune_sandbox, "_is_only_thread", lambda: guard == "a backup")
    measured = 0
    for case, kernel in kernels:
        times = iter([2, 1])
        configs = [terrazzo.Config({"programs": name}) for name in (ALL, FIRST)]

        def grid(meta, most=case.programs):
            return (most if meta["programs"] == ALL else 1,)

        def do_bench(launch, quantiles, times=times):
            return launch() or launch() or next(times)

        tuner = terrazzo.autotune(configs, [], do_bench=do_bench)(kernel)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore" if guard == "a dry run" else "error", ".*untimed")
            tuned = memory_after(tuner[grid], case)
        assert tuned == memory_after(kernel[grid], case, **tuner.best_config.kwargs), case
        measured += tuner.best_config is configs[1]
    assert measured >= len(SEEDS) // 8
