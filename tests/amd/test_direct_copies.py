"""Direct copies to LDS and transposing reads on gfx950, simulated. SIMT_SEEDS=N adds N random products."""

import os
import re

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from amd_products import BF8, F16, F32, I8, main_loop, multiply, whole_numbers
from terrazzo import simulator
from terrazzo.errors import OutOfResources
from terrazzo_amd.memory import MemoryInstructions

COPY = re.compile(r"global_load_lds|buffer_load.* lds")


@pytest.fixture(autouse=True)
def _on_gfx950(simulate):
    simulate("gfx950")


@pytest.mark.parametrize("stages", [2, 4])
def test_each_stage_has_a_slot_and_later_trips_stay_in_flight(stages):
    for depth in (16, 336):  # fewer trips than stages, and more
        kernel = multiply((50, 48, depth), (64, 64, 64), num_stages=stages)
    loop = main_loop(kernel)
    assert len(COPY.findall(loop)) == 4
    assert kernel.metadata.shared == stages * 2 * 64 * 64 * 2
    assert re.findall(r"vmcnt\((\d+)\)", loop) == [str(4 * (stages - 2))]
    assert loop.count("s_barrier") == 1 and "ds_write" not in loop


@pytest.mark.parametrize(
    ("dtype", "depth", "orders"), [(F16, 64, "CF"), (F16, 64, "FC"), (BF8, 128, "FC"), (F32, 32, "CC")]
)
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


@terrazzo.jit
def columns_that_wrap(a, b, out, first, n):
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for done in range(0, 256, 64):
        right = tl.load(b + (done + i)[:, None] * 96 + 48 + ((first + i) % n)[None, :])
        total = tl.dot(tl.load(a + i[:, None] * 256 + done + i[None, :]), right, total)
    tl.store(out + i[:, None] * 64 + i[None, :], total)


def test_a_wave_whose_remainders_are_negative_goes_element_by_element():
    a, b, out = whole_numbers((64, 256)), whole_numbers((256, 96)), np.zeros((64, 64), F32)
    kernel = columns_that_wrap[(1,)](a, b, out, -64, 48, num_stages=3)
    assert "buffer_load_dwordx4" in main_loop(kernel) and "global_load_lds" in main_loop(kernel)
    np.testing.assert_array_equal(out, a.astype(F32) @ b[:, 48 + np.fmod(np.arange(-64, 0), 48)].astype(F32))


def test_a_wait_that_leaves_one_more_copy_in_flight_is_a_race(monkeypatch, tmp_path):
    await_loads = MemoryInstructions.await_loads
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(MemoryInstructions, "await_loads", lambda w, n: await_loads(w, n + bool(n)))
    with pytest.raises(simulator.RaceError, match="before the wait"):
        multiply((16, 16, 336), (32, 32, 64), num_stages=3, num_warps=1)


def test_two_stages_that_do_not_fit_go_through_registers_and_more_are_refused():
    kernel = multiply((16, 16, 32), (128, 128, 256), num_warps=8)
    assert kernel.metadata.shared == 128 * 1024 and not COPY.search(kernel.asm["amdgcn"])
    with pytest.raises(OutOfResources, match="shared memory") as raised:
        multiply((16, 16, 32), (128, 128, 64), num_stages=6)
    assert (raised.value.required, raised.value.limit) == (6 * 32768, 160 * 1024)


@pytest.mark.parametrize("seed", range(1, 1 + int(os.environ.get("SIMT_SEEDS", "1"))))
def test_random_products(seed):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rng = np.random.default_rng(seed)
    tile = pick(16, 32, 64, 128), pick(16, 32, 64, 128), pick(32, 64, 128)
    unit = pick(16, 16, 16, 1)
    shape = [unit * int(rng.integers(1, size // unit + 1)) for size in (*tile[:2], 5 * tile[2])]
    options = {"num_warps": pick(1, 2, 4, 8), "num_stages": pick(2, 3), "matrix_instr_nonkdim": pick(0, 16)}
    options["schedule"] = pick("", "pingpong")
    dtype = pick(F16, F16, BF8, I8, F32 if tile[2] < 128 else F16)
    multiply(shape, tile, dtype, pick("CC", "CF", "FC", "FF"), pick("", "gathered", "wrapped"), 16, **options)


def test_factors_that_do_not_fit_in_lds_together_take_turns(simulate):
    simulate("gfx942")
    assert multiply((30, 100, 128), (32, 128, 128), F32, num_stages=1).metadata.shared == 64 * 1024
