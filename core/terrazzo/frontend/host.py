"""Python's `print` and `breakpoint()` in an interpreted kernel, where tensors appear as NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from terrazzo.errors import Span
from terrazzo.ir import Builder, ops
from terrazzo.language.builtins.debug import Field, RuntimeText
from terrazzo.language.core import tensor
from terrazzo.language.values import composite, unwrap


def format_fields(fields: Sequence[Field]) -> str:
    if not _tensors_in([value for value, _, _ in fields]):
        return "".join(format(convert(value), spec) for value, convert, spec in fields)
    text = RuntimeText("".join(str(value) for value, _, _ in fields))
    text.fields = fields
    return text


def _tensors_in(value: Any) -> list[tensor]:
    if isinstance(value, RuntimeText):
        value = value.fields
    elif isinstance(value, composite):
        value = value._parts()
    if isinstance(value, list | tuple):
        return [found for item in value for found in _tensors_in(item)]
    return [value] if isinstance(value, tensor) else []


def _with_arrays(value: Any, arrays: Mapping[int, Any]) -> Any:
    if isinstance(value, RuntimeText):
        return format_fields([(_with_arrays(item, arrays), *rest) for item, *rest in value.fields])  # type: ignore[misc]
    if isinstance(value, composite):
        return value._with_parts([_with_arrays(part, arrays) for part in value._parts()])
    return arrays[id(value)] if isinstance(value, tensor) else unwrap(value)


def _call_with_arrays(
    builder: Builder, values: Sequence[Any], function: Callable[[list[Any]], object]
) -> None:
    tensors = _tensors_in(values)

    def run(*arrays: Any) -> None:
        by_identity = dict(zip(map(id, tensors), arrays, strict=True))
        function([_with_arrays(value, by_identity) for value in values])

    builder.create(ops.host_call, [each.handle for each in tensors], function=run)


def emit_print(builder: Builder, args: Sequence[Any], options: Mapping[str, Any]) -> None:
    keywords = {name: unwrap(value) for name, value in options.items()}
    _call_with_arrays(builder, [unwrap(arg) for arg in args], lambda values: print(*values, **keywords))


def emit_breakpoint(
    builder: Builder, span: Span, variables: Mapping[str, Any], namespace: dict[str, Any]
) -> None:
    """Stop in a frame that has the kernel's file, line and variables."""
    names = list(variables)
    code = compile("\n" * (span.line - 1) + "breakpoint()\npass", span.file, "exec").replace(
        co_name=span.function
    )

    def stop(values: list[Any]) -> None:
        exec(code, namespace, dict(zip(names, values, strict=True)))

    _call_with_arrays(builder, list(variables.values()), stop)
