"""The operators that a functionalised graph runs. They put each base where eager mode has it, and launch.

An input may be a part of a larger storage, all of which the kernel can reach. The graph may hold a copy of
just that part, so the operator is also told the input's home, and moves the copy there for the launch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from terrazzo.runtime.torch.releases import register_ordered_effect
from terrazzo.runtime.torch.site import Site, held

library = torch.library.Library("terrazzo", "FRAGMENT")


class View(NamedTuple):
    """A tensor that the kernel takes, and that is not a base. The slices are of the operator's numbers."""

    dtype: Any
    #: The position of the number of bytes from the base's first element to this tensor's.
    offset: int
    shape: slice
    strides: slice


class Plan(NamedTuple):
    """Bases are numbered with those that are only read first."""

    site: Site
    #: For each of the kernel's tensors, its base, and how it differs from that.
    tensors: list[tuple[int, View | None]]
    #: The bases that have homes.
    homed: list[int]
    #: Where the operator's numbers have the strides of all the bases.
    strides: slice

    def launch(self, places: list[Any], numbers: list[Any]) -> None:
        self.site.run(
            [_view(view, places[at], numbers) if view else places[at] for at, view in self.tensors], numbers
        )


def launch(index: int, read: list[Any], homes: list[Any], numbers: list[Any], written: list[Any]) -> None:
    plan, values = held[index], read + written
    is_laid_out = [*sum(map(torch.Tensor.stride, values), ())] == numbers[plan.strides]
    if is_laid_out and not homes and len({*map(torch._C._storage_id, values)}) == len(values):
        return plan.launch(values, numbers)
    rest = iter(numbers[plan.strides])
    strides = [tuple(islice(rest, value.ndim)) for value in values]
    places = _places(values, strides, dict(zip(plan.homed, homes, strict=True)), len(read))
    moved = [at for at, place in enumerate(places) if place is not values[at]]
    displaced = [(places[at], places[at].clone()) for at in moved if at in plan.homed]
    try:
        for at in moved:
            _copy(places[at], values[at])
        plan.launch(places, numbers)
        for at in moved:
            if at >= len(read):
                _copy(values[at], places[at])
    finally:
        for place, contents in displaced:
            _copy(place, contents)


def _places(values: list[Any], strides: list[Any], homes: dict[int, Any], first_written: int) -> list[Any]:
    """Where each base must lie during the launch. Most lie there already."""
    places = values.copy()
    storages = [*map(torch._C._storage_id, values)]
    is_shared = len(set(storages)) < len(storages)
    for at, (value, wanted) in enumerate(zip(values, strides, strict=True)):
        is_laid_out = value.stride() == wanted or _steps(value, value.stride()) == _steps(value, wanted)
        if at in homes:
            if not is_laid_out or _address(homes[at]) != value.data_ptr():
                places[at] = homes[at].as_strided(value.shape, wanted)
        elif not is_laid_out or (is_shared and _must_yield(at, storages, homes, first_written)):
            places[at] = value.new_empty_strided(value.shape, wanted)
    return places


def _address(home: Any) -> int:
    """`data_ptr` is null for a tensor with no elements."""
    return home.untyped_storage().data_ptr() + home.storage_offset() * home.element_size()


def _steps(tensor: Any, strides: Sequence[int]) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, strides, strict=True) if size > 1]


def _must_yield(at: int, storages: list[int], homes: dict[int, Any], first_written: int) -> bool:
    """Inductor may give a tensor and its clone the same memory, although the launch writes one of them."""
    others = [other for other, storage in enumerate(storages) if other != at and storage == storages[at]]
    if at >= first_written:
        return bool(others)
    return any(other >= first_written and other in homes for other in others)


def _copy(target: Any, source: Any) -> None:
    """`copy_` refuses a target that is expanded."""
    distinct = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target.detach()[distinct] = source.detach()[distinct]


def _view(view: View, base: Any, numbers: list[Any]) -> Any:
    offset = (base.storage_offset() * base.element_size() + numbers[view.offset]) // view.dtype.itemsize
    shape, strides = numbers[view.shape], numbers[view.strides]
    if view.dtype is base.dtype:
        return base.as_strided(shape, strides, offset)
    return base.new_empty(0, dtype=view.dtype).set_(base.untyped_storage(), offset, shape, strides)


def _locate(tensor: Any) -> Any:
    """A tensor at the same address that keeps the storage alive. With no elements, it aliases nothing."""
    return tensor.new_empty(0).set_(tensor.untyped_storage()[:], tensor.storage_offset(), (0,), (1,))


def _token(previous: Any) -> Any:
    """It has no axes, so it adds nothing to a plan's strides."""
    return torch.empty((), dtype=torch.uint8, device="cpu")


def nothing(*arguments: Any, **keywords: Any) -> None:
    pass


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any] = nothing,
    tags: Any = (),
    functionalize: Any = None,
) -> None:
    """Define an operator that autograd does not see."""
    name = library.define(schema, tags=(torch.Tag.needs_exact_strides, *tags))
    library.impl(name, run, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"terrazzo::{name}", fake, lib=library)
    if functionalize:
        torch.library.register_torch_dispatch(
            f"terrazzo::{name}", FunctionalTensorMode, functionalize, lib=library
        )


define(
    "launch_on_storages(int plan, Tensor[] read, Tensor[] homes, Scalar[] numbers, *, Tensor(a!)[] written)"
    " -> ()",
    launch,
)
define(
    "locate(Tensor input) -> Tensor",
    _locate,
    lambda tensor: tensor.new_empty(0),
    [torch.Tag.cudagraph_unsafe],
)
define("acquire_token(Tensor? previous) -> Tensor", _token, _token)
define("separate(Tensor(a!) input) -> ()", nothing)
define("release_token(Tensor token) -> ()", nothing)
register_ordered_effect(torch.ops.terrazzo.acquire_token.default)
register_ordered_effect(torch.ops.terrazzo.release_token.default)
