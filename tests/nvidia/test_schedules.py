"""The option `schedule`, and tiles that are split between warpgroups, simulated against the interpreter."""

import itertools
import os
import re

import pytest
import terrazzo
from terrazzo import simulator
from terrazzo.codegen.simt import ops as simt
from terrazzo.codegen.simt.passes.pipelining import chains, skewing
from terrazzo.plugin import OptionError
from terrazzo_nvidia import producer_queues, tools
from terrazzo_nvidia.tma import mbarrier
from terrazzo_nvidia.wgmma import turns, waits

from .chained_kernels import OBSTACLES, Chained
from .test_hopper_rules import TRY_WAIT, altering, answering, release_early, with_no_barrier, without

ATTENTION = {
    **{"schedule": "overlap", "num_stages": 3, "num_warps": 4, "rows": 64, "k": "host", "v": "own"},
    **{"between": [], "after": [], "obstacle": None, "trips": "0, n, 32", "outer": None, "v_first": False},
}
POINTERS = {"k": "pointers", "v": "carried"}
PINGPONG = {"schedule": "pingpong", "rows": 128}
ALL = "overlap+pingpong+producer"


@pytest.fixture
def check(tmp_path, simulate, monkeypatch, capsys):
    """Checks a variant of `ATTENTION`, with empty caches. ptxas must serialise no product."""
    simulate("sm90")
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TERRAZZO_VERIFY_IR", "1")
    monkeypatch.setenv("TERRAZZO_DUMP_PTXAS_LOG", "1")
    yield lambda *lengths, **changes: Chained(0, **ATTENTION | changes).check(tmp_path, monkeypatch, *lengths)

    assert "serialized" not in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(int(os.environ.get("HOPPER_SEEDS", 4))))
def test_a_generated_loop(seed, check, tmp_path, monkeypatch):
    Chained(seed).check(tmp_path, monkeypatch)


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("changes", "applied"), [({}, "overlap"), (POINTERS, "overlap"), (PINGPONG, ALL)], ids=str
)
def test_each_number_of_stages(changes, applied, stages, check):
    assert check(**changes, num_stages=stages).metadata.applied_schedule == applied


@pytest.mark.parametrize(
    ("changes", "applied", "warps"),
    [
        ({"schedule": ""}, "", 4),
        ({"schedule": "producer"}, "producer", 5),
        ({"schedule": "producer", "rows": 128}, "producer", 12),
        ({"schedule": "pingpong"}, "overlap+producer", 5),
        (PINGPONG | POINTERS | {"outer": "for _ in range(rounds):"}, ALL, 12),
        (PINGPONG | {"k": "wrapped", "v": "narrow"}, "overlap", 4),
        (PINGPONG | {"obstacle": "store"}, "", 4),
        *(({"obstacle": name}, "", 4) for name in OBSTACLES),
        # A tile that both dots read holds two slots.
        ({"v": None, "num_stages": 2}, "", 4),
        ({"v": None, "k": "pointers"}, "overlap", 4),
        (PINGPONG | {"v": None, "num_stages": 2, "outer": "twice"}, ALL, 12),
    ],
    ids=str,
)
def test_the_metadata_says_what_applied(changes, applied, warps, check):
    metadata = check([0, 183], **changes).metadata
    assert (metadata.applied_schedule, metadata.num_warps) == (applied, warps)


def test_the_softmax_runs_under_the_second_product_in_the_machine_code(check):
    kernel = check([9], **PINGPONG)
    found = re.findall(r"HGMMA|BAR\.\w+|DEPBAR.LE gsb0, 0x\d|FMNMX", kernel.asm["sass"])
    outline = " ".join(name for name, _ in itertools.groupby(found))
    assert "gsb0, 0x0 BAR.SYNC HGMMA BAR.ARV DEPBAR.LE gsb0, 0x1 FMNMX DEPBAR.LE gsb0, 0x0" in outline
    assert "gsb0, 0x0 FMNMX" not in outline.partition("BAR.ARV DEPBAR.LE gsb0, 0x1")[2]


