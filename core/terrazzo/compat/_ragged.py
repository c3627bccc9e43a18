"""Descriptors whose accesses are confined to a run of rows that the kernel chooses.

Hardware checks a descriptor's coordinates against sizes that are fixed on the host. So the ragged axis is
given a fixed size, `_ROWS`, and each access aligns the end of its run with the end of that axis. Two leading
axes of size-1 blocks then move the address to where the run really ends: one steps forward by rows, and the
other steps back by `_ROWS` of them.
"""

# mypy: disable-error-code="assignment"

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import terrazzo.language as tl
from terrazzo.runtime.jit import jit
from terrazzo.tools.tensor_descriptor import TensorDescriptor

_ROWS = tl.constexpr(1 << 30)


def create_ragged_descriptor(T: Any, block_shape: Sequence[int], ragged_dim: int = 0) -> TensorDescriptor:
    """Describe a tensor of two or three dimensions, for `load_ragged` and `store_ragged`."""
    dense = TensorDescriptor.from_tensor(T, block_shape)
    shape, rank, rows = list(dense.shape), len(dense.shape), _ROWS.value
    dense._require(rank <= 3, "can be ragged only with 2 or 3 dimensions")
    dense._require(-rank <= ragged_dim < rank, f"has no dimension {ragged_dim}")
    dense._require(ragged_dim % rank != rank - 1, "cannot be ragged in its last dimension")
    dense._require(shape[ragged_dim] <= rows, f"can have at most {rows} ragged rows")
    shape[ragged_dim] = rows
    forward = dense.strides[ragged_dim]
    # A stride cannot be negative, but addresses wrap: `rows` of these steps come to `-rows * forward`.
    back = 2**64 // rows - forward
    return TensorDescriptor(
        T, [rows + 1, 2**31 - 1, *shape], [back, forward, *dense.strides], [1, 1, *block_shape]
    )


@jit
def to_ragged_indices(slice_off: Any, slice_size: Any, row: Any) -> Any:
    """The coordinates of a run's `row`, along the two leading axes and the ragged one."""
    return _ROWS, slice_off + slice_size, row + (_ROWS - slice_size)


@jit
def _corner(TMA: Any, slice_off: Any, slice_size: Any, coords: Any, ragged_dim: tl.constexpr) -> Any:
    tl.static_assert(
        len(TMA.shape) == len(coords) + 2,
        "needs a descriptor from create_ragged_descriptor, and one coordinate for each axis of its tensor",
    )
    back, forward, row = to_ragged_indices(slice_off, slice_size, coords[ragged_dim])
    return (back, forward, *coords[:ragged_dim], row, *coords[ragged_dim + 1 :])


@jit
def load_ragged(TMA: Any, slice_off: Any, slice_size: Any, coords: Any, ragged_dim: tl.constexpr = 0) -> Any:
    """The block at `coords` of the `slice_size` rows from `slice_off` on. Later rows read as zero."""
    return TMA.load(_corner(TMA, slice_off, slice_size, coords, ragged_dim)).reshape(TMA.block_shape[2:])


@jit
def store_ragged(
    TMA: Any, slice_off: Any, slice_size: Any, coords: Any, data: Any, ragged_dim: tl.constexpr = 0
) -> None:
    """Write the block that `load_ragged` would read. Later rows are left alone."""
    TMA.store(_corner(TMA, slice_off, slice_size, coords, ragged_dim), data[None, None])


@jit
def atomic_add_ragged(
    TMA: Any, slice_off: Any, slice_size: Any, coords: Any, data: Any, ragged_dim: tl.constexpr = 0
) -> None:
    """As `store_ragged`, but adds."""
    TMA.atomic_add(_corner(TMA, slice_off, slice_size, coords, ragged_dim), data[None, None])
