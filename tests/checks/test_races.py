"""TERRAZZO_CHECK_RACES, compiled and interpreted."""

import collections
import itertools
import pickle

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import RaceError
from terrazzo.runtime.checks import monitor
from terrazzo.tools.tensor_descriptor import TensorDescriptor


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("TERRAZZO_CHECK_RACES", "1")


def race(kernel, grid, *args):
    """The first line of the error, or None."""
    try:
        kernel[grid](*args)
    except RaceError as error:
        return str(error).splitlines()[0]
    return None


def ints(*values):
    return np.array(values, np.int32)


def zeros(size, dtype=np.int32):
    return np.zeros(size, dtype)


@terrazzo.jit(do_not_specialize=["step", "n"])
def move(source, target, step, n):
    lanes = tl.arange(0, 16)
    i = tl.program_id(0) * step + lanes
    tl.store(target + i, tl.load(source + i, lanes < n) + tl.program_id(0), lanes < n)


def test_the_error_names_the_element_both_programs_and_both_lines(machine, source_at):
    x = zeros(64)
    with pytest.raises(RaceError) as raised:
        move[(3,)](x[1:], x, 16, 16)
    error = pickle.loads(pickle.dumps(raised.value))
    assert str(error) == str(raised.value)
    assert str(error).startswith(
        "race on element 15 of the argument 'source', which is element 16 of the argument 'target': "
        "program (0, 0, 0) reads it and program (1, 0, 0) writes it"
    )
    assert source_at(error.other_span) == "tl.load(source + i, lanes < n)"
    assert source_at(error.span).startswith("tl.store(target")
    assert error.other_span.render() in str(error) and error.span.render() in str(error)


def test_overlaps(machine):
    x, y = zeros(64), zeros(64)
    assert race(move, (3,), x, x, 16, 16) is None
    assert "program (0, 0, 0) writes it and program (1, 0, 0) reads it" in race(move, (3,), x, x[1:], 16, 16)
    assert "element 15 of the argument 'target': programs" in race(move, (3,), x, y, 15, 16)
    assert race(move, (3,), x, y, 15, 15) is None  # the last lane is masked


def test_neighbouring_bytes_are_apart_and_views_of_other_types_are_not(machine):
    x = zeros(256, np.int8)
    assert race(move, (50,), x, x, 1, 1) is None
    assert "element 1 of the argument 'source'" in race(move, (2,), x, x.view(np.int32), 1, 1)


@terrazzo.jit
def scatter(out, places, values):
    i = tl.program_id(0) * 4 + tl.arange(0, 4)
    place = tl.load(places + i)
    tl.store(out + place, tl.load(values + i), place >= 0)


def test_stores_of_one_value_do_not_race_and_lanes_of_one_store_do(machine):
    out = zeros(8)
    assert race(scatter, (2,), out, ints(1, 1, 2, 3, 3, 2, 1, -1), ints(5, 5, 6, 7, 7, 6, 5, 9)) is None
    assert out.tolist() == [0, 5, 6, 7, 0, 0, 0, 0]
    assert race(scatter, (2,), out, ints(0, 1, -1, -1, 5, -1, 4, 5), ints(*range(8))) == (
        "race on element 5 of the argument 'out': lanes [0] and [3] of one store in program (1, 0, 0) "
        "write different values to it"
    )
    assert "programs (0, 0, 0) and (1, 0, 0)" in race(
        scatter, (2,), out, ints(*[2] * 8), ints(0, 256).repeat(4)
    )


@terrazzo.jit(do_not_specialize=["pitch"])
def fill_tiles(out, pitch, layer):
    corner = tl.program_id(1) * 4, tl.program_id(0) * 4
    block = tl.make_block_ptr(out + tl.program_id(2) * layer, (6, 8), (pitch, 1), corner, (4, 4), (1, 0))
    tl.store(block, tl.arange(0, 16).reshape(4, 4), boundary_check=(0, 1))


