"""The checks hold on every way to a launch, and are never skipped in silence."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import knobs
from terrazzo.errors import NaNError, RaceError, TargetError
from terrazzo.interpreter import OutOfBoundsError

X, OUT = np.arange(64, dtype=np.float32), np.zeros(64, np.float32)


@terrazzo.jit(do_not_specialize=["share"])
def roots(x, out, share, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i // share, tl.sqrt(tl.load(x + i)))


@pytest.fixture
def all_checks():
    """Call it to switch them on."""

    def switch_on():
        knobs.runtime.check = knobs.runtime.check_races = knobs.runtime.check_nans = True

    with knobs.runtime.scope():
        yield switch_on


def test_after_launches_that_are_replayed_natively(all_checks):
    for _ in range(1000):
        roots[(4,)](X, OUT, 2, 16)
    all_checks()
    for _ in range(1000):
        roots[(4,)](X, OUT, 1, 16)
    for error, x, out, share in (
        (RaceError, X, OUT, 2),
        (NaNError, X - 1, OUT, 1),
        (OutOfBoundsError, X, OUT[1:], 1),
    ):
        with pytest.raises(error):
            roots[(4,)](x, out, share, 16)


def test_a_config_that_only_a_trial_runs(all_checks):
    configs = [terrazzo.Config({"BLOCK": 16, "share": share}) for share in (1, 2)]
    all_checks()
    with pytest.raises(RaceError):
        terrazzo.autotune(configs, key=[])(roots)[(4,)](X, OUT)


def test_ufuncs(all_checks):
    @terrazzo.ufunc
    def logarithm(x):
        return tl.log(x)

    all_checks()
    with pytest.raises(NaNError, match=r"log\(-1.0\)"):
        logarithm(X - 1)


def test_torch_compile(all_checks):
    torch = pytest.importorskip("torch")

    @torch.compile(fullgraph=True, backend="eager")
    def function(x, share):
        roots[(4,)](x, out := torch.empty_like(x), share, 16)
        return out

    all_checks()
    with pytest.raises(RaceError):
        function(torch.arange(64.0), 2)


@pytest.mark.parametrize("variable", ["TERRAZZO_CHECK_RACES", "TERRAZZO_CHECK_NANS"])
def test_a_gpu_refuses(simulate, monkeypatch, variable):
    pytest.importorskip("terrazzo_amd")
    simulate("gfx942")
    monkeypatch.setenv(variable, "1")
    roots.warmup(X, OUT, 1, 16, grid=(4,))
    with pytest.raises(TargetError, match=f"{variable} is on"):
        roots[(4,)](X, OUT, 1, 16)
