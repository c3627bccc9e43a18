"""The IR passes of the CPU pipeline, which leave only ops that the emitter has code for."""

from __future__ import annotations

from collections.abc import Sequence

from terrazzo import passes
from terrazzo.codegen import math
from terrazzo.errors import CompilationError
from terrazzo.ir import Builder, Expr, Function, Kind, Op, OpKind, Type, Value, ops, unbroadcast
from terrazzo.ir.types import f16, f32, i32, i64
from terrazzo.passes import DECOMPOSITIONS, Rule, single_combiner

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.own_ops import ldexp
from terrazzo_cpu.passes.bfloat import cast_bfloat
from terrazzo_cpu.passes.coarsening import coarsen
from terrazzo_cpu.passes.early_bounds import bound_early
from terrazzo_cpu.passes.early_reductions import reduce_early
from terrazzo_cpu.passes.float_atomics import spell_out_update
from terrazzo_cpu.passes.joins import JOIN_RULES
from terrazzo_cpu.passes.operands import pack_operands, widen_operands
from terrazzo_cpu.passes.orientation import orient
from terrazzo_cpu.passes.splitting import split_loop
from terrazzo_cpu.passes.straightening import straighten


def structure(function: Function, may_coarsen: bool = True) -> Function:
    """Straight-line combiners, and accesses with a base, strides and bounds wherever they have them."""
    function = passes.decompose(passes.flatten_combiners(function), _GENERIC)
    function = passes.fuse_dot_sums(straighten(function))
    function = passes.carry_offsets(function)
    function = passes.recover_accesses(coarsen(function) if may_coarsen else function)
    return passes.remove_dead_code(function)


def legalize(function: Function, chip: Chip, may_split: bool = True) -> Function:
    """Tiles in the order that suits memory, and arithmetic that the chip has instructions for."""
    # Which axis is last decides whether a sum is better taken early.
    function = bound_early(reduce_early(orient(function)))
    native = {(f16, f32, "rtne"), (f32, f16, "rtne")} if chip.converts_f16 else set()
    packed: dict[OpKind, Rule] = {ops.dot: lambda b, dot: pack_operands(b, dot, chip)}
    own: dict[OpKind, Rule] = {ops.dot: widen_operands, ops.atomic_rmw: spell_out_update}
    own |= {ops.cast: cast_bfloat, ops.eq: _compare_narrowly, ops.ne: _compare_narrowly}
    own |= JOIN_RULES
    own |= math.exponential_rules(ldexp) if chip.has_ldexp else {}
    tables = [packed, own, math.NARROW_FLOAT_RULES, math.MATH_RULES, math.conversion_rules(native)]
    rules = passes.chain_rules(*tables, {} if chip.has_fma else math.SOFT_FMA_RULES)
    function = passes.decompose(function, rules)
    function = passes.remove_dead_code(passes.hoist_invariants(function))
    # After hoisting, which shows what a counter gains to be the same in each trip.
    return split_loop(function) if may_split else function


def _combine_in_f32(b: Builder, op: Op) -> Value | None:
    """A lane sums its elements one after another, and in a narrow float such a sum soon stops growing."""
    combiner, dtype = single_combiner(op), op.results[0].dtype
    if combiner is None or dtype.kind is not Kind.FLOAT or dtype.bits >= 32:
        return None
    region = b.region([Type(f32)] * 2, lambda lhs, rhs: [b.emit(combiner.kind, lhs, rhs, **combiner.attrs)])
    (wide,) = b.create(op.kind, [b.cast(op.operands[0], f32)], [region], **op.attrs)
    return b.cast(wide, dtype)


def _compare_narrowly(b: Builder, op: Op) -> Value | None:
    """`offsets == label` has widened a tile for the sake of one number, which is narrowed instead."""
    for tile, number in (op.operands, op.operands[::-1]):
        cast, number = tile.defined_by(ops.cast), unbroadcast(number)
        if cast and (cast.operands[0].dtype, tile.dtype) == (i32, i64) and number.type.size < tile.type.size:
            narrow = Expr(b, number).cast(i32)
            equal = Expr(b, cast.operands[0]).eq(narrow) & narrow.cast(i64).eq(number)
            return (equal if op.kind is ops.eq else ~equal).value
    return None


def _tile_assumption(b: Builder, op: Op) -> Sequence[Value] | None:
    return () if op.operands[0].shape else None


def _refuse_assembly(b: Builder, op: Op) -> None:
    message = "this inline assembly is not PTX, and cannot run on a CPU; choose a path by the target"
    raise CompilationError(message, op.span)


_GENERIC: dict[OpKind, Rule] = {
    ops.map_: DECOMPOSITIONS[ops.map_],
    ops.hint: DECOMPOSITIONS[ops.hint],
    ops.reduce: _combine_in_f32,
    ops.scan: _combine_in_f32,
    ops.assume: _tile_assumption,
    ops.barrier: lambda b, op: (),  # A program is one thread.
    ops.inline_asm: _refuse_assembly,
}