def test_block_pointers_in_a_grid_of_three_axes(machine):
    out = zeros(100)
    assert race(fill_tiles, (2, 2, 2), out, 8, 48) is None
    assert "element 47 of the argument 'out': programs (1, 1, 0) and (0, 0, 1)" in race(
        fill_tiles, (2, 2, 2), out, 8, 47
    )
    assert "lanes [0, 2] and [1, 0] of one store" in race(fill_tiles, (1,), out, 2, 48)


def test_descriptors(machine):
    @terrazzo.jit
    def double(tiles, step):
        corner = [tl.program_id(0) * step, 0]
        tiles.store(corner, tiles.load(corner) * 2)

    tiles = TensorDescriptor.from_tensor(zeros((16, 8)), [4, 8])
    assert race(double, (4,), tiles, 4) is None
    assert "element 24 of the argument 'tiles'" in race(double, (4,), tiles, 3)


def test_pointers_from_a_table(machine):
    @terrazzo.jit
    def clear(table):
        tl.store(
            tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.int32)) + tl.arange(0, 8),
            tl.program_id(0),
        )

    x = zeros(32)
    assert race(clear, (2,), x.ctypes.data + np.int64([0, 32])) is None
    message = race(clear, (2,), x.ctypes.data + np.int64([0, 28]))
    assert message.startswith("race on element 0 from the address in element 1 of the argument 'table'")


@terrazzo.jit
def pass_down(data, flags, SET: tl.constexpr, GET: tl.constexpr):
    """Each program waits for the next."""
    me, value = tl.program_id(0), 1
    if me + 1 < tl.num_programs(0):
        if GET == "volatile" or GET == "volatile, acquire":
            while tl.load(flags + me + 1, volatile=True) == 0:
                pass
            if GET == "volatile, acquire":
                tl.atomic_add(flags + me + 1, 0, sem="acquire")
        else:
            tl.atomic_poll(flags + me + 1, 1, sem=GET)
        value += tl.load(data + me + 1)
    tl.store(data + me, value)
    if SET == "plain":
        tl.store(flags + me, 1)
    else:
        tl.atomic_xchg(flags + me, 1, sem=SET)


@pytest.mark.parametrize(
    ("set", "get", "argument"),
    [
        ("release", "acquire", None),
        ("release", "volatile, acquire", None),
        ("relaxed", "acquire", "data"),
        ("release", "relaxed", "data"),
        ("release", "volatile", "data"),
        ("plain", "acquire", "flags"),
    ],
)
def test_programs_that_wait_for_later_ones(machine, monkeypatch, set, get, argument):
    messages = []
    for threads in (1, 4):
        monkeypatch.setenv("TERRAZZO_NUM_THREADS", str(threads))
        messages.append(race(pass_down, (5,), data := zeros(5), zeros(5), set, get))
    assert messages[0] == messages[1]
    if argument:
        assert f"element 4 of the argument {argument!r}" in messages[0]
    else:
        assert (messages[0], data.tolist()) == (None, [5, 4, 3, 2, 1])


def test_a_lock_does_not_hide_what_is_done_outside_it(machine, capfd):
    @terrazzo.jit(do_not_specialize=["clearer"])
    def total(out, lock, clearer):
        if tl.program_id(0) == clearer:
            tl.store(out, 0)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(out, tl.load(out) + 1)
        tl.atomic_xchg(lock, 0)
        tl.device_print("done")

    assert race(total, (9,), out := ints(100), zeros(1), -1) is None
    assert (out[0], capfd.readouterr().out.count("done")) == (109, 9)  # the trial run leaves no trace
    assert race(total, (9,), out, zeros(1), 0) and race(total, (9,), out, zeros(1), 8)
    if machine == "cpu":
        assert "program (0, 0, 0) writes" in race(total, (100_000,), out, zeros(1), 0)
        assert race(total, (100_000,), out := ints(0), zeros(1), -1) is None and out[0] == 100_000


