"""`atom` on global memory, for the methods of `PTXWriter` with these names."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from terrazzo.codegen.llvm import Reg, constant
from terrazzo.codegen.simt.emitter.writer import ThreadWriter
from terrazzo.ir import DType, Op, ops, types
from terrazzo.ir.types import bf16, f16, f32, i1, i32

from terrazzo_nvidia.assembly import AssemblyWriter, operand_list
from terrazzo_nvidia.memory import access

_TRUE = constant(True, i1)
#: From this magnitude on, an fp32 absorbs any denormal, and its sum with another number is no denormal.
_ABSORBS_DENORMALS = 2.0**-101


def atomic_width(w: AssemblyWriter, op: Op) -> int:
    dtype = op.result.dtype
    if op.attrs["update"] != "add":
        return 1
    return 2 if dtype in (f16, bf16) else 4 if dtype is f32 and w.chip.capability >= 90 else 1


def atomic_rmw(w: AssemblyWriter, op: Op, pointer: Reg, mask: Reg, values: Sequence[Reg]) -> list[Reg]:
    dtype, count, update = values[0].dtype, len(values), op.attrs["update"]
    is_half = dtype in (f16, bf16) and update == "add"
    if dtype.bits < 32 and not is_half:  # LLVM makes a loop on the word that holds it
        return ThreadWriter.atomic_rmw(w, op, pointer, mask, values)
    if dtype.is_float and update in ("max", "min"):
        return [_atomic_extremum(w, op, pointer, mask, values[0])]
    if is_half:
        operation = f"add.noftz.{dtype.name}{'x2' * (count == 2)}"
        return w.unpack(_atom(w, op, operation, pointer, mask, w.pack(values)), dtype)
    if (dtype, update) == (f32, "add"):
        return _add_floats(w, op, pointer, mask, values)
    return _atom(w, op, f"{update.replace('xchg', 'exch')}.{_type(dtype, update)}", pointer, mask, values)


def _atom(
    w: AssemblyWriter,
    op: Op,
    operation: str,
    pointer: Reg,
    mask: Reg,
    values: Sequence[Reg],
    other: Sequence[Reg] = (),
) -> list[Reg]:
    size, other = len(values), other or [w.zero(value.dtype) for value in values]
    old, new = (operand_list(first, size) if size > 1 else f"${first}" for first in (0, size + 1))
    text = f"atom.global.{op.attrs['scope']}.{op.attrs['ordering']}.{operation} {old}, [${size}], {new};"
    return access(w, text, other, pointer, values, mask)


def _add_floats(w: AssemblyWriter, op: Op, pointer: Reg, mask: Reg, values: Sequence[Reg]) -> list[Reg]:
    """`atom.add.f32` flushes denormals, so it gets only values for which that makes no difference."""
    count = len(values)
    shape = f"{f'.v{count}' * (count > 1)}.f32"
    if (w.options.ptx_version or 0) >= 94 and w.chip.capability >= 90:
        return _atom(w, op, f"add.noftz{shape}", pointer, mask, values)
    if w.options.enable_reflect_ftz:
        return _atom(w, op, f"add{shape}", pointer, mask, values)

    def add_first(state: list[Reg]) -> list[Reg]:
        position, value, *others = state
        (old,) = _add_floats(w, op, w.op(ops.addptr, pointer, position), _TRUE, [value])
        return [w.op(ops.add, position, 1), *others, old]

    def one_by_one() -> list[Reg]:
        if count == 1:
            return [_add_by_swapping(w, op, pointer, values[0])]
        return w.loop([w.zero(), *values], lambda state: w.op(ops.lt, state[0], count), add_first, True)[1:]

    smallest = functools.reduce(functools.partial(w.op, ops.minimum), (w.op(ops.abs_, x) for x in values))
    is_small = w.op(ops.and_, mask, w.op(ops.lt, smallest, _ABSORBS_DENORMALS))
    olds = _atom(w, op, f"add{shape}", pointer, w.op(ops.xor, mask, is_small), values)
    return w.choose(is_small, one_by_one, lambda: olds, likely=False)


def _add_by_swapping(w: AssemblyWriter, op: Op, pointer: Reg, value: Reg) -> Reg:
    """The first guess is -0, the one number that adding 0 changes. So a zero never has to try again."""

    def sum_with(bits: Reg) -> Reg:
        return w.reinterpret(w.compute("add.rn.f32", f32, w.reinterpret(bits, f32), value), i32)

    def attempt(state: list[Reg]) -> list[Reg]:
        _, guess = state
        old = atomic_cas(w, op, pointer, _TRUE, guess, sum_with(guess))
        return [w.op(ops.and_, w.op(ops.ne, old, guess), w.op(ops.ne, old, sum_with(old))), old]

    _, old = w.loop([_TRUE, w.reinterpret(constant(-0.0, f32), i32)], lambda state: state[0], attempt, True)
    return w.reinterpret(old, f32)


def _atomic_extremum(w: AssemblyWriter, op: Op, pointer: Reg, mask: Reg, value: Reg) -> Reg:
    """Floats are ordered as their bits are, but backwards where the sign is set."""
    dtype, is_max = value.dtype, op.attrs["update"] == "max"
    signed, unsigned = types.integer(dtype.bits), types.integer(dtype.bits, signed=False)
    is_number = w.op(ops.eq, value, value)
    # In a NaN's place go the bits that lose to all others.
    loser = constant(-1 if is_max else (1 << dtype.bits - 1) - 1, signed)
    bits = w.op(ops.select, is_number, w.reinterpret(value, signed), loser)
    forwards, backwards = ("max", "min") if is_max else ("min", "max")
    olds = [w.zero(signed)]
    is_negative = w.op(ops.lt, bits, 0)
    for name, sign in ((f"{forwards}.s", False), (f"{backwards}.u", True)):
        live = w.op(ops.and_, mask, w.op(ops.xor, is_negative, not sign))
        olds = _atom(w, op, f"{name}{dtype.bits}", pointer, live, [bits], olds)

    # A NaN in memory whose bits lie beyond the infinity has stayed. LLVM's loop on a CAS replaces it.
    order = signed if is_max else unsigned
    infinity = w.reinterpret(constant(math.inf if is_max else -math.inf, dtype), order)
    has_stayed = w.op(ops.lt, infinity, w.reinterpret(olds[0], order))
    loop = functools.partial(ThreadWriter.atomic_rmw, w, op, pointer, _TRUE, [value])
    old = w.reinterpret(olds[0], dtype)
    return w.choose(w.op(ops.and_, has_stayed, is_number), loop, lambda: [old], likely=False)[0]


def atomic_cas(w: AssemblyWriter, op: Op, pointer: Reg, mask: Reg, expected: Reg, value: Reg) -> Reg:
    if value.dtype.bits == 8:
        return ThreadWriter.atomic_cas(w, op, pointer, mask, expected, value)
    ordering, scope = op.attrs["ordering"], op.attrs["scope"]
    text = f"atom.global.{ordering}.{scope}.cas.b{value.dtype.bits} $0, [$1], $2, $3;"
    return access(w, text, [w.zero(value.dtype)], pointer, [expected, value], mask)[0]


def _type(dtype: DType, update: str) -> str:
    if update not in ("add", "min", "max"):
        return f"b{dtype.bits}"
    return f"{'f' if dtype.is_float else 's' if dtype.is_signed and update != 'add' else 'u'}{dtype.bits}"
