"""Local rewrites that the builder applies to each op before it adds it.

A rule returns the value that replaces the op, or None. Rules keep the exact meaning, NaN and signed
zeros included, and look only a bounded distance up the operands.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from terrazzo.ir import numerics, ops
from terrazzo.ir.nodes import Op, Value
from terrazzo.ir.numerics import Number
from terrazzo.ir.table import OpKind
from terrazzo.ir.types import Kind, i1

if TYPE_CHECKING:
    from terrazzo.ir.builder import Builder

Rule = Callable[["Builder", Op], Value | None]
_RULES: dict[OpKind, list[Rule]] = defaultdict(list)


def constant_of(value: Value) -> Number | None:
    """The number in every element of `value`, if it is a constant."""
    op = unbroadcast(value).defined_by(ops.const)
    return op.attrs["value"] if op else None


def unbroadcast(value: Value) -> Value:
    """The tile or scalar that `value` repeats, or `value` itself."""
    op = value.op
    return op.operands[0] if op is not None and op.kind is ops.broadcast else value


def simplify(b: Builder, op: Op) -> Value | None:
    for rule in _RULES.get(op.kind, ()):
        if (replacement := rule(b, op)) is not None:
            return replacement
    if op.kind.elementwise and len(op.results) == 1 and not (op.kind.reads or op.kind.writes or op.regions):
        return _compute_before_broadcast(b, op) if op.result.shape else _fold(b, op)
    return None


def _fold(b: Builder, op: Op) -> Value | None:
    numbers = [constant_of(value) for value in op.operands]
    dtype = op.result.dtype
    if None in numbers or op.kind.needs_machine or dtype.is_pointer:
        return None
    with np.errstate(all="ignore"):
        arrays = [value.op.kind.evaluate(value.op, ())[0] for value in op.operands if value.op]
        result = np.asarray(op.kind.evaluate(op, arrays)[0])
        number = numerics.to_number(result, dtype)
        # A constant keeps neither the sign and payload of a NaN nor an 8-bit infinity.
        number = math.nan if number != number else number
        exact = numerics.to_array(number, dtype).tobytes() == result.tobytes()
    return b.const(number, dtype) if exact else None


def _compute_before_broadcast(b: Builder, op: Op) -> Value | None:
    """Work that is the same along an axis is done once, and repeated afterwards."""
    sources = [unbroadcast(value) for value in op.operands]
    shapes = [source.shape for source in sources if source.shape]
    shape = tuple(map(max, zip(*shapes, strict=True)))
    if shape == op.result.shape:
        return None
    narrow = b.emit(op.kind, *(b.broadcast(source, shape) for source in sources), **op.attrs)
    return b.broadcast(narrow, op.result.shape)


def _rule(*kinds: OpKind) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for kind in kinds:
            _RULES[kind].append(rule)
        return rule

    return register


@_rule(ops.add, ops.sub, ops.or_, ops.xor, ops.shl, ops.shr, ops.addptr)
def _drop_zero(b: Builder, op: Op) -> Value | None:
    """Not for floats, where -0.0 + 0.0 is 0.0."""
    lhs, rhs = op.operands
    return lhs if not rhs.dtype.is_float and constant_of(rhs) == 0 else None


@_rule(ops.mul, ops.div)
def _drop_one(b: Builder, op: Op) -> Value | None:
    lhs, rhs = op.operands
    return lhs if constant_of(rhs) == 1 else None


@_rule(ops.rem)
def _no_remainder(b: Builder, op: Op) -> Value | None:
    rhs = op.operands[1]
    return b.const(0, rhs.dtype, rhs.shape) if rhs.dtype.is_integer and constant_of(rhs) == 1 else None


@_rule(ops.mul, ops.and_)
def _absorb_zero(b: Builder, op: Op) -> Value | None:
    rhs = op.operands[1]
    return rhs if not rhs.dtype.is_float and constant_of(rhs) == 0 else None


@_rule(ops.and_, ops.or_)
def _logic(b: Builder, op: Op) -> Value | None:
    lhs, rhs = op.operands
    if rhs.dtype is i1 and constant_of(rhs):
        return lhs if op.kind is ops.and_ else rhs
    return lhs if lhs is rhs else None


@_rule(ops.select)
def _known_choice(b: Builder, op: Op) -> Value | None:
    condition, if_true, if_false = op.operands
    known = constant_of(condition)
    return if_true if known or if_true is if_false else None if known is None else if_false


@_rule(ops.guarded)
def _known_guard(b: Builder, op: Op) -> Value | None:
    guard, structured, general = op.operands
    known = constant_of(guard)
    return None if known is None else structured if known else general


@_rule(ops.interval)
def _whole_interval(b: Builder, op: Op) -> Value | None:
    whole = [constant_of(bound) for bound in op.operands] == [0, op.attrs["size"]]
    return b.const(True, i1, op.result.shape) if whole else None


@_rule(ops.cast, ops.bitcast, ops.broadcast, ops.reshape)
def _same_type(b: Builder, op: Op) -> Value | None:
    (value,) = op.operands
    return value if value.type is op.result.type else None


@_rule(ops.bitcast, ops.broadcast, ops.reshape)
def _skip_first_of_two(b: Builder, op: Op) -> Value | None:
    inner = op.operands[0].defined_by(op.kind)
    return b.emit(op.kind, *inner.operands, **op.attrs) if inner else None


@_rule(ops.cast)
def _undo_widening(b: Builder, op: Op) -> Value | None:
    """Widening within one kind is exact, so narrowing back gives the original."""
    inner = op.operands[0].defined_by(ops.cast)
    if inner is None or inner.operands[0].type is not op.result.type:
        return None
    narrow, wide = op.result.dtype, inner.result.dtype
    exact = narrow.kind is wide.kind or (narrow.kind in Kind.BITS and wide.is_integer)
    return inner.operands[0] if exact and wide.bits > narrow.bits else None


@_rule(ops.reshape, ops.permute, ops.slice_)
def _move_nothing(b: Builder, op: Op) -> Value | None:
    """Every arrangement of a repeated scalar is the same."""
    source = unbroadcast(op.operands[0])
    return None if source.shape else b.broadcast(source, op.result.shape)


@_rule(ops.broadcast)
def _single_element(b: Builder, op: Op) -> Value | None:
    inner = op.operands[0].defined_by(ops.reshape)
    return b.broadcast(inner.operands[0], op.result.shape) if inner and not inner.operands[0].shape else None


@_rule(ops.permute)
def _merge_permutes(b: Builder, op: Op) -> Value | None:
    (value,), order = op.operands, op.attrs["order"]
    if list(order) == sorted(order):
        return value
    if inner := value.defined_by(ops.permute):
        return b.emit(ops.permute, *inner.operands, order=tuple(inner.attrs["order"][axis] for axis in order))
    return None


@_rule(ops.slice_)
def _whole_slice(b: Builder, op: Op) -> Value | None:
    (value,) = op.operands
    return value if value.type is op.result.type and op.attrs["start"] == 0 else None


@_rule(ops.iota)
def _short_iota(b: Builder, op: Op) -> Value | None:
    return b.const(0, op.result.dtype, (1,)) if math.prod(op.result.shape) == 1 else None
