"""`tcgen05.mma` and `tcgen05.cp`, which one thread starts, and the `tcgen05.commit` that tells of their end.

They take effect at once here. Who may rely on that is followed by the clock of the thread's *queue*.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from terrazzo.simulator import Array, Block, SimulationError, UnsupportedError, floats

from terrazzo_nvidia.models import mbarriers
from terrazzo_nvidia.models.async_proxy import AsyncSharedMemory
from terrazzo_nvidia.models.clusters import ranks_in
from terrazzo_nvidia.models.conversions import decode, nibbles
from terrazzo_nvidia.models.instruction import DTYPES, RAW, Instruction, Meaning, define
from terrazzo_nvidia.models.matrix_descriptors import DEPTH_BYTES, chunks_of, element_bytes, factor_in
from terrazzo_nvidia.models.tensor_memory import TensorMemory, is_paired, peer_of

_NARROW = {0: "e4m3", 1: "e5m2", 5: "e2m1"}
#: For each kind of product, the types of its factors by their codes in an instruction descriptor.
_FACTORS = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "i8": {0: "u8", 1: "s8"},
    "f8f6f4": _NARROW,
    "mxf8f6f4": _NARROW,
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}
_TRANSPOSABLE = {"f16", "bf16", "e4m3", "e5m2", "u8", "s8"}
_SUMS = {"f16": ("f16", "f32"), "tf32": ("", "f32"), "f8f6f4": ("f16", "f32"), "i8": ("", "", "s32")}
_BLOCKS = {"block32": 32, "block16": 16, "scale_vec::1X": 32, "scale_vec::2X": 32, "scale_vec::4X": 16}


class _Product(NamedTuple):
    """An instruction descriptor, with the rows `m` of one block. The pairs are for `a` and `b`."""

    kind: str
    m: int
    n: int
    sum_type: str
    types: tuple[str, str]
    transposed: tuple[bool, bool]
    sign: int
    saturates: bool
    scale_type: str
    #: The first byte of each word of scales that is used.
    scale_bytes: tuple[int, int]

    @staticmethod
    def of(kind: str, word: int, blocks: int) -> _Product:
        def field(first: int, size: int = 1) -> int:
            return word >> first & (1 << size) - 1

        m, n, is_scaled = (field(24, 5) << 4) // blocks, field(17, 6) << 3, kind.startswith("mx")
        sum_type = "f32" if is_scaled else dict(enumerate(_SUMS[kind])).get(field(4, 2), "")
        a_type, b_type = (_FACTORS[kind].get(field(first, 3), "") for first in (7, 10))
        transposed = bool(field(15)), bool(field(16))
        is_unknown = field(2) or field(31) or (blocks > 1 and (is_scaled or m == 64))
        if is_unknown or (any(transposed) and not {a_type, b_type} <= _TRANSPOSABLE):
            raise UnsupportedError(f"the simulator has no model of the instruction descriptor {word:#x}")
        step = 16 if transposed[1] and element_bytes(b_type) == 1 else 8
        fits = m in ((128,) if is_scaled else (64, 128)) and 0 < n <= 256 and n % (step * blocks) == 0
        if not (fits and sum_type and a_type and b_type):
            raise SimulationError(f"{word:#x} is no instruction descriptor that is known for the kind {kind}")
        sign, scale_type = (-1) ** field(13, 2).bit_count(), "ue8m0" if field(23) else "ue4m3"
        types, scale_bytes = (a_type, b_type), (field(29, 2), field(4, 2))
        return _Product(
            kind, m, n, sum_type, types, transposed, sign, bool(field(3)), scale_type, scale_bytes
        )


class _Issuer:
    """A thread that starts work in the memories of the block `rank`."""

    def __init__(self, block: Block, thread: int, rank: int) -> None:
        self._thread, self._rank, self._shared = thread, rank, block.own(AsyncSharedMemory)
        self._memory, self._queue = TensorMemory.of(block, thread, rank), self._shared.queue_of(thread)

    @staticmethod
    def each(block: Block, paired: bool, *operands: Array) -> Iterator[tuple[list[_Issuer], list[int]]]:
        for thread in np.flatnonzero(block.active).tolist():
            ranks = sorted([int(block.cluster.rank[thread]), *([peer_of(block, thread)] if paired else [])])
            yield [_Issuer(block, thread, x) for x in ranks], [int(operand[thread]) for operand in operands]

    def _cells(self, address: int, rows: int, columns: int) -> Array:
        """Each warp's 32 lanes hold a quarter of the rows."""
        row, column = np.ogrid[:rows, :columns]
        return self._memory.cells(address, row // (rows // 4) * 32 + row % (rows // 4), column)

    def _read(self, cells: Array) -> Array:
        return self._memory.read(self._thread // 32, cells, self._queue)

    def _write(self, cells: Array, words: Array) -> None:
        self._memory.write(self._thread // 32, cells, words, self._queue)

    def _chunks(self, descriptor: int, rows: int, transposed: bool = False, unit: int = 1) -> Array:
        if descriptor >> 46 & 7 != 1:
            raise SimulationError(f"{descriptor:#x} is a matrix descriptor for wgmma, not for tcgen05")
        return chunks_of(descriptor, rows, transposed, unit)

    def factor(self, product: _Product, which: int, source: int, is_address: bool = False) -> Array:
        """`(rows, K)`. Beside 8-bit floats, an e2m1 element takes a byte, or its share of a padded chunk."""
        rows, type, transposed = (
            (product.m, product.n)[which],
            product.types[which],
            product.transposed[which],
        )
        if is_address:
            data = self._read(self._cells(source, rows, DEPTH_BYTES // 4)).view(np.uint8)
        else:
            offsets = self._chunks(source, rows, transposed, element_bytes(type))
            width = 8 if type == "e2m1" and "mxf4" not in product.kind else 16
            data = self._shared.read_in_queue(self._thread, offsets, width, self._rank)
        if type == "e2m1":
            data = data >> 2 if is_address and "mxf4" not in product.kind else nibbles(data)
        return factor_in(data, type, rows, transposed and not is_address)

    def scales(self, product: _Product, which: int, address: int, count: int) -> Array:
        """`(rows, count)`. Row `r` is in lane `r % 32` of every warp's 32, and in column `r // 32`."""
        rows, first = (product.m, product.n)[which], product.scale_bytes[which]
        quarter, row = np.ogrid[:4, :rows]
        words = self._read(self._memory.cells(address, quarter * 32 + row % 32, row // 32))
        codes = words[..., None].view(np.uint8)[..., first : first + count]
        if first % count or (codes != codes[0]).any():
            raise SimulationError("the scales of a tcgen05.mma are misaligned, or differ between the warps")
        return decode(codes[0], product.scale_type)

    def accumulate(self, product: _Product, address: int, total: Array, adds: bool) -> None:
        """A 16-bit sum has the low half of its column."""
        cells, dtype = self._cells(address, product.m, product.n), DTYPES[product.sum_type]
        bits = np.dtype(f"u{dtype.itemsize}")
        if adds:
            total = total + self._read(cells).astype(bits).view(dtype)
        if product.sum_type == "s32":
            total = np.clip(total, -(2**31), 2**31 - 1) if product.saturates else total
            self._write(cells, total.astype(np.int64).astype(bits))
        else:
            self._write(cells, floats.round_to(total, dtype).view(bits))

    def copy_to_each_warp(self, address: int, descriptor: int) -> None:
        data = self._shared.read_in_queue(self._thread, self._chunks(descriptor, 32)[::2], 16, self._rank)
        self._write(self._cells(address, 128, 4), np.tile(data.view(np.uint32), (4, 1)))


@define("tcgen05.mma")
def _multiply(instruction: Instruction) -> Meaning:
    """In a pair, each block has its own rows of `a` and of the sums, and half the columns of `b`."""
    paired = is_paired(instruction)
    kind = instruction.pick([f"kind::{name}" for name in _FACTORS]).removeprefix("kind::")
    block_size = _BLOCKS[instruction.pick(_BLOCKS)] if instruction.has("block_scale") else 0
    a_is_address = instruction.addresses[1]
    if (
        not kind
        or bool(block_size) != kind.startswith("mx")
        or len(instruction.shapes) != 5 + 2 * bool(block_size)
    ):
        raise ValueError(kind)

    def multiply(block: Block, *operands: Array) -> None:
        for issuers, (d, a, b, word, *scales, adds) in _Issuer.each(block, paired, *operands):
            product = _Product.of(kind, word, len(issuers))
            part = product._replace(n=product.n // len(issuers))
            right = np.vstack([issuer.factor(part, 1, b) for issuer in issuers])
            for issuer in issuers:
                factors = [issuer.factor(product, 0, a, a_is_address), right]
                for which, address in enumerate(scales):
                    found = issuer.scales(product, which, address, right.shape[1] // block_size)
                    factors[which] = factors[which] * found.repeat(block_size, 1)
                issuer.accumulate(product, d, factors[0] @ factors[1].T * product.sign, bool(adds))

    sources = "u32", "u32" if a_is_address else "u64", "u64", "u32", *["u32"] * 2 * bool(block_size), "pred"
    return Meaning(multiply, sources, has_result=False)


@define("tcgen05.cp")
def _copy(instruction: Instruction) -> Meaning:
    instruction.ignore("cta_group::1")
    if not (instruction.has("warpx4") and instruction.has("32x128b")):
        raise ValueError("only the shape that scales take")

    def copy(block: Block, addresses: Array, descriptors: Array) -> None:
        for (issuer,), (address, descriptor) in _Issuer.each(block, False, addresses, descriptors):
            issuer.copy_to_each_warp(address, descriptor)

    return Meaning(copy, ("u32", "u64"), has_result=False)


@define("tcgen05.commit")
def _commit(instruction: Instruction) -> Meaning:
    """With a mask, it arrives at the same mbarrier in each of those blocks."""
    instruction.ignore("cta_group::1", "cta_group::2", "mbarrier::arrive::one", "multicast::cluster")
    space = instruction.space()

    def commit(block: Block, pointers: Array, masks: Array = None) -> None:
        shared, targets = block.own(AsyncSharedMemory), [pointers]
        if masks is not None:
            ranks = ranks_in(block, int(masks[block.active][0]))
            targets = [block.cluster.in_block(pointers, np.array(rank)) for rank in ranks]
        for barrier, threads in (each for x in targets for each in mbarriers.named(block, space, x)):
            for thread in threads.tolist():
                barrier.gathered = np.maximum(barrier.gathered, shared.drained(thread))
                barrier.update(block, arrivals=1)

    return Meaning(commit, (RAW, "u16"), has_result=False)
