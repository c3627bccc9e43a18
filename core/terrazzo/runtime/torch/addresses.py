"""A tensor whose address is taken lives as long as it does in eager mode."""

from __future__ import annotations

from typing import Any

from torch._dynamo import symbolic_convert, variables

from terrazzo.runtime.torch.hooks import replace


def note_address_taken(translator: Any) -> None:
    translator.output.terrazzo_takes_addresses = True


def keep_addressed_tensors() -> None:
    """At a graph break, Dynamo frees each variable that the rest of the function does not name.

    A kernel may still reach one through a table, so a function that takes an address runs eagerly instead.
    """
    translator, address = symbolic_convert.InstructionTranslatorBase, variables.DataPtrVariable
    may_split, initialise = translator.should_compile_partial_graph, address.__init__
    current = symbolic_convert.InstructionTranslator.current_tx

    def should_compile_partial_graph(self: Any) -> bool:
        return may_split(self) and not hasattr(self.output, "terrazzo_takes_addresses")

    def take_address(self: Any, *args: Any, **kwargs: Any) -> None:
        note_address_taken(current())
        initialise(self, *args, **kwargs)

    replace(translator, should_compile_partial_graph=should_compile_partial_graph)
    replace(address, __init__=take_address)
