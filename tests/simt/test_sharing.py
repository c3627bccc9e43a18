"""What goes through shared memory beside dots, and how often."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.codegen.simt import ops as simt
from terrazzo.ir import ops

from . import paper
from .test_pipelining import NARROW, data, in_loop, product

SQUARE = """
        i = tl.arange(0, 64)
        rows = i[:, None] * 64 + i[None, :]
"""


def check(code, hardware=NARROW, **more):
    arrays = {"A": data(4, 64, 64), "B": data(256, 64), "C": data(64, 64, dtype=np.float32)}
    return paper.check(hardware, SQUARE + code, **arrays | more)


def test_a_tile_is_shared_once_for_all_its_uses():
    outcome = check("""
        a = tl.load(A + rows)
        tl.store(C + rows, tl.dot(a, tl.trans(a)) * a)
    """)
    assert len(outcome.ops(simt.share)) == 1
    assert [op.result.dtype.bits for op in outcome.ops(simt.convert)] == [32]  # for the store
    assert outcome.counts.bank_conflicts == 0


def test_tiles_that_are_ready_are_shared_before_one_barrier():
    outcome = check("""
        a, b, c, d = tl.load(A + rows), tl.load(B + rows), tl.load(A + 4096 + rows), tl.load(B + 4096 + rows)
        tl.store(C + rows, tl.dot(c, d, tl.dot(a, b)))
    """)
    kinds = [op.kind for op in outcome.program.function.body.ops if op.kind in (simt.share, ops.barrier)]
    assert kinds[:5] == [*[simt.share] * 4, ops.barrier]


def test_a_load_that_is_worked_on_before_its_dot_has_a_ring():
    outcome = product(paper.chip("narrow", 2), 3, 96, step="a = a * 2")
    assert len(outcome.ops(simt.ring)) == 2 and not in_loop(outcome, ops.load)


def test_a_vector_along_the_columns_of_a_product_is_loaded_once():
    code = """
        total = tl.dot(tl.load(A + rows), tl.load(B + rows))
        tl.store(C + rows, total * tl.load(S + i * 3, i < n)[None, :])
    """
    outcome = check(code, S=data(150, dtype=np.float32), n=50)
    (load,) = (op for op in outcome.ops(ops.load) if op.result.shape == (64,))
    assert len(outcome.program.layout(load.result).offsets) == 1


def test_independent_products_wait_for_their_tiles_together():
    code = """
        total = tl.zeros((64, 64), tl.float32)
        for k in range(2):
            a, b = A + k * 8192 + rows, B + k * 8192 + rows
            total = tl.dot(tl.load(a), tl.load(b), total)
            total = tl.dot(tl.load(a + 4096), tl.load(b + 4096), total)
        tl.store(C + rows, total)
    """
    assert [len(in_loop(check(code, stages=stages), simt.wait)) for stages in (2, 3)] == [2, 1]


@pytest.mark.parametrize("shift", [0, 4096, 5 * 4096])
def test_a_long_refetch_is_a_loop(shift):
    code = """
        total = tl.zeros((64, 64), tl.float32)
        for k in range(3):
            tl.store(H + k * 4096 + rows, (total.to(tl.int32) + k & 3).to(tl.float16))
            a = tl.load(A + k * 4096 + rows, i[:, None] < 50 - k)
            total = tl.dot(a, tl.load(B + k * 4096 + rows), total)
        tl.store(C + rows, total)
    """
    memory = data(8 * 4096)
    outcome = check(code, paper.chip("narrow", 2), stages=3, A=memory[: 3 * 4096], H=memory[shift:])
    assert [op.kind for op in outcome.noted("rolled")] == [simt.copy] * 2


def test_a_tile_that_joins_a_product_is_converted_before_it_is_widened():
    code = """
        total = tl.dot(tl.load(A + rows), tl.load(B + rows))
        tl.store(A + rows, total + tl.load(B + 4096 + rows).to(tl.float32) * n)
    """
    assert {op.result.dtype.bits for op in check(code, n=-3).ops(simt.fetch)} == {16}
    assert {op.result.dtype.bits for op in check(code, n=0).ops(simt.convert)} == {16}


@pytest.mark.parametrize(("k", "rolled"), [(96, False), (256, True)])
def test_only_a_short_pipelined_loop_may_be_unrolled(k, rolled):
    assert bool(product(NARROW, 3, k, f"range(0, {k}, 32)").noted("rolled")) == rolled


def test_loads_of_two_types_that_make_one_factor_have_one_layout():
    code = """
        across = i[:, None] + i[None, :] * 64
        a = tl.load(A + across) * tl.load(C + across)
        tl.store(C + rows, tl.dot(a.to(tl.float16), tl.load(B + rows)))
    """
    outcome = check(code, paper.chip("wide", 1))
    assert all(op.operands[0].defined_by(ops.dot) for op in outcome.ops(simt.convert))


def test_tiles_are_shared_anew_where_they_cannot_all_be_kept(simulate):
    """Each tile takes 32 KiB and is used twice, and the chip has 99. So they take turns in one place."""

    @terrazzo.jit
    def products(x, out):
        i = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
        a, b, c, d = tl.load(x + i), tl.load(x + 16384 + i), tl.load(x + 32768 + i), tl.load(x + 49152 + i)
        total = tl.dot(c, d, tl.dot(a, b))
        tl.store(out + i, tl.dot(c, b, tl.dot(a, d, total)))

    pytest.importorskip("terrazzo_nvidia")
    simulate("sm86")
    x, out = np.random.default_rng(0).integers(-2, 3, (4, 128, 128)), np.zeros((128, 128), np.float32)
    kernel = products[(1,)](x.astype(np.float16), out, num_warps=8)
    assert kernel.metadata.shared == 32768
    np.testing.assert_array_equal(out, (x[0] + x[2]) @ (x[1] + x[3]))
