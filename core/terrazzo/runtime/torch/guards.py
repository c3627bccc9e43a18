"""Dynamo's guards on what a graph assumes about a launch, beyond its arguments' types and shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource

from terrazzo.runtime.torch.bases import span, storage_id
from terrazzo.runtime.torch.releases import guarded_value, source_name


def guard_function(name: str, is_unchanged: Callable[[], bool], key: Hashable) -> None:
    """Have the function that is being compiled recompile once a kernel or a ufunc has changed.

    Tests with the same `key` are the same, and only the first is made.
    """
    context = torch._guards.TracingContext.try_get()
    if not context or key in (guarded := vars(context).setdefault("_terrazzo_guarded", set())):
        return
    guarded.add(key)
    _install(lambda builder: (f"is_unchanged({name!r})", {"is_unchanged": lambda name: is_unchanged()}))


def guard_storages(names: set[str]) -> None:
    """Guard what lies around these inputs in their storages, and which other inputs do."""
    changed = vars(torch._guards.TracingContext.get()).setdefault("_terrazzo_changed", set())
    is_guarded = bool(changed)
    changed |= names

    def condition(builder: Any) -> tuple[str, dict[str, Any]]:
        sources = builder.check_fn_manager.output_graph.input_source_to_sizes_strides
        values = {source_name(source): guarded_value(builder, source) for source in sources}
        inputs = {name: value for name, value in values.items() if _has_storage(value)}
        positions = [at for at, name in enumerate(inputs) if name in changed]
        scope = {"sharing": _sharing, "changed": positions, "traced": _sharing([*inputs.values()], positions)}
        return f"sharing([{', '.join(inputs)}], changed) == traced", scope

    if not is_guarded:
        _install(condition)


def _has_storage(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and torch._C._has_storage(value)


def _sharing(inputs: list[Any], changed: list[int]) -> list[Any]:
    storages = [*map(storage_id, inputs)]
    facts: list[Any] = [inputs[at].untyped_storage().nbytes() == inputs[at].nbytes for at in changed]
    if len(set(storages)) < len(storages):
        for storage in dict.fromkeys(storages[at] for at in changed):
            sharers = [at for at, each in enumerate(storages) if each == storage]
            if len(sharers) > 1:
                facts.append((sharers, _offsets_if_overlapping([inputs[at] for at in sharers])))
    return facts


def _offsets_if_overlapping(tensors: list[Any]) -> list[int]:
    """AOTAutograd merges inputs that overlap, and builds their offsets into the graph."""
    extents = sorted((tensor.data_ptr(), span(tensor) * tensor.element_size()) for tensor in tensors)
    overlap = any(start + size > following for (start, size), (following, _) in pairwise(extents))
    return [tensor.storage_offset() for tensor in tensors] if overlap else []


def _install(condition: Callable[[Any], tuple[str, dict[str, Any]]]) -> None:
    """`condition(builder)` gives an expression in Python, and the names that it needs beside Dynamo's."""

    def terrazzo_launch(builder: Any, guard: Any) -> None:
        code, scope = condition(builder)
        builder.add_python_lambda_leaf_guard_to_root([code], [code], _get_closure_vars() | scope)

    install_guard(GlobalStateSource().make_guard(terrazzo_launch))
