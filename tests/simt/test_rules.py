"""With any one rule for barriers or waits switched off, a generated kernel fails in the simulator.

Each rule has a seed that shows it, which is tried first. Those of `wgmma` and TMA are in `tests/nvidia`.
"""

import functools

import pytest
from terrazzo import simulator

from ..differential.planted import SIMT, planted
from . import divisions, loops, orders, recurrences
from .test_generated import run, run_chain, run_to_assertion

CHAINS = run_chain
LOOPS, ORDERS, DIVISIONS = (functools.partial(run, generator) for generator in (loops, orders, divisions))
RECURRENCES = functools.partial(run, recurrences)

_SHARED = "return (earlier.writes or later.writes) and overlap"
_GLOBAL = "elif _global_conflict(old, new):"
_ORDERING = "(earlier.acquires or later.releases)"
_TRIPS = "self._around[op] = _in_next_trip(states[-1], op)"
_LOOP_END = "return states[0] if op.kind is ops.while_ else pending | states[0]"
_ATOMIC = "return [_Global(roots, pointers, op.kind.writes, exclusive, acquires, releases, unwritten)]"


def _shared_unless(condition):
    return "passes.barriers", _SHARED, f"{_SHARED} and not ({condition})"


def _global_unless(condition):
    return "passes.barriers", _GLOBAL, f"{_GLOBAL[:-1]} and not ({condition}):"


