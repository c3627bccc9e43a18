"""The operator `terrazzo::launch`, and the rule that restates it in terms of whole storages."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import chain, compress, islice, permutations
from typing import Any

import torch
from torch._C._functionalization import apply_view_meta_sequence, get_view_meta_sequence
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from terrazzo.errors import TerrazzoError
from terrazzo.runtime.torch_graph import bases, mends, storages
from terrazzo.runtime.torch_graph.bases import Base
from terrazzo.runtime.torch_graph.site import Site, has_strides, held, hold
from terrazzo.runtime.torch_graph.storages import Argument, Plan


def call(index: int, leaves: Sequence[Any], grids: list[Any], strides: list[Any]) -> None:
    """`strides` are those of the tensors as the program sees them, and may have told the kernel."""
    site = held[index]
    tensors = [leaves[at] for at in site.tensors]
    read = [tensor for tensor, writes in zip(tensors, site.writes, strict=True) if not writes]
    numbers = [leaves[at] for at in site.sizes] + [extent for grid in grids for extent in grid]
    seen = zip(tensors, strides, site.knows_strides, strict=True)
    told = [stride for tensor, each, is_known in seen for stride in (each if is_known else tensor.stride())]
    torch.ops.terrazzo.launch(index, read, [*compress(tensors, site.writes)], numbers, told)


def _in_order(site: Site, read: list[Any], written: list[Any]) -> list[Any]:
    sources = iter(read), iter(written)
    return [next(sources[writes]) for writes in site.writes]


def _run(index: int, read: list[Any], written: list[Any], numbers: list[int], strides: list[int]) -> None:
    held[index].run(_in_order(held[index], read, written), numbers)


def _functionalize(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> None:
    index, read, written, numbers, strides = args
    site, rest = held[index], iter(strides)
    views = _in_order(site, read, written)
    told = [[*islice(rest, view.ndim)] for view in views]
    owners = [bases.base_of(mode, view) for view in views]
    with disable_proxy_modes_tracing():
        reach = _Reach(site, owners, bases.inputs(mode))
    with mode:
        carriers = [_carrier(base.tensor) for base in reach.bases]
    layouts, arguments = _describe(site, carriers, reach, owners, views, told)
    plan = Plan(site, arguments, [*map(reach.position, reach.homed)], len(reach.bases), len(numbers))
    homes = [storages.locate(mode, _carrier(base.original)) for base in reach.homed]
    with mode:
        # An operator cannot both mutate and be an ordered effect, so it mutates a token between two effects.
        tokens = [torch.ops.terrazzo.acquire_token()] if reach.has_hidden_effects else []
        tensors = carriers[: len(reach.read)], carriers[len(reach.read) :] + tokens
        torch.ops.terrazzo.launch_on_storages(hold(plan), *tensors, homes, [*numbers, *layouts])
        for token in tokens:
            torch.ops.terrazzo.release_token(token)
    for base in reach.written:
        base.tensor.mark_mutation_hidden_from_autograd()


def _carrier(base: Any) -> Any:
    """Inductor cannot compile an operator that mutates, if it takes a type that Inductor has no code for."""
    lowering = sys.modules.get("torch._inductor.lowering")
    if base.is_complex():
        carrier = torch.view_as_real(base.conj() if base.is_conj() else base)
    elif base.element_size() == 1 and lowering and lowering.unsupported_input_tensor(base):
        carrier = base.view(torch.uint8)
    else:
        return base
    carrier._inference_mode_base = None  # or PyTorch would give the operator `base` after all
    return carrier


class _Reach:
    """The bases that a launch may touch: its arguments', and any input that lies in the same memory."""

    def __init__(self, site: Site, owners: list[Base], inputs: list[Base]) -> None:
        effects = site.effects
        written = {base.storage for base in compress(owners, site.writes)}
        if effects.writes_untraced:
            written |= {base.storage for base in inputs}
        if not effects.is_untraced:
            inputs = [base for base in inputs if any(base.storage == owner.storage for owner in owners)]
        distinct = {id(base): base for base in owners + inputs}.values()
        self.read = [base for base in distinct if base.storage not in written]
        self.written = [base for base in distinct if base.storage in written]
        self.bases = self.read + self.written

        changed = written | {base.storage for base in inputs if base.is_mutated}
        copied = [base for base in inputs if base.storage in changed]
        #: The inputs of which the graph may hold a copy, and for which a copy will not do.
        self.homed = [base for base in copied if effects.is_untraced or not bases.is_whole(base.original)]
        writes_at_home = any(base.storage in written for base in self.homed)
        #: Whether the launch does more than give new values to `written`.
        self.has_hidden_effects = effects.reports or effects.is_untraced or writes_at_home or not written

    def position(self, base: Base) -> int:
        return [*map(id, self.bases)].index(id(base))


def _describe(
    site: Site,
    carriers: list[Any],
    reach: _Reach,
    owners: list[Base],
    views: list[Any],
    told: list[list[Any]],
) -> tuple[list[Any], list[Argument]]:
    """The numbers and the arguments that `storages` makes the kernel's tensors from."""
    layouts: list[Any] = []
    placed: dict[int, tuple[Any, Any]] = {}
    for base, carrier in zip(reach.bases, carriers, strict=True):
        mine = [at for at, owner in enumerate(owners) if owner is base]
        whole, *parts = _lay_out(
            site, base.original, [carrier, *[views[at] for at in mine]], [told[at] for at in mine]
        )
        layouts += whole.stride()
        placed |= {at: (whole, part) for at, part in zip(mine, parts, strict=True)}
    arguments = []
    for at, (view, base) in enumerate(zip(views, owners, strict=True)):
        (whole, part), position = placed[at], reach.position(base)
        rank = None if view is carriers[position] else view.ndim
        arguments.append(Argument(position, rank, view.dtype))
        if rank is not None:
            layouts += [_byte_offset(part) - _byte_offset(whole), *part.shape, *part.stride()]
    return layouts, arguments


def _byte_offset(tensor: Any) -> Any:
    return tensor.storage_offset() * tensor.element_size()


def _lay_out(site: Site, original: Any, views: list[Any], told: list[list[Any]]) -> list[Any]:
    """Fake tensors with the layouts that a base, `views[0]`, and its views have in eager mode.

    The functional form of an operator, such as `masked_fill` for `masked_fill_`, may choose other strides,
    and so may all that follows from it. So replay the views on a base that gives the strides that were seen.
    """
    chains = [get_view_meta_sequence(view.elem) for view in views]

    def replay(order: tuple[int, ...] | None) -> list[Any]:
        start = original
        if order is not None:
            with original.fake_mode:
                start = torch.empty_permuted(start.shape, order, dtype=start.dtype, device=start.device)
        return [apply_view_meta_sequence(start, steps) for steps in chains]

    def fits(order: tuple[int, ...] | None) -> bool:
        try:
            with disable_proxy_modes_tracing():
                return all(map(has_strides, replay(order)[1:], told))
        except (RuntimeError, ValueError):  # a `view` in the chain does not take these strides
            return False

    for order in chain([None], permutations(range(original.ndim))):
        if fits(order):
            return replay(order)
    raise TerrazzoError(
        f"torch.compile has changed the strides of an argument of {site.function.__name__}. Make the "
        "argument contiguous, or launch from a function decorated with `torch.compiler.disable`"
    )


mends.mend()
storages.define(
    "launch(int site, Tensor[] read, Tensor(a!)[] written, SymInt[] numbers, SymInt[] strides) -> ()", _run
)
torch.library.register_torch_dispatch(
    "terrazzo::launch", FunctionalTensorMode, _functionalize, lib=storages.library
)
