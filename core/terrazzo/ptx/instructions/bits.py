"""Moves, logic, shifts and bit fields."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo.ir import Expr, ops
from terrazzo.ir.types import i1, i32, u32
from terrazzo.language.extra._library import integers
from terrazzo.ptx.instruction import BITS, FLOATS, INTEGERS, Instruction, define, known
from terrazzo.ptx.syntax import PTXError, elements
from terrazzo.ptx.words import any_of, bits_of, library, packed, register_type, unpacked, unsigned

LOGIC = {"and": ops.and_, "or": ops.or_, "xor": ops.xor}


@define("mov", f"pred {BITS} {INTEGERS} {FLOATS}")
def _move(instruction: Instruction) -> None:
    """`{a, b}` on one side packs or unpacks. With `.v2` or `.v4`, each side is a vector of the type."""
    thread, dtype = instruction.thread, register_type(instruction.type)
    targets, sources = map(elements, instruction.expect_operands(2))
    length, parts = int(instruction.pick(("v2", "v4"), "v1")[1]), max(len(targets), len(sources))
    if len(targets) == len(sources) == length:
        values = [thread.read(source, dtype) for source in sources]
    elif length > 1 or min(len(targets), len(sources)) > 1 or parts not in (2, 4) or dtype.bits < 8 * parts:
        raise PTXError(f"it cannot move {len(sources)} registers into {len(targets)}")
    elif len(sources) > 1:
        values = [packed([thread.read(source, unsigned(dtype.bits // parts)) for source in sources])]
    else:
        values = unpacked(thread.read(sources[0], dtype), unsigned(dtype.bits // parts))
    for target, value in zip(targets, values, strict=True):
        thread.write(target, value)


@define("and or xor", f"pred {BITS}")
def _logic(instruction: Instruction) -> Expr:
    a, b = instruction.sources(instruction.dtype, instruction.dtype)
    return a.apply(LOGIC[instruction.opcode], b)


@define("not", f"pred {BITS}")
@define("cnot", BITS)
def _not(instruction: Instruction) -> Expr:
    (x,) = instruction.sources(instruction.dtype)
    return ~x if instruction.opcode == "not" else x.eq(0).cast(x.dtype)


def _truth_table(table: int, inputs: Sequence[Expr], zero: Expr) -> Expr:
    """The upper half of the table holds where the first input is 1, and the lower half elsewhere."""
    if not inputs:
        return ~zero if table else zero
    half = 1 << len(inputs) - 1
    low, high = table & (1 << half) - 1, table >> half
    # f = low ^ (x & (low ^ high)), in which the builder drops the terms that are zero.
    difference = _truth_table(low ^ high, inputs[1:], zero)
    term = inputs[0] if known(difference) == zero.dtype.highest else inputs[0] & difference
    return _truth_table(low, inputs[1:], zero) ^ term


@define("lop3", "b32")
def _logic_of_three(instruction: Instruction) -> None:
    """With `.and` or `.or`, a second result joins a predicate with whether the first is not zero."""
    logic = instruction.pick(("and", "or"), "")
    a, b, c, table, *predicate = instruction.sources(u32, u32, u32, u32, *[i1] * bool(logic))
    if (rows := known(table)) is None:
        raise PTXError("its truth table must be a constant")
    result = _truth_table(rows & 0xFF, (a, b, c), a.like(0))
    instruction.write_results([result, *(result.ne(0).apply(LOGIC[logic], p) for p in predicate)])


@define("shl", BITS)
@define("shr", f"{BITS} {INTEGERS}")
def _shift(instruction: Instruction) -> Expr:
    x, amount = instruction.sources(instruction.dtype, u32)
    amount = (amount.minimum(16) if x.dtype.bits == 16 else amount).cast(x.dtype)
    return x << amount if instruction.opcode == "shl" else x >> amount


def _limited(instruction: Instruction, amount: Expr) -> Expr:
    return amount.minimum(32) if instruction.pick(("clamp", "wrap")) == "clamp" else amount & 31


@define("shf", "b32")
def _funnel_shift(instruction: Instruction) -> Expr:
    low, high, amount = instruction.sources(u32, u32, u32)
    amount = _limited(instruction, amount)
    right = 32 - amount if instruction.pick(("l", "r")) == "l" else amount
    return low >> right | high << 32 - right


#: The byte that each mode of `prmt` puts at position `k`, where the selector's two low bits are `s`.
_PERMUTE_MODES = {
    "f4e": lambda s, k: s + k,
    "b4e": lambda s, k: s - k & 7,
    "rc8": lambda s, k: s,
    "ecl": lambda s, k: s.maximum(k),
    "ecr": lambda s, k: s.minimum(k),
    "rc16": lambda s, k: (s & 1) * 2 + k % 2,
}


@define("prmt", "b32")
def _permute(instruction: Instruction) -> Expr:
    """Each nibble of the selector picks one of eight bytes, or with its top bit that byte's sign."""
    low, high, selector = instruction.sources(u32, u32, u32)
    mode = _PERMUTE_MODES.get(instruction.pick(_PERMUTE_MODES, ""))

    def byte(position: int) -> Expr:
        nibble = mode(selector & 3, position) if mode else selector >> 4 * position
        picked = (nibble & 4).eq(0).where(low, high) >> (nibble & 3) * 8
        sign = bits_of((picked << 24).bitcast(i32) >> 31)
        return ((nibble & 8).eq(0).where(picked, sign) & 0xFF) << 8 * position

    return any_of([byte(position) for position in range(4)])


@define("popc clz brev", "b32 b64")
def _count(instruction: Instruction) -> Expr:
    return library(getattr(integers, instruction.opcode), *instruction.sources(instruction.dtype))


@define("bfind", "u32 u64 s32 s64")
def _find_highest(instruction: Instruction) -> Expr:
    """The highest bit that is not a sign bit, or -1."""
    (x,) = instruction.sources(instruction.dtype)
    top = x.dtype.bits - 1
    zeros = library(integers.clz, x ^ x >> top if x.dtype.is_signed else x)
    return (zeros > top).where(-1, zeros) if instruction.has("shiftamt") else top - zeros


def _ones(count: Expr) -> Expr:
    return ~(count.like(-1) << count)


def _low_bits(x: Expr, count: Expr) -> Expr:
    """The lowest `count` bits of `x`, extended as its type is."""
    unused = (x.dtype.bits - count.minimum(x.dtype.bits)).cast(x.dtype)
    return x << unused >> unused


@define("bfe", "u32 u64 s32 s64")
def _extract_field(instruction: Instruction) -> Expr:
    x, start, length = instruction.sources(instruction.dtype, u32, u32)
    return _low_bits(x >> (start & 0xFF).cast(x.dtype), length & 0xFF)


@define("bfi", "b32 b64")
def _insert_field(instruction: Instruction) -> Expr:
    dtype = instruction.dtype
    field, base, start, length = instruction.sources(dtype, dtype, u32, u32)
    start = (start & 0xFF).cast(dtype)
    mask = _ones((length & 0xFF).cast(dtype)) << start
    return base & ~mask | field << start & mask


@define("szext", "u32 s32")
def _extend(instruction: Instruction) -> Expr:
    x, count = instruction.sources(instruction.dtype, u32)
    return _low_bits(x, _limited(instruction, count))


@define("bmsk", "b32")
def _mask(instruction: Instruction) -> Expr:
    start, length = instruction.sources(u32, u32)
    if instruction.pick(("clamp", "wrap")) == "wrap":
        start, length = start & 31, length & 31
    return _ones(length) << start
