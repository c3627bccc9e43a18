"""Target-neutral analyses and rewrites. A pass is a function from a `Function` to a `Function`."""

from terrazzo.passes.access import Bound, MaskBounds, Strided, source_axes
from terrazzo.passes.combiners import flatten_combiners
from terrazzo.passes.dce import remove_dead_code
from terrazzo.passes.decompose import chain_rules, decompose
from terrazzo.passes.decompositions import DECOMPOSITIONS, PRIMITIVES
from terrazzo.passes.dot_sums import fuse_dot_sums
from terrazzo.passes.hoist import hoist_invariants
from terrazzo.passes.lift import lift
from terrazzo.passes.loop_offsets import carry_offsets
from terrazzo.passes.recover import recover_accesses
from terrazzo.passes.rewrite import Copier, Pass, Rule, copy_function, rewrite

__all__ = [
    "DECOMPOSITIONS",
    "PRIMITIVES",
    "Bound",
    "Copier",
    "MaskBounds",
    "Pass",
    "Rule",
    "Strided",
    "carry_offsets",
    "chain_rules",
    "copy_function",
    "decompose",
    "flatten_combiners",
    "fuse_dot_sums",
    "hoist_invariants",
    "lift",
    "recover_accesses",
    "remove_dead_code",
    "rewrite",
    "source_axes",
]
