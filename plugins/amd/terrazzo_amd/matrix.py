"""Each chip's MFMA or WMMA instructions, and how their intrinsics are called."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from terrazzo.codegen.simt import Fragment, MatrixInstruction, Scaling
from terrazzo.ir import DType, record
from terrazzo.ir.types import bf16, f8e4nv, f8e5, f16, f32, f64, i8, i32, i64, u8

from terrazzo_amd.chips import Chip

#: How the `f8f6f4` instructions name the format of a factor. u8 is a pair of e2m1.
_FORMATS = {f8e4nv: 0, f8e5: 1, u8: 4}


@record("amd.intrinsic")
@dataclass(frozen=True)
class Intrinsic(MatrixInstruction):
    """`name` follows `llvm.amdgcn.`; LLVM adds the suffixes for overloaded types."""

    #: The operands of the call, where "a", "b" and "c" stand for the matrices.
    operands: tuple[str, ...] = ()
    #: The type of the elements of `a` and `b` in the call. None for LLVM's own `half` or `bfloat`.
    carrier: DType | None = None


def _powers(first: int, end: int) -> list[int]:
    return [first << bit for bit in range((end // first).bit_length() - 1)]


def _factor(size: int, depth: int, warp_size: int, repeated: bool) -> Fragment:
    """A lane holds a run of one row of `a`, and the next `size` lanes hold the next runs, or the same again.

    Some instructions take K in another order, but in the same one for both factors, so no sum changes.
    """
    run = depth if repeated else depth * size // warp_size
    further = [(0, 0)] if repeated else [(0, step) for step in _powers(run, depth)]
    rows = [(step, 0) for step in _powers(1, size)]
    return Fragment(tuple((0, step) for step in _powers(1, run)), (*rows, *further))


def _sums(size: int, warp_size: int, run: int) -> Fragment:
    """A lane holds `run` rows of one column, the next `size` lanes the rows below, and so on in turn."""
    period = run * warp_size // size
    elements = tuple((step, 0) for step in _powers(1, run) + _powers(period, size))
    columns = [(0, step) for step in _powers(1, size)]
    return Fragment(elements, (*columns, *((step, 0) for step in _powers(run, period))))


def _intrinsic(
    chip: Chip, name: str, size: int, depth: int, a: DType, b: DType, carrier: DType | None, *operands: str
) -> Intrinsic:
    """`name` has `{}` in place of the shape."""
    c = i32 if a.is_integer else f64 if a is f64 else f32
    is_rdna3 = chip.isa == "gfx1100"
    factor = _factor(size, depth, chip.warp_size, repeated=is_rdna3)
    sums = _sums(size, chip.warp_size, 1 if is_rdna3 or c is f64 else 4 if chip.is_cdna else 8)
    precision = "tf32" if "xf32" in name else "ieee"
    name = name.format(f"{size}x{size}x{depth}")
    fragments = factor, factor.transposed(), sums
    return Intrinsic(name, size, size, depth, a, b, c, *fragments, precision, operands, carrier)


def _float8_pairs(chip: Chip) -> Iterator[tuple[str, DType, DType]]:
    formats = list(zip(("fp8", "bf8"), map(DType.named, chip.float8), strict=False))
    return ((f"{x}.{y}", a, b) for (x, a), (y, b) in itertools.product(formats, repeat=2))


def _mfma(chip: Chip, size: int) -> Iterator[Intrinsic]:
    def mfma(
        name: str, depth_at_32: int, a: DType, b: DType, carrier: DType | None, *modifiers: int
    ) -> Intrinsic:
        rest = (f"i32 {number}" for number in modifiers or (0, 0, 0))
        return _intrinsic(chip, f"mfma.{name}", size, depth_at_32 * 32 // size, a, b, carrier, *"abc", *rest)

    if chip.isa == "gfx950":
        yield mfma("f32.{}.f16", 16, f16, f16, None)
        yield mfma("f32.{}.bf16", 16, bf16, bf16, None)
        yield mfma("i32.{}.i8", 32, i8, i8, i32)
        for _, a, b in _float8_pairs(chip):  # scales of zero select the instruction that has none
            yield mfma("scale.f32.{}.f8f6f4", 64, a, b, i32, _FORMATS[a], _FORMATS[b], 0, 0, 0, 0)
    yield mfma("f32.{}f16", 8, f16, f16, None)
    yield mfma("f32.{}bf16.1k", 8, bf16, bf16, bf16)
    yield mfma("i32.{}i8", 8, i8, i8, i32) if chip.isa == "gfx90a" else mfma("i32.{}.i8", 16, i8, i8, i64)
    for formats_name, a, b in _float8_pairs(chip):
        yield mfma(f"f32.{{}}.{formats_name}", 16, a, b, i64)
    if chip.isa == "gfx942":
        yield mfma("f32.{}.xf32", 4, f32, f32, f32)
    yield mfma("f32.{}f32", 2, f32, f32, f32)
    if size == 16:
        yield mfma("f64.{}f64", 2, f64, f64, f64)


def _scaled_mfma(size: int, a: DType, b: DType) -> Intrinsic:
    """A lane gives one scale, for 32 elements along K. With fp4 those are its own 16 bytes.

    With fp8 it has 16 bytes from each half of K: of 64 elements, lane 0 has 0-15 and 32-47, and the scale
    of 0-31.
    """
    groups, depth = 64 // size, 2048 // size
    k = depth // 2 if a is b is u8 else depth

    def factor(dtype: DType) -> Fragment:
        if dtype is u8:
            run = _factor(size, k, 64, repeated=False)
            return replace(run, elements=run.elements[-4:])  # beside fp8, the first step is within a byte
        run = _factor(size, k // 2, 64, repeated=False)
        return replace(run, elements=(*run.elements, (0, k // 2)))

    scale = _factor(size, groups, 64, repeated=False)
    shape, fragments = (size, size, k), (factor(a), factor(b).transposed(), _sums(size, 64, 4))
    return Intrinsic(
        f"mfma.scale.f32.{size}x{size}x{depth}.f8f6f4",
        *shape,
        *(a, b, f32),
        *fragments,
        operands=(*"abc", f"i32 {_FORMATS[a]}", f"i32 {_FORMATS[b]}"),
        carrier=i32,
        scaling=Scaling(u8, groups, scale, scale),
    )


def _wmma(chip: Chip) -> Iterator[Intrinsic]:
    def wmma(name: str, depth: int, a: DType, b: DType, carrier: DType | None, *operands: str) -> Intrinsic:
        return _intrinsic(chip, f"wmma.{name}", 16, depth, a, b, carrier, *operands)

    off, is_gfx1250 = "i1 false", chip.isa == "gfx1250"
    if is_gfx1250:  # these can negate their operands, and take hints that two will be used again
        plain = off, "a", off, "b", "i16 0", "c", off, off
        yield wmma("f32.{}.f16", 32, f16, f16, None, *plain)
        yield wmma("f32.{}.bf16", 32, bf16, bf16, None, *plain)
        yield wmma("f32.{}.f32", 4, f32, f32, f32, *plain)
    else:
        yield wmma("f32.{}.f16", 16, f16, f16, None, *"abc")
        yield wmma("f32.{}.bf16", 16, bf16, bf16, bf16, *"abc")
    depth = 64 if is_gfx1250 else 16
    for formats_name, a, b in _float8_pairs(chip):
        operands = ("a", "b", "i16 0", "c", off, off) if is_gfx1250 else "abc"
        yield wmma(f"f32.{{}}.{formats_name}", depth, a, b, i32, *operands)
    for a, b in itertools.product((i8, u8), repeat=2):
        a_sign, b_sign = (f"i1 {str(dtype.is_signed).lower()}" for dtype in (a, b))
        yield wmma(
            "i32.{}.iu8", depth, a, b, i32, a_sign, "a", b_sign, "b", "c", *[off] * (3 if is_gfx1250 else 1)
        )


@functools.cache
def matrix_instructions(chip: Chip, only_size: int = 0) -> tuple[Intrinsic, ...]:
    """The widest and deepest come first. `only_size` limits MFMA to that many rows, but f64 has only 16."""
    if not chip.is_cdna:
        return tuple(_wmma(chip))
    every = (instruction for size in (32, 16) for instruction in _mfma(chip, size))
    return tuple(each for each in every if only_size in (0, each.m) or each.c_dtype is f64)


@functools.cache
def scaled_instructions(only_size: int = 0) -> tuple[Intrinsic, ...]:
    """gfx950's, for any two of mxfp8 and mxfp4."""
    types = list(itertools.product(_FORMATS, repeat=2))
    return tuple(_scaled_mfma(size, *pair) for size in (32, 16) if only_size in (0, size) for pair in types)
