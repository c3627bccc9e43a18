"""How tuning spends its time."""

import io
import sys

import pytest
from terrazzo.runtime.tuning import search as autotune_search
from terrazzo.runtime.tuning.search import Progress, Site, Stopwatch, spread


def test_spread_covers_a_sorted_list_early():
    order = spread(range(100))
    assert sorted(order) == list(range(100))
    assert order[0] == 0 and {index // 25 for index in order[:4]} == {0, 1, 2, 3}


def test_hopeless_and_long_runs_are_not_repeated(monkeypatch):
    monkeypatch.setattr(autotune_search, "time_once", lambda launch, synchronize: launch())
    stopwatch = Stopwatch(Site())

    def runs(milliseconds, first=None):
        times = iter([first or milliseconds] + [milliseconds] * 1000)
        assert stopwatch(times.__next__, [0.5]) == [milliseconds]
        return 1001 - len(list(times))

    assert runs(1, first=300) == 31
    assert runs(2) == 4
    assert runs(500) == 1
    assert runs(1.25, first=50) == 25


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_and_is_wiped(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(Progress, "PATIENCE", 0)
    with Progress("matmul", 24) as progress:
        progress.show(3)
    lines = [line for line in stream.getvalue().split("\r") if line]
    if terminal:
        assert lines[0].startswith("autotuning matmul: 3 of 24 configs")
        assert lines[1:] == [" " * len(lines[0])]
    else:
        assert not lines
