"""Without any one of the barriers and fences between the blocks of a cluster, a kernel fails."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import simulator
from terrazzo.codegen.simt.clusters import division, ordering
from terrazzo.codegen.simt.clusters.ops import all_gather, is_cluster_barrier, lent
from terrazzo.codegen.simt.passes import allocation
from terrazzo.ir import Op, ops
from terrazzo.ir.nodes import all_blocks
from terrazzo_nvidia import clusters, multicast

from .test_hopper_rules import answering, without


@terrazzo.jit
def rows(x, out, trips):
    at = tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tile, total = tl.load(x + at), 0
    for trip in range(trips):
        total += tl.max(tl.load(x + trip * 2048 + at))
    total += tl.sum(tile - tl.max(tile))
    tl.store(out, total)


def reduce_rows():
    x, out = np.random.default_rng(0).integers(-9999, 9999, (3, 2048), np.int32), np.zeros(1, np.int32)
    assert rows[(1,)](x, out, 3, num_ctas=2, num_warps=1).metadata.num_ctas == 2
    assert out == x.max(1).sum() + (x[0] - x[0].max()).sum()


@terrazzo.jit
def mirror(x, trips):
    i = tl.arange(0, 256)
    for _ in range(trips):
        tl.store(x + i, tl.load(x + 255 - i) + i)


def mirror_twice():
    x, i = np.zeros(256, np.int32), np.arange(256)
    assert mirror[(1,)](x, 2, num_ctas=2).metadata.num_ctas == 2
    assert (x == i + i[::-1]).all()


@terrazzo.jit
def products(a, b, out, trips, step, ROWS: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [ROWS, 160], [160, 1], [ROWS, 32])
    right = tl.make_tensor_descriptor(b, [16, 160], [step, 1], [16, 32])
    total = tl.zeros((ROWS, 16), tl.float32)
    for _ in range(2):
        for trip in range(trips):
            total = tl.dot(left.load([0, trip * 32]), right.load([0, trip * 32]).T, total)
    tl.store(out + tl.arange(0, ROWS)[:, None] * 16 + tl.arange(0, 16)[None, :], total)


def multiply(rows=128):
    """With 128 rows `wgmma` reads the slots, and with 32 the threads do."""
    a, b = (np.random.default_rng(n).integers(-2, 3, (n, 160)).astype(np.float16) for n in (rows, 16))
    out = np.zeros((rows, 16), np.float32)
    kernel = products[(1,)](a, b, out, 5, 160, rows, num_ctas=2, schedule="multicast")
    assert kernel.metadata.applied_schedule == "multicast"
    np.testing.assert_array_equal(out, 2 * a.astype(float) @ b.astype(float).T)


def editing(name, edit):
    """`edit` takes an op and the ops after it, and returns what stands in its place after that pass."""

    def switch_off(patch):
        def run(program, original=getattr(clusters, name)):  # noqa: B008
            original(program)
            for block in all_blocks(program.function.body):
                block.ops = [x for k, op in enumerate(block.ops) for x in edit(op, block.ops[k + 1 :])]

        patch.setattr(clusters, name, run)

    return switch_off


def local_barrier(name, where):
    """Makes barriers of each block alone of those that `where(following ops)` picks."""

    def edit(op, rest):
        return [Op(ops.barrier, (), {}) if is_cluster_barrier(op) and where([x.kind for x in rest]) else op]

    return editing(name, edit)


def before(kind):
    return lambda kinds: kinds[:1] == [kind]


RULES = {
    "meet before an exchange": (reduce_rows, local_barrier("lower_exchanges", before(all_gather))),
    "release a buffer to the others": (reduce_rows, without("sync_restrict")),
    "meet after the last exchange": (
        reduce_rows,
        local_barrier("lower_exchanges", before(lent)),
    ),
    "keep a buffer while it is lent": (
        reduce_rows,
        editing("lower_exchanges", lambda op, _: [op] * (op.kind is not lent)),
    ),
    "meet between accesses": (mirror_twice, answering(division, "meetings", set())),
    "meet after a read": (
        mirror_twice,
        lambda patch: patch.setattr(ordering, "_conflict", lambda x, y: x.writes),
    ),
    "meet after a write": (
        mirror_twice,
        lambda patch: patch.setattr(ordering, "_conflict", lambda x, y: y.writes and not x.writes),
    ),
    "meet after opening": (multiply, local_barrier("multicast_loads", before(multicast.tma.start_loads))),
    "free the slots of wgmma": (multiply, without("barrier.cluster", multicast.free_slots)),
    "free the slots of threads": (lambda: multiply(32), without("barrier.cluster", multicast.free_slots)),
}


@pytest.fixture(autouse=True)
def compiled_anew(simulate, monkeypatch, tmp_path):
    simulate("sm90")
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(allocation, "_AMPLE_BYTES", 0)  # so that buffers take turns in the same bytes
    for kernel in (rows, mirror, products):
        monkeypatch.setitem(globals(), kernel.__name__, terrazzo.jit(kernel.fn))


@pytest.mark.parametrize("rule", RULES)
def test_a_kernel_needs_the_rule(rule, monkeypatch):
    run, switch_off = RULES[rule]
    switch_off(monkeypatch)
    with pytest.raises(simulator.RaceError):
        run()


@pytest.mark.parametrize("run", [reduce_rows, mirror_twice, multiply, lambda: multiply(32)])
def test_those_kernels_are_right_with_every_rule(run):
    run()
