"""The factors that `wgmma` and `tcgen05.mma` read from shared memory, each given by a 64-bit descriptor."""

from __future__ import annotations

import functools

import numpy as np
from terrazzo.simulator import Array, UnsupportedError

from terrazzo_nvidia.models.conversions import decode
from terrazzo_nvidia.models.instruction import DTYPES, NARROW

#: An instruction reads this much along K.
DEPTH_BYTES = 32
#: The bytes in a row of the swizzle's pattern, by a descriptor's top bits. 16 is no swizzle.
_ROW_BYTES = (16, 128, 64, 32)


def swizzled(offsets: Array, row_bytes: int) -> Array:
    """The bits of an address that choose a chunk in a row are flipped by those from bit 7 up.

    With rows of 128 bytes, bits 4-6 are flipped by bits 7-9: offset 0x190, chunk 1 of row 3, goes to 0x1A0.
    """
    return offsets ^ offsets >> 3 & row_bytes - 16


def element_bytes(type: str) -> int:
    return DTYPES[type].itemsize if type in DTYPES else 1


@functools.lru_cache(maxsize=4096)
def chunks_of(descriptor: int, rows: int, transposed: bool, unit: int) -> Array:
    """The offsets of a factor's 16-byte chunks: by row and then K, or by K and then row if transposed."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = _ROW_BYTES[descriptor >> 62]
    if (descriptor >> 49 & 7 and width > 16) or descriptor >> 52 & 0x3FF:
        raise UnsupportedError(f"the simulator has no model of the matrix descriptor {descriptor:#x}")
    if not transposed:
        row, half = np.ogrid[:rows, :2]
        offsets = row % 8 * width + row // 8 * stride + half * (leading if width == 16 else 16)
    else:
        k, chunk = np.ogrid[: DEPTH_BYTES // unit, : rows * unit // 16]
        along_k, along_rows = (leading, stride) if width == 16 else (stride, leading)
        offsets = k % 8 * width + k // 8 * along_k + chunk * 16 % width + chunk * 16 // width * along_rows
    return swizzled(start + offsets.ravel(), width)


def factor_in(chunks: Array, type: str, rows: int, transposed: bool) -> Array:
    """`(rows, K)`, as f64."""
    if type == "tf32":
        chunks = chunks.view(np.uint32) & np.uint32(0xFFFFE000)
    numbers = decode(chunks, type) if type in NARROW else chunks.view(DTYPES[type]).astype(np.float64)
    return numbers.reshape(-1, rows).T if transposed else numbers.reshape(rows, -1)
