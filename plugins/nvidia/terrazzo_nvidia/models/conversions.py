"""`cvt`, among integers, floats, and pairs of narrow floats."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np
from terrazzo.ir.numerics import last_place
from terrazzo.simulator import Array, floats, reinterpret, unsigned

from terrazzo_nvidia.models.arithmetic import ROUNDINGS, rectify, saturate
from terrazzo_nvidia.models.instruction import DTYPES, NARROW, Instruction, Meaning, define, is_float, pure

_TO_INTEGER = tuple(f"{mode}i" for mode in ROUNDINGS)


def decode(codes: Array, type: str) -> Array:
    """Narrow floats, one to a byte, as f64."""
    mask = (1 << ml_dtypes.finfo(NARROW[type]).bits) - 1
    return (codes & mask).view(NARROW[type]).astype(np.float64)


def nibbles(packed: Array) -> Array:
    """Each byte of the last axis as two, the low half first."""
    return np.stack((packed & 15, packed >> 4), axis=-1).reshape(*packed.shape[:-1], -1)


@define("cvt.pack.sat")
def _pack(instruction: Instruction) -> Meaning:
    type = instruction.pick(("u2", "s2")) or instruction.types[0]
    size = 1 << int(type[1:])
    lowest = -size // 2 if type[0] == "s" else 0

    def pack(a: Array, b: Array, rest: Array = 0) -> Array:
        high, low = (np.clip(x, lowest, lowest + size - 1).astype(np.int64) % size for x in (a, b))
        return ((np.int64(size) * rest + high) * size + low).astype(np.uint32)

    return pure(pack, "s32", "s32", "u32")


def _round_stochastically(x: Array, random: Array, type: str) -> Array:
    """Towards zero, after the random bits have been added as a fraction of the last place."""
    format = ml_dtypes.finfo(DTYPES[type])
    steps = 1 << 23 - format.nmant
    spacing = last_place(x, format.minexp, format.nmant)
    return np.copysign(np.floor(np.abs(x) / spacing + random.astype(np.int64) % steps / steps) * spacing, x)


@define("cvt")
def _convert(instruction: Instruction) -> Meaning:
    target, source = instruction.types
    if source[0] in "us" and source in DTYPES:
        return pure(_from_integer(instruction, target), source)
    read_as, widen = _widener(source, instruction)
    if target[0] in "us" and target in DTYPES:
        instruction.ignore("sat")
        mode, dtype = instruction.pick(_TO_INTEGER)[:2], DTYPES[target]
        return pure(lambda x: _to_integer(floats.round_to_integer(widen(x), mode), dtype, source), read_as)
    narrow = _narrower(target, instruction)
    if target in ("f16x2", "bf16x2") and instruction.has("rs"):

        def convert(high: Array, low: Array, random: Array) -> Array:
            return narrow(_round_stochastically(widen(np.stack((low, high), axis=1)), random, target))

        return pure(convert, read_as, read_as, "u16x2")
    if target.endswith("x2") and not source.endswith("x2"):
        return pure(lambda high, low: narrow(widen(np.stack((low, high), axis=1))), read_as, read_as)
    return pure(lambda x: narrow(widen(x)), read_as)


def _from_integer(instruction: Instruction, target: str) -> Callable[[Array], Array]:
    dtype, saturates = DTYPES[target], instruction.has("sat")
    if is_float(target):
        mode = instruction.pick(ROUNDINGS, "rn")
        finish = saturate if saturates else np.asarray
        return lambda x: finish(floats.from_integer(x, dtype, mode))

    def clamp(x: Array) -> Array:
        own, other = np.iinfo(x.dtype), np.iinfo(dtype)
        return np.clip(x, x.dtype.type(max(own.min, other.min)), x.dtype.type(min(own.max, other.max)))

    return lambda x: (clamp(x) if saturates else x).astype(dtype)


def _to_integer(x: Array, dtype: np.dtype, source: str) -> Array:
    bits = 8 * dtype.itemsize
    result = floats.to_integer(x, bits, dtype.kind == "i").astype(dtype)
    if source == "f64" or bits == 64:  # NaN then gives the top bit alone, and otherwise zero
        return np.where(np.isnan(x), np.array(1 << bits - 1, np.uint64).astype(dtype), result)
    return result


def _widener(source: str, instruction: Instruction) -> tuple[str, Callable[[Array], Array]]:
    """The type to read a source as, and a function that makes f64 of that."""
    element = source.removesuffix("x2")
    if element == "e2m1":
        return "b8", lambda x: decode(nibbles(x[:, None]), element)
    if element in NARROW:
        return "b16", lambda x: decode(reinterpret(x, np.uint8), element)
    if source == "f32" and "ftz" in instruction.unread:
        instruction.ignore(*["ftz"] * (instruction.types[0] != "f32"))
        return source, lambda x: floats.flush(x).astype(np.float64)
    return source, lambda x: x.astype(np.float64)


def _narrower(target: str, instruction: Instruction) -> Callable[[Array], Array]:
    element = target.removesuffix("x2")
    dtype = np.dtype(NARROW.get(element) or DTYPES[element])
    whole, mode = instruction.pick(_TO_INTEGER)[:2], instruction.pick((*ROUNDINGS, "rna"), "rn")
    finite, relu, saturates, flushes = map(instruction.has, ("satfinite", "relu", "sat", "ftz"))
    largest = 2.0**128 - 2.0**117 if element == "tf32" else float(ml_dtypes.finfo(dtype).max)

    def narrow(x: Array) -> Array:
        x = floats.round_to_integer(x, whole) if whole else x
        x = saturate(x) if saturates else rectify(x) if relu else x
        x = np.clip(x, -largest, largest) if finite else x
        if element == "ue8m0":
            exponent = (np.ceil if mode == "rp" else np.floor)(np.log2(np.abs(x)))
            return np.where(np.isnan(x), 255, np.clip(exponent + 127, 0, 255)).astype(np.uint8)
        result = floats.round_to(x, dtype, mode, 10 if element == "tf32" else None)
        codes = unsigned(floats.flush(result) if flushes else result)
        # A NaN becomes all ones but the sign, which is the largest number in the types that have no NaN.
        codes = np.where(np.isnan(x), codes.dtype.type((1 << ml_dtypes.finfo(dtype).bits - 1) - 1), codes)
        return codes[:, 0] | codes[:, 1] << 4 if element == "e2m1" else codes

    return narrow
