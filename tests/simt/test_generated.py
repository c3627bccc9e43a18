"""Generated kernels on the paper GPUs, against the interpreter. SIMT_SEEDS=N makes a longer run."""

import dataclasses
import os
import random

import pytest
from terrazzo import interpreter
from terrazzo.errors import DeviceAssertionError
from terrazzo.ir import ops

from ..differential import compare, kernels, oracle
from . import assertions, chains, divisions, loops, orders, paper, recurrences, reuses

SEEDS = int(os.environ.get("SIMT_SEEDS", "0"))


def some_chip(seed):
    pick = random.Random(f"chip {seed}")
    return paper.chip(pick.choice(list(paper.CHIPS)), pick.choice([1, 2, 4, 4, 8]))


def run_chain(seed):
    chain = chains.Chain(seed)
    return paper.check(some_chip(seed), chain.code, names=chains.NAMES, **chain.arguments)


def run(generator, seed):
    code, arguments, stages = generator.generate(seed)
    hardware = some_chip(seed)
    if seed % 2:
        hardware = dataclasses.replace(hardware, async_copy_bytes=(4, 8, 16))
    if generator is divisions and seed % 3:
        hardware = dataclasses.replace(hardware, has_estimates=True)
    return paper.check(hardware, code, stages=stages, **arguments)


def run_to_assertion(seed):
    code, arguments, stages = assertions.generate(seed)
    launch = paper.launcher(paper.lower(paper.build(code, arguments), some_chip(seed), stages))
    with pytest.raises(DeviceAssertionError):
        paper._on_copies(lambda *rest: launch((1, 1, 1), 0, *rest), arguments)


@pytest.mark.parametrize("seed", range(SEEDS or 12))
def test_no_load_passes_a_failed_assertion(seed):
    run_to_assertion(seed)


@pytest.mark.parametrize("seed", range(SEEDS or 120))
def test_a_chain_of_moves(seed):
    outcome = run_chain(seed)
    if not outcome.ops(ops.gather) + outcome.ops(ops.histogram):  # whose addresses depend on the data
        assert outcome.counts.bank_conflicts == 0


@pytest.mark.parametrize("seed", range(SEEDS or 16))
def test_a_pipelined_loop(seed):
    run(loops, seed)


@pytest.mark.parametrize("seed", range(SEEDS or 10))
def test_a_pipelined_loop_that_may_write_what_it_reads(seed):
    run(recurrences, seed)


@pytest.mark.parametrize("seed", range(SEEDS or 8))
def test_tiles_with_several_uses(seed):
    run(reuses, seed)


@pytest.mark.parametrize("seed", range(SEEDS or 60))
def test_accesses_keep_their_order(seed):
    run(orders, seed)


@pytest.mark.parametrize("first", range(0, SEEDS or 40, 20))
def test_offsets_are_divided_whatever_their_signs(first):
    assert sum(bool(run(divisions, seed).noted("speculative")) for seed in range(first, first + 20)) >= 5


@pytest.mark.parametrize("first", range(0, SEEDS or 40, 10))
def test_kernels_that_use_the_whole_language(first):
    compared = 0
    for seed in range(first, first + 10):
        case = kernels.generate(seed, aliasing=seed % 2 == 0)
        function = compare._build(case)
        try:
            expected = compare._interpret(case, oracle.with_checks(function, on_gpu=True))
        except (oracle.Unspecified, interpreter.OutOfBoundsError):
            continue
        buffers, values, extents = case.memory()
        function.parameters = [
            type(parameter)(parameter.name, 16 if value % 16 == 0 else 1)
            for parameter, value in zip(function.parameters, values, strict=True)
        ]
        paper.launcher(paper.lower(function, some_chip(seed)))((case.programs, 1, 1), 0, values, extents)
        assert compare._difference(buffers, expected) is None, case
        compared += 1
    assert compared
