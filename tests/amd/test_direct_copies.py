"""Direct copies to LDS and transposing reads on gfx950, simulated. SIMT_SEEDS=N adds N random products."""

import os
import re

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from amdgcn import main_loop
from terrazzo import simulator
from terrazzo.errors import OutOfResources

F16, F32, I8, BF8 = np.float16, np.float32, np.int8, ml_dtypes.float8_e5m2
COPY = re.compile(r"global_load_lds|buffer_load.* lds")


@pytest.fixture(autouse=True)
def _on_gfx950(simulate):
    simulate("gfx950")


def whole_numbers(shape, dtype=F16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


@terrazzo.jit
def product(
    a, b, out, rows_of_a, first, M, N, K, a_row, a_step, b_step, b_column,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    rows, columns, depth = tl.arange(0, TILE_M), tl.arange(0, TILE_N), tl.arange(0, TILE_K)
    picked_rows, picked_columns = rows, columns
    if FORM == "gathered":
        picked_rows = tl.load(rows_of_a + rows, rows < M, 0)
    if FORM == "wrapped":
        picked_columns = (first + columns) % N
    total = tl.zeros((TILE_M, TILE_N), out.dtype.element_ty)
    for done in range(0, K, TILE_K):
        k = done + depth
        left = a + picked_rows[:, None] * a_row + k[None, :] * a_step
        right = b + k[:, None] * b_step + picked_columns[None, :] * b_column
        x = tl.load(left, (rows < M)[:, None] & (k < K)[None, :], 0.0)
        y = tl.load(right, (k < K)[:, None] & (columns < N)[None, :], 0.0)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.store(out + rows[:, None] * TILE_N + columns[None, :], total)


def multiply(shape, tile, dtype=F16, orders="CC", form="", first=0, **options):
    """Checks the whole tile, so that what is masked must have been zero. Returns the kernel."""
    m, n, k = shape
    a, b = whole_numbers((m, k), dtype).copy(orders[0]), whole_numbers((k, n), dtype).copy(orders[1])
    rows = np.random.default_rng(m).permutation(m).astype(np.int32)
    out = np.full(tile[:2], 7, np.int32 if dtype is I8 else F32)
    strides = [stride // a.itemsize for stride in (*a.strides, *b.strides)]
    kernel = product[(1,)](a, b, out, rows, first, m, n, k, *strides, *tile, form, **options)
    columns = np.fmod(first + np.arange(n), n) if form == "wrapped" else np.arange(n)
    expected = np.zeros_like(out)
    expected[:m, :n] = (a[rows] if form == "gathered" else a).astype(F32) @ b[:, columns].astype(F32)
    np.testing.assert_array_equal(out, expected)
    return kernel


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_each_stage_has_a_slot_and_later_trips_stay_in_flight(stages):
    for depth in (16, 336):
        kernel = multiply((50, 48, depth), (64, 64, 64), num_stages=stages)
    loop = main_loop(kernel)
    assert len(COPY.findall(loop)) == (4 if stages > 1 else 0)
    if stages > 1:
        assert kernel.metadata.shared == stages * 2 * 64 * 64 * 2
        assert re.findall(r"vmcnt\((\d+)\)", loop) == [str(4 * (stages - 2))]
        assert loop.count("s_barrier") == 1 and "ds_write" not in loop


@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
@pytest.mark.parametrize(("dtype", "depth"), [(F16, 64), (BF8, 128), (F32, 32)])
def test_factors_of_either_order_are_read_with_no_bank_conflicts(dtype, depth, orders):
    with simulator.count() as counts:
        loop = main_loop(multiply((48, 48, 208), (64, 64, depth), dtype, orders))
    assert COPY.search(loop) and counts.bank_conflicts == 0
    assert ("ds_read_b64_tr" in loop) == (dtype is not F32 and orders != "CF")


def test_rows_that_are_only_aligned_to_words():
    assert "global_load_lds_dword " in main_loop(multiply((50, 45, 77), (64, 64, 32), F32, num_stages=3))


@pytest.mark.parametrize("form", ["gathered", "wrapped"])
def test_addresses_with_no_known_steps(form):
    assert COPY.search(main_loop(multiply((64, 48, 208), (64, 64, 64), form=form, first=32, num_stages=3)))


def test_two_stages_that_do_not_fit_go_through_registers_and_more_are_refused():
    kernel = multiply((16, 16, 32), (128, 128, 256), num_warps=8)
    assert kernel.metadata.shared == 128 * 1024 and not COPY.search(kernel.asm["amdgcn"])
    with pytest.raises(OutOfResources, match="shared memory") as raised:
        multiply((16, 16, 32), (128, 128, 64), num_stages=6)
    assert (raised.value.required, raised.value.limit) == (6 * 32768, 160 * 1024)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SIMT_SEEDS", "4"))))
def test_random_products(seed):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rng = np.random.default_rng(seed)
    tile = pick(16, 32, 64, 128), pick(16, 32, 64, 128), pick(32, 64, 128)
    unit = pick(16, 16, 16, 1)
    shape = [unit * int(rng.integers(1, size // unit + 1)) for size in (*tile[:2], 5 * tile[2])]
    options = {"num_warps": pick(1, 2, 4, 8), "num_stages": pick(2, 3), "matrix_instr_nonkdim": pick(0, 16)}
    dtype = pick(F16, F16, BF8, I8, F32 if tile[2] < 128 else F16)
    multiply(shape, tile, dtype, pick("CC", "CF", "FC", "FF"), pick("", "gathered", "wrapped"), 16, **options)
