"""`triton.tools.ragged_tma`, against NumPy's slices."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.compat._ragged import atomic_add_ragged, create_ragged_descriptor, load_ragged, store_ragged

#: Whole blocks, part of one, no rows, and the tensor's two ends.
RUNS = [(3, 32), (5, 19), (7, 0), (0, 2), (37, 3)]


@terrazzo.jit(do_not_specialize=["start", "count"])
def move(X, Stored, Added, blocks, start, count, AXIS: tl.constexpr):
    row = tl.program_id(0) * 16
    corner = [0, row, 0] if AXIS else [row, 0]
    x = load_ragged(X, start, count, corner, AXIS)
    store_ragged(Stored, start, count, corner, x + 1, AXIS)
    atomic_add_ragged(Added, start, count, corner, x, AXIS)
    tl.store(blocks + row * 32 + tl.arange(0, 512), x.reshape(512))


def check_runs(axis):
    shape, block = (1, 40, 32)[1 - axis :], (1, 16, 32)[1 - axis :]
    x = np.random.default_rng(0).integers(1, 99, shape).astype(np.float32)
    for start, count in RUNS:
        stored, added, blocks = np.zeros_like(x), np.ones_like(x), np.full((32, 32), np.nan, np.float32)
        descriptors = [create_ragged_descriptor(array, block, ragged_dim=-2) for array in (x, stored, added)]
        kernel = move[(2,)](*descriptors, blocks, start, count, axis)
        inside = np.isin(np.arange(40), range(start, start + count))[:, None]
        np.testing.assert_array_equal(stored, np.where(inside, x + 1, 0))
        np.testing.assert_array_equal(added, np.where(inside, x + 1, 1))
        run = x.reshape(40, 32)[start : start + count]
        np.testing.assert_array_equal(blocks, np.pad(run, [(0, 32 - count), (0, 0)]))
    return kernel


@pytest.mark.parametrize("axis", [0, 1])
def test_accesses_stay_in_their_run(mode, axis):
    check_runs(axis)


@pytest.mark.archs("sm90", "gfx942")
def test_on_gpus_too_and_hopper_copies_with_tma(mode):
    assert ("cp.async.bulk.tensor" in check_runs(1).asm.get("ptx", "")) == (mode == "sm90")


@pytest.mark.parametrize(
    ("rank", "axis", "message"),
    [(2, 1, "last dimension"), (2, -1, "last dimension"), (2, 2, "no dimension 2"), (4, 0, "2 or 3")],
)
def test_what_cannot_be_ragged(rank, axis, message):
    with pytest.raises(ValueError, match=message):
        create_ragged_descriptor(np.zeros([4] * rank, np.float32), [4] * rank, axis)