@pytest.mark.parametrize(
    ("sem", "scope", "fences", "is_ordered"),
    [("relaxed", "gpu", 2, True), ("relaxed", "gpu", 1, False), ("acq_rel", "cta", 0, False)],
)
def test_fences_and_scopes(sem, scope, fences, is_ordered):
    @terrazzo.jit
    def fence(IS_WANTED: tl.constexpr):
        if IS_WANTED:
            tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)

    @terrazzo.jit
    def second_one_reads(data, arrivals, out, SEM: tl.constexpr, SCOPE: tl.constexpr, FENCES: tl.constexpr):
        tl.store(data + tl.program_id(0), 1)
        fence(FENCES > 0)
        if tl.atomic_add(arrivals, 1, sem=SEM, scope=SCOPE) == 1:
            fence(FENCES > 1)
            tl.store(out, tl.load(data) + tl.load(data + 1))

    assert (
        race(second_one_reads, (2,), zeros(2), zeros(1), zeros(1), sem, scope, fences) is None
    ) == is_ordered


def test_jobs_from_a_queue_race_with_each_other(machine):
    @terrazzo.jit
    def work(out, counter, jobs, step):
        job = tl.atomic_add(counter, 1)
        while job < jobs:
            tl.store(out + job * step + tl.arange(0, 4), job)
            job = tl.atomic_add(counter, 1)

    assert race(work, (4,), out := zeros(40), zeros(1), 10, 4) is None
    assert out.tolist() == np.arange(10).repeat(4).tolist()
    assert "'out': programs (0, 0, 0) and (1, 0, 0)" in race(work, (4,), out, zeros(1), 10, 3)


def test_tiles_of_atomics_order_lane_by_lane(machine):
    @terrazzo.jit
    def second_one_adds(slots, arrivals, out, SEM: tl.constexpr):
        j = tl.arange(0, 4)
        tl.store(slots + tl.program_id(0) * 4 + j, j + 1)
        is_second = tl.atomic_add(arrivals + j, 1, sem=SEM) == 1
        tl.store(out + j, tl.load(slots + j, is_second) + tl.load(slots + 4 + j, is_second), is_second)

    assert race(second_one_adds, (2,), zeros(8), arrivals := zeros(4), out := zeros(4), "acq_rel") is None
    assert (out.tolist(), arrivals.tolist()) == ([2, 4, 6, 8], [2] * 4)
    assert "'slots'" in race(second_one_adds, (2,), zeros(8), zeros(4), out, "release")


def test_a_sparse_touch_of_a_huge_tensor_takes_little_memory():
    huge = np.zeros(1 << 27, np.int32)
    places = np.arange(256, dtype=np.int32) << 19
    assert race(scatter, (64,), huge, places, places) is None
    assert monitor._idle[-1].arena.used < 1 << 18


LOAD, STORE, ATOMIC = range(3)
SEMS = tl.constexpr(("relaxed", "acquire", "release", "acq_rel"))
Step = collections.namedtuple("Step", "kind width start stride count sem")


@terrazzo.jit
def access(kind, pointer, stride, count, value):
    lanes = tl.arange(0, 64)
    if kind == 1:
        tl.store(pointer + lanes * stride, value, lanes < count)
    return tl.sum(tl.load(pointer + lanes * stride, (lanes < count) & (kind == 0)).to(tl.int32))


@terrazzo.jit
def follow_script(script, memory, sink, steps):
    me, seen = tl.program_id(0), 0
    for row in range(me * steps, me * steps + steps):
        kind, width, start, stride, count, sem = [tl.load(script + row * 6 + k) for k in (0, 1, 2, 3, 4, 5)]
        words = (memory + start).to(tl.pointer_type(tl.int32))
        for k in tl.static_range(4):
            if (kind == 2) & (sem == k):
                seen += tl.atomic_or(words, 1, sem=SEMS[k])
        if width == 1:
            seen += access(kind, memory + start, stride, count, me + 1)
        else:
            seen += access(kind, words, stride, count, (me + 1) * 0x01010101)
    tl.store(sink + me, seen)