def test_an_overlap_that_ptxas_serialises_is_given_up(check, monkeypatch):
    def complain(output, _, arguments, files, *rest):
        overlaps = b"wait_group.sync.aligned 1" in files["kernel.ptx"] and b"arrive" in files["kernel.ptx"]
        return output._replace(stderr="instructions are serialized") if overlaps else output

    altering(tools.Ptxas, "run", complain)(monkeypatch)
    assert check([64], **PINGPONG).metadata.applied_schedule == "producer"


def test_other_chips_accept_it(check, simulate):
    simulate("sm80")
    assert check([64], **PINGPONG).metadata.applied_schedule == ""
    simulate("gfx942")
    check([64], **PINGPONG)


@pytest.mark.parametrize("schedule", ["fastest", "overlap,producer", 1, ["overlap"]])
def test_an_unknown_schedule_is_refused(schedule, check):
    with pytest.raises(OptionError, match=r"schedule must be one of .*'overlap', .*'producer'"):
        check(schedule=schedule)


@pytest.mark.parametrize(
    ("knob", "times", "chosen", "tried"),
    [
        ("0", {}, "", [""]),
        ("1", {}, "", ["", "overlap", "overlap+producer", "producer", "tma"]),
        ("1", {"producer": 2, "overlap+producer": 1}, "overlap+producer", None),
    ],
)
def test_a_knob_has_the_autotuner_try_those_that_apply(
    knob, times, chosen, tried, check, tmp_path, monkeypatch
):
    monkeypatch.setenv("TERRAZZO_AUTOTUNE_SCHEDULES", knob)
    generated, ran = Chained(0, **ATTENTION), []
    kernel = generated.load_kernel(tmp_path)

    def do_bench(launch, quantiles):
        launch()
        return times.get(ran[-1], 3)

    def watched(*args, **kwargs):
        compiled = run(*args, **kwargs)
        ran.extend([] if kwargs["warmup"] else [compiled.metadata.applied_schedule])
        return compiled

    run, kernel.run = kernel.run, watched
    configs = [terrazzo.Config({}, num_stages=stages) for stages in (2, 3)]
    out, compiled = generated.run(terrazzo.autotune(configs, ["n"], do_bench=do_bench)(kernel), 64, {})
    assert compiled.metadata.applied_schedule == chosen
    assert tried is None or sorted(set(ran)) == tried
    assert (out == generated.run(kernel, 64, {})[0]).all()


def unless_inherited(found, _, running, count):
    return [] if any(x.inherited and x.sum for x in running) else found


RULES = {
    "recount the groups of copies": (POINTERS | {"v": None}, answering(skewing, "_recount_waits", None)),
    "refill after the last reader": ({"v": None}, answering(chains, "_fills", False)),
    "await the last trip's product": ({}, altering(waits._Waits, "_wait_for", unless_inherited)),
    "await this trip's product": ({}, answering(waits._Waits, "_takes_sum", False)),
    "barrier before a product": (
        POINTERS | {"rows": 128, "num_warps": 8, "v": None},
        with_no_barrier(waits.mma_async),
    ),
    "await a group of copies": (POINTERS, without("cp.async.wait", simt.wait)),
    "await a TMA load": ({}, without(TRY_WAIT, mbarrier.wait)),
    "release a slot": (PINGPONG, without("mbarrier.arrive", producer_queues.release)),
    "await a full slot": (PINGPONG, without(TRY_WAIT, producer_queues.receive)),
    "await an empty slot": (PINGPONG, without(TRY_WAIT, producer_queues.send)),
    "keep a slot that both stages read": (PINGPONG | {"v": None}, release_early),
    "give the first turn": (PINGPONG, without("barrier.cta", turns.first_turn)),
    "await a turn": (PINGPONG, without("barrier.cta", turns.await_turn)),
    "pass a turn": (PINGPONG, without("barrier.cta", turns.pass_turn)),
    "no turns over a barrier": (PINGPONG | {"v": "paged"}, answering(turns, "_runs_apart", True)),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_schedule_needs_the_rule(rule, check, monkeypatch):
    changes, switch_off = RULES[rule]
    switch_off(monkeypatch)
    with pytest.raises((simulator.RaceError, simulator.DivergenceError, simulator.UninitializedReadError)):
        check([183], **changes)
