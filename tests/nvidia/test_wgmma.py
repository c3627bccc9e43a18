"""Products on Hopper's tensor cores, simulated against NumPy and assembled."""

import itertools
import os
import re

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
thorough = pytest.mark.skipif(not os.environ.get("NVIDIA_MATRIX"), reason="slow; `tox -e gpus` runs it")


@pytest.fixture(autouse=True)
def hopper(simulate, monkeypatch, capsys):
    """No kernel here may make ptxas wait for each product before the next."""
    simulate("sm90")
    monkeypatch.setenv("TERRAZZO_DUMP_PTXAS_LOG", "1")
    yield
    assert "serialized" not in capsys.readouterr().out


def whole_numbers(shape, dtype, seed=0):
    """Small enough that every type holds them, and every sum is exact."""
    lowest = 0 if dtype is np.uint8 else -2
    return np.random.default_rng([seed, *shape]).integers(lowest, 3, shape).astype(dtype)


def steps(x):
    return [stride // x.itemsize for stride in x.strides]


@terrazzo.jit
def matmul(
    a, b, c, M, N, K, a_row, a_column, b_row, b_column,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, IMPRECISE: tl.constexpr = None,
):  # fmt: skip
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    a += (rows % M)[:, None] * a_row + depth[None, :] * a_column
    b += depth[:, None] * b_row + (columns % N)[None, :] * b_column
    total = tl.zeros((BM, BN), c.dtype.element_ty)
    for done in range(0, K, BK):
        left, right = tl.load(a, depth[None, :] < K - done), tl.load(b, depth[:, None] < K - done)
        total = tl.dot(left, right, total, max_num_imprecise_acc=IMPRECISE, out_dtype=total.dtype)
        a += BK * a_column
        b += BK * b_row
    tl.store(c + rows[:, None] * N + columns[None, :], total, (rows < M)[:, None] & (columns < N)[None, :])


def multiply(tile, k, dtype=np.float16, orders="CC", sums=np.float32, **options):
    """Checks the product of a tile and a bit by a tile, and returns its PTX."""
    m, n = tile[0] + 16, tile[1] if tile[1] > 32 else 32
    a, b = whole_numbers((m, max(k, 16)), dtype), whole_numbers((max(k, 16), n), dtype, 1)
    a, b, c = np.asarray(a, order=orders[0]), np.asarray(b, order=orders[1]), np.full((m, n), 7, sums)
    grid = 2, terrazzo.cdiv(n, tile[1])
    kernel = matmul[grid](a, b, c, m, n, k, *steps(a), *steps(b), *tile, **options)
    np.testing.assert_array_equal(c, a[:, :k].astype(np.float64) @ b[:k].astype(np.float64))
    return kernel.asm["ptx"]


@pytest.mark.parametrize(("stages", "warps"), [(1, 4), (2, 8), (3, 4), (4, 8)])
def test_loops_of_any_length(stages, warps):
    for k in (0, 16, 176):
        ptx = multiply((128, 64, 32), k, num_stages=stages, num_warps=warps)
    assert "wgmma.mma_async" in ptx and "mma.sync" not in ptx
    assert ("cp.async.cg" in ptx) == ("wgmma.wait_group.sync.aligned 1" in ptx) == (stages > 1)


def test_a_length_that_cuts_vectors():
    assert "wgmma.mma" in multiply((64, 64, 32), 77)


@pytest.mark.parametrize(
    ("tile", "orders", "warps"),
    [
        ((64, 8, 16), "CC", 4),
        ((64, 16, 16), "FC", 4),
        ((64, 32, 128), "FF", 8),
        ((64, 64, 32), "CC", 8),
        pytest.param((128, 256, 64), "FC", 8, marks=thorough),
        ((64, 512, 16), "CC", 16),
        pytest.param((128, 256, 16), "CC", 32, marks=thorough),
        pytest.param((96, 48, 48), "CF", 4, marks=thorough),
    ],
)
def test_each_swizzle_along_and_across_k(tile, orders, warps):
    assert "wgmma.mma" in multiply(tile, 160, orders=orders, num_warps=warps)


@pytest.mark.parametrize(
    ("dtype", "sums", "orders", "name"),
    [
        (np.float16, np.float16, "CC", "k16.f16.f16.f16"),
        (BF16, np.float32, "CF", "k16.f32.bf16.bf16"),
        (np.float32, np.float32, "FC", "k8.f32.tf32.tf32"),
        (np.int8, np.int32, "CC", "k32.s32.s8.s8"),
        (np.uint8, np.int32, "CF", "k32.s32.u8.u8"),
        (E4M3, np.float32, "CF", "k32.f32.e4m3.e4m3"),
        (E5M2, np.float32, "FF", "k32.f32.e5m2.e5m2"),
    ],
)
def test_types(dtype, sums, orders, name):
    assert f"m64n64{name}" in multiply((64, 64, 64), 208, dtype, orders, sums)


@pytest.mark.parametrize(
    ("depth", "imprecise", "fresh"), [(64, None, 1), (256, None, 2), (256, 256, 1), (128, 32, 4)]
)
def test_imprecise_sums_are_short_or_as_long_as_asked(depth, imprecise, fresh):
    ptx = multiply((64, 64, depth), 512, E4M3, "CF", IMPRECISE=imprecise)
    assert len(re.findall(r"wgmma.mma_async.*, 0, 1, 1;", ptx)) == fresh


@pytest.mark.parametrize(("default", "fresh"), [(None, 1), (32, 2), (2**30, 0)])
def test_an_option_gives_imprecise_sums_their_default(default, fresh):
    ptx = multiply((64, 64, 64), 512, E4M3, "CF", max_num_imprecise_acc_default=default)
    assert len(re.findall(r"wgmma.mma_async.*, 0, 1, 1;", ptx)) == fresh
    assert ("wgmma.wait_group.sync.aligned 1" in ptx) == (not fresh)


@pytest.mark.parametrize(
    ("tile", "dtype", "options"),
    [
        ((64, 64, 64), E4M3, {"IMPRECISE": 0}),
        ((32, 64, 32), BF16, {}),
        ((64, 64, 32), BF16, {"num_warps": 2}),
    ],
)
def test_what_does_not_fit_uses_warps(tile, dtype, options):
    ptx = multiply(tile, 128, dtype, "CF", **options)
    assert "mma.sync" in ptx and "wgmma.mma" not in ptx


@terrazzo.jit
def chained(q, k, v, out, length, Q: tl.constexpr, KEYS: tl.constexpr, W: tl.constexpr):
    """Attention's traffic, in arithmetic that is exact."""
    own = tl.arange(0, Q)[:, None] * W + tl.arange(0, W)[None, :]
    query, mix = tl.load(q + own), tl.zeros((Q, W), tl.float32)
    for start in range(0, length, KEYS):
        keys = start + tl.arange(0, KEYS)
        theirs = keys[:, None] * W + tl.arange(0, W)[None, :]
        scores = tl.dot(query, tl.load(k + theirs, keys[:, None] < length).T)
        weights = tl.maximum(scores - tl.max(scores, 1)[:, None] + 8, 0)
        mix = tl.dot(weights.to(query.dtype), tl.load(v + theirs, keys[:, None] < length), -mix)
    tl.store(out + own, mix)


@pytest.mark.parametrize(
    ("rows", "dtype", "stages", "warps"),
    [
        (64, BF16, 1, 4),
        (128, np.float16, 2, 8),
        pytest.param(64, np.float16, 4, 8, marks=thorough),
        (64, np.float32, 3, 4),
        (64, E4M3, 3, 4),
    ],
)
def test_one_product_feeds_the_next_from_registers(rows, dtype, stages, warps):
    q, k, v = (whole_numbers((size, 64), dtype, seed) for seed, size in enumerate((rows, 160, 160)))
    for length in (20, 150):
        out, expected = np.ones((rows, 64), np.float32), np.zeros((rows, 64))
        kernel = chained[(1,)](q, k, v, out, length, rows, 32, 64, num_stages=stages, num_warps=warps)
        for start in range(0, length, 32):
            keys, values = (x[start : start + 32].astype(np.float64) for x in (k, v))
            keys[length - start :] = values[length - start :] = 0
            scores = q.astype(np.float64) @ keys.T
            expected = np.maximum(scores - scores.max(1, keepdims=True) + 8, 0) @ values - expected
        np.testing.assert_array_equal(out, expected)
    assert re.search(r"wgmma.mma_async\S* \{[^}]*\}, \{", kernel.asm["ptx"])


@terrazzo.jit
def entangled(x, y, out, trips, HOW: tl.constexpr):
    """Sums that are read, swapped, shared or passed through branches while they might be in flight."""
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    first, second = tl.zeros((64, 64), tl.float32), tl.full((64, 64), 1, tl.float32)
    for trip in range(trips):
        a, b = tl.load(x + trip * 4096 + square), tl.load(y + trip * 4096 + square)
        if HOW == "both":
            first, second = tl.dot(a, b, first), tl.dot(b, a, second)
        elif HOW == "swapped":
            first, second = tl.dot(a, b, second), first
        elif HOW == "same":
            first, second = tl.dot(a, b, first), tl.dot(b, a, first)
        elif HOW == "twice":
            first = tl.dot(b.T, a.T, tl.dot(a, b, first))
        elif HOW == "read":
            first = tl.dot(a, b, first)
            second += first + a
        elif HOW == "drained":
            first = tl.dot(a, b, first)
            if trip % 2 == 1:
                second, first = second * 2 + first, tl.zeros_like(first)
        elif trip % 2 == 0:
            first = tl.dot(a, b, first)
    tl.store(out + square, first)
    tl.store(out + 4096 + square, second)


@pytest.mark.parametrize("how", ["both", "swapped", "same", "twice", "read", "drained", "skipped"])
def test_sums_are_awaited_before_any_use(how, monkeypatch):
    x, y = whole_numbers((2, 5, 64, 64), np.float16)
    simulated, interpreted = np.zeros((2, 2, 64, 64), np.float32)
    assert "wgmma.mma" in entangled[(1,)](x, y, simulated, 5, how).asm["ptx"]
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    entangled[(1,)](x, y, interpreted, 5, how)
    np.testing.assert_array_equal(simulated, interpreted)


@terrazzo.jit
def reusing(x, y, out, trips, HOW: tl.constexpr):
    """Registers that the next trip fills again, while the last trip's product might still have them."""
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    other, total = tl.zeros((64, 64), tl.float32), tl.full((64, 64), 1, tl.float32)
    start = tl.dot(tl.load(x + square), tl.load(y + square))
    left = start.to(tl.float16)
    for _ in range(2 if HOW == "nested" else 1):
        for trip in range(trips):
            a, b = tl.load(x + trip * 4096 + square), tl.load(y + trip * 4096 + square)
            if HOW == "second" or HOW == "restarted second":
                other = tl.dot(a, b, other)
            if HOW == "restarted" or HOW == "restarted second":
                total = tl.dot(a, b, start + trip)
            elif HOW == "restarted chain":
                total = tl.dot(b, a, tl.dot(a, b, start + trip))
            elif HOW == "crossed":
                other, total = tl.dot(a, b, total), tl.dot(b, a, other)
            elif HOW == "computed":
                total = tl.dot((start + trip).to(tl.float16).reshape(4096).reshape(64, 64), b, total)
            else:
                total = tl.dot(left, b, total)
                if HOW != "invariant":
                    left = -left
                if HOW == "first":
                    other = tl.dot(a, b, other)
    tl.store(out + square, total)
    tl.store(out + 4096 + square, other)


@pytest.mark.parametrize(
    "how",
    [
        *("carried", "first", "second", "nested", "computed", "invariant"),
        *("restarted", "restarted second", "restarted chain", "crossed"),
    ],
)
def test_registers_are_not_refilled_under_a_running_product(how, monkeypatch):
    x, y = whole_numbers((2, 3, 64, 64), np.float16)
    simulated, interpreted = np.zeros((2, 2, 64, 64), np.float32)
    assert "wgmma.mma" in reusing[(1,)](x, y, simulated, 3, how).asm["ptx"]
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    reusing[(1,)](x, y, interpreted, 3, how)
    np.testing.assert_array_equal(simulated, interpreted)


@terrazzo.jit
def taps(x, y, out, TAPS: tl.constexpr, DESCRIBED: tl.constexpr, APART: tl.constexpr):
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    rows = tl.make_tensor_descriptor(y, [64 * TAPS, 64], [64, 1], [64, 64])
    sums = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    for tap in tl.static_range(TAPS):
        b = rows.load([tap * 64, 0]) if DESCRIBED else tl.load(y + tap * 4096 + square)
        total = tl.dot(tl.load(x + tap * 4096 + square), b, sums[0])
        sums = (sums[1], total) if APART else (total, sums[1])
    tl.store(out + square, sums[0] + sums[1])


@pytest.mark.parametrize(("described", "apart"), [(False, False), (False, True), (True, False)])
def test_products_in_a_row_reuse_shared_memory(described, apart):
    (x, y), out = whole_numbers((2, 6, 64, 64), np.float16), np.ones((64, 64), np.float32)
    kernel = taps[(1,)](x, y, out, 6, described, apart)
    np.testing.assert_array_equal(out, (x.astype(np.float64) @ y).sum(0))
    assert kernel.metadata.shared < 5 * x[0].nbytes


def test_an_epilogue_stores_matrices():
    assert "stmatrix" in multiply((128, 128, 32), 64, sums=np.float16)


@thorough
@pytest.mark.parametrize(("stages", "warps"), list(itertools.product((1, 2, 3, 4), (4, 8))))
@pytest.mark.parametrize("dtype", [np.float16, np.float32, E5M2])
def test_every_depth_of_pipeline(dtype, stages, warps):
    for orders, k in itertools.product(("CC", "CF"), (0, 16, 80, 336, 333)):
        multiply((128, 64, 64), k, dtype, orders, num_stages=stages, num_warps=warps)
    test_one_product_feeds_the_next_from_registers(128, dtype, stages, warps)


@terrazzo.jit
def crowded(a, b, out, n, ROWS: tl.constexpr):
    """Two passing products beside a total, as in attention's backward pass."""
    i = tl.arange(0, 64)
    rows = tl.arange(0, ROWS)[:, None] * 64 + i[None, :]
    left, total = tl.load(a + rows), tl.zeros((ROWS, 64), tl.float32)
    for k in range(n):
        right = tl.load(b + k * 4096 + i[:, None] * 64 + i[None, :])
        weights = tl.maximum(tl.dot(left, right), tl.dot(left, right.T)) + left
        total = tl.dot(weights.to(tl.float16), right, total)
    tl.store(out + rows, total)


@pytest.mark.parametrize(("rows", "groups"), [(64, 3), (128, 5)])
def test_products_go_piecemeal_where_registers_run_out(rows, groups):
    a, b = whole_numbers((rows, 64), np.float16), whole_numbers((2, 64, 64), np.float16)
    out = np.ones((rows, 64), np.float32)
    kernel = crowded[(1,)](a, b, out, 2, rows)
    np.testing.assert_array_equal(out, sum((np.maximum(a @ x, a @ x.T) + a) @ x for x in b.astype(float)))
    assert kernel.asm["ptx"].count("wgmma.commit_group") == groups


@terrazzo.jit
def narrowed(a, b, out, n):
    i = tl.arange(0, 128)
    square, total = i[:, None] * 128 + i[None, :], tl.zeros((128, 128), tl.float32)
    for k in range(n):
        total = tl.dot(tl.load(a + k * 16384 + square).to(tl.float16), tl.load(b + k * 16384 + square), total)
    tl.store(out + square, total)


@pytest.mark.parametrize(("stages", "shared"), [(2, 224 << 10), (3, 128 << 10)])
def test_a_ring_that_only_saves_registers_is_given_up_for_room(stages, shared):
    a, b = whole_numbers((2, 128, 128), np.float32), whole_numbers((2, 128, 128), np.float16, 1)
    out = np.ones((128, 128), np.float32)
    kernel = narrowed[(1,)](a, b, out, 2, num_stages=stages, num_warps=8)
    np.testing.assert_array_equal(out, (a @ b).sum(0))
    assert kernel.metadata.shared == shared


def test_a_thread_with_many_masked_copies_gives_their_sizes():
    ptx = multiply((64, 16, 64), 80, num_warps=1)
    assert set(re.findall(r"cp\.async\.cg.*, 16, %([pr])", ptx)) == {"p", "r"}
