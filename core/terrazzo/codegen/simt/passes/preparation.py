"""The passes that come before layouts. They leave only the ops, types and shapes that can have one."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from terrazzo import passes
from terrazzo.codegen.math.narrow import print_in_f32
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.hardware import Hardware
from terrazzo.codegen.simt.layouts.layout import axis_mask
from terrazzo.codegen.simt.mma import choose_instruction
from terrazzo.codegen.simt.passes.padding import padded, padded_size
from terrazzo.codegen.simt.passes.unrolling import runs_once, unroll
from terrazzo.ir import Builder, DType, Expr, Function, Kind, Op, OpKind, Value, ops
from terrazzo.ir.types import bf16, f16, f32, f64, i32, u32
from terrazzo.passes import DECOMPOSITIONS, Rule


def regularize(function: Function, _: Hardware) -> Function:
    """Expand the ops that are not a function of index bits, and those that only describe an access."""
    return passes.decompose(passes.flatten_combiners(function), _REGULAR)


def prepare_loops(function: Function, _: Hardware) -> Function:
    """Carry scalar offsets in place of tiles of pointers, and unroll loops that run once or ask for it."""
    control = [op for op in function.body.walk() if op.kind in ops.CONTROL]
    if control:
        function = passes.carry_offsets(function)
    if any(runs_once(op) or "loop_unroll_factor" in dict(op.attrs.get("hints", ())) for op in control):
        function = passes.rewrite(function, {ops.for_: unroll})
    return function


def prepare_dots(function: Function, hardware: Hardware) -> Function:
    """Give each dot types that the hardware multiplies."""
    if not any(op.kind in simt.PRODUCTS for op in function.body.walk()):
        return function
    # Without hoisting, an operand that a loop only transposes would be shared again in each trip.
    function = passes.fuse_dot_sums(passes.hoist_invariants(function, hardware.is_crowded))
    return passes.decompose(function, {ops.dot: functools.partial(_dot, hardware)})


def _slice(b: Builder, op: Op) -> Value | Sequence[Value] | None:
    """Keep a slice that picks bits of the index."""
    (tile,), (axis, start, size, step) = op.operands, op.attrs.values()
    if step == -1 and size == tile.shape[axis] and tile.shape == padded(tile.shape):
        return b.emit(simt.convert, tile, flip=axis_mask(tile.shape, axis))
    reach = (padded_size(size) - 1) * step
    regular = step > 0 and step == padded_size(step) and not start & reach
    return (
        None if regular and start + reach < padded_size(tile.shape[axis]) else DECOMPOSITIONS[op.kind](b, op)
    )


def _concat(b: Builder, op: Op) -> Value | Sequence[Value] | None:
    sizes = {tile.shape[op.attrs["axis"]] for tile in op.operands}
    return None if sizes == {padded_size(max(sizes))} else DECOMPOSITIONS[op.kind](b, op)


_REGULAR: dict[OpKind, Rule] = {
    **{kind: DECOMPOSITIONS[kind] for kind in (ops.map_, ops.strided, ops.interval, ops.guarded, ops.assume)},
    simt.window: lambda _, op: op.operands[0],
    ops.slice_: _slice,
    ops.concat: _concat,
    ops.print_: print_in_f32,
}

#: For each emulated precision: the type and precision of its parts, and how many an operand is split into.
_SPLITS = {"tf32x3": (f32, "tf32", 2), "bf16x3": (bf16, "ieee", 2), "bf16x6": (bf16, "ieee", 3)}


def _dot(hardware: Hardware, b: Builder, op: Op) -> Value | None:
    (lhs, rhs, acc), precision = op.operands, op.attrs["precision"]

    def has_instruction(a_dtype: DType, b_dtype: DType, c_dtype: DType, precision: str = "ieee") -> bool:
        sizes = (*acc.shape[-2:], lhs.shape[-1])
        return choose_instruction(hardware, (a_dtype, b_dtype, c_dtype), precision, sizes) is not None

    def computed_as(*dtypes: DType) -> Value | None:
        if dtypes == (lhs.dtype, rhs.dtype, acc.dtype):
            return None
        operands = (b.cast(value, dtype) for value, dtype in zip(op.operands, dtypes, strict=True))
        return b.cast(b.emit(ops.dot, *operands), acc.dtype)

    if precision in _SPLITS and lhs.dtype is rhs.dtype is acc.dtype is f32:
        dtype, part_precision, count = _SPLITS[precision]
        if has_instruction(dtype, dtype, f32, part_precision):
            return _split_product(b, op, dtype, part_precision, count)
    wide = i32 if acc.dtype.is_integer else f64 if f64 in (lhs.dtype, rhs.dtype, acc.dtype) else f32
    choices = [(lhs.dtype, rhs.dtype, acc.dtype), (lhs.dtype, rhs.dtype, wide)]
    if lhs.dtype.kind is rhs.dtype.kind is Kind.FLOAT8:
        choices += [(f16, f16, acc.dtype), (f16, f16, wide)]
    usable = (dtypes for dtypes in choices if has_instruction(*dtypes, precision))
    return computed_as(*next(usable, (wide, wide, wide)))


def _split_product(b: Builder, op: Op, dtype: DType, precision: str, count: int) -> Value:
    """Write each operand as a sum of narrow parts, and add up the products that matter, smallest first."""
    lhs, rhs = (_parts(Expr(b, operand), dtype, count) for operand in op.operands[:2])
    total = b.const(0, f32, op.result.shape)
    for order in range(count - 1, 0, -1):
        for k in range(order + 1):
            total = b.emit(ops.dot, lhs[k], rhs[order - k], total, precision=precision)
    # An infinite operand makes its corrections NaN, and the leading product alone is right.
    small = Expr(b, total)
    total = small.ne(small).where(0.0, small).value
    return b.emit(ops.add, b.emit(ops.dot, lhs[0], rhs[0], total, precision=precision), op.operands[2])


def _parts(rest: Expr, dtype: DType, count: int) -> list[Value]:
    parts = []
    for _ in range(count):
        part = _nearest_tf32(rest) if dtype is f32 else rest.cast(dtype)
        parts.append(part.value)
        rest -= part.cast(f32)
    return parts


def _nearest_tf32(x: Expr) -> Expr:
    rounded = (x.bitcast(u32) + 0x1000 & 0xFFFFE000).bitcast(f32)
    return (abs(x) < float.fromhex("0x1.ffcp127")).where(rounded, x)
