"""Launches inside `torch.compile`. Each becomes a call of the operator `terrazzo::launch`.

Dynamo imports this module as it traces a launch, and traces `launch` and what it calls up to `_record`, so
those keep to plain Python. Nor do they name `tl`: Dynamo does not guard an argument that it has already
met as a global.
"""

from __future__ import annotations

import dataclasses
import enum
import types
from typing import Any

import torch
from torch._dynamo.comptime import comptime

from terrazzo.language import constexpr, dtype, pointer_type
from terrazzo.language.function import SourceFunction
from terrazzo.runtime.arguments.descriptor import TensorDescriptor
from terrazzo.runtime.torch import dynamo, operator
from terrazzo.runtime.torch.site import SYMBOLS, Instance, Site, held, hold, settings
from terrazzo.runtime.torch.tracing import UncheckedDescriptor, innermost

_IN_GRAPHS = (torch.Tensor, int, float, str, type(None), *SYMBOLS)
#: Any other object might hold memory that the graph would not know of.
_CONSTANTS = (dtype, enum.Enum, torch.dtype, torch.device, bytes, frozenset)
_DEFINITIONS = (SourceFunction, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)


def launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    params = innermost(kernel).params if _has_function(kernel) else None
    if params is None or len(args) > len(params) or any(each.name in kwargs for each in params[: len(args)]):
        return _launch_outside_the_graph(kernel, grid, args, kwargs)
    named = {**{params[at].name: value for at, value in enumerate(args)}, **kwargs}
    constants = [param.name for param in params if param.is_constexpr]
    leaves: list[Any] = []
    forms = {name: _flatten(value, leaves, name in constants) for name, value in named.items()}
    if any(leaf is Ellipsis for leaf in leaves):
        return _launch_outside_the_graph(kernel, grid, args, kwargs)
    grids = [grid(meta) for _, meta in settings(kernel, named)] if callable(grid) else [grid]
    grids = [[*extents, *[1] * (3 - len(extents))] for extents in grids]
    strides = [leaf.stride() for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return _record(_new_site(_hold(kernel), len(args)), forms, leaves, grids, strides)


def descriptor_from_tensor(tensor: Any, block_shape: Any, padding: str = "zero") -> TensorDescriptor:
    """`TensorDescriptor.from_tensor` in a form that Dynamo can trace."""
    return UncheckedDescriptor(tensor, tensor.shape, tensor.stride(), block_shape, padding)


@torch.compiler.disable(reason="terrazzo cannot put this kind of kernel, or one of its arguments, in a graph")
def _launch_outside_the_graph(kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return kernel.run(*args, grid=grid, warmup=False, **kwargs)


def _has_function(kernel: Any) -> bool:
    return isinstance(kernel, SourceFunction) or (hasattr(kernel, "fn") and _has_function(kernel.fn))


def _flatten(value: Any, leaves: list[Any], is_constant: bool) -> Any:
    """Append to `leaves` what a graph can hold of `value`, or else `...`. Return its form: see `Site`."""
    kind: type
    if isinstance(value, constexpr):
        kind, parts = constexpr, [value.value]
    elif isinstance(value, pointer_type):
        kind, parts = pointer_type, [value.element_ty, value.address_space, value.const]
    elif isinstance(value, TensorDescriptor):
        kind = TensorDescriptor
        parts = [value.base, list(value.shape), list(value.strides), list(value.block_shape), value.padding]
    elif isinstance(value, (tuple, list)):
        kind, parts = type(value), list(value)
    elif type(value) is dict:
        kind, parts = dict, [[*value.items()]]
    elif isinstance(value, range):
        kind, parts = range, [value.start, value.stop, value.step]
    elif isinstance(value, _CONSTANTS + _DEFINITIONS):
        return [_hold(value)]
    elif is_constant and _is_only_fields(type(value)):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        kind, parts = Instance, [type(value), fields]
    else:
        leaves.append(value if isinstance(value, _IN_GRAPHS) else Ellipsis)
        return len(leaves) - 1
    return [_hold(kind), [_flatten(part, leaves, is_constant) for part in parts]]


def _is_only_fields(kind: type) -> bool:
    return hasattr(kind, "__dataclass_fields__") and not hasattr(kind, "__post_init__")


def _hold(value: Any) -> int:
    """Dynamo traces a stand-in for `value`, so `comptime` fetches the object itself."""
    if not torch.compiler.is_dynamo_compiling():
        return hold(value)
    comptime(dynamo.hold_local)
    return _last_held()


@torch.compiler.assume_constant_result
def _last_held() -> int:
    return len(held) - 1


@torch.compiler.assume_constant_result
def _new_site(kernel: int, positional: int) -> int:
    return hold(Site(held[kernel], positional))


@torch.compiler.allow_in_graph
@torch.fx.node.has_side_effect
def _record(
    index: int, forms: dict[str, Any], leaves: list[Any], grids: list[Any], strides: list[Any]
) -> None:
    """Runs each time that the graph is traced, and with the back end `eager`, each time that it is run."""
    site = held[index]
    if not site.is_settled:
        site.settle(forms, leaves, strides, grids)
        dynamo.admit(site, leaves)
    operator.call(index, leaves, grids, strides)
