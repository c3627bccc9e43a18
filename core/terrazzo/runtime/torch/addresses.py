"""A tensor whose address is taken lives as long as it does in eager mode."""

from __future__ import annotations

from typing import Any


def note_address_taken(translator: Any) -> None:
    translator.output.terrazzo_takes_addresses = True


def keep_addressed_tensors(translator: Any, tensor: Any) -> None:
    """At a graph break, Dynamo frees each variable that the rest of the function does not name.

    A kernel may still reach one through a table, so a function that takes an address runs eagerly instead.
    """
    may_split, data_ptr = translator.should_compile_partial_graph, tensor.method_data_ptr

    def should_compile_partial_graph(self: Any) -> bool:
        return may_split(self) and not hasattr(self.output, "terrazzo_takes_addresses")

    def method_data_ptr(self: Any, translator: Any, *args: Any, **kwargs: Any) -> Any:
        note_address_taken(translator)
        return data_ptr(self, translator, *args, **kwargs)

    translator.should_compile_partial_graph = should_compile_partial_graph
    tensor.method_data_ptr = method_data_ptr
