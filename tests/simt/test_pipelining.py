"""Loads that run ahead: the same values, no race, and no access that the kernel would not have made."""

import numpy as np
import pytest
from terrazzo.codegen.simt import ops as simt
from terrazzo.ir import ops

from . import paper

NARROW, WIDE = paper.chip("narrow"), paper.chip("wide")
both_ways = pytest.mark.parametrize("hardware", [NARROW, WIDE], ids=["copies", "registers"])


def data(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def loop_of(outcome):
    """The first innermost one."""
    loops = outcome.ops(ops.for_)
    return next(op for op in loops if not any(inner in loops for inner in op.regions[0].walk()))


def in_loop(outcome, kind):
    return [op for op in loop_of(outcome).regions[0].walk() if op.kind is kind]


def runs_ahead(outcome):
    """Whether the first trip's loads come before the loop."""
    carried = loop_of(outcome).operands[3:]
    return bool(outcome.ops(simt.copy)) or any(value.defined_by(ops.load) for value in carried)


def product(hardware, stages, k, loop="range(0, k, 32)", other=0, step="", dtype=np.float16, **more):
    """The arrays end where the kernel's own accesses do, so any read beyond the last trip is a fault."""
    code = f"""
        i, j = tl.arange(0, 64), tl.arange(0, 32)
        total = tl.zeros((64, 64), tl.float32)
        for first in {loop}:
            depth = first + j
            a = tl.load(A + i[:, None] * k + depth[None, :], depth[None, :] < k, {other})
            b = tl.load(B + depth[:, None] * 64 + i[None, :], depth[:, None] < k, {other})
            {step}
            total = tl.dot(a, b, total)
        tl.store(C + i[:, None] * 64 + i[None, :], total)
    """
    a, b = data(64, max(k, 1), dtype=dtype), data(max(k, 1), 64, dtype=dtype)
    return paper.check(hardware, code, stages=stages, A=a, B=b, C=data(64, 64, dtype=np.float32), k=k, **more)


@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
@pytest.mark.parametrize("k", [0, 48, 176])
def test_a_product_takes_a_slot_for_each_stage_but_one(stages, warps, k):
    outcome = product(paper.chip("narrow", warps), stages, k)
    assert [ring.attrs["slots"] for ring in outcome.ops(simt.ring)] == [stages - 1] * 2 * (stages > 1)
    assert len(in_loop(outcome, ops.barrier)) == (1 if stages > 2 else 2)
    assert outcome.counts.bank_conflicts == 0


@both_ways
@pytest.mark.parametrize(
    "changes",
    [
        {"k": 0},
        {"k": 17},
        {"k": 101},
        {"other": 2},
        {"dtype": np.float32},
        {"loop": "range(64, -1, -32)"},
        {"loop": "range(0, k, n)", "n": 32},
        {"loop": "range(64, -1, n)", "n": -32},
        {"loop": "range(0, k, n)", "n": (1 << 31) - 16},
        {"step": "a = a * 2"},
        {"step": "total += tl.sum(a, 1)[:, None]"},
        {"step": "total = tl.dot(a, tl.trans(a), total)"},
        {"step": "tl.store(C + i, tl.sum(total, 0))"},
        {"step": "tl.atomic_add(C + i, 1.0)"},
    ],
    ids=str,
)
def test_a_product_runs_ahead(hardware, changes):
    assert runs_ahead(product(hardware, 4, **{"k": 96} | changes))


@both_ways
@pytest.mark.parametrize(
    "step",
    [
        "tl.debug_barrier()",
        "tl.atomic_add(C, 1.0)",
        "tl.load(C, volatile=True)",
        "tl.device_assert(first < k)",
    ],
)
def test_no_load_overtakes_synchronisation(hardware, step):
    assert not runs_ahead(product(hardware, 3, 96, step=step))


def test_a_loop_may_have_its_own_stages():
    assert not runs_ahead(product(NARROW, 3, 96, "tl.range(0, k, 32, num_stages=1)"))
    outcome = product(NARROW, 1, 96, "tl.range(0, k, 32, num_stages=5)")
    assert {ring.attrs["slots"] for ring in outcome.ops(simt.ring)} == {4}


@both_ways
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_a_persistent_kernel_refills_its_rings_for_each_tile(hardware, stages):
    code = """
        i, j = tl.arange(0, 64), tl.arange(0, 32)
        for tile in range(tl.program_id(0), 5, 2):
            a, b = A + (tile * 64 + i[:, None]) * 128 + j[None, :], B + j[:, None] * 64 + i[None, :]
            total = tl.zeros((64, 64), tl.float32)
            for _ in range(tile):
                total += tl.dot(tl.load(a), tl.load(b))
                a, b = a + 32, b + 32 * 64
            tl.store(C + (tile * 64 + i[:, None]) * 64 + i[None, :], total.to(tl.float16))
    """
    arrays = {"A": data(320, 128), "B": data(128, 64), "C": data(320, 64)}
    assert runs_ahead(paper.check(hardware, code, programs=2, stages=stages, **arrays))


@both_ways
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_chained_products_on_pages_that_a_table_names(hardware, stages):
    code = """
        i, j = tl.arange(0, 64), tl.arange(0, 32)
        q, mix = tl.load(Q + i[:, None] * 32 + j[None, :]), tl.zeros((64, 32), tl.float32)
        for page in range(n):
            where = (tl.load(TABLE + page) * 32 + j[:, None]) * 32 + j[None, :]
            scores = tl.dot(q, tl.trans(tl.load(K + where)))
            mix = tl.dot(scores.to(tl.float16), tl.load(V + where), mix)
        tl.store(Y + i[:, None] * 32 + j[None, :], mix)
    """
    arrays = {"Q": data(64, 32), "K": data(6, 32, 32), "V": data(192, 32), "Y": data(2048, dtype=np.float32)}
    table = np.int32([4, 0, 5, 2, 2])
    assert runs_ahead(paper.check(hardware, code, stages=stages, TABLE=table, n=5, **arrays))


def rows(hardware, body, loop="tl.range(n, num_stages=3)", **more):
    code = f"i, p = tl.arange(0, 512), X\nfor row in {loop}:\n    " + body.replace("; ", "\n    ")
    x, y = data(6, 512, dtype=np.float32), data(3072, dtype=np.float32)
    return paper.check(hardware, code, stages=3, X=x, Y=y, n=5, **more)


@both_ways
def test_other_loads_run_ahead_only_if_the_loop_asks(hardware):
    body = "tl.store(Y + row * 512 + i, tl.load(X + row * 512 + i, i < 496, -1.0) * 2)"
    outcome = rows(hardware, body)
    assert runs_ahead(outcome)
    assert outcome.counts.barriers <= 1  # of five trips
    assert not runs_ahead(rows(hardware, body, "range(n)"))


@both_ways
@pytest.mark.parametrize(
    "target", ["X", "tl.where(row % 2 == 0, Y, X)", "X.to(tl.int64).to(tl.pointer_type(tl.float32))"]
)
def test_a_load_sees_what_the_last_trip_stored(hardware, target):
    body = f"tl.store({target} + (row + 1) * 512 + i, tl.load(X + row * 512 + i) + 1)"
    assert not runs_ahead(rows(hardware, body))


@both_ways
def test_a_loop_that_writes_is_compiled_once(hardware):
    outcome = product(hardware, 3, 96, step="tl.store(C + i, tl.sum(total, 0))")
    assert runs_ahead(outcome) and len(outcome.ops(ops.dot)) == 1


@pytest.mark.parametrize(
    ("bounds", "stays"), [("0, 32, 32", False), ("8, 0, -9", False), ("0, 33, 32", True), ("0, 8, -9", True)]
)
def test_a_loop_of_one_trip_is_no_loop(bounds, stays):
    assert bool(product(NARROW, 3, 96, f"range({bounds})").ops(ops.for_)) == stays


@both_ways
def test_an_address_may_come_from_a_branch(hardware):
    body = "tl.store(Y + row * 512 + i, tl.load(p + i)); if row % 2 == 0:;     p += 512"
    assert runs_ahead(rows(hardware, body))


@both_ways
def test_a_division_runs_ahead_whatever_its_sign(hardware):
    body = "tl.store(Y + row * 512 + i, tl.load(X + 1024 + (row * (1 << 30) + i) % m))"
    outcome = rows(hardware, body, m=1024)
    assert runs_ahead(outcome)
    assert outcome.noted("speculative")
