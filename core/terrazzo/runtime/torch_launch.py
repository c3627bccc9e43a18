"""Launches inside `torch.compile`, where PyTorch does not know our kernels because the alias is off.

Each becomes a call of one operator, which says what it writes. Dynamo imports this module as it traces a
launch, and traces `launch` and what it calls up to `_record`, so those keep to plain Python.
"""

from __future__ import annotations

from itertools import islice
from typing import Any, NamedTuple

import torch

import terrazzo.language as tl
from terrazzo.errors import TerrazzoError
from terrazzo.language.function import SourceFunction
from terrazzo.runtime.autotuner import Autotuner
from terrazzo.runtime.heuristics import Heuristics
from terrazzo.runtime.jit import JITFunction
from terrazzo.runtime.tracing import ANY_NUMBER, TensorToCome, innermost, written_arguments

_IN_GRAPHS = (torch.Tensor, int, float, str, type(None), torch.SymInt, torch.SymFloat)
_CONSTANTS = (tl.dtype, tl.constexpr, SourceFunction)

#: What graphs cannot hold, and name by position in this list: kernels, constants, and `_Site`s.
_held: list[Any] = []

_library = torch.library.Library("terrazzo", "FRAGMENT")
_library.define("launch(int site, Tensor[] read, Tensor(a!)[] written, SymInt[] numbers) -> ()")
# Inductor gives wrong values for some operators that write to views, so those are written as copies.
_library.define("launch_on_copies(int site, Tensor[] read, Tensor[] written, SymInt[] numbers) -> Tensor[]")


class _Site(NamedTuple):
    """One launch in a graph. The operator's numbers are the sizes, the tensors' strides, and the grids."""

    kernel: Any
    constants: dict[str, Any]
    #: Each tensor argument's position among those read and then those written.
    tensors: dict[str, int]
    sizes: list[str]
    #: For each grid, the keywords of the autotuner's configs that lead to it.
    configs: list[dict[str, Any]]


def launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (torch.compiler.is_compiling() and _is_plain(kernel) and _fit_a_graph(*args, *kwargs.values())):
        return _launch_outside_the_graph(kernel, grid, args, kwargs)
    names = [param.name for param in innermost(kernel).params]
    named = dict(zip(names, args, strict=False), **kwargs)
    grids = []
    for _, meta in _settings(kernel, named):
        extents = list(grid(meta) if callable(grid) else grid)
        grids += extents + [1] * (3 - len(extents))
    values = {name: value for name, value in named.items() if isinstance(value, _IN_GRAPHS)}
    held = {name: _hold(value) for name, value in named.items() if name not in values}
    return _record(_hold(kernel), values, held, grids)


