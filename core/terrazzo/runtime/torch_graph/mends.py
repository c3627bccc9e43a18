"""Faults in how PyTorch 2.13 treats operators that mutate, which graphs with launches would meet."""

from __future__ import annotations

import dataclasses
from importlib import import_module
from typing import Any

import torch

_OPERATOR = "terrazzo::launch_on_storages"

_functionalize: Any = import_module("torch._higher_order_ops.auto_functionalize")
_graph_compile: Any = import_module("torch._functorch._aot_autograd.graph_compile")
_wrappers: Any = import_module("torch._functorch._aot_autograd.runtime_wrappers")
_arguments_from_bases = _functionalize._generate_new_op_kwargs_from_bases
_donated_buffers = _graph_compile.collect_bw_donated_buffer_idxs
_merged_metadata = _wrappers.create_synthetic_base_metadata


def _clone_plainly(schema: Any, kwargs: Any, bases: list[Any], to_clone: Any, *rest: Any) -> Any:
    """PyTorch clones a base from the start of its storage, at an offset that may no longer be the base's."""
    if schema.name == _OPERATOR:
        bases, to_clone = [base.clone() if at in to_clone else base for at, base in enumerate(bases)], ()
    return _arguments_from_bases(schema, kwargs, bases, to_clone, *rest)


def _donate_no_input(forward: Any, backward: Any, *rest: Any) -> list[int]:
    """The backward pass may overwrite a saved intermediate, which is an input if a launch ran in place."""
    nodes, operator = forward.graph.nodes, torch.ops.terrazzo.launch_on_storages.default
    launches = any(node.args and node.args[0] is operator for node in nodes)
    writes_input = any(node.target is torch.ops.aten.copy_.default for node in nodes)
    if not (launches and writes_input):
        return _donated_buffers(forward, backward, *rest)
    # Inductor's cache keys on a graph's code, and not on which of its arguments are donated.
    backward.graph.on_generate_code(lambda _: lambda lines: ["# Nothing is donated.\n", *lines])
    backward.recompile()
    return []


def _keep_tokens(metadata: Any, *rest: Any) -> tuple[Any, Any]:
    """As it merges inputs that overlap, AOTAutograd forgets the tokens that order effects."""
    merged, others = _merged_metadata(metadata, *rest)
    return dataclasses.replace(merged, tokens=metadata.tokens) if metadata.tokens else merged, others


def mend() -> None:
    _functionalize._generate_new_op_kwargs_from_bases = _clone_plainly
    _graph_compile.collect_bw_donated_buffer_idxs = _donate_no_input
    _wrappers.create_synthetic_base_metadata = _keep_tokens
