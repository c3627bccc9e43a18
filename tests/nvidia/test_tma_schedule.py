"""The schedule `tma`: whole tiles through plain pointers, simulated against NumPy or the interpreter."""

import os
import random
import re

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import simulator
from terrazzo.compat._torch.binaries import layout_difference
from terrazzo_nvidia.models import tma as model

from .test_hopper_rules import RULES


@pytest.fixture(autouse=True)
def boxes(simulate, monkeypatch, capsys):
    """Grows by one for each box that TMA loads."""
    simulate("sm90")
    monkeypatch.setenv("TERRAZZO_DUMP_PTXAS_LOG", "1")
    loaded, load = [], model._load
    monkeypatch.setattr(model, "_load", lambda *args: loaded.append(1) or load(*args))
    yield loaded
    assert not re.search("serialized|ignored", capsys.readouterr().out)


def numbers(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


@terrazzo.jit
def product(a, b, c, M, N, K, a_row, a_column, b_row, b_column, HOW: tl.constexpr):
    """Each program takes every tile of 64 rows in turn."""
    columns, depth = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 32)
    for first in range(0, M, 64):
        rows = first + tl.arange(0, 64)
        if HOW == "wrapped":
            at = rows % M, columns % N
        elif HOW == "chosen":
            at = tl.where(rows < M, rows, 0), tl.minimum(columns, N - 1)
        else:
            at = rows.to(tl.int64), columns
        left = a + (at[0][:, None] * a_row + depth[None, :] * a_column)
        right = b + depth[:, None] * b_row + at[1][None, :] * b_column
        block = tl.make_block_ptr(a, (M, K), (a_row, a_column), (first, 0), (64, 32), (1, 0))
        total = tl.zeros((64, 32), tl.float32)
        for done in range(0, K, 32):
            inside = (done + depth < K)[None, :], (depth < K - done)[:, None]
            if HOW == "masked" or HOW == "block":
                inside = inside[0] & (rows < M)[:, None], inside[1] & (columns < N)[None, :]
            x = tl.load(block, boundary_check=(0, 1)) if HOW == "block" else tl.load(left, inside[0], 0.0)
            total = tl.dot(x.to(b.dtype.element_ty), tl.load(right, inside[1], 0.0), total)
            left, right, block = left + 32 * a_column, right + 32 * b_row, block.advance((0, 32))
        tl.store(
            c + rows[:, None] * N + columns[None, :], total, (rows < M)[:, None] & (columns < N)[None, :]
        )


def multiply(a, b, how, schedule="tma", **options):
    c, strides = (
        np.ones((len(a), b.shape[1]), np.float32),
        [s // x.itemsize for x in (a, b) for s in x.strides],
    )
    grid = (terrazzo.cdiv(c.shape[1], 32),)
    kernel = product[grid](a, b, c, *c.shape, len(b), *strides, how, schedule=schedule, **options)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b)
    return kernel


