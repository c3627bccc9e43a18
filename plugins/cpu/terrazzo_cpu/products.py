"""How a chip multiplies matrices: its block of registers, and its instructions for narrow operands."""

from __future__ import annotations

from typing import NamedTuple

from terrazzo.ir import DType, Type
from terrazzo.ir.types import bf16, f32, i8, i16, i32, u8

from terrazzo_cpu.chips import Chip

#: A tile is transposed in registers if both axes are multiples of this.
TRANSPOSE_BLOCK = 4
#: A product of no more rows than this is thin.
THIN_ROWS = 8


class RegisterBlock(NamedTuple):
    """The part of a product that is summed at once: `rows` by `vectors` registers of `lanes` elements."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @staticmethod
    def choose(chip: Chip, result: Type) -> RegisterBlock:
        """Leaves registers for a row of the right operand, an element of the left, and a product."""
        lanes = chip.vector_bytes // result.dtype.bytes
        vectors = chip.vector_registers // 8
        while vectors > 1 and (vectors // 2) * lanes >= result.shape[-1]:
            vectors //= 2
        return RegisterBlock(min((chip.vector_registers - vectors - 2) // vectors, 8), vectors, lanes)


class PackedProduct(NamedTuple):
    """An instruction that multiplies the parts of two 32-bit lanes, and adds all the products to a third."""

    left: DType
    right: DType
    total: DType
    #: LLVM's name for it, by the bytes in a vector.
    intrinsics: dict[int, str]
    #: If not, it only sums the products.
    accumulates: bool = True
    #: Whether it takes denormals for zero, among its operands and its results.
    flushes: bool = False
    #: AMX's instruction that does the same for whole tiles.
    tile_instruction: str = ""

    @property
    def terms(self) -> int:
        return 4 // self.left.bytes


PACKED_PRODUCTS = {
    "pmaddwd": PackedProduct(
        i16,
        i16,
        i32,
        {16: "x86.sse2.pmadd.wd", 32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"},
        False,
    ),
    "vpdpbusd": PackedProduct(u8, i8, i32, {64: "x86.avx512.vpdpbusd.512"}, tile_instruction="tdpbusd"),
    "vdpbf16ps": PackedProduct(
        bf16, bf16, f32, {64: "x86.avx512bf16.dpbf16ps.512"}, flushes=True, tile_instruction="tdpbf16ps"
    ),
    "sdot": PackedProduct(i8, i8, i32, {16: "aarch64.neon.sdot.v4i32.v16i8"}),
}
