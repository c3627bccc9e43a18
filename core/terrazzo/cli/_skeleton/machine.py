"""A stand-in for the device, on which a tile is a NumPy array. Generated code has these names."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from terrazzo.ir import DType, numerics

Tile = Any

inf, nan = math.inf, math.nan


def numpy_type(name: str) -> Any:
    return numerics.numpy_dtype(DType.named(name))


def constant(number: float, type: str) -> Tile:
    return numerics.to_array(number, DType.named(type))


def divide(lhs: Tile, rhs: Tile) -> Tile:
    """Integers round toward zero."""
    return lhs / rhs if lhs.dtype.kind == "f" else (lhs - np.fmod(lhs, rhs)) // rhs


def gather(source: Tile, indices: Tile, axis: int) -> Tile:
    """An index outside the tile reads zero."""
    indices = indices.astype(np.int64)
    inside = (indices >= 0) & (indices < source.shape[axis])
    return np.where(inside, np.take_along_axis(source, indices * inside, axis), np.zeros((), source.dtype))


def load(pointers: Tile, other: Tile, mask: Tile) -> Tile:
    result = np.array(other)
    if mask.any():
        memory, offsets = _memory_at(pointers[mask], result.itemsize)
        result[mask] = memory[offsets].view(result.dtype)
    return result


def store(pointers: Tile, values: Tile, mask: Tile) -> None:
    if mask.any():
        memory, offsets = _memory_at(pointers[mask], values.itemsize)
        memory[offsets] = values[mask].view(memory.dtype)


def compare_and_swap(pointers: Tile, expected: Tile, values: Tile, mask: Tile) -> Tile:
    """Lanes take turns, since several may have one address."""
    old = np.zeros(mask.shape, values.dtype)
    for lane in np.ndindex(mask.shape):
        old[lane] = load(pointers[lane], old[lane], mask[lane])
        store(pointers[lane], values[lane], mask[lane] & (old[lane].tobytes() == expected[lane].tobytes()))
    return old


def _memory_at(addresses: Tile, width: int) -> tuple[Tile, Tile]:
    """An array that has an element at each byte from the lowest address to the highest, and their indices."""
    first, count = int(addresses.min()), int(addresses.max() - addresses.min()) + 1
    window = (ctypes.c_char * (count - 1 + width)).from_address(first)
    return np.ndarray((count,), f"u{width}", window, strides=(1,)), addresses - np.uint64(first)
