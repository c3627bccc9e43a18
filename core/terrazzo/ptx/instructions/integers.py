"""Integer arithmetic."""

from __future__ import annotations

from terrazzo.ir import DType, Expr, ops
from terrazzo.ir.types import i1, i32, i64, integer, u32
from terrazzo.ptx.instruction import INTEGERS, SIGNED, Instruction, define, pairs
from terrazzo.ptx.thread import CARRY
from terrazzo.ptx.words import ELEMENTS, bits_of, unpacked

_WORDS = "s32 u32 s64 u64"


def clamped(x: Expr, dtype: DType) -> Expr:
    """The integer of `dtype` that is nearest to `x`."""
    if dtype.lowest > x.dtype.lowest:
        x = x.maximum(dtype.lowest)
    if dtype.highest < x.dtype.highest:
        x = x.minimum(dtype.highest)
    return x.cast(dtype)


def _sum(instruction: Instruction, a: Expr, b: Expr) -> Expr:
    """`a + b` or `a - b`. `.cc` sets the carry flag, and the opcodes that end in `c` take it in."""
    thread, subtracts = instruction.thread, instruction.opcode.startswith("sub")
    kind = ops.sub if subtracts else ops.add
    if instruction.type == "s32" and instruction.has("sat"):
        return clamped(a.cast(i64).apply(kind, b.cast(i64)), i32)
    a, b = bits_of(a), bits_of(b)
    partial = total = a.apply(kind, b)
    if instruction.opcode.endswith("c"):
        total = partial.apply(kind, thread.read(CARRY, i1).cast(a.dtype))
    if instruction.has("cc"):
        thread.write(CARRY, (a < b) | (partial < total) if subtracts else (partial < a) | (total < partial))
    return total


@define("add sub", f"{INTEGERS} u16x2 s16x2")
@define("addc subc", _WORDS)
def _add(instruction: Instruction) -> Expr:
    return instruction.each_element(lambda a, b: _sum(instruction, a, b), 2)


@define("mul mad", INTEGERS)
@define("madc", _WORDS)
def _multiply(instruction: Instruction) -> Expr:
    dtype, adds = instruction.dtype, instruction.opcode != "mul"
    part = instruction.pick(("lo", "hi", "wide") if dtype.bits < 64 else ("lo", "hi"))
    result = integer(2 * dtype.bits, dtype.is_signed) if part == "wide" else dtype
    a, b, *addend = instruction.sources(dtype, dtype, *[result] * adds)
    product = a.apply(ops.mulhi, b) if part == "hi" else a.cast(result) * b.cast(result)
    return _sum(instruction, product, *addend) if adds else product


@define("mul24 mad24", "s32 u32")
def _multiply_24_bits(instruction: Instruction) -> Expr:
    dtype, adds = instruction.dtype, instruction.opcode == "mad24"
    a, b, *addend = instruction.sources(*[dtype] * (2 + adds))
    product = (a << 8 >> 8).cast(i64) * (b << 8 >> 8).cast(i64)
    part = (product >> 16 * (instruction.pick(("lo", "hi")) == "hi")).cast(dtype)
    return _sum(instruction, part, *addend) if adds else part


@define("div rem", INTEGERS)
def _divide(instruction: Instruction) -> Expr:
    """PTX leaves division by zero to the machine."""
    return instruction.each_element(lambda a, b: a / b if instruction.opcode == "div" else a % b, 2)


@define("sad", INTEGERS)
def _absolute_difference(instruction: Instruction) -> Expr:
    return instruction.each_element(lambda a, b, c: (a < b).where(b - a, a - b) + c, 3)


@define("abs neg", SIGNED)
def _sign(instruction: Instruction) -> Expr:
    return instruction.each_element(abs if instruction.opcode == "abs" else Expr.__neg__, 1)


@define("min max", f"{INTEGERS} u16x2 s16x2")
def _extreme(instruction: Instruction) -> Expr:
    choose, relu = Expr.minimum if instruction.opcode == "min" else Expr.maximum, instruction.has("relu")
    return instruction.each_element(lambda a, b: choose(a, b).maximum(0) if relu else choose(a, b), 2)


@define("dp4a dp2a", pairs("s32 u32", "s32 u32"))
def _dot_product(instruction: Instruction) -> Expr:
    """Four bytes by four bytes, or two halves by the lower or the upper two bytes."""
    a_signed, b_signed = (ELEMENTS[type].is_signed for type in instruction.types)
    a, b, total = instruction.sources(u32, u32, u32)
    left = unpacked(a, integer(8 if instruction.opcode == "dp4a" else 16, a_signed))
    right = unpacked(b, integer(8, b_signed))
    if instruction.opcode == "dp2a":
        right = right[:2] if instruction.pick(("lo", "hi")) == "lo" else right[2:]
    return sum((x.cast(u32) * y.cast(u32) for x, y in zip(left, right, strict=True)), total)
