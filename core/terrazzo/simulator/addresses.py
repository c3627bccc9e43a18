"""Address spaces, and what the upper bits of a 64-bit pointer mean.

A global pointer is an address in this process, tagged with the number of the argument that it came from, so
that it can be held to that argument. Kernels never see tags: making a pointer an integer drops its tag.
A generic pointer to shared or local memory is an offset with the bit of that space's window.
"""

from __future__ import annotations

import numpy as np

from terrazzo.simulator.values import Array

#: LLVM numbers these alike on every GPU.
GENERIC, GLOBAL, SHARED, CONSTANT, LOCAL = 0, 1, 3, 4, 5

#: An address in shared memory has, from this bit up, the rank of its block in the cluster.
RANK_SHIFT = 24
TAG_SHIFT = 52
MAX_TAG = 1023
WINDOWS = {SHARED: np.uint64(1 << 63), LOCAL: np.uint64(1 << 62)}
_WITHOUT_TAG = ~np.uint64(MAX_TAG << TAG_SHIFT)


def untagged(pointers: Array) -> Array:
    return pointers & _WITHOUT_TAG if pointers.itemsize == 8 else pointers


def convert_pointers(pointers: Array, source: int, target: int) -> Array:
    """The meaning of `addrspacecast`."""
    pointers = pointers.astype(np.uint64)
    if source in WINDOWS:
        pointers = pointers + WINDOWS[source]
    return pointers - WINDOWS[target] if target in WINDOWS else pointers


def in_window(pointers: Array, space: int) -> Array:
    """Which generic pointers point into shared, or into local, memory."""
    return pointers >> np.uint64(TAG_SHIFT) == WINDOWS[space] >> np.uint64(TAG_SHIFT)
