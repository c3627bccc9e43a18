"""Target-neutral analyses and rewrites. A pass is a function from a `Function` to a `Function`."""

from terrazzo.passes.access import ACCESSES, Bound, MaskBounds, Strided, source_axes
from terrazzo.passes.combiners import flatten_combiners, identity_of, single_combiner
from terrazzo.passes.dce import remove_dead_code
from terrazzo.passes.decompose import chain_rules, decompose
from terrazzo.passes.decompositions import DECOMPOSITIONS, PRIMITIVES, decompose_optional_ops
from terrazzo.passes.dot_sums import fuse_dot_sums
from terrazzo.passes.hoist import hoist_invariants
from terrazzo.passes.idioms import index_along, reduce_all
from terrazzo.passes.lift import lift
from terrazzo.passes.loop_offsets import carry_offsets
from terrazzo.passes.recover import recover_accesses
from terrazzo.passes.rewrite import Copier, Pass, Rule, copy_function, rewrite
from terrazzo.passes.users import find_users
from terrazzo.passes.waiting import may_wait

__all__ = [
    "ACCESSES",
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
    "decompose_optional_ops",
    "find_users",
    "flatten_combiners",
    "fuse_dot_sums",
    "hoist_invariants",
    "identity_of",
    "index_along",
    "lift",
    "may_wait",
    "recover_accesses",
    "reduce_all",
    "remove_dead_code",
    "rewrite",
    "single_combiner",
    "source_axes",
]
