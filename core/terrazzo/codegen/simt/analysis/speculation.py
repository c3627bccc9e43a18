"""Wide accesses whose addresses come from `%` or `//`, and so are neighbours only in the usual case.

`(pid * BLOCK + arange(BLOCK)) % n` counts up in runs unless the dividend is negative or `n` is zero, which
can seldom be ruled out. So each thread tests its own dividends and divisors. One that fails works out its
addresses again, element by element, from their *formula*: the integer arithmetic on tiles that gave them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from terrazzo.codegen.simt import ops as simt
from terrazzo.ir import Op, Value, ops

DIVISIONS = (ops.div, ops.rem)
_KINDS = frozenset(
    {ops.iota, ops.broadcast, ops.reshape, ops.permute, ops.slice_, ops.cast, ops.bitcast, ops.select}
    | {ops.add, ops.addptr, ops.sub, ops.neg, ops.mul, *DIVISIONS, ops.minimum, ops.maximum}
    | {ops.and_, ops.or_, ops.xor, ops.shl, ops.shr, ops.lt, ops.le, ops.eq, ops.ne}
)
#: Each access repeats its formula, so without a limit a chain of accesses would give quadratic code.
_MOST_OPS = 200


def has_floats(op: Op) -> bool:
    return any(value.dtype.is_float for value in (*op.operands, *op.results))


def is_formula(op: Op) -> bool:
    return op.kind in _KINDS and bool(op.result.shape) and not has_floats(op)


class Formula(NamedTuple):
    ops: list[Op]
    #: The scalars and the other tiles that it starts from.
    inputs: list[Value]


def formula_of(access: Op) -> Formula:
    """The formula of an access's pointers and mask."""
    return _formula([access.operands[0], access.operands[-1]])


def has_short_formula(access: Op) -> bool:
    return len(_formula([access.operands[0], access.operands[-1]], _MOST_OPS).ops) <= _MOST_OPS


def _formula(values: Iterable[Value], most: float = float("inf")) -> Formula:
    formula, pending = Formula([], []), list(dict.fromkeys(values))
    seen = set(pending)
    while pending and len(formula.ops) <= most:
        value = pending.pop()
        if value.op is not None and is_formula(value.op):
            formula.ops.append(value.op)
            pending += [x for x in dict.fromkeys(value.op.operands) if x not in seen]
            seen.update(value.op.operands)
        else:
            formula.inputs.append(value)
    return formula


def can_speculate(pointers: Value, mask: Value) -> bool:
    """False if another thread made one of the divisions, since only that thread could test it."""
    values, room, converted = [pointers, mask], _MOST_OPS, False
    while values:
        formula = _formula(values, room)
        room -= len(formula.ops)
        if room < 0 or (converted and any("presumed" in op.notes for op in formula.ops)):
            return False
        moves = filter(None, (value.defined_by(simt.convert) for value in formula.inputs))
        values, converted = [move.operands[0] for move in moves], True
    return True
