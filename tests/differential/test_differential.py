"""The quick run. `python -m tests.differential FIRST_SEED COUNT` makes a long one, and shrinks what fails."""

import os

import pytest
from terrazzo import passes
from terrazzo.ir import ops

from .cases import Case, Pointer
from .compare import FOREIGN, LEVELS, LIKE_AMX, PASSES, REVERSED, examine, examine_each, minimised
from .dealt import Dealt
from .gpus import SIMULATORS
from .kernels import generate
from .planted import MISCOMPILES, planted, style_for
from .short import Short
from .tiled import Tiled

pytestmark = pytest.mark.needs("fork")

ARGUMENTS = {"x": Pointer("float32", 0), "y": Pointer("float32", 1), "n": 3}


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_generated_kernels_agree(first):
    agreed = 0
    for seed in range(first, first + 10):
        verdict = examine(
            generate(seed, aliasing=seed % 3 > 0),
            only=[*PASSES, *LEVELS, *FOREIGN[seed % 10 :][:1], list(SIMULATORS)[seed % 2]],
        )
        assert not verdict.is_fault, f"seed {seed}: {verdict.stage} {verdict.outcome}"
        agreed += verdict.outcome == "agreed"
    assert agreed >= 5


@pytest.mark.parametrize("first", [0, 8])
def test_kernels_tiled_for_a_gpu_agree(first):
    cases = [generate(seed, style=Tiled) for seed in range(first, first + 8)]
    verdicts = list(examine_each(cases, only=["the CPU's passes", *LEVELS[-2:], LIKE_AMX]))
    assert [verdict for verdict in verdicts if verdict.is_fault] == []
    assert sum(verdict.outcome == "agreed" for verdict in verdicts) >= 6


@pytest.mark.parametrize("style", [Dealt, Short])
def test_kernels_that_deal_out_work_agree(style):
    cases = [generate(seed, style=style) for seed in range(16)]
    verdicts = list(examine_each(cases, only=["the CPU's passes", *LEVELS[-2:], REVERSED]))
    assert [verdict for verdict in verdicts if verdict.is_fault] == []
    assert sum(verdict.outcome == "agreed" for verdict in verdicts) >= 12


@pytest.mark.parametrize("name", MISCOMPILES)
def test_a_planted_miscompile_is_caught(name):
    *change, stage, seed = MISCOMPILES[name]
    case = generate(seed, style=style_for(name))
    with planted(*change):
        verdict = examine(case, only=[stage])
    assert verdict.is_fault and verdict.stage == stage, (
        "find another seed: python -m tests.differential.planted"
    )
    assert examine(case, only=[stage]).outcome == "agreed"


def test_a_planted_fault_is_found_and_shrunk():
    def off_by_one(function):
        return passes.rewrite(function, {ops.lt: lambda b, op: b.emit(ops.le, *op.operands)})

    body = "i = tl.arange(0, 8)\ntl.store(y + i, 1)\nif n > 0:\n    tl.store(x + i, tl.abs(i + 9), i < n)"
    case, rewrites = Case(0, body, ARGUMENTS), {"planted": off_by_one}
    verdict = examine(case, rewrites)
    assert verdict[:2] == ("differed", "planted")
    report = minimised(case, verdict, rewrites)
    assert report.startswith("def kernel(x, n):\n    i = tl.arange(0, 8)\n    tl.store(x + i, i, i < n)\n")


def test_a_crash_is_the_verdict_on_one_kernel():
    def dies_of_a_load(function):
        return os._exit(1) if any(op.kind is ops.load for op in function.body.walk()) else function

    cases = [Case(0, f"tl.store(x, {value})", ARGUMENTS) for value in ("1", "tl.load(y)", "2")]
    verdicts = examine_each(cases, {"planted": dies_of_a_load}, only=["planted"])
    assert [verdict[:2] for verdict in verdicts] == [("agreed", ""), ("crashed", "planted"), ("agreed", "")]


@pytest.mark.parametrize(
    "body",
    [
        "tl.store(x + tl.arange(0, 4) // 2, tl.arange(0, 4))",
        "tl.store(x, tl.sum(tl.arange(0, 4) * 0.1))",
        "tl.store(x, tl.sum(tl.arange(0, 4) * 1e7))",
        "tl.store(y + tl.arange(0, 4), tl.atomic_add(x + tl.arange(0, 4) * 0, 1.0))",
        "tl.store(x + n * 100000, 1)",
    ],
)
def test_kernels_without_one_right_answer_are_rejected(body):
    assert examine(Case(0, body, ARGUMENTS)).outcome == "rejected"


def test_only_the_cpu_is_given_a_misaligned_access():
    body = "tl.store(x, tl.load(y.to(tl.pointer_type(tl.int32))))"
    case = Case(0, body, {"x": Pointer("int32", 0), "y": Pointer("int8", 1, offset=3)})
    assert examine(case, only=["nvidia"]).outcome == "rejected"
    assert examine(case, only=["nvidia", LEVELS[0]]).outcome == "agreed"
