"""Which launches Dynamo may put in its graph, and on what conditions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.utils import _get_error_on_graph_break

from terrazzo.runtime.torch import releases
from terrazzo.runtime.torch.addresses import note_address_taken
from terrazzo.runtime.torch.bases import storage_id
from terrazzo.runtime.torch.guards import guard_function, guard_storages
from terrazzo.runtime.torch.site import Site, hold, is_expanded


def _translator() -> Any:
    """None unless Dynamo is tracing. It still has one while a back end compiles the graph."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return translator if translator and not translator.output.should_exit else None


def _break_graph(reason: str) -> None:
    releases.break_graph(
        f"terrazzo cannot put this launch in a graph: {reason}.",
        hint="Allow a graph break here, by compiling without `fullgraph=True`.",
    )


def hold_local(context: Any) -> None:
    """Hold the object that the traced function calls `value`, and compile again if it is ever another."""
    variable = context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    is_object = isinstance(variable, variables.UserDefinedObjectVariable)
    if not is_object and not variable.is_python_constant():
        _break_graph("it takes an object that the compiled function has made")
    value = variable.value if is_object else variable.as_python_constant()
    side_effects = _translator().output.side_effects
    # Dynamo only pretends to set attributes, so an object that traced code made or changed lacks them.
    if value in side_effects and side_effects.has_pending_mutation(side_effects[value]):
        _break_graph(f"the compiled function has made or changed a {type(value).__name__} that it takes")
    # Dynamo's own guard on a function tests only the code, which closures share.
    if variable.source and (is_object or callable(value)):
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    hold(value)


def admit(site: Site, leaves: Sequence[Any]) -> None:
    """Break the graph at a launch that it cannot hold, or holds only at a cost. Guard any other."""
    guard_function(site.function.__name__, site.forecast.holds, site.forecast.key)
    if not (translator := _translator()):
        return
    name, effects = site.function.__name__, site.effects
    if any(leaf.is_neg() or leaf.is_conj() for leaf in leaves if isinstance(leaf, torch.Tensor)):
        _break_graph(f"{name} is given a tensor that needs `resolve_neg()` or `resolve_conj()`")
    if effects.stores_addresses:
        note_address_taken(translator)
        _break_graph(f"{name} stores a tensor's address, and in a graph a tensor has no lasting one")
    inputs = [each for each in translator.output.tracked_fakes if _is_strided(each.fake)]
    written = {storage_id(leaves[at]) for at, writes in zip(site.tensors, site.writes, strict=True) if writes}
    changed = [each for each in inputs if effects.writes_untraced or storage_id(each.fake) in written]
    if not translator.one_graph and not _get_error_on_graph_break():
        if effects.is_untraced:
            _break_graph(f"{name} follows addresses that are not its arguments")
        storages = [storage_id(each.fake) for each in changed]
        if len(set(storages)) < len(storages) or any(is_expanded(each.fake) for each in changed):
            _break_graph(f"{name} writes memory that the function's inputs show more than once")
    changed += [each for each in inputs if not each.fake.is_inference() and each.fake._version]
    if changed:
        guard_storages({releases.source_name(each.source) for each in changed})


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch._subclasses.FakeTensor) and value.layout is torch.strided