#: The module, the rule's text, what takes its place, and a generator and a seed.
RULES = {
    # Shared memory
    "a read after a write": (*_shared_unless("not later.writes"), CHAINS, 0),
    "a write after a read": (*_shared_unless("not earlier.writes"), LOOPS, 3),
    "memory that another buffer had": (*_shared_unless("earlier[:2] != later[:2]"), LOOPS, 0),
    "scratch space that is still being read": (
        "passes.barriers",
        "frozenset([self._region_of(op, writes=False)])",
        "frozenset()",
        CHAINS,
        6,
    ),
    "a buffer in the next trip": (
        "passes.barriers",
        _TRIPS,
        _TRIPS + "; self._around[op] -= {x for x in states[-1] if type(x) is _Shared}",
        LOOPS,
        4,
    ),
    "within a conversion": (
        "emitter.moves",
        "written, first)\n        context.w.barrier()",
        "written, first)\n        pass",
        CHAINS,
        3,
    ),
    "between the rounds of a conversion": ("emitter.moves", "if first:", "if False:", CHAINS, 30),
    "within a scan": ("emitter.scans", "self.w.barrier()", "pass", CHAINS, 9),
    "after a histogram is cleared": (
        "emitter.collective",
        "w.barrier()\n    for k",
        "pass\n    for k",
        CHAINS,
        12,
    ),
    "before a histogram is read": (
        "emitter.collective",
        "w.barrier()\n    return [counts",
        "pass\n    return [counts",
        CHAINS,
        12,
    ),
    # Control flow
    "what a branch that was taken leaves": (
        "passes.barriers",
        "pending = taken | skipped",
        "pending = skipped",
        ORDERS,
        70,
    ),
    "what the other branch leaves": (
        "passes.barriers",
        "pending = taken | skipped",
        "pending = taken",
        ORDERS,
        11,
    ),
    "before a loop": (
        "passes.barriers",
        "pending = self._fence(op, pending, inside, None)",
        "pending = frozenset()",
        ORDERS,
        26,
    ),
    "what a for leaves": ("passes.barriers", _LOOP_END, _LOOP_END.replace(" | states[0]", ""), ORDERS, 1),
    "what the condition of a while leaves": (
        "passes.barriers",
        _LOOP_END,
        _LOOP_END.replace("states[0] if", "pending if"),
        ORDERS,
        26,
    ),
    # Rings
    "the wait for a slot": (
        "passes.pipelining.thread_copy",
        "pending=pending)",
        "pending=pending + 1)",
        LOOPS,
        0,
    ),
    "the wait after the loop": ("passes.pipelining.thread_copy", "pending=0)", "pending=9)", LOOPS, 0),
    "the commit of a group": ("passes.pipelining.thread_copy", "e.add(simt.commit, ())", "pass", LOOPS, 0),
    "after the wait for a slot": (
        "passes.barriers",
        "left = self._shared(op, op.kind.buffers.ends)",
        "left = []",
        LOOPS,
        7,
    ),
    "before a slot is filled again": (
        "passes.barriers",
        "shared = self._shared(op, op.kind.buffers.starts)",
        "shared = []",
        LOOPS,
        7,
    ),
    "a ring that threads share": (
        "passes.barriers",
        "op if op in self._private else None",
        "op if op.kind is simt.ring else None",
        LOOPS,
        6,
    ),
    "a copy after a store": (
        "passes.barriers",
        "if op.kind is simt.copy else shared",
        "if False else shared",
        ORDERS,
        52,
    ),
    "a store after a copy": ("passes.barriers", "if op.kind is simt.wait:", "if False:", ORDERS, 52),
    # Global memory
    "a load after a store": (*_global_unless("not new.writes"), ORDERS, 3),
    "a store after a load": (*_global_unless("not old.writes"), ORDERS, 2),
    "a store after a store": (*_global_unless("old.writes and new.writes"), ORDERS, 1),
    "different arguments": (*_global_unless("old.roots != new.roots"), ORDERS, 3),
    "an access in the next trip": (*_global_unless("old.moved"), ORDERS, 3),
    "pointers that have moved": ("passes.barriers", "return earlier.moved or not", "return not", ORDERS, 33),
    "elements with one address": ("passes.barriers", '"distinct" in op.notes and ', "", ORDERS, 21),
    "copies of an element": (
        "passes.barriers",
        " and (acts_once(op) or not layout.copy_mask)",
        "",
        ORDERS,
        4,
    ),
    "atomics on tiles": (
        "passes.barriers",
        _ATOMIC,
        f"{_ATOMIC} * (ordering is None or layout.size == 1)",
        ORDERS,
        1,
    ),
    "after an acquire": ("passes.barriers", _ORDERING, "later.releases", ORDERS, 376),
    "before a release": ("passes.barriers", _ORDERING, "earlier.acquires", ORDERS, 167),
    # Assertions
    "after an assertion": ("emitter.debug", "w.barrier()", "pass", run_to_assertion, 0),
    "no load ahead of synchronisation": (
        "passes.pipelining.loops",
        "(op.kind in _FENCES and must_run(op))",
        "False",
        run_to_assertion,
        0,
    ),
    # Tests at run time
    "a loop whose arguments overlap": (
        "passes.barriers",
        "[_barrier_unless(apart, op.span)]",
        "[]",
        ORDERS,
        10,
    ),
    "a loop whose trips overlap": (
        "analysis.footprints",
        ">= extent + _pointee_bytes(pointers)",
        ">= 0",
        ORDERS,
        33,
    ),
    "no load ahead of a store that may reach it": (
        "passes.pipelining",
        "loop.guard(loads)",
        "pass",
        ORDERS,
        107,
    ),
    "no read ahead where a refetch follows": (
        "passes.pipelining.loops",
        "live if self._loop.apart is None else",
        "live if True else",
        RECURRENCES,
        87,
    ),
    "a refetch follows the last write": (
        "passes.pipelining.refetching",
        "start = position + 1",
        "pass",
        RECURRENCES,
        0,
    ),
    "before a refetch": (
        "passes.pipelining.refetching",
        "e.add(ops.barrier, ())\n    fetched",
        "pass\n    fetched",
        RECURRENCES,
        15,
    ),
    "after a refetch": (
        "passes.pipelining.refetching",
        "e.add(ops.barrier, ())\n    usual",
        "pass\n    usual",
        ORDERS,
        162,
    ),
    "the wait before a refill": (
        "passes.pipelining.thread_copy",
        "self.close(e, channel)  #",
        "pass  #",
        RECURRENCES,
        0,
    ),
    "the wait for a refill": (
        "passes.pipelining.thread_copy",
        "live)\n        self.close(e, channel)",
        "live)\n        pass",
        RECURRENCES,
        5,
    ),
    "a dividend that is negative": (
        "emitter.narrow",
        "w.op(ops.le, 0, x)",
        "w.op(ops.le, x, x)",
        DIVISIONS,
        0,
    ),
    "a divisor of zero": ("emitter.narrow", "w.op(ops.ne, x, 0)", "w.op(ops.eq, x, x)", DIVISIONS, 2),
}


def fails(kernel, seed):
    try:
        kernel(seed)
    except (simulator.SimulationError, AssertionError):
        return True
    return False


@pytest.mark.parametrize("rule", RULES)
def test_a_generated_kernel_needs_the_rule(rule):
    module, right, wrong, kernel, known = RULES[rule]
    with planted(f"{SIMT}.{module}", right, wrong):
        seed = next((seed for seed in (known, *range(300)) if fails(kernel, seed)), None)
    assert seed is not None
    kernel(seed)
