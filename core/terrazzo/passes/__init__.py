"""Target-neutral analyses and rewrites. A pass is a function from a `Function` to a `Function`."""

from terrazzo.passes.combiners import flatten_combiners
from terrazzo.passes.dce import remove_dead_code
from terrazzo.passes.decompose import chain_rules, decompose
from terrazzo.passes.decompositions import DECOMPOSITIONS, PRIMITIVES
from terrazzo.passes.lift import lift
from terrazzo.passes.rewrite import Copier, Pass, Rule, copy_function, rewrite

__all__ = [
    "DECOMPOSITIONS",
    "PRIMITIVES",
    "Copier",
    "Pass",
    "Rule",
    "chain_rules",
    "copy_function",
    "decompose",
    "flatten_combiners",
    "lift",
    "remove_dead_code",
    "rewrite",
]
