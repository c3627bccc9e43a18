"""The `mma.sync` and `wgmma` instructions, with their fragments as the PTX manual draws them."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from terrazzo.codegen.simt import Fragment, MatrixInstruction, Scaling
from terrazzo.ir import DType
from terrazzo.ir.types import bf16, f8e4nv, f8e5, f16, f32, f64, i8, i32, u8

from terrazzo_nvidia.chips import Chip

_OPERAND_TYPES = {f16: "f16", bf16: "bf16", f32: "tf32", f64: "f64", i8: "s8", u8: "u8"} | {
    f8e4nv: "e4m3",
    f8e5: "e5m2",
}
_SUM_TYPES = {f16: "f16", f32: "f32", f64: "f64", i32: "s32"}


def _fragment(run: int, *repeats: tuple[int, int]) -> Fragment:
    """Four lanes share each of eight rows, and hold `run` neighbours each. That is repeated at `repeats`."""
    neighbours = tuple((0, 1 << bit) for bit in range(run.bit_length() - 1))
    return Fragment((*neighbours, *repeats), ((0, run), (0, 2 * run), (1, 0), (2, 0), (4, 0)))


def mma(a: DType, b: DType, c: DType) -> MatrixInstruction:
    if a is f64:
        m, k, fragments = 8, 4, (_fragment(1), _fragment(1).transposed(), _fragment(2))
    else:
        run = 4 // a.bytes
        m, k, second_half = 16, 8 * run, (0, 4 * run)
        left, right = _fragment(run, (8, 0), second_half), _fragment(run, second_half).transposed()
        fragments = left, right, _fragment(2, (8, 0))
    types = ".".join([_SUM_TYPES[c], _OPERAND_TYPES[a], _OPERAND_TYPES[b], _SUM_TYPES[c]])
    name = f"mma.sync.aligned.m{m}n8k{k}.row.col.{types}"
    return MatrixInstruction(name, m, 8, k, a, b, c, *fragments, precision="tf32" if a is f32 else "ieee")


@functools.cache
def matrix_instructions(chip: Chip) -> tuple[MatrixInstruction, ...]:
    types = [(f16, f16, f32), (f16, f16, f16), (bf16, bf16, f32), (f32, f32, f32), (f64, f64, f64)]
    types += itertools.product((i8, u8), (i8, u8), [i32])
    if chip.has_fp8:
        types += itertools.product((f8e4nv, f8e5), (f8e4nv, f8e5), [f32])
    return tuple(itertools.starmap(mma, types))


def _scaled(a: DType, b: DType, kind: str, scale: DType, groups: int) -> MatrixInstruction:
    """Of each four lanes, the first two give the scales of a row of `a`, and the first a column's of `b`."""
    in_groups, rows = tuple((0, 1 << k) for k in range(groups.bit_length() - 1)), ((1, 0), (2, 0), (4, 0))
    fragments = (Fragment(in_groups, (first, (0, 0), *rows)) for first in ((8, 0), (0, 0)))
    depth, types = (64, "e2m1.e2m1") if a is u8 else (32, f"{_OPERAND_TYPES[a]}.{_OPERAND_TYPES[b]}")
    name = f"mma.sync.aligned.m16n8k{depth}.row.col.kind::{kind}.block_scale.scale_vec::{groups}X"
    name += f".f32.{types}.f32.{'ue8m0' if scale is u8 else 'ue4m3'}"
    return replace(mma(a, b, f32), name=name, scaling=Scaling(scale, groups, *fragments))


@functools.cache
def scaled_instructions(chip: Chip) -> tuple[MatrixInstruction, ...]:
    """The chips that have tensor memory scale only there."""
    if not chip.scales_blocks or chip.has_tensor_memory:
        return ()
    mxfp8 = (_scaled(a, b, "mxf8f6f4", u8, 1) for a, b in itertools.product((f8e4nv, f8e5), repeat=2))
    return *mxfp8, _scaled(u8, u8, "mxf4", u8, 2), _scaled(u8, u8, "mxf4nvf4", f8e4nv, 4)


def wgmma_name(mma: MatrixInstruction, n: int) -> str:
    """The `wgmma` of `n` columns that has the types of this `mma.sync`."""
    types = ".".join([_SUM_TYPES[mma.c_dtype], _OPERAND_TYPES[mma.a_dtype], _OPERAND_TYPES[mma.b_dtype]])
    return f"wgmma.mma_async.sync.aligned.m64n{n}k{mma.k}.{types}"
