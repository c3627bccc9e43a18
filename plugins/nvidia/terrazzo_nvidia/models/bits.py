"""Moves, logic, shifts and bit fields."""

from __future__ import annotations

import numpy as np
from terrazzo.simulator import Array, reinterpret, unsigned

from terrazzo_nvidia.models.arithmetic import LOGIC
from terrazzo_nvidia.models.instruction import Instruction, Meaning, define, pure, size_of


@define("mov")
def _move(instruction: Instruction) -> Meaning:
    type, (unpacked, packed) = instruction.type, instruction.shapes
    if instruction.pick(("v2", "v4")):
        return pure(lambda x: x, type)
    if unpacked:
        return pure(lambda x: list(reinterpret(x, f"u{size_of(type) // unpacked}").T), type)
    if packed:
        return pure(lambda parts: np.stack(parts, axis=1), f"b{8 * size_of(type) // packed}")
    return pure(lambda x: x, type)


@define("and or xor")
def _logic(instruction: Instruction) -> Meaning:
    return pure(LOGIC[instruction.opcode], instruction.type, instruction.type)


@define("not cnot")
def _negation(instruction: Instruction) -> Meaning:
    return pure(
        np.invert if instruction.opcode == "not" else lambda x: (x == 0).astype(x.dtype), instruction.type
    )


@define("lop3")
def _truth_table(instruction: Instruction) -> Meaning:
    def look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if int(table[0]) >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    def with_predicate(*operands: Array) -> list[Array]:
        return [result := look_up(*operands[:4]), LOGIC[logic](result != 0, operands[4])]

    logic = instruction.pick(("and", "or"))
    return pure(with_predicate, *["b32"] * 4, "pred") if logic else pure(look_up, *["b32"] * 4)


@define("shl shr")
def _shift(instruction: Instruction) -> Meaning:
    shift = np.left_shift if instruction.opcode == "shl" else np.right_shift
    return pure(lambda x, amount: shift(x, np.minimum(amount, 64).astype(x.dtype)), instruction.type, "u32")


def _joined(low: Array, high: Array) -> Array:
    return np.stack((low, high), axis=1).view(np.uint64)[:, 0]


@define("shf")
def _funnel_shift(instruction: Instruction) -> Meaning:
    left, clamps = instruction.pick(("l", "r")) == "l", instruction.pick(("clamp", "wrap")) == "clamp"

    def shift(low: Array, high: Array, amount: Array) -> Array:
        amount = np.minimum(amount, 32) if clamps else amount & 31
        return (_joined(low, high) >> (32 - amount if left else amount)).astype(np.uint32)

    return pure(shift, "b32", "b32", "u32")


#: The selectors that each mode of `prmt` stands for, by the two low bits of its own.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@define("prmt")
def _permute(instruction: Instruction) -> Meaning:
    mode = _PERMUTE_MODES.get(instruction.pick(_PERMUTE_MODES))

    def permute(low: Array, high: Array, selector: Array) -> Array:
        selector = np.array(mode)[selector & 3] if mode else selector
        nibbles = selector[:, None] >> np.arange(0, 16, 4)
        picked = np.take_along_axis(np.stack((low, high), axis=1).view(np.int8), nibbles & 7, axis=1)
        return np.where(nibbles & 8, picked >> 7, picked)

    return pure(permute, "b32", "b32", "b32")


def _bits_of(x: Array) -> Array:
    """A row of zeros and ones for each thread, lowest first."""
    return np.unpackbits(reinterpret(x, np.uint8), axis=1, bitorder="little")


def _from_bits(bits: Array) -> Array:
    return np.packbits(bits, axis=1, bitorder="little")


def _bit_length(x: Array) -> Array:
    bits = _bits_of(x)
    return (bits * np.arange(1, bits.shape[1] + 1)).max(axis=1).astype(np.uint32)


@define("popc clz brev")
def _count(instruction: Instruction) -> Meaning:
    functions = {
        "popc": lambda x: _bits_of(x).sum(axis=1, dtype=np.uint32),
        "clz": lambda x: np.uint32(8 * x.itemsize) - _bit_length(x),
        "brev": lambda x: _from_bits(_bits_of(x)[:, ::-1]),
    }
    return pure(functions[instruction.opcode], instruction.type)


@define("bfind")
def _find_highest(instruction: Instruction) -> Meaning:
    from_top = instruction.has("shiftamt")

    def find(x: Array) -> Array:
        length = _bit_length(np.where(x < 0, ~x, x))
        return np.where(from_top & (length > 0), np.uint32(8 * x.itemsize) - length, length - np.uint32(1))

    return pure(find, instruction.type)


@define("bfe")
def _extract_field(instruction: Instruction) -> Meaning:
    def extract(x: Array, start: Array, length: Array) -> Array:
        width = 8 * x.itemsize
        shifted = x >> np.minimum(start & 255, width).astype(x.dtype)
        unused = (width - np.minimum(length & 255, width)).astype(x.dtype)
        return shifted << unused >> unused

    return pure(extract, instruction.type, "u32", "u32")


@define("bfi")
def _insert_field(instruction: Instruction) -> Meaning:
    def insert(field: Array, base: Array, start: Array, length: Array) -> Array:
        start, length = (unsigned(x & 255).astype(base.dtype) for x in (start, length))
        mask = ~(~np.zeros_like(base) << length) << start
        return base & ~mask | field << start & mask

    return pure(insert, instruction.type, instruction.type, "u32", "u32")


@define("szext")
def _extend(instruction: Instruction) -> Meaning:
    clamps = instruction.pick(("clamp", "wrap")) == "clamp"

    def extend(x: Array, count: Array) -> Array:
        above = ~np.zeros_like(count) << (count if clamps else count & 31)
        is_negative = (x.dtype.kind == "i") & (unsigned(x) & above >> 1 & ~above != 0)
        extended = np.where(is_negative, unsigned(x) | above, unsigned(x) & ~above)
        return np.where(above == 0, unsigned(x), extended)

    return pure(extend, instruction.type, "u32")


@define("bmsk")
def _mask(instruction: Instruction) -> Meaning:
    clamps = instruction.pick(("clamp", "wrap")) == "clamp"

    def mask(*bounds: Array) -> Array:
        start, length = ((x if clamps else x & 31).astype(np.int64)[:, None] for x in bounds)
        return _from_bits((start <= np.arange(32)) & (np.arange(32) < start + length))

    return pure(mask, "u32", "u32")
