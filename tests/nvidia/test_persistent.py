"""The schedule `persistent`, simulated against the interpreter, with outputs that overlap the inputs."""

import os

import pytest
from terrazzo import simulator
from terrazzo.codegen.simt import ops as simt
from terrazzo.ir import ops
from terrazzo.ir.nodes import all_blocks
from terrazzo_nvidia import lowering
from terrazzo_nvidia.backend import CUDABackend
from terrazzo_nvidia.persistent import early_loads, meetings, store_waits
from terrazzo_nvidia.tma import mbarrier
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.writer import PTXWriter

from .persistent_kernels import APART, CASES, FEEDS_NEXT, IN_PLACE, Persistent
from .test_hopper_rules import altering, answering, without

POINTERS = {
    **{"schedule": "persistent", "num_stages": 3, "num_warps": 4, "left": "clamped", "right": "pointers"},
    **{"stores": ["pointers"], "before": [], "inside": "dot", "after": []},
    **{"tiles": "tiles", "trips": "0, k, 32", "outer": None, "keeps_sums": False},
}
BOXES = {"left": "host", "right": "own", "stores": ["host"]}
#: With nothing else between one store and the next to await it.
SUMS = BOXES | {"stores": ["add"], "after": ["reduction"]}
WRITES_FIRST = {"left": "pointers", "before": ["first store"]}
PRODUCER = BOXES | {"schedule": "persistent+producer", "stores": ["pointers"]}
NEW_MAPS = PRODUCER | {"stores": ["remade in a loop"]}


@pytest.fixture
def check(tmp_path, simulate, monkeypatch, capsys):
    """Checks a variant of `POINTERS`, with empty caches. ptxas must serialise no product."""
    simulate("sm90")
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TERRAZZO_VERIFY_IR", "1")
    monkeypatch.setenv("TERRAZZO_DUMP_PTXAS_LOG", "1")
    yield lambda *cases, **changes: Persistent(0, **POINTERS | changes).check(tmp_path, monkeypatch, cases)

    assert "serialized" not in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(int(os.environ.get("HOPPER_SEEDS", 2))))
def test_a_generated_loop(seed, check, tmp_path, monkeypatch):
    Persistent(seed + 1).check(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("changes", "stages"), [({}, 2), ({}, 4), (BOXES, 1), (BOXES, 3), (PRODUCER, 2)], ids=str
)
def test_ragged_short_empty_and_overlapping_tiles(changes, stages, check):
    assert "persistent" in check(*CASES, **changes, num_stages=stages).metadata.applied_schedule


@pytest.mark.parametrize(
    "changes",
    [
        {"left": "looked up"},
        {"left": "remade"},
        {"before": ["first store"]},
        {"after": ["barrier"]},
    ],
    ids=str,
)
def test_other_loops_stay_as_they_are(changes, check):
    assert check(FEEDS_NEXT, **changes).metadata.applied_schedule == ""


def test_a_cluster_stays_as_it_is(check):
    metadata = check(APART, **BOXES, num_ctas=2).metadata
    assert (metadata.cluster_size, metadata.applied_schedule) == (2, "")


def test_rings_that_leave_no_room_for_the_epilogue_are_lent_to_it(check, monkeypatch):
    needed, usual = check(APART, schedule="").metadata.shared, CUDABackend.check_shared_memory

    def with_less(backend, program):
        monkeypatch.setattr(backend, "max_shared_bytes", needed)
        usual(backend, program)

    monkeypatch.setattr(CUDABackend, "check_shared_memory", with_less)
    assert check(APART).metadata.applied_schedule == ""


def test_a_producer_meets_the_others_only_if_the_store_overlaps(check, monkeypatch):
    """Here a meeting waits for a warp that never comes."""
    meet = PTXWriter.named_barrier
    monkeypatch.setattr(PTXWriter, "named_barrier", lambda w, name, n: meet(w, name, n + 32 * (name == 2)))
    check(APART, **PRODUCER)
    with pytest.raises(simulator.SimulationError):
        check(FEEDS_NEXT, **PRODUCER)


def editing(name, edit):
    """Edits the function's body after a pass."""
    return altering(lowering, name, lambda _, program: edit(program.function.body))


def drop_early_starts(body):
    for op in body.walk():
        if op.kind is ops.if_ and any(x.kind in (simt.copy, tma.start_loads) for x in op.regions[0].ops):
            op.regions[0].ops = []


def drop_last_wait(body):
    body.ops.pop()


def drop_barriers(body):
    for block in all_blocks(body):
        block.ops = [op for op in block.ops if op.kind is not ops.barrier]


def always_apart(_, e, *rest):
    return e.scalar(ops.eq, e.const(0), 0)


#: Each with a kernel that needs it. The first two show that loads do start early where nothing overlaps.
RULES = {
    "start copies early": ({}, APART, editing("start_loads_early", drop_early_starts)),
    "start TMA loads early": (BOXES, APART, editing("start_loads_early", drop_early_starts)),
    "compare ranges": ({}, FEEDS_NEXT, altering(early_loads, "emit_apart", always_apart)),
    "compare extents": (BOXES, FEEDS_NEXT, altering(early_loads, "emit_apart", always_apart)),
    "compare before a meeting": (PRODUCER, FEEDS_NEXT, altering(meetings, "emit_apart", always_apart)),
    "pass no earlier write": (WRITES_FIRST, IN_PLACE, answering(early_loads, "writes_in", [])),
    "await early copies": ({}, APART, without("cp.async.wait", simt.wait)),
    "close before reopening": (BOXES, APART, without("mbarrier.inval", mbarrier.invalidate)),
    "commit a store": (SUMS, APART, without("bulk.commit_group", tma.store)),
    "await a store before reuse": (SUMS, APART, answering(store_waits, "_takes_buffer", False)),
    "barrier after that wait": (SUMS, APART, editing("defer_store_waits", drop_barriers)),
    "await a store before a new map": (NEW_MAPS, APART, answering(store_waits, "_rebuilds_map", False)),
    "await a store before the end": (SUMS, APART, editing("defer_store_waits", drop_last_wait)),
}


@pytest.mark.parametrize("rule", RULES)
def test_the_schedule_needs_the_rule(rule, check, monkeypatch):
    changes, case, switch_off = RULES[rule]
    switch_off(monkeypatch)
    with pytest.raises((simulator.SimulationError, AssertionError), match=r"race|wait|mbarrier|not equal"):
        check(case, **changes)


@pytest.mark.parametrize("changes", [WRITES_FIRST, SUMS, NEW_MAPS], ids=str)
def test_those_kernels_are_right_with_every_rule(changes, check):
    check(APART, IN_PLACE, **changes)
