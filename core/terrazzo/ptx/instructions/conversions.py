"""`cvt`, among integers, floats and packed minifloats."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from terrazzo.ir import DType, Expr, ops
from terrazzo.ir.types import bf16, f16, f32, f64, i32, u16, u32
from terrazzo.language.extra._library import rounding
from terrazzo.ptx.instruction import INTEGERS, Instruction, define, pairs
from terrazzo.ptx.instructions import minifloats
from terrazzo.ptx.instructions.floats import ROUNDINGS, flushed, nan_where, rectified, saturated, sign_bit
from terrazzo.ptx.instructions.integers import clamped
from terrazzo.ptx.syntax import PTXError
from terrazzo.ptx.words import ELEMENTS, any_of, bits_of, library, packed, register_type, unpacked, unsigned

_INTEGERS = f"s8 u8 {INTEGERS}"
_FLOATS = "f16 bf16 f32 f64"
_MINIFLOATS = " ".join(f"{name}x2" for name in minifloats.FORMATS)
_QUADS = _MINIFLOATS.replace("x2", "x4")
_TO_WHOLE = {"rni": ops.rint, "rzi": ops.trunc, "rmi": ops.floor, "rpi": ops.ceil}


def _source(instruction: Instruction) -> Expr:
    (x,) = instruction.sources(instruction.dtype, may_be_wider=True)
    return flushed(x) if x.dtype is f32 and "ftz" in instruction.unread else x


def _widened(x: Expr) -> Expr:
    return x.cast(f32) if x.dtype.bits == 16 else x


@define("cvt", pairs(_INTEGERS, _INTEGERS))
def _between_integers(instruction: Instruction) -> Expr:
    dtype = ELEMENTS[instruction.types[0]]
    if dtype.bits == 16 and instruction.type == "s32" and instruction.has("pack"):
        instruction.require("sat")
        return packed([clamped(x, dtype) for x in reversed(instruction.sources(i32, i32))])
    x = _source(instruction)
    return clamped(x, dtype) if instruction.has("sat") else x.cast(dtype)


@define("cvt", pairs("u2 s2 u4 s4 u8 s8", "s32.b32"))
def _pack_integers(instruction: Instruction) -> Expr:
    """Two saturated numbers are shifted into the low end of a third."""
    instruction.require("pack", "sat")
    bits = int(instruction.types[0][1:])
    lowest, mask = -(1 << bits - 1) if instruction.types[0][0] == "s" else 0, (1 << bits) - 1
    a, b, rest = instruction.sources(i32, i32, i32)
    high, low = (x.maximum(lowest).minimum(lowest + mask) & mask for x in (a, b))
    return (rest << bits | high) << bits | low


@define("cvt", pairs(_INTEGERS, _FLOATS))
def _to_integer(instruction: Instruction) -> Expr:
    dtype, x = ELEMENTS[instruction.types[0]], _widened(_source(instruction))
    instruction.ignore("ftz", "sat")  # It always saturates.
    result = x.apply(_TO_WHOLE[instruction.pick(_TO_WHOLE)]).cast(dtype)
    return x.ne(x).where(sign_bit(dtype), result) if x.dtype is f64 or dtype.bits == 64 else result


def _rounded(x: Expr, dtype: DType, mode: str) -> Expr:
    """An integer or a float as the float `dtype`."""
    if mode == "rn" or (x.dtype.is_float and x.dtype.bits < dtype.bits):
        return x.cast(dtype)
    if dtype.bits > 16:
        return library(rounding.to_float, x, dtype, ROUNDINGS[mode])
    # Rounding twice in one direction is the same as rounding once.
    x = _rounded(x, f32, mode) if x.dtype is not f32 else x
    inward = Expr(x.b, x.b.cast(x.value, dtype, "rtz"))
    if mode == "rz":
        return inward
    falls_short = inward.cast(f32) < x if mode == "rp" else inward.cast(f32) > x
    is_outward = falls_short & (x > 0 if mode == "rp" else x < 0)
    return (bits_of(inward) + is_outward.cast(u16)).bitcast(dtype)


def _stochastic(x: Expr, dtype: DType, random: Expr) -> Expr:
    """An f32 as a 16-bit float, rounded outward if adding `random` to the dropped bits carries."""
    if dtype is bf16:
        return (bits_of(x) + random.cast(u32) >> 16).cast(u16).bitcast(bf16)
    noise = random.cast(u32) & 0x1FFF
    normal = (bits_of(x) + noise & ~0x1FFF).bitcast(f32).cast(f16)
    # A subnormal f16 counts units of 2 ** -24. This is the count with 13 bits after the point.
    units = (abs(x) * 2.0**37).cast(u32) + noise >> 13
    subnormal = (units | bits_of(x) >> 31 << 15).cast(u16).bitcast(f16)
    return (abs(x) < 2.0**-14).where(subnormal, normal)


def _finisher(instruction: Instruction, dtype: DType) -> Callable[[Expr, Expr], Expr]:
    """Applies the modifiers to a rounded float, which it is given after the source."""
    ftz, sat, relu, finite = map(instruction.has, ("ftz", "sat", "relu", "satfinite"))
    assert dtype.format is not None
    largest = dtype.format.largest

    def finish(source: Expr, x: Expr) -> Expr:
        x = flushed(x) if ftz and dtype is f32 else x
        x = (x > largest).where(largest, (x < -largest).where(-largest, x)) if finite else x
        x = rectified(x) if relu else x
        x = nan_where(source.ne(source), x) if dtype.bits == 16 and source.dtype.is_float else x
        return saturated(x) if sat else x

    return finish


@define("cvt", pairs(_FLOATS, f"{_INTEGERS} {_FLOATS}"))
def _to_float(instruction: Instruction) -> Expr:
    dtype, x = ELEMENTS[instruction.types[0]], _source(instruction)
    if x.dtype is dtype:
        whole = instruction.pick(_TO_WHOLE, "")
        result = _widened(x).apply(_TO_WHOLE[whole]).cast(dtype) if whole else x
    else:
        result = _rounded(x, dtype, instruction.pick(ROUNDINGS, "rn"))
    return _finisher(instruction, dtype)(x, result)


@define("cvt", "f16x2.f32 bf16x2.f32")
def _to_pair(instruction: Instruction) -> Expr:
    """The first source goes in the upper half."""
    dtype, mode = ELEMENTS[instruction.types[0]], instruction.pick(("rn", "rz", "rs"))
    high, low, *random = instruction.sources(f32, f32, *[u32] * (mode == "rs"))
    if random:
        halves = [
            _stochastic(x, dtype, r) for x, r in zip((low, high), unpacked(random[0], u16), strict=True)
        ]
    else:
        halves = [_rounded(x, dtype, mode) for x in (low, high)]
    return packed(list(map(_finisher(instruction, dtype), (low, high), halves)))


@define("cvt", "tf32.f32")
def _to_tf32(instruction: Instruction) -> Expr:
    """tf32 is f32 without the lowest 13 bits. `.rna` rounds ties away from zero."""
    (x,), mode = instruction.sources(f32), instruction.pick(("rna", "rn", "rz"))
    word = bits_of(rectified(x) if instruction.has("relu") else x)
    increment = 0xFFF + (word >> 13 & 1) if mode == "rn" else 0x1000 if mode == "rna" else 0
    magnitude = (word & 0x7FFFFFFF) + increment & ~0x1FFF
    magnitude = magnitude.minimum(0x7F7FE000) if instruction.has("satfinite") else magnitude
    return nan_where(x.ne(x), (magnitude | word & 1 << 31).bitcast(f32))


def _pair_of_sources(instruction: Instruction) -> list[Expr]:
    """The lower and the upper element, as f32."""
    if instruction.type == "f32":
        return instruction.sources(f32, f32)[::-1]
    (pair,) = instruction.sources(register_type(instruction.type))
    return [x.cast(f32) for x in unpacked(pair, instruction.dtype)]


def _packed_type(type: str) -> DType:
    """The register of a type such as `e4m3x2`. Each element has a byte, but those of `e2m1` half of one."""
    return unsigned(int(type[-1]) * (4 if type.startswith("e2m1") else 8))


def _decoded(word: Expr, type: str) -> list[Expr]:
    """The elements of a register of minifloats, as f32."""
    bits, format = word.dtype.bits, minifloats.FORMATS.get(type[:-2])
    codes = [word.cast(u32) >> start for start in range(0, bits, bits // int(type[-1]))]
    return [minifloats.decode(code, format) if format else minifloats.decode_scale(code) for code in codes]


def _joined(codes: Sequence[Expr], type: str) -> Expr:
    word = _packed_type(type)
    return any_of([code << k * word.bits // len(codes) for k, code in enumerate(codes)]).cast(word)


@define("cvt", pairs(f"{_MINIFLOATS} ue8m0x2", "f32 f16x2 bf16x2"))
def _to_minifloats(instruction: Instruction) -> Expr:
    target, sources = instruction.types[0], _pair_of_sources(instruction)
    if target == "ue8m0x2":
        rounds_up, saturates = instruction.pick(("rz", "rp")) == "rp", instruction.has("satfinite")
        codes = [minifloats.encode_scale(x, rounds_up, saturates) for x in sources]
    else:
        instruction.require("rn", "satfinite")
        sources = list(map(rectified, sources)) if instruction.has("relu") else sources
        codes = [minifloats.encode(x, minifloats.FORMATS[target[:-2]]) for x in sources]
    return _joined(codes, target)


@define("cvt", f"{pairs('f16x2 bf16x2', _MINIFLOATS)} bf16x2.ue8m0x2")
def _from_minifloats(instruction: Instruction) -> Expr:
    target, source = instruction.types
    instruction.require("rn")
    is_scaled = instruction.has("scaled::n2::ue8m0")
    pair, *scales = instruction.sources(_packed_type(source), *[u16] * is_scaled, may_be_wider=True)
    numbers = _decoded(pair, source)
    if is_scaled:
        numbers = list(map(operator.mul, numbers, _decoded(scales[0], "ue8m0x2")))
    finish = _finisher(instruction, ELEMENTS[target])
    return packed([finish(x, x.cast(ELEMENTS[target])) for x in numbers])


@define("mul", pairs("e4m3x4 e5m2x4", pairs(_QUADS, _QUADS)))
def _multiply_minifloats(instruction: Instruction) -> Expr:
    """The products are exact in f32, so this is a conversion too."""
    target, *types = instruction.types
    instruction.require("rn", "satfinite")
    products = map(operator.mul, *map(_decoded, instruction.sources(*map(_packed_type, types)), types))
    return _joined([minifloats.encode(x, minifloats.FORMATS[target[:-2]]) for x in products], target)


@define("cvt", pairs(_QUADS, "f32"))
def _refuse_stochastic_minifloats(instruction: Instruction) -> None:
    raise PTXError("PTX does not say how `.rs` shares the random bits among four elements")
