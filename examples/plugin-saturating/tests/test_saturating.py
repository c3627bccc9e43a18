"""Needs the plugin installed."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl


@terrazzo.jit
def sums(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    row = tl.load(x + i)
    tl.store(out + i[:, None] * N + i[None, :], tl.extra.saturating.add(row[:, None], row[None, :]))


@terrazzo.jit
def brighten(x):
    tl.store(x, tl.extra.saturating.add(tl.load(x), 200))
    tl.store(x + 1, tl.extra.saturating.add(tl.full((), 99, tl.uint8), 200))


@pytest.fixture(autouse=True, params=["compiled", "interpreted"])
def either_way(request, monkeypatch):
    monkeypatch.setenv("TERRAZZO_INTERPRET", str(int(request.param == "interpreted")))


@pytest.mark.parametrize("type", [np.int8, np.uint8, np.int64, np.uint64])
def test_sums_stop_at_the_limits(type):
    low, high = np.iinfo(type).min, np.iinfo(type).max
    numbers, out = [low, low + 1, low // 2, 0, 1, high // 2 + 1, high], np.zeros((7, 7), type)
    sums[(1,)](np.array(numbers, type), out, 7)
    assert out.tolist() == [[min(max(a + b, low), high) for b in numbers] for a in numbers]


def test_numbers_take_the_type_of_the_tensor():
    brighten[(1,)](x := np.uint8([100, 0]))
    assert x.tolist() == [255, 255]


def test_floats_are_refused_at_their_line():
    with pytest.raises(terrazzo.CompilationError, match=r"(?s)tl.store\(x, .*needs integers, not fp32"):
        brighten[(1,)](np.zeros(2, np.float32))
