"""Faults in how PyTorch treats operators that mutate, which graphs with launches would meet."""

from __future__ import annotations

import dataclasses
import operator
from importlib import import_module
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from terrazzo.runtime.torch.bases import span, stand_in
from terrazzo.runtime.torch.releases import allow_backward_effects, is_dense

_functionalize: Any = import_module("torch._higher_order_ops.auto_functionalize")
_wrappers: Any = import_module("torch._functorch._aot_autograd.runtime_wrappers")
_capture: Any = import_module("torch._functorch._aot_autograd.graph_capture_wrappers")
_partitioners: Any = import_module("torch._functorch.partitioners")
_split = _partitioners._extract_fwd_bwd_modules
_fresh_input = _capture.maybe_to_fresh_input
_arguments_from_bases = _functionalize._generate_new_op_kwargs_from_bases
_merged_metadata = _wrappers.create_synthetic_base_metadata


def _clone_plainly(
    schema: Any, kwargs: Any, bases: list[Any], to_clone: Any, *rest: Any, **keywords: Any
) -> Any:
    """PyTorch clones a base from the start of its storage, at an offset that may no longer be the base's."""
    if schema.name.startswith("terrazzo::"):
        bases, to_clone = [_clone(base) if at in to_clone else base for at, base in enumerate(bases)], ()
    return _arguments_from_bases(schema, kwargs, bases, to_clone, *rest, **keywords)


def _clone(base: Any) -> Any:
    """With any gaps between its elements, which a kernel may have written."""
    if is_dense(base):
        return base.clone()
    return base.as_strided((span(base),), (1,)).clone().as_strided(base.shape, base.stride())


def _keep_tokens(metadata: Any, *rest: Any, **keywords: Any) -> tuple[Any, Any]:
    """As it merges inputs that overlap, AOTAutograd forgets the tokens that order effects."""
    merged, others = _merged_metadata(metadata, *rest, **keywords)
    return dataclasses.replace(merged, tokens=metadata.tokens) if metadata.tokens else merged, others


def _follow_fresh_input(position: int, tensor: Any, metadata: Any) -> Any:
    """AOTAutograd swaps a mutated input that needs a gradient for a clone, with nothing around it."""
    fresh = _fresh_input(position, tensor, metadata)
    if fresh is not tensor and isinstance(fresh, FunctionalTensor) and fresh.layout is torch.strided:
        stand_in(torch._C._get_dispatch_mode(FunctionalTensor._mode_key), fresh, tensor)
    return fresh


def _save_old_inputs(*arguments: Any, **keywords: Any) -> tuple[Any, Any]:
    """The partitioner may have the backward pass recompute a value from an input that a launch overwrites."""
    forward, backward = _split(*arguments, **keywords)
    if has_launch(graph := forward.graph):
        mutated, output = {copy.args[0] for copy in input_updates(graph)}, graph.output_node()
        for node in output.all_input_nodes:
            if _viewed(node) in mutated:
                give_clone(output, node)
        forward.recompile()
    return forward, backward


def _viewed(node: Any) -> Any:
    while getattr(node.target, "is_view", False) or node.target is operator.getitem:
        node = node.args[0]
    return node


def has_launch(graph: Any) -> bool:
    return any(
        node.args and node.args[0] is torch.ops.terrazzo.launch_on_storages.default for node in graph.nodes
    )


def input_updates(graph: Any) -> list[Any]:
    """The nodes that end a functional graph by copying each mutated input's value to it."""
    return graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)


def give_clone(user: Any, node: Any) -> None:
    """Have `user` take a clone of `node`, made as soon as it can be."""
    graph = node.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node):
        clone = graph.call_function(torch.ops.aten.clone.default, (node,))
    with node.meta["val"].fake_mode:
        clone.meta["val"] = node.meta["val"].clone()
    user.replace_input_with(node, clone)


def mend() -> None:
    _functionalize._generate_new_op_kwargs_from_bases = _clone_plainly
    _wrappers.create_synthetic_base_metadata = _keep_tokens
    _partitioners._extract_fwd_bwd_modules = _save_old_inputs
    _capture.maybe_to_fresh_input = _follow_fresh_input
    allow_backward_effects(_partitioners)
