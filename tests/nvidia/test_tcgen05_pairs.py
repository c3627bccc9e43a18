"""Products that the two blocks of a cluster make together, simulated against NumPy."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import simulator
from terrazzo.codegen.simt.clusters.ops import is_cluster_barrier
from terrazzo.ir import ops
from terrazzo.ir.nodes import all_blocks
from terrazzo_nvidia import lowering
from terrazzo_nvidia.tcgen05 import ops as tcgen05

from .test_hopper_rules import TRY_WAIT, without
from .test_wgmma import E4M3, multiply, whole_numbers

PAIRED = "tcgen05.mma.cta_group::2"


@pytest.fixture(autouse=True)
def blackwell(simulate, monkeypatch):
    simulate("sm100")
    monkeypatch.setenv("TERRAZZO_VERIFY_IR", "1")


@pytest.mark.parametrize(
    ("tile", "orders", "dtype", "sums", "options"),
    [
        ((256, 32, 16), "CC", np.float16, np.float32, {"num_stages": 1}),
        ((256, 256, 16), "FC", np.float16, np.float16, {"num_stages": 2, "num_warps": 8}),
        ((512, 32, 8), "CF", np.float32, np.float32, {"num_stages": 3}),
        ((256, 64, 32), "CC", E4M3, np.float32, {"num_stages": 5}),
        ((256, 32, 32), "CC", np.int8, np.int32, {}),
    ],
)
def test_every_shape_type_and_order(tile, orders, dtype, sums, options):
    for trips in (0, 6):
        assert PAIRED in multiply(tile, trips * tile[2], dtype, orders, sums, num_ctas=2, **options)


@pytest.mark.parametrize(
    ("tile", "options"),
    [
        ((256, 16, 16), {}),
        ((256, 48, 16), {}),
        ((256, 32, 16), {"num_ctas": 4}),
        ((256, 32, 16), {"schedule": "tma"}),
    ],
)
def test_other_products_are_divided_as_on_hopper(tile, options):
    ptx = multiply(tile, 48, **{"num_ctas": 2} | options)
    assert "cta_group::1" in ptx and "cta_group::2" not in ptx and "explicitcluster" in ptx


def test_each_block_holds_half_of_the_second_factor(example):
    """Whole, six stages of it would not fit."""
    a, b, out = (
        whole_numbers((300, 136), np.float16),
        whole_numbers((200, 136), np.float16),
        np.zeros((300, 200), np.float16),
    )
    products = example("../benchmarks/gpu/products")
    products.persistent_matmul(a, b, out, (256, 256, 64), 1, num_stages=6, num_warps=8, num_ctas=2)
    np.testing.assert_array_equal(out, a.astype(float) @ b.T)


def chain(q, k, v, out, length):
    across = tl.arange(0, 32)[None, :]
    own = tl.arange(0, 256)[:, None] * 32 + across
    query, total = tl.load(q + own), tl.zeros((256, 32), tl.float32)
    for start in range(0, length, 32):
        keys = (start + tl.arange(0, 32))[:, None] * 32 + across
        scores = tl.dot(query, tl.load(k + keys).T)
        total = -total
        total += tl.dot((scores - tl.max(scores, 1)[:, None]).to(tl.float16), tl.load(v + keys))
    tl.store(out + own, total)


def check_chain():
    q, (k, v) = whole_numbers((256, 32), np.float16), whole_numbers((2, 3, 32, 32), np.float16)
    ptx = terrazzo.jit(chain)[(1,)](q, k, v, out := np.zeros((256, 32), np.float32), 96, num_ctas=2).asm[
        "ptx"
    ]
    scores = q.astype(float) @ k.transpose(0, 2, 1)
    first, second, third = (scores - scores.max(2, keepdims=True)) @ v
    np.testing.assert_array_equal(out, first - second + third)
    return ptx


def test_chained_products_keep_the_weights_in_tensor_memory():
    assert PAIRED in (ptx := check_chain()) and "tcgen05.st" in ptx


def with_no_meeting(kind):
    """The meeting before each op of that kind becomes a barrier of one block."""

    def run(program):
        for block in all_blocks(program.function.body):
            for position, op in enumerate(block.ops):
                if op.kind is kind and is_cluster_barrier(meeting := block.ops[position - 1]):
                    block.ops[position - 1] = terrazzo.ir.Op(ops.barrier, (), {}, (), meeting.span)

    return lambda patch: patch.setattr(
        lowering, "_TCGEN05", (*lowering._TCGEN05, lowering.Pass("fault", run))
    )


@pytest.mark.parametrize(
    "switch_off",
    [
        *map(with_no_meeting, (tcgen05.alloc, tcgen05.mma, tcgen05.free)),
        without("tcgen05.commit"),
        without(TRY_WAIT, tcgen05.wait),
        without("wait::st"),
        without("fence.proxy.async"),
        without("fence.release"),
    ],
)
def test_each_wait_is_needed(switch_off, monkeypatch, tmp_path):
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    switch_off(monkeypatch)
    with pytest.raises((simulator.RaceError, simulator.DivergenceError)):
        check_chain()
