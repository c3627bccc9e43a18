"""Loads and stores."""

import numpy as np

from terrazzo.testing.conformance.catalog import parametrize
from terrazzo.testing.conformance.snippets import define


def test_masked_lanes_read_other_or_zero(check):
    x = np.float16([1, 2, 3])
    code = """
        i = tl.arange(0, 5)
        hinted = tl.load(X + i, i < 3, cache_modifier=".cg", eviction_policy="evict_last", volatile=True)
        hinted, tl.load(X + i, mask=i < 2, other=-i), tl.load(X + 9, mask=False, other=7)
    """
    check(code, (np.float16([1, 2, 3, 0, 0]), np.float16([1, 2, -2, -3, -4]), np.float16(7)), x=x)


def test_store_converts_and_broadcasts(check):
    code = """
        rows, columns = tl.arange(0, 2)[:, None], tl.arange(0, 3)
        tl.store(X + 3 * rows + columns, columns * 1.75, mask=rows > 0, cache_modifier=".wt")
        tl.debug_barrier()
        X.store(-1)
        tl.debug_barrier()
        tl.load(X + tl.arange(0, 6))
    """
    check(code, np.int16([-1, 9, 9, 0, 1, 3]), x=np.full(6, 9, np.int16))


def test_bools_are_bytes(check):
    code = """
        tl.store(X + tl.arange(0, 3), y)
        tl.debug_barrier()
        x, tl.load(X.to(tl.pointer_type(tl.uint8)) + tl.arange(0, 3))
    """
    x = np.array([True, False, False])
    check(code, (x.copy(), np.uint8([0, 1, 1])), x=x, y=np.int32([0, 256, -1]))


def test_masked_lanes_touch_nothing(check):
    code = """
        i = tl.arange(0, 8)
        live = i % 3 == 0
        wild = X + tl.where(live, i.to(tl.int64), -(2**45))
        tl.store(wild, tl.load(wild, live) * 2, live)
        tl.debug_barrier()
        tl.load(X + i)
    """
    check(code, np.int32([2, 2, 3, 8, 5, 6, 14, 8]), x=np.int32(range(1, 9)))


def test_a_loaded_tile_does_not_follow_memory(launch):
    code = """
        i = tl.arange(0, 100)
        x = tl.load(Source + i)
        tl.debug_barrier()
        tl.store(Target + i, x + 1000)
    """
    x = np.arange(101, dtype=np.int32)
    launch(define(["Source", "Target"], code), (1,), x[:-1], x[1:])
    np.testing.assert_array_equal(x, [0, *range(1000, 1100)])


@parametrize("type", [np.int8, np.float16, np.float32, np.int64])
def test_unaligned_and_strided_accesses_leave_their_neighbours(launch, rng, type):
    code = """
        i = tl.program_id(0) * 64 + tl.arange(0, 64)
        tl.store(Target + i, tl.load(Source + (n - 1 - i) * stride, i < n), i < n)
    """
    x, out = rng.integers(1, 99, 301).astype(type), np.full(104, -1, type)
    launch(define(["Source", "Target", "n", "stride"], code), (2,), x[1:], out[3:], 99, 3)
    np.testing.assert_array_equal(out, [-1, -1, -1, *x[1::3][98::-1], -1, -1])


def test_offsets_widen_by_their_own_signedness(check):
    x, offsets = np.arange(400, dtype=np.int16), np.uint8([0, 127, 128, 255])
    expected = (x[128:][offsets], x[128 + offsets.view(np.int8).astype(int)])
    check("tl.load(X + 128 + u), tl.load(X + 128 + s)", expected, x=x, u=offsets, s=offsets.view(np.int8))
