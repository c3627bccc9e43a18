"""Put a `check` before each access, and compute beside the kernel's values what it needs to know of them.

A pointer's *origin* is the number of the parameter that it came from, counting from 1, or 0 if it was loaded
or made from an integer. A value's *exact* form is what it would be if int32 arithmetic did not wrap.
Both are computed for every value that could matter, and those that no check reads are dead code.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from terrazzo import passes
from terrazzo.ir import Block, Builder, Function, Op, Parameter, Trait, Type, Value, define, ops
from terrazzo.ir.numerics import Array
from terrazzo.ir.ops.rules import no_results
from terrazzo.ir.types import i32, i64, pointer_to
from terrazzo.passes.shadows import MOVES, ShadowingCopier, without_scalar_regions

from terrazzo_cpu.checked.ranges import range_of

#: The `cache` of a load that never runs: see `check`.
PROBE = "probe"

_ALL = slice(None)
_ADVANCES = (ops.addptr, ops.strided, ops.bitcast)
#: Any other op, such as `%`, `&` or `>>`, takes a wrapped number on purpose, as hashes do.
_EXACT_OPERANDS = MOVES | dict.fromkeys([ops.add, ops.sub, ops.mul, ops.shl, ops.neg], _ALL)
_EXACT_OPERANDS |= dict.fromkeys([ops.addptr, ops.strided], _ALL)
_MAY_WRAP = (ops.add, ops.sub, ops.mul, ops.shl, ops.neg)


@define(no_results, Trait.WRITES, name="cpu.check")
def check(pointer: Array, exact: Array, origin: Array, mask: Array, *aids: Array, access: str) -> None:
    """Stands for the test of the access that follows.

    `aids` are two loads, through `pointer` and `exact`, that never run: recovery works on accesses only.
    A `Range` of the addresses follows them, if that is much cheaper than the addresses are.
    """


def instrument(function: Function) -> Function:
    function = without_scalar_regions(function)
    body = Block([*(arg.type for arg in function.body.args), Type(pointer_to(i64))])
    _Instrumenter(Builder(body), function.body.args).inline(function.body, body.args[:-1])
    parameters = [*function.parameters, Parameter("checks")]
    return passes.remove_dead_code(dataclasses.replace(function, parameters=parameters, body=body))


def _is_followed(value: Value) -> bool:
    return value.dtype.is_pointer or value.dtype in (i32, i64)


class _Instrumenter(ShadowingCopier):
    """Its tables lead from values of the old function to their shadows in the new one."""

    def __init__(self, builder: Builder, parameters: Sequence[Value]) -> None:
        super().__init__(builder)
        self._origins = {value: builder.const(number, i32) for number, value in enumerate(parameters, 1)}
        #: Only where it may differ from the value.
        self._exact_forms: dict[Value, Value] = {}

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op.kind in ops.CONTROL:
            return self.copy_control(op)
        if op.kind in passes.ACCESSES:
            self._check(op)
        if len(op.results) == 1 and op.result.dtype.is_pointer:
            self._follow_origin(op)
        if len(op.results) == 1 and _is_followed(op.result):
            self._follow_exactly(op)
        return super().copy_op(op)

    def _origin(self, pointer: Value) -> Value:
        return self._origins.get(pointer) or self.b.const(0, i32, pointer.shape)

    def _exact(self, value: Value) -> Value:
        copy = self.copies[value]
        return self._exact_forms.get(value) or (self.b.cast(copy, i64) if value.dtype is i32 else copy)

    def _check(self, op: Op) -> None:
        pointer, value, *_, mask = self.lookup(op.operands)
        exact, origin = self._exact(op.operands[0]), self._origin(op.operands[0])
        aids = [self.b.emit(ops.load, each, value, mask, cache=PROBE) for each in (pointer, exact)]
        *bounds, cost = range_of(self.b, op.operands[0], lambda x: (self.copies[x], self._exact(x)))
        aids += [bound.value for bound in bounds if 2 * cost <= pointer.type.size]
        self.b.create(check, [pointer, exact, origin, mask, *aids], access=op.kind.name)

    def _follow_origin(self, op: Op) -> None:
        if op.kind in _ADVANCES and op.operands[0].dtype.is_pointer:
            self._origins[op.result] = self.b.broadcast(self._origin(op.operands[0]), op.result.shape)
        elif op.kind in MOVES:
            self._origins[op.result] = self.on_shadows(op, MOVES[op.kind], self._origin)

    def _follow_exactly(self, op: Op) -> None:
        kind, result = op.kind, op.result
        differs = any(value in self._exact_forms for value in op.operands[_EXACT_OPERANDS.get(kind, _ALL)])
        if kind in _EXACT_OPERANDS and (differs or (kind in _MAY_WRAP and result.dtype is i32)):
            self._exact_forms[result] = self.on_shadows(op, _EXACT_OPERANDS[kind], self._exact)
        elif differs and kind in (ops.cast, ops.bitcast) and result.dtype is not i32:
            self._exact_forms[result] = self.b.bitcast(self._exact(op.operands[0]), result.dtype)

    def shadows_of(self, values: Sequence[Value]) -> list[Value]:
        exact = [self._exact(value) for value in values if _is_followed(value)]
        return [*exact, *(self._origin(value) for value in values if value.dtype.is_pointer)]

    def receive_shadows(self, values: Sequence[Value], shadows: Iterable[Value]) -> None:
        rest = iter(shadows)
        self._exact_forms.update((value, next(rest)) for value in values if _is_followed(value))
        self._origins.update((value, next(rest)) for value in values if value.dtype.is_pointer)
