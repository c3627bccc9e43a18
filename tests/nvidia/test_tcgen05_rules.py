"""Without any one of the compiler's waits, commits and barriers for tensor memory, a kernel fails."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import simulator
from terrazzo.codegen.simt import ops as simt
from terrazzo_nvidia.proxy_fences import AsyncEffect
from terrazzo_nvidia.tcgen05 import allocation, waits
from terrazzo_nvidia.tcgen05 import ops as tcgen05

from .test_hopper_rules import TRIES, TRY_WAIT, answering, fails, without  # noqa: F401


def no_wait_if(holds):
    def switch_off(patch):
        needs = waits._Waits._needs
        patch.setattr(waits._Waits, "_needs", lambda *x: not holds(*x[1:3]) and needs(*x))

    return switch_off


def with_no_effect(kind):
    return lambda patch: patch.setattr(kind, "buffers", AsyncEffect())


#: Each with the seed of a kernel that needs it.
RULES = {
    "commit": (0, without("tcgen05.commit")),
    "await a commit": (0, without(TRY_WAIT, tcgen05.wait)),
    "await a load": (0, without("wait::ld")),
    "await a store": (0, without("wait::st")),
    "free the columns": (0, without("tcgen05.dealloc")),
    "barrier after the allocation": (0, with_no_effect(tcgen05.base)),
    "barrier before a product": (1, with_no_effect(tcgen05.fence)),
    "await before a load": (0, no_wait_if(lambda op, _: op.kind is tcgen05.load)),
    "await before a store": (2, no_wait_if(lambda op, _: op.kind is tcgen05.store)),
    "await before a slot is refilled": (7, no_wait_if(lambda op, old: op.kind.buffers and old.inherited)),
    "await before a buffer is rewritten": (8, answering(simt, "has_spare_slots", True)),
}


@pytest.fixture
def chip():
    return "sm100"


@pytest.mark.parametrize("rule", RULES)
def test_a_generated_kernel_needs_the_rule(rule, fails):  # noqa: F811
    known, switch_off = RULES[rule]
    if not fails(known, switch_off):
        assert any(fails(seed, switch_off) and not fails(seed) for seed in range(TRIES))


@pytest.mark.parametrize("seed", sorted({seed for seed, _ in RULES.values()}))
def test_those_kernels_are_right_with_every_rule(seed, fails):  # noqa: F811
    assert not fails(seed)


def chained(x, out):
    """It needs no barrier after its first product, but for those of tensor memory."""
    square = tl.load(x + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :])
    cube = tl.dot(tl.dot(square, square).to(tl.float16), square)
    totals = tl.sum(tl.sum(cube.reshape(128, 2, 2, 32), 3), 1)
    tl.store(out + tl.arange(0, 128)[:, None] * 2 + tl.arange(0, 2)[None, :], totals)


@pytest.mark.parametrize("switch_off", [with_no_effect(tcgen05.free), answering(allocation, "_lent", set())])
def test_columns_change_hands_only_after_a_barrier(switch_off, simulate, monkeypatch, tmp_path):
    simulate("sm100")
    x, out = np.random.default_rng(0).integers(-1, 2, (128, 128)), np.zeros((128, 2), np.float32)
    terrazzo.jit(chained)[(1,)](x.astype(np.float16), out, num_warps=8)
    np.testing.assert_array_equal(out, (x @ x @ x).reshape(128, 2, 2, 32).sum((1, 3)))
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    switch_off(monkeypatch)
    with pytest.raises(simulator.RaceError, match=r"tensor memory.*no barrier"):
        terrazzo.jit(chained)[(1,)](x.astype(np.float16), out, num_warps=8)
