"""Dynamo's guards on what a graph assumes about a launch, beyond its arguments' types and shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource

from terrazzo.runtime.arguments.tensors import view_of
from terrazzo.runtime.torch_graph.bases import storage_id


def guard_function(name: str, is_unchanged: Callable[[], bool]) -> None:
    """Have the function that is being compiled recompile once a kernel or a ufunc has changed."""
    _install(lambda builder: (f"is_unchanged({name!r})", {"is_unchanged": lambda name: is_unchanged()}))


def guard_storages(changed: set[str]) -> None:
    """Guard what lies around these inputs in their storages, and which other inputs do."""

    def condition(builder: Any) -> tuple[str, dict[str, Any]]:
        sources = builder.check_fn_manager.output_graph.input_source_to_sizes_strides
        inputs = {source.name: value for source in sources if _has_storage(value := builder.get(source))}
        positions = [at for at, name in enumerate(inputs) if name in changed]
        scope = {"sharing": _sharing, "changed": positions, "traced": _sharing([*inputs.values()], positions)}
        return f"sharing([{', '.join(inputs)}], changed) == traced", scope

    _install(condition)


def _has_storage(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and torch._C._has_storage(value)


def _sharing(inputs: list[Any], changed: list[int]) -> list[Any]:
    storages = [*map(storage_id, inputs)]
    facts: list[Any] = []
    for at in changed:
        tensor, storage = inputs[at], storages[at]
        facts.append(tensor.untyped_storage().nbytes() == tensor.nbytes)
        if storages.count(storage) > 1:
            others = [other for other, each in enumerate(storages) if each == storage and other != at]
            facts += [(other, _overlap(tensor, inputs[other])) for other in others]
    return facts


def _overlap(first: Any, second: Any) -> tuple[int, int] | None:
    """AOTAutograd merges inputs that overlap, and builds their offsets into the graph."""
    (low, high), (start, end) = (view_of(tensor).extent or (0, 0) for tensor in (first, second))
    return (first.storage_offset(), second.storage_offset()) if start < high and low < end else None


def _install(condition: Callable[[Any], tuple[str, dict[str, Any]]]) -> None:
    """`condition(builder)` gives an expression in Python, and the names that it needs beside Dynamo's."""

    def terrazzo_launch(builder: Any, guard: Any) -> None:
        code, scope = condition(builder)
        builder.add_python_lambda_leaf_guard_to_root([code], [code], _get_closure_vars() | scope)

    if torch._guards.TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(terrazzo_launch))