@pytest.mark.parametrize(("how", "stages"), [("wrapped", 2), ("chosen", 3), ("masked", 4), ("block", 5)])
def test_tma_takes_the_whole_tiles_and_no_others(how, stages, boxes):
    for k in 0, 16, 32, 208:
        boxes.clear()
        kernel = multiply(numbers(144, 224)[:, :k], numbers(224, 48)[:k], how, num_stages=stages)
        assert len(boxes) == 2 * 2 * (k // 32)  # two tiles of the result are whole, and each has two factors
    assert layout_difference(kernel)  # so PyTorch leaves the launch to us
    metadata = kernel.metadata
    assert (metadata.applied_schedule, len(metadata.derived_maps), metadata.global_scratch_size) == (
        "tma",
        2,
        0,
    )


@pytest.mark.parametrize(
    ("view", "count"),
    [
        (lambda x: x[:64, :72], 4),
        (lambda x: x[1:65, 8:80], 4),
        (lambda x: x[:64, 1:73], 0),
        (lambda x: x[63::-1, :72], 0),
        (lambda x: np.broadcast_to(x[0, :72], (64, 72)), 0),
        (lambda x: np.lib.stride_tricks.as_strided(x, (64, 72), (16, 2)), 0),
        (lambda x: np.lib.stride_tricks.as_strided(x, (64, 72), (170, 2)), 0),
    ],
    ids=["plain", "inner", "odd base", "reversed", "one row", "overlapping rows", "odd stride"],
)
def test_a_tensor_that_tma_cannot_reach_is_found_at_launch(view, count, boxes):
    multiply(view(numbers(66, 88)), numbers(72, 32), "wrapped")
    assert len(boxes) == count


@pytest.mark.parametrize("seed", range(int(os.environ.get("HOPPER_SEEDS", 4))))
def test_a_generated_product(seed, boxes):
    pick = random.Random(seed).choice
    m, n, k = pick([64, 80, 128]), pick([32, 48, 64]), pick([32, 48, 112, 160])
    a_type, b_type = pick([(np.float16,) * 2, (np.float32,) * 2, (np.int8, np.float16)])
    a, b = (
        np.asarray(numbers(*x, dtype=t), order=pick("CF")) for x, t in (((m, k), a_type), ((k, n), b_type))
    )
    options = {"num_stages": pick([2, 3, 4]), "num_warps": pick([2, 4, 8])}
    other = pick(
        [{"schedule": "tma"}, {"schedule": "tma+producer"}, {"schedule": "tma+multicast", "num_ctas": 2}]
    )
    multiply(a, b, pick(["wrapped", "chosen", "masked", "block"]), **options, **other)
    assert boxes


@pytest.mark.parametrize(
    "rule", ["await products", "barrier before a load", "close mbarriers", "await a load"]
)
def test_the_two_loops_need_the_rule(rule, monkeypatch, tmp_path):
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(globals(), "product", terrazzo.jit(product.fn))
    monkeypatch.delenv("TERRAZZO_DUMP_PTXAS_LOG")
    RULES[rule][1](monkeypatch)
    with pytest.raises((simulator.SimulationError, AssertionError)):
        multiply(numbers(128, 144), numbers(144, 32), "wrapped", num_stages=2)


@terrazzo.jit
def awkward(x, y, table, start, stop, step, stride, HOW: tl.constexpr):
    m, k, total = tl.arange(0, 16), tl.arange(0, 16), tl.zeros((16, 16), tl.float32)
    if HOW == "loaded":
        x = tl.load(table).to(x.dtype)
    for outer in range(2):
        for trip in range(start, stop, 2):
            row = (trip - start) * step
            mask = (trip + k < stop)[None, :] if HOW == "wrapping mask" else (k >= trip - start - 2)[None, :]
            if HOW == "falling mask":
                row, mask = 0, (k + (trip - start) * step < 16)[None, :]
            tile = tl.load(
                x + ((row + m[:, None]) * stride + k[None, :]), mask if "mask" in HOW else True, 1.0
            )
            total = tl.dot(tile, tile, total)
            if HOW == "writing":
                tl.store(y, total.sum())
        tl.store(y + (outer * 16 + m[:, None]) * 16 + k[None, :], total % 3)


@pytest.mark.parametrize(
    ("how", "scalars", "count"),
    [
        ("plain", (0, 7, 4, 32), 8),
        ("plain", (2**31 - 8, 2**31 - 1, 4, 32), 8),
        ("plain", (9, 2, 4, 32), 0),
        ("plain", (0, 7, 2**26, 32), 8),  # each trip moves the offsets by 2**32
        ("plain", (0, 7, 2**26 + 4, 32), 8),
        ("wrapping mask", (0, 21, 2, 32), 6),
        ("wrapping mask", (2**31 - 22, 2**31 - 1, 2, 32), 6),
        ("rising mask", (0, 3, 4, 32), 4),
        ("rising mask", (0, 7, 4, 32), 0),
        ("falling mask", (0, 5, -(2**29), 32), 6),
        ("falling mask", (0, 7, -(2**29), 32), 0),  # the bound wraps round in the last trip
        ("loaded", (0, 7, 4, 32), 8),
        ("writing", (0, 7, 4, 32), 0),
    ],
)
def test_signs_overflows_and_overlaps(how, scalars, count, boxes, monkeypatch):
    """The kernel writes into the tensor that it reads."""

    def run():
        x = numbers(64, 32)
        return awkward[(1,)](x, x, np.int64([x.ctypes.data]), *scalars, how, schedule="tma"), x

    kernel, simulated = run()
    assert (len(boxes), kernel.metadata.global_scratch_size) == (count, 128 * (how == "loaded"))
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    np.testing.assert_array_equal(simulated, run()[1])


@pytest.mark.parametrize("schedule", ["tma", "tma+pingpong"])
def test_the_heads_of_a_batch_share_one_map(schedule, boxes):
    @terrazzo.jit
    def attend(q, k, v, out, T, H, D: tl.constexpr):
        """The tensors are [batch, time, head, D]."""
        first = tl.program_id(0).to(tl.int64) * T * H * D + tl.program_id(1) * D
        m, n, d = tl.arange(0, 128), tl.arange(0, 32), tl.arange(0, D)
        own = first + m[:, None] * (H * D) + d[None, :]
        query, total = tl.load(q + own), tl.zeros((128, D), tl.float32)
        for done in range(0, T, 32):
            keys = tl.make_block_ptr(k + first, (D, T), (1, H * D), (0, done), (D, 32), (0, 1))
            scores = tl.dot(query, tl.load(keys, boundary_check=(1,)))
            values = tl.load(v + first + (done + n[:, None]) * (H * D) + d[None, :], (done + n < T)[:, None])
            total = tl.dot(scores.to(tl.float16), values, total)
        tl.store(out + own, total)

    (q, k, v), out = numbers(3, 2, 140, 2, 32), np.zeros((2, 140, 2, 32), np.float32)
    kernel = attend[2, 2](q, k, v, out, 140, 2, 32, schedule=schedule)
    expected = np.einsum("bmhd,bnhd,bnhe->bmhe", q[:, :128].astype(float), k, v, optimize=True)
    np.testing.assert_array_equal(out[:, :128], expected)
    assert len(boxes) == 4 * 4 * 2 and not kernel.metadata.global_scratch_size


def test_a_kernel_does_without_rings_that_it_has_no_room_for(compile_for):
    @terrazzo.jit
    def wide(a, b, c, K):
        m, k, total = tl.arange(0, 128), tl.arange(0, 128), tl.zeros((128, 128), tl.float32)
        for done in range(0, K, 128):
            at = m[:, None] * K + done + k[None, :]
            total = tl.dot(tl.load(a + at).to(tl.float16), tl.load(b + at).to(tl.float16), total)
        tl.store(c + m[:, None] * 128 + k[None, :], total)

    kernel = compile_for("sm90", wide, *[np.float32] * 3, 256, num_warps=8, num_stages=3, schedule="tma")
    assert kernel.metadata.applied_schedule == ""


def test_the_launch_makes_the_maps_of_a_kernels_own_descriptors(boxes):
    @terrazzo.jit
    def shift(x, y, rows, stride):
        source = tl.make_tensor_descriptor(x, [rows, 24], [stride, 1], [8, 32])
        tl.make_tensor_descriptor(y, [rows + 1, 32], [32, 1], [8, 32]).store([0, 0], source.load([-1, 0]))

    for rows, x, count in (5, numbers(5, 40), 1), (5, numbers(5, 36), 0), (5, numbers(5, 40)[::-1], 0):
        boxes.clear()
        kernel = shift[(1,)](x, y := np.ones((6, 32), np.float16), rows, x.strides[0] // 2, schedule="tma")
        np.testing.assert_array_equal(y, np.pad(x[:, :24], [(1, 0), (0, 8)]))
        assert len(boxes) == count
    assert (len(kernel.metadata.derived_maps), kernel.metadata.global_scratch_size) == (1, 128)
