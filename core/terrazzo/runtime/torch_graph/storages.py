"""The operators that a functionalised graph runs. They put each base where eager mode has it, and launch.

An input may be a part of a larger storage, all of which the kernel can reach. The graph may hold a copy of
just that part, so the operator is also told the input's home, and moves the copy there for the launch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import PythonFunctionalizeAPI

from terrazzo.runtime.torch_graph.site import Site, held

library = torch.library.Library("terrazzo", "FRAGMENT")


class Argument(NamedTuple):
    """A tensor that the kernel takes, as a view of a base."""

    base: int
    #: None for the base itself.
    rank: int | None
    dtype: Any


class Plan(NamedTuple):
    """Bases are numbered with those that are only read first.

    The operator's numbers are the site's, the strides of each base, and then each view's offset in bytes from
    its base, its shape and its strides.
    """

    site: Site
    arguments: list[Argument]
    #: The bases that have homes.
    homed: list[int]
    base_count: int
    site_numbers: int


def _launch(index: int, read: list[Any], written: list[Any], homes: list[Any], numbers: list[int]) -> None:
    plan = held[index]
    values, rest = (read + written)[: plan.base_count], islice(numbers, plan.site_numbers, None)
    strides = [tuple(islice(rest, value.ndim)) for value in values]
    places = _places(values, strides, dict(zip(plan.homed, homes, strict=True)), len(read))
    moved = [at for at, place in enumerate(places) if place is not values[at]]
    displaced = [(places[at], places[at].clone()) for at in moved if at in plan.homed]
    try:
        for at in moved:
            _copy(places[at], values[at])
        tensors = [_view(argument, places[argument.base], rest) for argument in plan.arguments]
        plan.site.run(tensors, numbers[: plan.site_numbers])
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
            place = homes[at].as_strided(value.shape, wanted)
            if not is_laid_out or place.data_ptr() != value.data_ptr():
                places[at] = place
        elif not is_laid_out or (is_shared and _must_yield(at, storages, homes, first_written)):
            places[at] = value.new_empty_strided(value.shape, wanted)
    return places


def _steps(tensor: Any, strides: Sequence[int]) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, strides, strict=True) if size > 1]


def _must_yield(at: int, storages: list[int], homes: dict[int, Any], first_written: int) -> bool:
    """Inductor may give a tensor and its clone the same memory, although the launch writes one of them."""
    others = [other for other, storage in enumerate(storages) if other != at and storage == storages[at]]
    return (
        bool(others)
        if at >= first_written
        else any(other >= first_written and other in homes for other in others)
    )


def _copy(target: Any, source: Any) -> None:
    """`copy_` refuses a target that is expanded."""
    distinct = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target.detach()[distinct] = source.detach()[distinct]


def _view(argument: Argument, base: Any, numbers: Iterator[int]) -> Any:
    if argument.rank is None:
        return base
    offset = (base.storage_offset() * base.element_size() + next(numbers)) // argument.dtype.itemsize
    shape, strides = tuple(islice(numbers, argument.rank)), tuple(islice(numbers, argument.rank))
    if argument.dtype == base.dtype:
        return base.as_strided(shape, strides, offset)
    return base.new_empty(0, dtype=argument.dtype).set_(base.untyped_storage(), offset, shape, strides)


def locate(mode: Any, original: Any) -> Any:
    """The home of an input, from its value before functionalisation."""
    if reinplace := sys.modules.get("torch._inductor.fx_passes.reinplace"):
        # Inductor would otherwise take this for a use of the input's old contents, and copy them.
        reinplace.META_ONLY_OPS.add(torch.ops.terrazzo.locate.default)
    home = torch.ops.terrazzo.locate(original)
    with mode:
        return PythonFunctionalizeAPI(mode).wrap_tensors(home)


def _locate(tensor: Any) -> Any:
    """A tensor at the same address that keeps the storage alive. With no elements, it aliases nothing."""
    return tensor.new_empty(0).set_(tensor.untyped_storage()[:], tensor.storage_offset(), (0,), (1,))


def _token() -> Any:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def _nothing(*arguments: Any) -> None:
    pass


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any] = _nothing, tags: Any = ()) -> None:
    """Define an operator that autograd does not see."""
    name = library.define(schema, tags=(torch.Tag.needs_exact_strides, *tags))
    library.impl(name, run, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"terrazzo::{name}", fake, lib=library)


define(
    "launch_on_storages(int plan, Tensor[] read, Tensor(a!)[] written, Tensor[] homes, SymInt[] numbers)"
    " -> ()",
    _launch,
)
define(
    "locate(Tensor input) -> Tensor",
    _locate,
    lambda tensor: tensor.new_empty(0),
    [torch.Tag.cudagraph_unsafe],
)
define("acquire_token() -> Tensor", _token, _token)
define("release_token(Tensor token) -> ()", _nothing)
library._register_effectful_op("terrazzo::acquire_token", EffectType.ORDERED)
library._register_effectful_op("terrazzo::release_token", EffectType.ORDERED)
