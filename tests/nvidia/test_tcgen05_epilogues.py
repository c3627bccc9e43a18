"""Wide tiles of sums leave tensor memory in slices."""

import re

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import simulator
from terrazzo.tools.tensor_descriptor import TensorDescriptor
from terrazzo_nvidia.tcgen05 import ops as tcgen05
from terrazzo_nvidia.tma import ops as tma

from .test_hopper_rules import TRY_WAIT, with_no_barrier, with_no_fence, without
from .test_tma import whole_numbers


@pytest.fixture(autouse=True)
def blackwell(simulate, monkeypatch):
    simulate("sm100")
    monkeypatch.setenv("TERRAZZO_VERIFY_IR", "1")


def slices_in(kernel):
    """How many times loads from tensor memory are followed by a store to global memory."""
    steps = re.findall(r"tcgen05\.ld|st\.global|bulk\.tensor\S+global\.shared", kernel.asm["ptx"])
    return "".join("l" if step == "tcgen05.ld" else "s" for step in steps).count("ls")


def fused(a, b, bias, c, rows, columns, depth, shift, M: tl.constexpr, N: tl.constexpr, HOW: tl.constexpr):
    """Each slice overwrites what another takes of `c`."""
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N), tl.arange(0, 16)
    total = tl.zeros((M, N), tl.float32)
    for done in range(0, depth, 16):
        left, right = (
            tl.load(a + m * 32 + done + k[None, :]),
            tl.load(b + n[:, None] * 32 + done + k[None, :]),
        )
        total = tl.dot(left, right.T, total)
    inside = (m < rows) & (n[None, :] < columns)
    result = tl.maximum(total + tl.load(bias + n)[None, :], 0.0).to(tl.float16)
    if HOW == "pointers":
        tl.store(c + m * N + n[None, :], result + tl.load(c + m * N + (n[None, :] + N // 2) % N), inside)
    elif HOW == "descriptor":
        tl.make_tensor_descriptor(c, [rows, columns], [N, 1], [M, N]).store([0, shift], result)
    else:
        tl.make_tensor_descriptor(c, [rows, columns], [N, 1], [M, N]).atomic_add([0, 0], result)


def check_fused(how, tile=(128, 128), depth=32, shift=0, **options):
    (m, n), (rows, columns) = tile, (tile[0] - 3, tile[1] - 16)
    a, b, bias, c = map(whole_numbers, ((m, 32), (n, 32), (n,), tile))
    result, expected = np.maximum(a[:, :depth].astype(float) @ b[:, :depth].T + bias, 0), c.copy()
    result += {"pointers": np.roll(c, n // 2, 1), "descriptor": 0, "atomic": c}[how]
    expected[:rows, shift:columns] = result[:rows, : columns - shift]
    kernel = terrazzo.jit(fused)[(1,)](a, b, bias, c, rows, columns, depth, shift, *tile, how, **options)
    np.testing.assert_array_equal(c, expected)
    return kernel


@pytest.mark.parametrize(
    ("how", "tile", "options", "slices"),
    [
        ("pointers", (128, 256), {"num_warps": 8}, 2),
        ("pointers", (64, 256), {"depth": 0}, 2),
        ("descriptor", (128, 256), {}, 4),
        ("descriptor", (128, 128), {"shift": 3}, 2),
        ("atomic", (256, 128), {}, 2),
        ("atomic", (128, 128), {"num_warps": 8}, 1),
    ],
)
def test_all_that_leads_to_a_store_is_sliced(how, tile, options, slices):
    kernel = check_fused(how, tile, **options)
    assert slices_in(kernel) == slices and kernel.metadata.n_spills == 0


def test_four_stages_of_a_wide_tile_fit_beside_a_slice(example):
    a, b, out = whole_numbers((200, 72)), whole_numbers((264, 72)), np.zeros((200, 264), np.float16)
    example("../benchmarks/gpu/products").persistent_matmul(
        a, b, out, (128, 256, 64), 1, num_stages=4, num_warps=8, schedule="persistent+producer"
    )
    np.testing.assert_array_equal(out, a.astype(float) @ b.T)


@terrazzo.jit
def by_halves(x, out, HOW: tl.constexpr):
    square = x.load([0, 0])
    total = tl.dot(square, square)
    if HOW == "interleaved":
        left, right = total.reshape(128, 64, 2).split()
    else:
        left, right = total.reshape(128, 2, 64).permute(0, 2, 1).split()
    out.store([0, 0], left)
    if HOW == "continued":
        out.store([128, 0], tl.dot(square, square, total)[:, :64])
    out.store([0, 64], right)


@pytest.mark.parametrize(("how", "slices"), [("halves", 2), ("interleaved", 1), ("continued", 2)])
def test_a_kernel_that_makes_its_own_slices(how, slices):
    x, out = whole_numbers((128, 128)), np.zeros((256, 128), np.float32)
    kernel = by_halves[(1,)](*map(TensorDescriptor.from_tensor, (x, out), ([128, 128], [128, 64])), how)
    square = x.astype(float) @ x
    np.testing.assert_array_equal(
        out[:128], np.hstack([square[:, ::2], square[:, 1::2]]) if slices == 1 else square
    )
    np.testing.assert_array_equal(out[128:, :64], 2 * square[:, :64] * (how == "continued"))
    assert slices_in(kernel) == slices


@pytest.mark.parametrize(
    "switch_off",
    [
        without(TRY_WAIT, tcgen05.wait),
        without("wait::ld"),
        without("bulk.wait_group", tma.store),
        with_no_barrier(tma.store, ends="read"),
        with_no_fence(tma.store),
    ],
)
def test_each_wait_is_needed(switch_off, monkeypatch, tmp_path):
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    switch_off(monkeypatch)
    with pytest.raises(simulator.RaceError):
        check_fused("descriptor", (128, 256))
