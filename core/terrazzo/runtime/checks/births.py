"""Find the op that made a NaN. Only the interpreter can run the code that this adds to a kernel.

The shadow of a fresh NaN says which `Birth` of its program it goes back to, and in which lane. Shadows merge
by their maximum: an excused NaN has the greatest, and after that the one that was made first.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from terrazzo.errors import NaNError, Span
from terrazzo.ir import (
    Builder,
    DType,
    Expr,
    Function,
    Machine,
    Op,
    Trait,
    Value,
    constant_of,
    define,
    numerics,
    ops,
)
from terrazzo.ir.nodes import reachable
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import no_results
from terrazzo.ir.types import f32, f64, i64
from terrazzo.runtime.checks.nans import (
    STORES_A_NAN,
    Excuses,
    authors_span,
    follow_nans,
    is_made_within_call,
    is_nan,
    operation_of,
)
from terrazzo.runtime.checks.races import unravel
from terrazzo.runtime.compile.footprint import STORES, address_flows

_EXCUSED = i64.highest
_LANE_BITS = 32
_SYMBOLS = {ops.add: "+", ops.sub: "-", ops.mul: "*", ops.div: "/", ops.rem: "%", ops.atomic_rmw: "+"}
#: Ops for which a small change to a finite operand can make the result a NaN.
_PARTIAL = (
    ops.div,
    ops.rem,
    ops.sqrt,
    ops.rsqrt,
    ops.pow_,
    ops.extern,
    ops.log,
    ops.log2,
    ops.log10,
    ops.log1p,
)


class Birth(NamedTuple):
    """One run of an op that made NaNs. `given` has its `library_arguments`."""

    op: Op
    shape: tuple[int, ...]
    operands: list[Array]
    given: list[Array]


class _Program(threading.local):
    """A program keeps its thread until it ends, even while it waits."""

    births: list[Birth]


_program = _Program()


def find_births(function: Function) -> Function:
    """The kernel raises `NaNError` in place of storing a fresh NaN."""
    return follow_nans(function, _Births)


def unexplained_nan(function: Function, store: Span | None, program_id: Any) -> NaNError:
    """The error for a NaN that the interpreter does not make. It lists suspects that lead to the store."""
    sources = defaultdict(list)
    for value, source in (pair for op in function.body.walk() for pair in address_flows(op)):
        sources[value].append(source)
    stored = [op.operands[-2] for op in function.body.walk() if op.kind in STORES and op.span == store]
    behind = {value.op for value in reachable(stored, sources.__getitem__) if value.dtype.is_float}
    suspects = [op for op in function.body.walk() if op in behind and op.kind in _PARTIAL]
    suspects = [op for op in suspects if op.kind is not ops.div or not constant_of(op.operands[1])]
    spans = [*dict.fromkeys(span for op in suspects if (span := authors_span(op.span)))]
    message = (
        f"{STORES_A_NAN}, in program {program_id}. The interpreter cannot show the operands: either the NaN "
        "depends on rounding, or the kernel calls an external function"
    )
    if not spans:
        return NaNError(message, authors_span(store))
    lines = [f"{message}. The suspects are:", *(span.render() for span in spans[:-1])]
    return NaNError("\n".join(lines), spans[-1], authors_span(store))


@define(no_results, Trait.WRITES, name="nan.begin")
def _begin() -> None:
    _program.births = []


def _settle(
    nans: Array, inherited: Array, *inputs: Array, maker: Op, count: int, op: Op, machine: Machine
) -> Array:
    """Asking for the machine keeps this from being folded, or run once for all programs."""
    if not np.any(nans):
        return np.zeros_like(inherited)
    if np.any(new := nans & (inherited == 0)):
        wide = [_widened(array, value.dtype) for array, value in zip(inputs, op.operands[2:], strict=True)]
        _program.births.append(Birth(maker, np.shape(nans), wide[:count], wide[count:]))
        lanes = np.arange(np.size(nans), dtype=np.int64).reshape(np.shape(nans))
        inherited = np.where(new, _EXCUSED - (len(_program.births) << _LANE_BITS) - lanes, inherited)
    return np.where(nans, inherited, np.int64(0))


#: The interpreter applies a combiner to whole arrays only if its ops say that they are elementwise.
_settle_tile = define(lambda op: op.operands[1].type, name="nan.settle")(_settle)
_settle_scalar = define(lambda op: op.operands[1].type, Trait.ELEMENTWISE, name="nan.settle_scalar")(_settle)


@define(no_results, Trait.WRITES, name="nan.forbid")
def _forbid(shadow: Array, mask: Array, *, op: Op, machine: Machine) -> None:
    if np.any(fresh := mask & (shadow != 0) & (shadow != _EXCUSED)):
        lane = unravel(int(np.argmax(fresh)), np.shape(fresh))
        number, origin = divmod(_EXCUSED - int(np.asarray(shadow)[lane]), 1 << _LANE_BITS)
        raise _error(_program.births[number - 1], origin, machine.program_id, op.span)


class _Births(Excuses):
    dtype, merge, names_calls = i64, ops.maximum, True

    def __init__(self, b: Builder) -> None:
        super().__init__(b)
        b.create(_begin, [])

    def excuse(self, nans: Expr) -> Expr:
        return nans.where(self.b.const(_EXCUSED, i64), 0)

    def settle(
        self, op: Op, result: Value, inherited: Expr, operands: Sequence[Value], given: Sequence[Value]
    ) -> Expr:
        b, kind = self.b, _settle_tile if result.shape else _settle_scalar
        inputs = [*operands, *(value for value in given if not is_made_within_call(value, op))]
        return Expr(
            b, b.emit(kind, is_nan(b, result).value, inherited.value, *inputs, maker=op, count=len(operands))
        )

    def into_bits(self, number: Value, shadow: Expr) -> Expr:
        return shadow.eq(_EXCUSED).where(0, shadow)

    def out_of_bits(self, number: Value, shadow: Expr) -> Expr:
        return is_nan(self.b, number).where(shadow.eq(0).where(_EXCUSED, shadow), 0)

    def forbid(self, access: Op, number: Value, shadow: Expr, mask: Value) -> None:
        self.b.create(_forbid, [shadow.value, mask])


def _widened(array: Array, dtype: DType) -> Array:
    """As a type that prints the fewest digits that tell the number."""
    return numerics.convert(array, dtype, f32) if dtype.is_float and dtype is not f64 else np.asarray(array)


def _error(birth: Birth, origin: int, program_id: Any, store: Span | None) -> NaNError:
    op, lane = birth.op, unravel(origin, birth.shape)
    span, store = authors_span(op.span), authors_span(store)
    expression = _expression(op, birth.operands, lane)
    if op.span and span != op.span:
        frame = op.span
        while frame.caller and frame.caller != span:
            frame = frame.caller
        given = " and ".join(str(np.broadcast_to(x, birth.shape)[lane]) for x in birth.given)
        call = f"{frame.function} of {given}" if given else frame.function
        expression = call if op.kind is ops.select else f"{expression}, in {call},"
    is_combiner = lane and not op.operands[0].shape  # its lanes are those of a step of the reduction
    where = f"program {program_id}" + (f", lane {list(lane)}" if lane and not is_combiner else "")
    message = f"{STORES_A_NAN}: {expression} makes it in {where}"
    return NaNError(message, span, store)


def _expression(op: Op, operands: list[Array], lane: tuple[int, ...]) -> str:
    if op.kind is ops.dot:
        *batch, row, column = lane
        left, right, start = (
            operands[0][(*batch, row)],
            operands[1][(*batch, slice(None), column)],
            operands[2][lane],
        )
        products = left.astype(np.float64) * right
        if np.isnan(products).any():
            term = int(np.argmax(np.isnan(products)))
            return f"{left[term]!s} * {right[term]!s}, term {term} of a dot,"
        return _combination(ops.add, np.append(products, start)) + ", in a dot,"
    if op.kind in (ops.reduce, ops.scan):
        axis = op.attrs["axis"]
        along = slice(lane[axis] + 1) if op.kind is ops.scan else slice(None)
        return _combination(
            operation_of(op), operands[0][(*lane[:axis], along, *lane[axis + (op.kind is ops.scan) :])]
        )
    numbers = [str(array[lane] if array.shape else array[()]) for array in operands]
    if op.kind in _SYMBOLS:
        return f" {_SYMBOLS[op.kind]} ".join(numbers)
    return f"{op.attrs.get('symbol', op.kind.name)}({', '.join(numbers)})"


def _combination(kind: Any, numbers: Array) -> str:
    """The two elements that make a sum or a product NaN. If they are finite, it has overflowed on the way."""
    pair = (
        (np.abs(numbers).min(), np.abs(numbers).max()) if kind is ops.mul else (numbers.max(), numbers.min())
    )
    return f" {_SYMBOLS.get(kind, kind.name)} ".join(map(str, pair))
