"""Target-neutral analyses and rewrites. A pass is a function from a `Function` to a `Function`."""

from terrazzo.passes.dce import remove_dead_code
from terrazzo.passes.decompose import chain_rules, decompose
from terrazzo.passes.rewrite import Copier, Pass, Rule, copy_function, rewrite

__all__ = [
    "Copier",
    "Pass",
    "Rule",
    "chain_rules",
    "copy_function",
    "decompose",
    "remove_dead_code",
    "rewrite",
]
