"""The text form of a function, which `parse` reads back. docs/ir.md describes it."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from terrazzo.errors import Span
from terrazzo.ir.nodes import Block, Function, Op, Value
from terrazzo.ir.parameters import Parameter
from terrazzo.ir.records import RECORD_NAMES
from terrazzo.ir.types import DType, Type

TEXT_VERSION = 2
WORD = r"[A-Za-z_][A-Za-z0-9_.]*"


def to_text(function: Function, *, spans: bool = True) -> str:
    """`function` as text. It need not be valid: a value that nothing defines is printed as `%undefined`."""
    return _Printer(spans).print(function)


class _Printer:
    def __init__(self, with_spans: bool) -> None:
        self._with_spans = with_spans
        self._lines = [f"version {TEXT_VERSION}"]
        self._names: dict[Value, str] = {}
        self._parameter_names = {"undefined"}
        self._numbers = itertools.count()
        self._span_labels: dict[Span, str] = {}
        self._span_lines: list[str] = []

    def print(self, function: Function) -> str:
        parameters = ", ".join(map(self._parameter, function.parameters, function.body.args))
        attrs = f" with({_keywords(function.attrs)})" if function.attrs else ""
        self._lines.append(f"kernel {_name(function.name)}({parameters}){attrs} {{")
        self._block(function.body, "")
        return "\n".join([*self._lines, *self._span_lines, ""])

    def _parameter(self, parameter: Parameter, value: Value) -> str:
        facts = {"name": parameter.name} | _without_defaults(vars(parameter), vars(Parameter(parameter.name)))
        label = None
        if re.fullmatch(WORD, parameter.name) and parameter.name not in self._parameter_names:
            self._parameter_names.add(label := facts.pop("name"))
        return self._define(value, label) + (f" with({_keywords(facts)})" if facts else "")

    def _define(self, value: Value, label: str | None = None) -> str:
        name = self._names[value] = f"%{label or next(self._numbers)}"
        placement = value.type.placement
        return f"{name}: {value.type.tile}" + (f" in {_literal(placement)}" if placement else "")

    def _uses(self, values: Iterable[Value]) -> str:
        return ", ".join([self._names.get(value, "%undefined") for value in values])

    def _block(self, block: Block, indent: str) -> None:
        for op in block.ops:
            self._op(op, indent + "  ")
        if block.results:
            self._lines.append(f"{indent}  yield {self._uses(block.results)}")
        self._lines.append(indent + "}")

    def _op(self, op: Op, indent: str) -> None:
        inputs = self._uses(op.operands), _keywords(_without_defaults(op.attrs, op.kind.defaults))
        results = ", ".join(map(self._define, op.results)) + " = " if op.results else ""
        span = f" {self._span(op.span)}" if op.span and self._with_spans else ""
        notes = f" with({_keywords(op.notes)})" if op.notes else ""
        call = f"{_name(op.kind.name)}({', '.join(filter(None, inputs))})"
        self._lines.append(f"{indent}{results}{call}{notes}{span}")
        for region in op.regions:
            self._lines[-1] += f" ({', '.join(map(self._define, region.args))}) {{" if region.args else " {"
            self._block(region, indent)

    def _span(self, span: Span) -> str:
        if span not in self._span_labels:
            caller = f" from {self._span(span.caller)}" if span.caller else ""
            label = self._span_labels[span] = f"@{len(self._span_labels)}"
            position = f"{_string(span.file)}:{span.line}:{span.column}:{span.end_column}"
            self._span_lines.append(f"span {label} = {position} in {_name(span.function)}{caller}")
        return self._span_labels[span]


def _without_defaults(attrs: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in attrs.items() if k not in defaults or repr(v) != repr(defaults[k])}


def _keywords(attrs: Mapping[str, Any]) -> str:
    return ", ".join([f"{_name(name)}={_literal(value)}" for name, value in attrs.items()])


def _name(name: str) -> str:
    return name if re.fullmatch(WORD, name) else _string(name)


def _string(text: str) -> str:
    return '"' + "".join(['\\"' if char == '"' else repr(char)[1:-1] for char in text]) + '"'


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, float):
        return "-nan" if math.isnan(value) and math.copysign(1, value) < 0 else repr(float(value))
    if value is None or type(value) in (bool, int, DType):
        return repr(value)
    if type(value) is Type:
        return repr(value) if value.shape else f"{value}[]"
    if type(value) is tuple:
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    if type(value) is list:
        return f"[{', '.join(map(_literal, value))}]"
    if type(value) is dict:
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    if name := RECORD_NAMES.get(type(value)):
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        return f"{name}({_keywords(_without_defaults({k: getattr(value, k) for k in defaults}, defaults))})"
    return f"opaque({_string(getattr(value, '__name__', None) or repr(value))})"