def has_race(programs):
    """By the definition, for programs that run in the order given."""
    earlier, released = collections.defaultdict(list), collections.defaultdict(frozenset)
    for steps in programs:
        known = frozenset()
        for step in steps:
            starts = [step.start + lane * step.stride * step.width for lane in range(step.count)]
            for byte in (start + k for start in starts for k in range(step.width)):
                for kind, event in earlier[byte]:
                    if event not in known and (kind != step.kind or kind == STORE):
                        return True
            known |= {event := object()}
            for byte in (start + k for start in starts for k in range(step.width)):
                earlier[byte].append((step.kind, event))
            if step.kind == ATOMIC:
                acquired = released[step.start] if step.sem in (1, 3) else frozenset()
                released[step.start] |= known if step.sem in (2, 3) else frozenset()
                known |= acquired
    return False


def random_programs(rng):
    """Programs that mostly make their accesses between an acquire and a release, and so seldom race."""
    count, care = rng.choice([2, 3, 10, 70]), 1 - rng.choice([0.003, 0.03, 0.3])

    def plain():
        width, stride = rng.choice([1, 4]), rng.choice([-1, 0, 1, 1, 3])
        start = 300 + rng.integers(rng.choice([8, 600])) * (width if rng.random() < 0.9 else 1)
        return Step(int(rng.random() < 0.3), width, start, stride, rng.choice([0, 1, 2, 64]), 0)

    def atomic(sem):
        # Only the last one releases: between two releases, a trial run would let other programs in.
        start = 0 if rng.random() < care else rng.choice([4, 300])
        return Step(ATOMIC, 4, start, 0, 1, sem if rng.random() < care else rng.integers(2 * sem))

    programs = [[atomic(1), plain(), plain(), atomic(2)] for _ in range(count)]
    return [steps if rng.random() < care else [steps[k] for k in rng.permutation(4)] for steps in programs]


def test_verdicts_on_random_programs_are_those_of_the_definition():
    rng, verdicts = np.random.default_rng(0), collections.Counter()
    for _ in range(100):
        programs = random_programs(rng)
        expected = has_race(programs) or has_race(programs[::-1])
        script = ints(*itertools.chain(*programs))
        found = race(follow_script, (len(programs),), script, zeros(4096, np.int8), zeros(len(programs)), 4)
        assert bool(found) == expected, programs
        verdicts[expected] += 1
    assert min(verdicts[True], verdicts[False]) >= verdicts.total() // 5


@terrazzo.jit
def stripes(memory, script, sink):
    kind, start, width, step, count = [tl.load(script + tl.program_id(0) * 5 + k) for k in (0, 1, 2, 3, 4)]
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 256)[None, :]
    pointers, mask = memory + start + rows * step + columns, (rows < count) & (columns < width)
    if kind == 1:
        tl.store(pointers, tl.program_id(0) + 1, mask)
    else:
        tl.store(sink + tl.program_id(0), tl.sum(tl.load(pointers, mask)))


def test_stripes_race_only_where_they_cross():
    """Stripes of one period give chunks of the shadow the same cells, until a stray access parts them."""
    rng, verdicts = np.random.default_rng(0), collections.Counter()
    for _ in range(200):
        step, origin = int(rng.choice([8, 24, 64, 256, 512])), rng.integers(512)
        width = step // 4
        script = [(rng.integers(2), origin + k * width, width, step, rng.integers(1, 65)) for k in range(3)]
        script += [(rng.integers(2), origin + rng.integers(40 * step), 1, step, 1) for _ in range(2)]
        script = rng.permutation(script)
        touches = np.zeros((2, 1 << 16), int)
        for kind, start, width, step, count in script:
            touches[kind, start + np.arange(count)[:, None] * step + np.arange(width)] += 1
        expected = (touches[1] * (touches.sum(0) - 1)).any()
        found = race(stripes, (len(script),), zeros(1 << 16, np.int8), ints(*script), zeros(len(script)))
        assert bool(found) == expected, script
        verdicts[expected] += 1
    assert min(verdicts[True], verdicts[False]) >= verdicts.total() // 5
