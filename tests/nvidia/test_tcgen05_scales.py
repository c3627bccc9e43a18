"""Scales that `tcgen05.cp` takes from shared memory, simulated against ml_dtypes."""

from unittest import mock

import microscaled
import pytest
from terrazzo import simulator
from terrazzo_nvidia.tcgen05 import ops as tcgen05
from terrazzo_nvidia.tma import mbarrier

from .test_hopper_rules import TRY_WAIT, with_no_fence, without


@pytest.fixture
def products(example, simulate, monkeypatch):
    simulate("sm100")
    monkeypatch.setenv("TERRAZZO_VERIFY_IR", "1")
    return example("../benchmarks/gpu/products")


@pytest.mark.parametrize(
    ("format", "tile", "options"),
    [
        ("e4m3", (128, 128, 128), {"num_stages": 1}),
        ("e2m1", (128, 256, 256), {"num_stages": 2, "specialize": True}),
        ("e2m1", (256, 128, 256), {"num_stages": 3, "num_warps": 8}),
    ],
)
def test_blocks_are_read_where_tma_leaves_them(products, format, tile, options):
    ptx = microscaled.check_blocked_product(products.blocked_scales_matmul, format, tile, **options).asm[
        "ptx"
    ]
    assert "tcgen05.cp" in ptx and ptx.count("ld.shared") == 1  # of the columns' address


def plain_product(products, kind, tile, **options):
    kernel, launched = products.scaled_matmul_kernel, []
    with mock.patch.object(kernel, "run", lambda *x, run=kernel.run, **y: launched.append(run(*x, **y))):
        shape = tile[0] - 3, tile[1], 3 * tile[2]
        microscaled.check_product(products.scaled_matmul, shape, microscaled.KINDS[kind], tile, **options)
    return launched[0].asm["ptx"]


@pytest.mark.parametrize(("kind", "tile", "warps"), [(0, (128, 128, 128), 8), (1, (128, 256, 256), 4)])
def test_plain_rows_of_scales_become_blocks_as_they_are_loaded(products, kind, tile, warps):
    ptx = plain_product(products, kind, tile, num_warps=warps)
    assert "tcgen05.cp" in ptx and "ld.global" not in ptx


@pytest.mark.parametrize(
    ("by_tma", "switch_off"),
    [
        (True, without(TRY_WAIT, mbarrier.wait)),
        (True, without(TRY_WAIT, tcgen05.wait)),
        (False, with_no_fence(tcgen05.mma)),
    ],
)
def test_each_wait_is_needed(products, by_tma, switch_off, monkeypatch, tmp_path):
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    switch_off(monkeypatch)
    with pytest.raises(simulator.RaceError):
        if by_tma:
            microscaled.check_blocked_product(products.blocked_scales_matmul, "e4m3", (128, 128, 128))
        else:
            plain_product(products, 0, (128, 128, 128))
