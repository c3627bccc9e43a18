"""Whether what a call writes could be what it has yet to read, or be written twice."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from terrazzo._ufunc.geometry import Layout
from terrazzo.runtime.arguments.views import View

#: The exact test is NP-complete. Beyond this many steps, the answer is that two tensors overlap.
_MAX_WORK = 100_000


def repeats_elements(layout: Layout) -> bool:
    """Whether two elements may have one address."""
    return _view(layout).own_bytes < math.prod(layout.shape) * layout.element.bytes


def steps_alike(first: Layout, second: Layout) -> bool:
    """Whether at one address they would be the same elements, so that each is read before it is written."""
    same_strides = first.broadcast_strides(second.shape) == second.broadcast_strides(second.shape)
    return same_strides and first.element.bytes == second.element.bytes


def near_distances(first: Layout, second: Layout) -> range:
    """The differences of their addresses at which the two lie in the same stretch of memory."""
    (first_low, first_high), (second_low, second_high) = _view(first).extent, _view(second).extent
    return range(second_low - first_high + 1, second_high - first_low)


def shares_bytes(first: Layout, second: Layout, distance: int) -> bool:
    """`distance` is the address of the first less that of the second."""
    if distance not in near_distances(first, second):
        return False
    try:
        return bool(np.shares_memory(_phantom(first, distance), _phantom(second, 0), _MAX_WORK))
    except np.exceptions.TooHardError:
        return True


def _view(layout: Layout) -> Any:
    """A `View` at address 0."""
    size = layout.element.bytes
    return View(
        0, None, shape=layout.shape, strides=[step * size for step in layout.strides], item_bytes=size
    )


def _phantom(layout: Layout, offset: int) -> np.ndarray:
    """An array that has this layout and no memory. It must never be read."""
    size = layout.element.bytes
    interface = {
        "version": 3,
        "data": ((1 << 60) + offset, True),
        "typestr": f"|V{size}",
        "shape": tuple(layout.shape),
        "strides": tuple(stride * size for stride in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
