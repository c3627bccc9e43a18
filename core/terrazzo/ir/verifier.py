"""Checks all that passes and back ends take for granted about a function."""

from __future__ import annotations

import functools
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from terrazzo.errors import IRError
from terrazzo.ir import numerics, ops
from terrazzo.ir.nodes import Block, Function, Op, Value
from terrazzo.ir.parameters import Parameter, find_descriptors
from terrazzo.ir.table import TABLE, OpKind, require


def verify(function: Function) -> None:
    """Raise `IRError` unless each value is defined once, before its uses, and each op keeps its rule."""
    body = function.body
    if len(function.parameters) != len(body.args) or body.results:
        raise IRError(f"{function.name} needs an argument for each parameter, and must yield nothing")
    for parameter, value in zip(function.parameters, body.args, strict=True):
        if problem := parameter_problem(parameter, value):
            raise IRError(problem)
    if problem := descriptor_problem(function.parameters):
        raise IRError(problem)
    _Verifier().block(body, None)


def parameter_problem(parameter: Parameter, value: Value) -> str | None:
    if not isinstance(parameter.name, str) or not isinstance(parameter.argument, str) or value.shape:
        return f"the parameter {parameter.name!r} must be a scalar with a name"
    if type(parameter.divisibility) is not int or parameter.divisibility < 1:
        return f"the divisibility of {parameter.name!r} must be a positive integer"
    return None


def descriptor_problem(parameters: Sequence[Parameter]) -> str | None:
    expected: list[str | None] = [None] * len(parameters)
    for descriptor in find_descriptors(parameters):
        expected[descriptor.span] = descriptor.parts
    if [parameter.part for parameter in parameters] != expected:
        return "a descriptor's parts are its base, a shape and a stride for each axis, and pads_with_nan"
    return None


def attribute_problem(kind: OpKind, attrs: Mapping[str, Any]) -> str | None:
    """Compare attributes with the annotations of the op's meaning."""
    annotations = _annotations(kind)
    for name, value in attrs.items():
        if not _fits(value, annotations.get(name, Any)):
            return f"the attribute {name} of {kind.name} cannot be {value!r}"
    if kind is ops.const and attrs.keys() == {"value", "dtype"}:
        number, dtype = attrs["value"], attrs["dtype"]
        fits = isinstance(number, float) == dtype.is_float
        if not fits or (number == number != numerics.to_number(numerics.to_array(number, dtype), dtype)):
            return f"{number!r} is not a value of {dtype}"
    return None


@functools.cache
def _annotations(kind: OpKind) -> dict[str, Any]:
    try:
        return typing.get_type_hints(kind.meaning)
    except NameError:  # the annotations name something that is imported only for type checkers
        return {}


def _fits(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, option) for option in arguments)
    if origin is tuple and isinstance(value, tuple):
        each = arguments[:1] * len(value) if arguments[-1:] == (...,) else arguments
        return len(each) == len(value) and all(map(_fits, value, each))
    if annotation is int:
        return type(value) is int
    expected = (int, float) if annotation is float else origin or annotation
    return annotation is Any or not isinstance(expected, type | tuple) or isinstance(value, expected)


class _Verifier:
    def __init__(self) -> None:
        self._seen: set[Value | Op | Block] = set()
        self._visible: set[Value] = set()

    def block(self, block: Block, owner: Op | None) -> None:
        self._first_sight([block, *block.args], owner)
        self._check(all(arg.op is None for arg in block.args), owner, "has a result as a region's argument")
        self._visible.update(block.args)
        for op in block.ops:
            self._op(op)
        self._check(self._visible.issuperset(block.results), owner, "yields a value that is not in scope")
        self._visible.difference_update(block.args, *(op.results for op in block.ops))

    def _op(self, op: Op) -> None:
        self._first_sight([op, *op.results], op)
        require(op, TABLE.get(op.kind.name) is op.kind, "is not in the op table")
        require(op, self._visible.issuperset(op.operands), "uses a value that is not in scope")
        if problem := attribute_problem(op.kind, op.attrs):
            raise IRError(problem, op.span)
        for region in op.regions:
            self.block(region, op)
        expected = [type.tile for type in op.kind.infer(op)]
        require(op, [value.type.tile for value in op.results] == expected, f"must give {expected}")
        require(op, all(value.op is op for value in op.results), "has another op's result")
        self._visible.update(op.results)

    def _first_sight(self, nodes: Iterable[Value | Op | Block], op: Op | None) -> None:
        for node in nodes:
            self._check(node not in self._seen, op, "defines something a second time")
            self._seen.add(node)

    def _check(self, condition: bool, op: Op | None, problem: str) -> None:
        if op is not None:
            require(op, condition, problem)
        elif not condition:
            raise IRError(f"the kernel {problem}")
