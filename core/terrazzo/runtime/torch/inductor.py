"""What Inductor is told about a launch, and what keeps it right where Inductor lets it write in place."""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import ForwardTokenAOTOutput, PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType
from torch._inductor import ir, lowering
from torch._inductor.codecache import FxGraphHashDetails
from torch._inductor.fx_passes import reinplace
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from terrazzo.runtime.torch import releases, storages
from terrazzo.runtime.torch.mends import give_clone, has_launch, input_updates
from terrazzo.runtime.torch.site import held

_LAUNCH = torch.ops.terrazzo.launch_on_storages.default
_FUNCTIONALIZED = torch.ops.higher_order.auto_functionalized_v2
_reinplace = reinplace.reinplace_inplaceable_ops_core
_describe = FxGraphHashDetails.__init__


@lowering.register_lowering(_LAUNCH, type_promotion_kind=None)
def _lower(index: int, read: list[Any], homes: list[Any], numbers: list[Any], *, written: list[Any]) -> Any:
    plan = held[index]
    rest, laid_out = iter(numbers[plan.strides]), []
    for at, tensor in enumerate([*read, *written]):
        strides = [*islice(rest, len(tensor.get_size()))]
        laid_out.append(
            tensor if at in plan.homed else ir.ExternKernel.require_exact_strides(tensor, strides)
        )
    for tensor, place in zip(written, laid_out[len(read) :], strict=True):
        _move(tensor, place)
    return lowering.fallback_handler(_LAUNCH)(index, laid_out[: len(read)], homes, numbers, written=written)


def _move(tensor: Any, place: Any) -> None:
    """Make `tensor` mean `place` from now on, as memory that nothing else depends on."""
    place = ir.ExternKernel.realize_input(place)
    if isinstance(V.graph.get_buffer(place.get_name()).get_output_spec(), ir.NonOwningLayout):
        place = ir.ExternKernel.copy_input(place)  # it was computed straight into the result of a `cat`
    tensor.data = place.data if isinstance(place, ir.TensorBox) else place
    # Inductor computes a value where it is used, and would do so from what the launch has written.
    V.graph.mark_buffer_mutated(tensor.get_name())


def _call_directly(node: Any, write_line: Callable[[str], None]) -> None:
    """The generated code skips PyTorch's dispatcher, which costs more than the launch does."""
    arguments = ", ".join([*node.codegen_args(), *node.codegen_kwargs()])
    write_line(f"torch.ops.terrazzo.launch_directly({arguments})")


def _reinplace_safely(graph: Any) -> None:
    """A launch that writes an input in place leaves its result there, where later writes would change it.

    So copy a result that outlives the graph. The program's own `clone` was dropped before this point.
    """
    if inputs := _inputs_behind(graph):
        _copy_escaping_results(graph, inputs)
    _reinplace(graph)


def _copy_escaping_results(graph: Any, inputs: dict[int, Any]) -> None:
    output = graph.output_node()
    views = _views_of_inputs(output)
    results = [
        node
        for at, node in enumerate(tree_leaves(output.args[0]))
        if at not in views and isinstance(node, Node)
    ]
    escaping = [(output, node) for node in results if get_node_storage(node) in inputs]
    for copy in input_updates(graph):
        target, source = copy.args[:2]
        if inputs.get(get_node_storage(source), target) is not target:
            escaping.append((copy, source))
    for user, node in dict.fromkeys(escaping):
        give_clone(user, node)


def _inputs_behind(graph: Any) -> dict[int, Any]:
    """By storage, the mutated input in which the result of a launch, or an update of that, may lie."""
    mutated = {node.args[0] for node in input_updates(graph)}
    inputs = {get_node_storage(node): node for node in mutated}
    launched: dict[int, Any] = {}
    for node in graph.nodes:
        if node.target in reinplace.inplaceable_ops:
            source, is_launch = node.args[0], False
        elif node.target is operator.getitem and node.args[0].target is _FUNCTIONALIZED:
            call, position = node.args
            bases = call.kwargs["_all_bases"]
            if (position := position - len(call.meta["val"])) < -len(bases):
                continue
            source, is_launch = bases[position], call.args[0] is _LAUNCH
        else:
            continue
        if isinstance(source, Node) and (storage := get_node_storage(source)) in inputs:
            inputs[get_node_storage(node)] = origin = source if source in mutated else inputs[storage]
            if is_launch or storage in launched:
                launched[get_node_storage(node)] = origin
    return launched


def _views_of_inputs(output: Any) -> list[int]:
    """The positions of the outputs that are views of an input in the program too."""
    roles = [role for role in output.meta.get("desc", ()) if not isinstance(role, ForwardTokenAOTOutput)]
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if not metadata or len(roles) != len(tree_leaves(output.args[0])):
        return []
    kinds = [
        isinstance(role, PlainAOTOutput) and metadata.output_info[role.idx].output_type for role in roles
    ]
    return [at for at, kind in enumerate(kinds) if kind in (OutputType.alias_of_input, OutputType.is_input)]


def _describe_for_cache(details: Any, module: Any, *arguments: Any, **keywords: Any) -> None:
    """The graph's code does not show all that `_reinplace_safely` goes by."""
    _describe(details, module, *arguments, **keywords)
    if module is not None and has_launch(module.graph):
        details.terrazzo_views_of_inputs = _views_of_inputs(module.graph.output_node())


torch.ops.terrazzo.launch_directly = storages.launch
releases.write_calls(_LAUNCH, _call_directly)
releases.print_choices()
lowering.add_layout_constraint(_LAUNCH, None)
reinplace.reinplace_inplaceable_ops_core = _reinplace_safely
FxGraphHashDetails.__init__ = _describe_for_cache
# Inductor would otherwise take this for a use of an input's old contents, and copy them.
reinplace.META_ONLY_OPS.add(torch.ops.terrazzo.locate.default)
