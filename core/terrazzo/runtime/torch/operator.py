"""The operator `terrazzo::launch`, and the rule that restates it in terms of whole storages."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, compress, islice, permutations
from typing import Any, NamedTuple

import torch
from torch._C._functionalization import apply_view_meta_sequence, get_view_meta_sequence
from torch._subclasses.functional_tensor import PythonFunctionalizeAPI
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from terrazzo.errors import TerrazzoError
from terrazzo.runtime.torch import bases, mends, storages
from terrazzo.runtime.torch.bases import Base
from terrazzo.runtime.torch.site import Site, axis_order, has_strides, held, hold
from terrazzo.runtime.torch.storages import Plan, View


def call(index: int, leaves: Sequence[Any], grids: list[Any], strides: list[Any]) -> None:
    """`strides` are those of the tensors as the program sees them, and may have told the kernel."""
    site = held[index]
    tensors = site.tensors_among(leaves)
    read = [tensor for tensor, writes in zip(tensors, site.writes, strict=True) if not writes]
    numbers = site.numbers(leaves) + [extent for grid in grids for extent in grid]
    seen = zip(tensors, strides, site.knows_strides, strict=False)  # floats come last, and have no axes
    told = [stride for tensor, each, is_known in seen for stride in (each if is_known else tensor.stride())]
    written = [*compress(tensors, site.writes)]
    torch.ops.terrazzo.launch(index, read, numbers, told, written=written)
    # `torch.cond` and its like fail on a positional list that is mutated, and do not look at keywords.
    for tensor in written if get_proxy_mode() else ():
        torch.ops.terrazzo.mark_written(tensor)


def _in_order(site: Site, read: list[Any], written: list[Any]) -> list[Any]:
    sources = iter(read), iter(written)
    return [next(sources[writes]) for writes in site.writes]


def _run(index: int, read: list[Any], numbers: list[Any], strides: list[int], written: list[Any]) -> None:
    held[index].run(_in_order(held[index], read, written), numbers)


class _Argument(NamedTuple):
    position: int
    tensor: Any
    base: Base
    #: As the program sees them.
    strides: list[Any]


def _functionalize(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> None:
    index, read, numbers, strides = args
    site, rest = held[index], iter(strides)
    arguments = [
        _Argument(position, tensor, bases.base_of(mode, tensor), [*islice(rest, tensor.ndim)])
        for position, tensor in enumerate(_in_order(site, read, kwargs["written"]))
    ]
    with disable_proxy_modes_tracing():
        reach = _Reach(site, [argument.base for argument in arguments], bases.inputs(mode))
    if "torch._inductor.lowering" in sys.modules:  # it is slow to import, and other back ends need none of it
        from terrazzo.runtime.torch import inductor  # noqa: F401
    for base in reach.homed:
        if base.home is None:
            _give_home(mode, base, is_crowded=reach.is_written_with_others(base))
    with mode:
        carriers = [_carrier(base.tensor) for base in reach.bases]
    plan, numbers = _plan(site, reach, carriers, arguments, numbers)
    read, written = carriers[: len(reach.read)], carriers[len(reach.read) :]
    # AOTAutograd may merge inputs after the trace in which it counts effects, and still expects one then.
    is_ordered = reach.has_hidden_effects or (reach.writes_an_input and bool(mode._tokens))
    order: Any = _ordered(mode) if is_ordered else nullcontext([])
    with mode, order as tokens:
        homes = [base.home for base in reach.homed]
        torch.ops.terrazzo.launch_on_storages(hold(plan), read, homes, numbers, written=written + tokens)
    for base in reach.written:
        base.tensor.mark_mutation_hidden_from_autograd()


def _give_home(mode: Any, base: Base, is_crowded: bool) -> None:
    home = torch.ops.terrazzo.locate(_carrier(base.original))
    with mode:
        base.home = PythonFunctionalizeAPI(mode).wrap_tensors(home)
        if is_crowded:
            # Of the inputs in one storage, Inductor would let a launch write only one in place.
            torch.ops.terrazzo.separate(base.tensor)
            base.tensor.mark_mutation_hidden_from_autograd()


@contextmanager
def _ordered(mode: Any) -> Iterator[list[Any]]:
    """An operator cannot both mutate and be an effect, so a launch mutates a token between two effects.

    The effects keep it alive. Inductor may reorder them, so each token is also made from the one before.
    """
    latest = vars(mode).setdefault("_terrazzo_tokens", {})
    graph = get_proxy_mode(), torch._C._current_graph_task_id()  # a backward pass is a graph of its own
    latest[graph] = token = torch.ops.terrazzo.acquire_token(latest.get(graph))
    yield [token]
    torch.ops.terrazzo.release_token(token)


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
        distinct = dict.fromkeys(owners + inputs)
        self.read = [base for base in distinct if base.storage not in written]
        self.written = [base for base in distinct if base.storage in written]
        self.bases = self.read + self.written

        changed = written | {base.storage for base in inputs if base.may_be_copy}
        copied = [base for base in inputs if base.storage in changed]
        #: The inputs of which the graph may hold a copy, and for which a copy will not do.
        self.homed = [base for base in copied if effects.is_untraced or not bases.is_whole(base.original)]
        self.writes_an_input = any(base.storage in written for base in inputs)
        writes_at_home = any(base.storage in written for base in self.homed)
        #: Whether the launch does more than give new values to `written`.
        self.has_hidden_effects = effects.reports or effects.is_untraced or writes_at_home or not written

    def is_written_with_others(self, base: Base) -> bool:
        return base in self.written and sum(other.storage == base.storage for other in self.written) > 1


def _plan(
    site: Site, reach: _Reach, carriers: list[Any], arguments: list[_Argument], numbers: list[Any]
) -> tuple[Plan, list[Any]]:
    """How to make the kernel's tensors from the bases, and the site's numbers with those that this takes."""
    numbers, strides = [*numbers], list[Any]()
    tensors: dict[int, tuple[int, View | None]] = {}

    def add(more: Sequence[Any]) -> slice:
        numbers.extend(more)
        return slice(len(numbers) - len(more), len(numbers))

    for position, (base, carrier) in enumerate(zip(reach.bases, carriers, strict=True)):
        mine = [argument for argument in arguments if argument.base is base]
        whole, *parts = _lay_out(site, base.original, carrier, mine)
        strides += whole.stride()
        for argument, part in zip(mine, parts, strict=True):
            view = None
            if argument.tensor is not carrier:
                offset = add([_byte_offset(part) - _byte_offset(whole)]).start
                view = View(argument.tensor.dtype, offset, add(part.shape), add(part.stride()))
            tensors[argument.position] = position, view
    in_order = [tensors[at] for at in range(len(arguments))]
    return Plan(site, in_order, [*map(reach.bases.index, reach.homed)], add(strides)), numbers


def _byte_offset(tensor: Any) -> Any:
    return tensor.storage_offset() * tensor.element_size()


def _lay_out(site: Site, original: Any, base: Any, arguments: list[_Argument]) -> list[Any]:
    """Fake tensors with the layouts that a base and its views have in eager mode.

    The functional form of an operator, such as `masked_fill` for `masked_fill_`, may choose other strides,
    and so may all that follows from it. So replay the views on a base that gives the strides that were seen.
    """
    views, told = [each.tensor for each in arguments], [each.strides for each in arguments]
    chains = [get_view_meta_sequence(view.elem) for view in (base, *views)]

    def replay(order: tuple[int, ...] | None) -> list[Any]:
        # Avoid `original`, since Inductor may replace that with an equal tensor at another offset.
        start, options = original, {"dtype": original.dtype, "device": original.device}
        with original.fake_mode:
            if order is not None:
                start = torch.empty_permuted(original.shape, order, **options)
            elif statically_known_true(original.storage_offset() == 0):
                start = torch.empty_strided(original.shape, original.stride(), **options)
        return [apply_view_meta_sequence(start, steps) for steps in chains]

    def fits(order: tuple[int, ...] | None) -> bool:
        try:
            with disable_proxy_modes_tracing():
                return all(map(has_strides, replay(order)[1:], told))
        except (RuntimeError, ValueError):  # a `view` in the chain does not take these strides
            return False

    traced = {site.axis_orders[each.position] for each in arguments} - {None, axis_order(original)}
    likely = [order for order in traced if order and len(order) == original.ndim]
    for order in chain(likely, [None], permutations(range(original.ndim))):
        if fits(order):
            return replay(order)
    raise TerrazzoError(
        f"torch.compile has changed the strides of an argument of {site.function.__name__}. Make the "
        "argument contiguous, or launch from a function decorated with `torch.compiler.disable`"
    )


def _refuse_functionalization(index: int, *arguments: Any, **keywords: Any) -> None:
    raise TerrazzoError(
        f"`torch.func.functionalize` cannot express a launch of {held[index].function.__name__}. PyTorch "
        "uses it where `torch.cond` or `nested_compile_region` writes an operand, so write a clone instead"
    )


def _count_as_written(tensor: Any) -> None:
    """Some releases find what a branch of `torch.cond` writes by running its graph and comparing versions."""
    if not get_proxy_mode():
        torch.autograd.graph.increment_version(tensor)


mends.mend()
storages.define(
    "launch(int site, Tensor[] read, Scalar[] numbers, SymInt[] strides, *, Tensor(a!)[] written) -> ()",
    _run,
    functionalize=_functionalize,
)
storages.library.impl("launch", _refuse_functionalization, "Functionalize")
storages.define(
    "mark_written(Tensor(a!) tensor) -> ()",
    storages.nothing,
    _count_as_written,
    functionalize=storages.nothing,
)
