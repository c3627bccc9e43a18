"""The thread pool, with its own threads and with torch's."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, sys, threading, time
sys.path.append(sys.argv[1])
import numpy as np
import terrazzo, terrazzo.language as tl

@terrazzo.jit
def number(out):
    at = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    tl.atomic_add(out + at, at + 1)

def check(*grid):
    out = np.zeros(np.prod(grid), np.int32)
    number[grid](out)
    assert (out == np.arange(out.size) + 1).all()
"""


@pytest.fixture(params=["own threads", "torch's threads"])
def run(request, tmp_path):
    with_torch = request.param != "own threads"
    if with_torch:
        pytest.importorskip("torch")

    def run(code):
        script = tmp_path / "script.py"
        script.write_text("import torch\n" * with_torch + PRELUDE + textwrap.dedent(code))
        environment = os.environ | {"TERRAZZO_NUM_THREADS": "4"}
        subprocess.run(
            [sys.executable, script, request.config.rootpath / "tests/support"],
            env=environment,
            check=True,
            timeout=120,
        )

    return run


def test_each_program_runs_once_from_any_thread_and_after_a_fork(run):
    run("""
        from concurrent.futures import ThreadPoolExecutor
        grids = [(1,), (2,), (7, 3), (5, 1, 11), (100_000,), (33, 65, 17), (3,)]
        with ThreadPoolExecutor(4) as callers:
            list(callers.map(lambda grid: check(*grid), grids * 20))
        check(100_000)
        if hasattr(os, "fork"):
            if (child := os.fork()) == 0:
                check(100_000)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.needs("fork")
def test_a_first_launch_in_the_child_of_a_fork(run):
    run("""
        import sys
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(4)
            torch.ones(1 << 22).sum()
        if (child := os.fork()) == 0:
            check(100_000)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_threads_are_borrowed_from_torch_if_it_is_there(run):
    run("""
        from terrazzo_cpu.pool.loaded import process_pool
        check(100_000)
        assert process_pool().borrows_threads == ("torch" in sys.modules)
    """)


def test_a_program_may_wait_for_others(run):
    run("""
        @terrazzo.jit
        def relay(turn):
            while tl.atomic_cas(turn, tl.program_id(0), tl.program_id(0) + 1) != tl.program_id(0):
                pass

        @terrazzo.jit
        def meet(arrived):
            tl.atomic_add(arrived, 1)
            while tl.atomic_add(arrived, 0) < tl.num_programs(0):
                pass

        @terrazzo.jit
        def meet_in_a_for(arrived):  # only a `while` tells the pool that a program waits
            seen = tl.atomic_add(arrived, 1)
            for _ in range(1 << 14):
                if seen < tl.num_programs(0):
                    for _ in range(1 << 14):
                        seen = tl.atomic_add(arrived, 0)
            tl.atomic_add(arrived + 1, (seen < tl.num_programs(0)).to(tl.int32))

        together = {"launch_cooperative_grid": True}
        cases = [(relay, 50, {}), (meet, 50, {}), (meet, 3, together), (meet, 50, together)]
        for kernel, programs, options in cases * 3:
            count = np.zeros(1, np.int32)
            kernel[(programs,)](count, **options)
            assert count[0] == programs
        meet_in_a_for[(6,)](count := np.zeros(2, np.int32), **together)
        assert count.tolist() == [6, 0]
        try:
            meet[(8193,)](count, **together)
        except terrazzo.OutOfResources as error:
            assert "limit is 8192" in str(error) and "stages" not in str(error)
        else:
            raise AssertionError("the grid is over the limit")
    """)


def test_a_failed_assertion_names_its_program_and_the_pool_goes_on(run):
    run("""
        @terrazzo.jit(debug=True)
        def picky():
            tl.device_assert((tl.program_id(0) != 70) | (tl.program_id(1) != 8), "not this one")

        try:
            picky[100, 100]()
        except AssertionError as error:
            assert "(70, 8, 0)" in str(error) and "not this one" in str(error)
        else:
            raise SystemExit("nothing was raised")
        check(5000)
    """)


def test_programs_run_in_the_floating_point_mode_of_their_launch(run):
    run("""
        import contextlib
        from rounding import downward

        @terrazzo.jit
        def third(x):
            tl.store(x + tl.program_id(0), tl.div_rn(tl.load(x + tl.program_id(0)), 3.0))

        for rounding, bits in [(downward, 0x3EAAAAAA), (contextlib.nullcontext, 0x3EAAAAAB)] * 3:
            x = np.ones(1 << 22, np.float32)
            with rounding():
                third[(x.size,)](x)
            assert (x.view(np.int32) == bits).all()
    """)
