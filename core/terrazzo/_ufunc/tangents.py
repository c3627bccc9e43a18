"""Differentiate a function of scalars.

This is forward mode: each float gains a tangent for each input that wants a gradient. A body has few inputs,
and branches and loops then need no tape, since tangents take the same path as their values.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from terrazzo import ir, passes
from terrazzo import language as tl
from terrazzo._ufunc.derivatives import OF_FUNCTIONS, OF_OPS, Rule
from terrazzo._ufunc.elements import Element
from terrazzo._ufunc.tracing import Traced, applied, block_taking, building, grouped
from terrazzo.errors import CompilationError
from terrazzo.frontend import Semantic
from terrazzo.ir import Block, Expr, Op, Value, constant_of, ops
from terrazzo.language.types import from_ir

#: A value's tangents, by the input that each is taken along. Those that are zero are left out.
Tangents = dict[Value, Value]

#: The operands of these are their partial derivatives, so one that is infinite is no accident of a rule.
_PRODUCTS = (ops.mul, ops.fma)


@ir.define(lambda op: op.operands[0].type, name="ufunc.unknown")
def _unknown(value: Any) -> Any:
    """A tangent that no rule gives. That is an error only if a gradient depends on it."""
    return value


def gradient(
    traced: Traced, inputs: Sequence[Element], wanted: Sequence[bool], given: Sequence[bool], caller: Semantic
) -> ir.Function:
    """From the inputs and the gradients of the `given` results, to the gradients of the `wanted` inputs."""
    primal = traced.function.body
    seeded = [result for result, is_given in zip(traced.results, given, strict=True) if is_given]
    body = block_taking([*inputs, *seeded])
    values, seeds = body.args[: len(primal.args)], body.args[len(primal.args) :]
    directions = _chosen(grouped(primal.args, inputs), wanted)
    outputs = _chosen(grouped(primal.results, traced.results), given)
    with building(caller, body) as semantic:
        b, copier = semantic.builder, _Differentiator(semantic, directions)
        copier.inline(primal, values)
        for direction in directions:
            terms = [
                Expr(b, seed).cast(direction.dtype) * b.cast(tangent, direction.dtype)
                for seed, output in zip(seeds, outputs, strict=True)
                if (tangent := copier.tangents.get(output, {}).get(direction))
            ]
            body.results.append(_total(terms) if terms else b.const(0, direction.dtype))
    function = passes.remove_dead_code(ir.Function(f"{traced.function.name}_backward", [], body))
    for op in function.body.walk():
        if op.kind is _unknown:
            raise CompilationError(
                f"{traced.function.name} cannot be differentiated: this has no derivative. Write it with "
                "arithmetic, or call the ufunc from a torch.autograd.Function with a backward of its own.",
                op.span,
            )
    return function


def _chosen(groups: Iterable[Sequence[Value]], choices: Iterable[bool]) -> list[Value]:
    return [part for group, is_chosen in zip(groups, choices, strict=True) if is_chosen for part in group]


def _total(terms: Iterable[Expr]) -> Value:
    return functools.reduce(operator.add, terms).value


class _Differentiator(passes.Copier):
    def __init__(self, semantic: Semantic, directions: Sequence[Value]) -> None:
        super().__init__(semantic.builder)
        self._semantic = semantic
        self._directions = directions
        #: The tangents of each value of the function that is being copied.
        self.tangents: dict[Value, Tangents] = {x: {x: self.b.const(1, x.dtype)} for x in directions}

    def copy_op(self, op: Op) -> Sequence[Value]:
        if op.kind in ops.CONTROL:
            return self._control_flow(op)
        copies = super().copy_op(op)
        for result, copy in zip(op.results, copies, strict=True):
            if result.dtype.is_float:
                self.tangents[result] = self._derive(op, copy)
        return copies

    def _derive(self, op: Op, result: Value) -> Tangents:
        operands = op.operands[1:] if op.kind is applied else op.operands
        # Bits may have come from any float, and a region may use any value.
        is_opaque = op.kind is ops.bitcast or bool(op.regions)
        if not (is_opaque or any(map(self.tangents.get, operands))):
            return {}
        if op.kind is ops.select:
            condition, (if_true, if_false) = self.lookup(operands[:1]), map(self._dense, operands[1:])
            return {
                direction: self.b.emit(ops.select, *condition, if_true[direction], if_false[direction])
                for direction in self._moving(operands)
            }
        rule = OF_FUNCTIONS[op.attrs["function"]] if op.kind is applied else OF_OPS.get(op.kind)
        if rule is None:
            directions = self._directions if is_opaque else self._moving(operands)
            return dict.fromkeys(directions, self.b.emit(_unknown, result))
        return self._chain(rule, result, operands, guarded=op.kind not in _PRODUCTS)

    def _chain(self, rule: Rule, result: Value, operands: Sequence[Value], guarded: bool) -> Tangents:
        tensors = [tl.tensor(value, from_ir(value.dtype)) for value in (result, *self.lookup(operands))]
        terms: dict[Value, list[Expr]] = {}
        for operand, partial in zip(operands, rule(*tensors), strict=True):
            if isinstance(partial, int) and partial == 0:
                continue
            factor = self._semantic.cast(partial, tensors[0].dtype).handle
            for direction, tangent in self.tangents.get(operand, {}).items():
                term = self._product(self.b.cast(tangent, result.dtype), factor, guarded)
                terms.setdefault(direction, []).append(term)
        return {direction: _total(each) for direction, each in terms.items()}

    def _product(self, tangent: Value, factor: Value, guarded: bool) -> Expr:
        """Guarded, zero times infinity is zero: `sqrt(maximum(x, 0))` is flat where x is negative."""
        lhs, rhs = Expr(self.b, tangent), Expr(self.b, factor)
        product = lhs * rhs
        if not guarded or constant_of(tangent) or constant_of(factor):
            return product
        return (product.ne(product) & (lhs.eq(0) | rhs.eq(0))).where(0, product)

    def _moving(self, values: Iterable[Value]) -> list[Value]:
        """The directions along which any of `values` changes."""
        return list({direction: None for value in values for direction in self.tangents.get(value, ())})

    def _dense(self, value: Value) -> Tangents:
        zeros = dict.fromkeys(self._directions, self.b.const(0, value.dtype, value.shape))
        return zeros | self.tangents.get(value, {})

    def _control_flow(self, op: Op) -> Sequence[Value]:
        """Every float that enters or leaves a region takes all its tangents along, after the values."""
        regions = [self._region(region) for region in op.regions]
        results = self.b.create(op.kind, self._packed(op.operands), regions, **op.attrs)
        return self._unpacked(op.results, results)

    def _region(self, region: Block) -> Block:
        def fill(*args: Value) -> list[Value]:
            self.inline(region, self._unpacked(region.args, args))
            return self._packed(region.results)

        floats = [arg for arg in region.args if arg.dtype.is_float for _ in self._directions]
        return self.b.region([arg.type for arg in (*region.args, *floats)], fill)

    def _packed(self, values: Sequence[Value]) -> list[Value]:
        floats = [value for value in values if value.dtype.is_float]
        return self.lookup(values) + [tangent for value in floats for tangent in self._dense(value).values()]

    def _unpacked(self, values: Sequence[Value], packed: Sequence[Value]) -> Sequence[Value]:
        rest = iter(packed[len(values) :])
        for value in values:
            if value.dtype.is_float:
                self.tangents[value] = {direction: next(rest) for direction in self._directions}
        return packed[: len(values)]