@torch.compiler.disable(reason="terrazzo cannot put this kind of kernel, or one of its arguments, in a graph")
def _launch_outside_the_graph(kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return kernel.run(*args, grid=grid, warmup=False, **kwargs)


def _is_plain(kernel: Any) -> bool:
    """A subclass may launch in a way of its own."""
    return _is_plain(kernel.fn) if type(kernel) in (Autotuner, Heuristics) else type(kernel) is JITFunction


def _fit_a_graph(*arguments: Any) -> bool:
    """Any other object might hold memory that the graph would not know of."""
    return all(isinstance(value, (*_IN_GRAPHS, *_CONSTANTS)) for value in arguments)


def _settings(kernel: Any, named: dict[str, Any]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """For each way that the launch can be tuned, the configs' keywords and all of the kernel's arguments."""
    if isinstance(kernel, Autotuner):
        return [
            ({**config.kwargs, **chosen}, meta)
            for config in kernel.configs
            for chosen, meta in _settings(kernel.fn, {**named, **config.all_kwargs()})
        ]
    if isinstance(kernel, Heuristics):
        named = dict(named)
        for name, rule in kernel.values.items():
            named[name] = rule(named)
        return _settings(kernel.fn, named)
    return [({}, {**{param.name: param.default for param in kernel.params if param.has_default}, **named})]


@torch.compiler.assume_constant_result
def _hold(value: Any) -> int:
    _held.append(value)
    return len(_held) - 1


@torch.compiler.allow_in_graph
def _record(kernel_index: int, values: dict[str, Any], held: dict[str, int], grids: list[Any]) -> None:
    kernel = _held[kernel_index]
    function = innermost(kernel)
    variables = {param.name for param in function.params if not param.is_constexpr}
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    sizes = {
        name: size for name, size in values.items() if isinstance(size, torch.SymInt) and name in variables
    }
    constants = {name: _fixed(value) for name, value in values.items() if name not in tensors | sizes}
    constants |= {name: _held[index] for name, index in held.items()}

    settings = _settings(kernel, tensors | sizes | constants)
    examples = [{name: _example(meta[name], name in variables) for name in meta} for _, meta in settings]
    writes = written_arguments(function, examples)
    written = {id(tensor): tensor for name, tensor in tensors.items() if name in writes}
    read = {id(tensor): tensor for tensor in tensors.values() if id(tensor) not in written}

    positions = {name: [*read, *written].index(id(tensor)) for name, tensor in tensors.items()}
    site = _hold(_Site(kernel, constants, positions, [*sizes], [config for config, _ in settings]))
    strides = [stride for tensor in (read | written).values() for stride in tensor.stride()]
    _call(site, [*read.values()], [*written.values()], [*sizes.values(), *strides, *grids])


@torch.no_grad()  # a launch is hidden from autograd
def _call(site: int, read: list[Any], written: list[Any], numbers: list[Any]) -> None:
    if not any(tensor._is_view() for tensor in written):
        torch.ops.terrazzo.launch(site, read, written, numbers)
        return
    copies = torch.ops.terrazzo.launch_on_copies(site, read, written, numbers)
    for tensor, copy in zip(written, copies, strict=True):
        tensor.copy_(copy)


def _fixed(value: Any) -> Any:
    """A symbol's present value, which the graph is then specialised on."""
    is_symbol = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.pytype(value) if is_symbol else value


def _example(value: Any, is_variable: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return TensorToCome(value.dtype, value.device)
    return ANY_NUMBER[int] if isinstance(value, torch.SymInt) and is_variable else _fixed(value)


def _run(index: int, read: list[Any], written: list[Any], numbers: list[int]) -> None:
    site, rest = _held[index], iter(numbers)
    named = site.constants | {name: next(rest) for name in site.sizes}
    tensors = [_with_strides(tensor, tuple(islice(rest, tensor.ndim))) for tensor in (*read, *written)]
    named |= {name: tensors[position] for name, position in site.tensors.items()}
    grids = [(config, tuple(islice(rest, 3))) for config in site.configs]

    def grid(meta: dict[str, Any]) -> tuple[int, ...]:
        for config, extents in grids:
            if all(meta.get(name, value) == value for name, value in config.items()):
                return extents
        raise TerrazzoError("under torch.compile, `early_config_prune` can only choose among the configs")

    # Functions that prune configs look for arguments among the positional ones.
    leading = next((at for at, name in enumerate(site.kernel.arg_names) if name not in named), None)
    site.kernel[grid](*[named.pop(name) for name in site.kernel.arg_names[:leading]], **named)
    for tensor, used in zip(written, tensors[len(read) :], strict=True):
        if used is not tensor:
            tensor.copy_(used)


def _with_strides(tensor: Any, strides: tuple[int, ...]) -> Any:
    """The kernel may have been told the strides that were traced, and Inductor may have chosen others."""
    if all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor
    result = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    result[distinct] = tensor[distinct]
    return result


def _run_on_copies(index: int, read: list[Any], written: list[Any], numbers: list[int]) -> list[Any]:
    copies = _copies(index, read, written, numbers)
    _run(index, read, copies, numbers)
    return copies


def _copies(index: int, read: list[Any], written: list[Any], numbers: list[int]) -> list[Any]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in written]


_library.impl("launch", _run, "CompositeExplicitAutograd")
_library.impl("launch_on_copies", _run_on_copies, "CompositeExplicitAutograd")
torch.library.register_fake("terrazzo::launch", lambda *arguments: None, lib=_library)
torch.library.register_fake("terrazzo::launch_on_copies", _copies, lib=_library)
