"""A program may wait for any other, however few threads there are. A fault here shows as a hang."""

import threading
import time

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import ir, knobs, passes
from terrazzo.errors import DeviceAssertionError


@terrazzo.jit
def wait_for(flag, value, HOW: tl.constexpr):
    if HOW == "add":
        while tl.atomic_add(flag, 0) < value:
            pass
    elif HOW == "cas":
        spins = 0
        while tl.atomic_cas(flag, value, value) != value:
            spins += 1
    elif HOW == "volatile":
        while True:
            if tl.load(flag, volatile=True) >= value:
                break
    elif HOW == "load":
        seen = tl.load(flag)
        while seen < value:
            seen = tl.load(flag)
    elif HOW == "load and break":
        while True:
            if tl.load(flag) >= value:
                break
    else:
        tl.atomic_poll(flag, value)


@terrazzo.jit
def rotate(x, arrived, HOW: tl.constexpr):
    """Twice, each program takes its neighbour's tile, and holds it across a barrier of the whole grid."""
    count = tl.num_programs(0) * tl.num_programs(1)
    me = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    for step in range(2):
        tile = tl.load(x + (me + 1) % count * 64 + tl.arange(0, 64))
        tl.atomic_add(arrived + 2 * step, 1)
        wait_for(arrived + 2 * step, count, HOW)
        tl.store(x + me * 64 + tl.arange(0, 64), tile)
        tl.atomic_add(arrived + 2 * step + 1, 1)
        wait_for(arrived + 2 * step + 1, count, HOW)


@pytest.mark.parametrize("how", ["add", "cas", "volatile", "load", "load and break", "poll"])
def test_a_barrier_of_the_whole_grid(mode, how):
    for threads, grid in [(1, (2, 1)), (3, (5, 4) if mode == "interpreter" else (44, 3))]:
        x = np.arange(np.prod(grid) * 64).reshape(-1, 64)
        expected = np.roll(x, -2, 0)
        with knobs.runtime.scope():
            knobs.runtime.num_threads = threads
            rotate[grid](x, np.zeros(4, np.int32), how)
        np.testing.assert_array_equal(x, expected)


@terrazzo.jit(debug=True)
def suffix_sums(sums, ready, group, faulty):
    """Each program waits for the next one of its group."""
    me = tl.program_id(0)
    tl.device_assert(me != faulty, "it gave up")
    total = me
    if (me + 1) % group != 0:
        wait_for(ready + me + 1, 1, "add")
        total += tl.load(sums + me + 1)
    tl.store(sums + me, total)
    tl.atomic_xchg(ready + me, 1)


@pytest.mark.parametrize(("programs", "group"), [(30, 30), (120, 3)])
def test_a_chain_of_later_programs_even_after_launches_that_never_waited(mode, programs, group):
    sums = np.zeros(programs, np.int32)
    for _ in range(3):  # these are brief, so the pool stops sharing the kernel out
        suffix_sums[(2,)](sums, np.ones(programs, np.int32), group, -1)
    suffix_sums[(programs,)](sums, np.zeros(programs, np.int32), group, -1)
    assert sums.tolist() == [sum(range(me, me - me % group + group)) for me in range(programs)]


@pytest.mark.parametrize("faulty", [0, 7])
def test_a_failure_ends_the_programs_that_wait(mode, faulty):
    before = threading.active_count()
    with pytest.raises(DeviceAssertionError, match=rf"program \({faulty}, 0, 0\): it gave up"):
        suffix_sums[(10,)](np.zeros(10, np.int32), np.zeros(10, np.int32), 10, faulty)
    assert threading.active_count() == before


@terrazzo.jit
def take_turns(lock, total, opener, HOW: tl.constexpr):
    """The lock starts out taken, and is the opener's."""
    me = tl.program_id(0)
    if me != opener:
        if HOW == "cas":
            while tl.atomic_cas(lock, 0, 1) == 1:
                pass
        else:
            while tl.atomic_xchg(lock, 1) == 1:
                pass
    tl.store(total, tl.load(total) + me + 1)
    tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("how", ["cas", "xchg"])
@pytest.mark.parametrize("opener", [0, 17, 49])
def test_a_lock_needs_no_order_whoever_frees_it_first(opener, how):
    lock, total = np.ones(1, np.int32), np.zeros(1, np.int32)
    with knobs.runtime.scope():
        knobs.runtime.num_threads = 3
        compiled = take_turns[(50,)](lock, total, opener, how)
    assert total[0] == 50 * 51 // 2 and not compiled.metadata.ordered


@pytest.mark.parametrize("how", ["add", "cas", "volatile", "load"])
def test_programs_that_wait_for_a_flag_start_in_order(how):
    assert rotate.warmup(np.int64, np.int32, how, grid=(1,)).metadata.ordered


@terrazzo.jit
def patient(flags, seen, timeout):
    tl.store(seen + tl.arange(0, 2), tl.atomic_poll(flags + tl.arange(0, 2), 1, timeout_ns=timeout))


@pytest.mark.parametrize("interpret", "01")
def test_a_timeout_is_read_from_the_clock(interpret, monkeypatch):
    """Counting attempts would end too soon on a fast processor, and take minutes in the interpreter."""
    monkeypatch.setenv("TERRAZZO_INTERPRET", interpret)
    flags, seen = np.int32([1, 0]), np.zeros(2, np.int32)
    for timeout in -5, 0, 200_000_000:
        patient.warmup(flags, seen, timeout, grid=(1,))
        start = time.perf_counter_ns()
        patient[(1,)](flags, seen, timeout)
        assert time.perf_counter_ns() - start >= timeout and seen.tolist() == [1, 0]


@terrazzo.jit
def busy(x, KIND: tl.constexpr):
    i = 0
    if KIND == "count":
        while i < tl.load(x):
            i += 1
    elif KIND == "chase":
        while tl.load(x + i) != 0:
            i = tl.load(x + i)
    elif KIND == "queue":
        i = tl.atomic_add(x, 1)
        while i < 100:
            tl.store(x + i, tl.load(x + i) + 1)
            i = tl.atomic_add(x, 1)
    else:
        while i < 100:
            tl.atomic_max(x, i)
            i += 1
    tl.store(x, i)


@pytest.mark.parametrize("kind", ["count", "chase", "queue", "accumulate"])
def test_loops_that_work_are_not_taken_to_wait(kind):
    function = ir.parse(busy.warmup(np.int32, kind, grid=(1,)).asm["ttir"])
    (loop,) = [op for op in function.body.walk() if op.kind is ir.ops.while_]
    assert not passes.may_wait(loop)
