"""MFMA and WMMA: which item of which lane holds each element, as AMD's formulas give it."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from terrazzo.simulator import Array, Block, Call, Model, Models, SimulationError, reinterpret

from terrazzo_amd.chips import Chip
from terrazzo_amd.models.arithmetic import float8_type

_TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "xf32": np.float32,
    "f64": np.float64,
    "i8": np.int8,
}
#: By the number that stands for a factor's format in the scaled instructions.
_SCALED_TYPES = {0: ml_dtypes.float8_e4m3fn, 1: ml_dtypes.float8_e5m2, 4: ml_dtypes.float4_e2m1fn}
#: A lane and an item, for each element of a matrix.
_Places = tuple[Array, Array]


def _factor_places(chip: Chip, size: int, depth: int, element_bits: int) -> _Places:
    """Of A[i][k], and likewise of B[k][j] with j for i."""
    i, k = np.indices((size, depth))
    if chip.isa == "gfx1100":
        return i, k
    # The lanes of a row take turns with runs of K, which are as long as their share or as their limit.
    groups = chip.warp_size // size
    run = min(depth // groups, (64 if chip.isa == "gfx1201" else 128) // element_bits)
    return i + size * (k // run % groups), k // (run * groups) * run + k % run


def _sum_places(chip: Chip, size: int, is_f64: bool) -> _Places:
    """Of C[i][j] and D[i][j]."""
    i, j = np.indices((size, size))
    if chip.isa == "gfx1100":
        return 16 * (i % 2) + j, i // 2
    if not chip.is_cdna:
        return 16 * (i // 8) + j, i % 8
    if is_f64:
        return 16 * (i % 4) + j, i // 4
    if size == 16:
        return 16 * (i // 4) + j, i % 4
    return 32 * (i // 4 % 2) + j, 4 * (i // 8) + i % 4


def _product(chip: Chip, size: int, depth: int, types: list[Any], is_f64: bool = False) -> Model:
    widths = {type: 4 if type is ml_dtypes.float4_e2m1fn else 8 * np.dtype(type).itemsize for type in types}
    places = {type: (slice(None), *_factor_places(chip, size, depth, bits)) for type, bits in widths.items()}
    sum_places = (slice(None), *_sum_places(chip, size, is_f64))

    def factor(block: Block, value: Array, type: Any, waves: Array) -> Array:
        if chip.isa == "gfx1100":
            data = block.by_warp(reinterpret(value, np.uint8))[waves]
            if (data[:, :16] != data[:, 16:]).any():
                raise SimulationError("the two halves of a wave give WMMA different operands")
        if widths[type] == 4:  # the first of a pair is the low half of its byte
            pairs = reinterpret(value, np.uint8)
            value = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)
        return block.by_warp(reinterpret(value, type))[places[type]].astype(np.float64)

    def model(block: Block, a: Array, b: Array, c: Array, a_scales: Any = 1, b_scales: Any = 1) -> Array:
        waves = block.require_whole_warps("a matrix instruction")
        rows, columns = factor(block, a, types[0], waves), factor(block, b, types[1], waves)
        products = (rows * a_scales) @ (columns * b_scales).transpose(0, 2, 1)
        sums = block.by_warp(c.copy())
        sums[sum_places] = sums[sum_places] + (products if c.dtype.kind == "f" else products.astype(np.int64))
        return sums.reshape(c.shape)

    return model


def _scales(block: Block, words: Array, byte: int, size: int) -> Array:
    """The e8m0 scale of each wave's A[i][k], which is a byte of the word of lane `i + size * (k // 32)`."""
    codes = (words >> 8 * byte).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
    return codes.astype(np.float64).reshape(-1, 64 // size, size).transpose(0, 2, 1).repeat(32, axis=2)


def _truncated(value: Array) -> Array:
    """xf32 keeps ten bits of the mantissa."""
    return (value.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def register(models: Models, chip: Chip) -> None:
    def types_of(first: str, second: str | None) -> list[Any]:
        return [float8_type(chip, first), float8_type(chip, second)] if second else [_TYPES[first]] * 2

    @models.factory(r"llvm\.amdgcn\.mfma\.\w+\.(16|32)x\1x(\d+)\.?(\w+)(?:\.(fp8|bf8)|\.1k)?")
    def mfma(call: Call, size: str, depth: str, first: str, second: str | None) -> Model | None:
        is_one_block = call.result.count == int(size) ** 2 // 64
        if not chip.is_cdna or not is_one_block or any(call.constants[3:]):
            return None
        product = _product(chip, int(size), int(depth), types_of(first, second), first == "f64")
        if first == "xf32":
            return lambda block, a, b, c, *_: product(block, _truncated(a), _truncated(b), c)
        return lambda block, a, b, c, *_: product(block, a, b, c)

    @models.factory(r"llvm\.amdgcn\.mfma\.scale\.f32\.(16|32)x\1x(\d+)\.f8f6f4.*")
    def scaled_mfma(call: Call, size: str, depth: str) -> Model | None:
        formats, bytes, words = call.constants[3:5], call.constants[5::2], call.constants[6::2]
        if chip.isa != "gfx950" or not set(formats) <= _SCALED_TYPES.keys():
            return None
        product = _product(chip, int(size), int(depth), [_SCALED_TYPES[k] for k in formats])

        def model(block: Block, a: Array, b: Array, c: Array, *rest: Array) -> Array:
            if words == (0, 0):  # LLVM then selects the instruction that has no scales
                return product(block, a, b, c)
            return product(
                block, a, b, c, *(_scales(block, *x, int(size)) for x in zip(rest[3::2], bytes, strict=True))
            )

        return model

    @models.factory(
        r"llvm\.amdgcn\.wmma\.[fi]32\.16x16x(\d+)\.(b?f16|f32|iu8|fp8|bf8)(?:\.(fp8|bf8))?(?:\.v.*)?"
    )
    def wmma(call: Call, depth: str, first: str, second: str | None) -> Model | None:
        # Versions of LLVM differ in which modifiers stand between the matrices.
        matrices = [k for k, type in enumerate(call.parameters) if type.count]
        modifiers = {k: value for k, value in enumerate(call.constants) if k not in matrices}
        if first == "iu8":
            types = [np.int8 if modifiers.pop(k - 1) else np.uint8 for k in matrices[:2]]
        else:
            types = types_of(first, second)
        if chip.is_cdna or any(modifiers.values()):
            return None
        product = _product(chip, 16, int(depth), types)
        return lambda block, *operands: product(block, *(operands[k] for k in matrices))
