"""Sorting, and the largest elements."""

import ml_dtypes
import numpy as np

from terrazzo.testing.conformance.catalog import parametrize

bf16 = ml_dtypes.bfloat16


@parametrize(("type", "size"), [(np.float32, 16), (np.uint8, 11), (bf16, 5), (np.int64, 1), (bool, 3)])
def test_sort_and_topk(check, rng, type, size):
    x = rng.integers(-50, 50, (3, size)).astype(type)
    up, k = np.sort(x.astype(np.float64)).astype(type), min(size, 3)
    columns = np.sort(x.astype(np.float64), 0).astype(type)
    code = f"x.sort(), tl.sort(x, descending=True), tl.sort(x, 0), tl.topk(x, {k}), tl.topk(x, 1, -1, False)"
    check(code, (up, up[:, ::-1], columns, up[:, ::-1][:, :k], up[:, :1]), x=x)


def test_sort_keeps_every_element_and_puts_nan_last(check):
    x = np.float32([3, -np.nan, -np.inf, np.nan, 0, np.inf, -1])
    check("tl.sort(x)", np.sort(x), x=x)


def test_bitonic_merge(check):
    x = np.int32([1, 4, 6, 9, 8, 5, 3, 0])
    check("tl.bitonic_merge(x), tl.bitonic_merge(x, descending=True)", (np.sort(x), np.sort(x)[::-1]), x=x)
