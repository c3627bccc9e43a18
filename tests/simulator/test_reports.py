"""What the engine reports and counts, on a chip that exists only here."""

import random

import numpy as np
import pytest
from terrazzo import simulator
from terrazzo.errors import OutOfResources
from terrazzo.simulator import SHARED

MODELS = simulator.Models()
MODELS.model("thread")(lambda block: block.thread)
MODELS.model("program")(lambda block: block.uniform(block.program_id[0]))
MODELS.model("warp_barrier")(lambda block: block.sync_warps())
MODELS.model("copy")(lambda block, offsets, value: block.copy_async(offsets, value))
MODELS.model("commit")(lambda block: block.shared.commit_copies(block.active))
MODELS.model("wait")(lambda block, pending: block.shared.wait_for_copies(block.active, int(pending[0])))


@MODELS.model("barrier")
def barrier(block):
    yield from block.barrier()


@MODELS.factory("(arrive|sync)")
def named_barrier(call, how):
    def model(block, *_):
        yield from block.barrier(*call.constants, wait=how == "sync")

    return model


def run(body, warps=2, programs=1, data=None, warp_size=32, models=MODELS):
    """`%t` is the thread, `%own` and `%other` are the words in shared memory of it and of thread `t ^ 1`,
    `%far` that of `t ^ 32`, and `%out` is its word in `data`."""
    text = """
@shared = external addrspace(3) global [0 x i8], align 16
define ptx_kernel void @kernel(ptr addrspace(1) %data) {
entry:
  %t = call i32 @thread()
  %neighbour = xor i32 %t, 1
  %opposite = xor i32 %t, 32
  %own = getelementptr i32, ptr addrspace(3) @shared, i32 %t
  %other = getelementptr i32, ptr addrspace(3) @shared, i32 %neighbour
  %far = getelementptr i32, ptr addrspace(3) @shared, i32 %opposite
  %out = getelementptr i32, ptr addrspace(1) %data, i32 %t
  BODY
  ret void
}
!1 = !DIFile(filename: "kernel.py", directory: "/src")
!2 = distinct !DISubprogram(name: "kernel", scope: !1, file: !1, line: 1)
!3 = !DILocation(line: 7, column: 5, scope: !2)
!4 = distinct !DISubprogram(name: "helper", scope: !1, file: !1, line: 20)
!5 = !DILocation(line: 21, column: 5, scope: !4, inlinedAt: !6)
!6 = !DILocation(line: 9, column: 5, scope: !2)
""".replace(
        "BODY", body.replace(";", "\n").replace("S*", "ptr addrspace(3)").replace("G*", "ptr addrspace(1)")
    )
    data = np.zeros(warps * warp_size, np.int32) if data is None else data
    kernel = simulator.Kernel(text, simulator.Chip(warp_size, models), warps, shared=16384)
    kernel((programs,), 0, [data.ctypes.data], [(data.ctypes.data, data.ctypes.data + data.nbytes)], ["data"])
    return data


WRITE = "store i32 %t, S* %own;"
BARRIER = "call void @barrier();"
WARP_BARRIER = "call void @warp_barrier();"
COPY = "call void @copy(S* %own, i32 %t);"
COMMIT = "call void @commit();"


def wait(pending):
    return f"call void @wait(i32 {pending});"


def show(pointer):
    return f"%seen = load i32, S* {pointer}; store i32 %seen, G* %out;"


def test_a_race_names_both_lines_and_the_calls_that_led_there():
    with pytest.raises(simulator.RaceError) as caught:
        run("store i32 %t, S* %own, !dbg !3; %x = load i32, S* %far, !dbg !5")
    assert "thread 0 reads byte 128, which thread 32 wrote at /src/kernel.py:7" in caught.value.message
    span = caught.value.span
    assert (span.file, span.line, span.function, span.caller.line) == ("/src/kernel.py", 21, "helper", 9)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (WRITE + show("%other"), "of the same warp wrote"),
        (WRITE + WARP_BARRIER + show("%far"), "thread 32 wrote"),
        (WRITE + BARRIER + show("%far") + "store i32 7, S* %own", "writes byte 128, which thread 0 read"),
        (WRITE + "store i32 -1, S* %far", "writes byte 128, which thread 32 wrote"),
        ("store i32 %t, S* @shared", "different values"),
        (WRITE + "%x = atomicrmw add S* %far, i32 1 monotonic", "thread 32 wrote"),
        (WRITE + BARRIER + "%x = atomicrmw add S* %far, i32 1 monotonic;" + show("%own"), "thread 32 wrote"),
        (COPY + COMMIT + BARRIER + show("%own"), "before the wait"),
        (COPY + wait(0) + show("%own"), "before the wait"),
        (COPY + COMMIT + wait(1) + WRITE, "before the wait"),
        (COPY + COMMIT + BARRIER + wait(0) + show("%far"), "thread 32 wrote"),
        (WRITE + BARRIER + show("%far") + COPY, "thread 0 read"),
    ],
)
def test_races(body, message):
    with pytest.raises(simulator.RaceError, match=message):
        run(body)


THREAD = np.arange(64)
COUNT = "store i32 0, S* @shared;" + BARRIER + "%x = atomicrmw add S* @shared, i32 1 monotonic;"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (WRITE + show("%own"), THREAD),
        (WRITE + WARP_BARRIER + show("%other"), THREAD ^ 1),
        (WRITE + BARRIER + show("%far") + BARRIER + "store i32 7, S* %own", THREAD ^ 32),
        ("store i32 5, S* @shared;" + show("@shared"), 5),
        (COUNT + "%y = atomicrmw add S* @shared, i32 %t monotonic;" + BARRIER + show("@shared"), 64 + 2016),
        (COPY + COMMIT + COMMIT + wait(1) + BARRIER + show("%far"), THREAD ^ 32),
        (
            WRITE
            + BARRIER
            + "%p = addrspacecast S* %far to ptr; %v = load i32, ptr %p; store i32 %v, G* %out",
            THREAD ^ 32,
        ),
    ],
)
def test_what_is_ordered_is_no_race(body, expected):
    np.testing.assert_array_equal(run(body), expected)


def random_accesses(rng, threads):
    """Steps that are barriers, or `(writes, width, the offset of each thread that takes part)`."""
    steps = []
    for _ in range(6):
        width, home = rng.choice([1, 4, 8]), rng.choice([0, 0, 1, 4])
        chosen = rng.sample(range(threads), 3)
        offsets = {t: (t ^ home) * 8 + rng.randrange(0, 8, width) for t in chosen}
        steps += [(rng.random() < 0.5, width, offsets), rng.choice([None, None, "warp", "all"])]
    return [step for step in steps if step]


def has_race(steps, warp_size):
    for later, second in enumerate(steps):
        for earlier, first in enumerate(steps[:later]):
            between = steps[earlier:later]
            if (
                isinstance(first, str)
                or isinstance(second, str)
                or "all" in between
                or not (first[0] or second[0])
            ):
                continue
            for a, at in first[2].items():
                for b, other in second[2].items():
                    ordered = a == b or ("warp" in between and a // warp_size == b // warp_size)
                    if not ordered and at < other + second[1] and other < at + first[1]:
                        return True
    return False


def test_a_race_is_reported_exactly_when_a_search_of_all_pairs_finds_one():
    outcomes = []
    for seed in range(400):
        steps, models = random_accesses(random.Random(seed), 8), simulator.Models()
        models.model("thread")(lambda block: block.thread)

        @models.model("script")
        def script(block, steps=steps):
            block.store(SHARED, block.thread * 8, np.zeros((8, 8), np.uint8))
            for number, step in enumerate(["all", *steps]):
                if step == "all":
                    yield from block.barrier()
                elif step == "warp":
                    block.sync_warps()
                else:
                    writes, width, offsets = step
                    where, mask = (
                        np.array([offsets.get(t, 0) for t in range(8)], "u4"),
                        np.isin(range(8), [*offsets]),
                    )
                    if writes:
                        block.store(SHARED, where, np.full((8, width), number, np.uint8), mask)
                    else:
                        block.load(SHARED, where, width, mask)

        try:
            run("call void @script()", warp_size=4, models=models)
            outcomes.append(False)
        except simulator.RaceError:
            outcomes.append(True)
        assert outcomes[-1] == has_race(steps, 4), seed
    assert 50 < sum(outcomes) < 350


def branch(limit, then, otherwise=""):
    return (
        f"%low = icmp ult i32 %t, {limit}; br i1 %low, label %then, label %else;"
        f"then:; {then} br label %join; else:; {otherwise} br label %join; join:;"
    )


def test_a_producer_warp_runs_ahead_of_a_consumer():
    consume, produce = (
        "call void @sync(i32 1, i32 64);" + show("%far"),
        WRITE + "call void @arrive(i32 1, i32 64);",
    )
    np.testing.assert_array_equal(run(branch(32, consume, produce))[:32], THREAD[32:])
    with pytest.raises(simulator.RaceError):
        run(branch(32, consume, "call void @arrive(i32 1, i32 64);" + WRITE))


def test_threads_meet_again_after_a_loop_that_they_leave_at_different_times():
    loop = """br label %loop; loop:; %i = phi i32 [0, %entry], [%n, %loop]; %n = add i32 %i, 1;
        %done = icmp ugt i32 %n, %t; br i1 %done, label %after, label %loop; after:; store i32 %i, S* %own;"""
    np.testing.assert_array_equal(run(loop + WARP_BARRIER + show("%other")), THREAD ^ 1)


def test_a_program_may_wait_for_a_later_one():
    body = """%x = atomicrmw add G* %data, i32 1 monotonic; br label %spin; spin:;
        %n = load volatile i32, G* %data; %all = icmp eq i32 %n, 320; br i1 %all, label %done, label %spin;
        done:"""
    assert run(body, programs=5)[0] == 320


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (branch(32, BARRIER), simulator.DivergenceError, "32 of the 64 threads wait at a barrier"),
        (branch(40, BARRIER), simulator.DivergenceError, "only 8 of the 32 lanes of warp 1"),
        (branch(32, BARRIER, BARRIER), simulator.DivergenceError, "a different one"),
        (
            branch(9, WRITE) + BARRIER + show("%own"),
            simulator.UninitializedReadError,
            "thread 9 reads byte 36",
        ),
        ("store <2 x i32> zeroinitializer, G* %out", simulator.MisalignedAccessError, "not a multiple of 8"),
        (
            "%p = getelementptr i32, G* %out, i32 1; store i32 0, G* %p",
            simulator.OutOfBoundsError,
            "thread 63 writes 4 bytes at byte 256 of the argument 'data', which has 256",
        ),
        (
            "%p = getelementptr i32, G* %out, i32 -1; %x = load i32, G* %p",
            simulator.OutOfBoundsError,
            "byte -4 ",
        ),
        (
            "%p = getelementptr i32, S* %own, i32 -1; store i32 0, S* %p",
            simulator.OutOfBoundsError,
            "byte -4 of shared",
        ),
        (
            "%p = alloca i32; store i64 0, ptr %p, align 4",
            simulator.OutOfBoundsError,
            "local memory, which has 4",
        ),
        (
            "%x = load i32, G* inttoptr (i64 64 to G*)",
            simulator.OutOfBoundsError,
            "0x40, which is not in readable",
        ),
        (
            "call void @llvm.acme.frobnicate()",
            simulator.UnsupportedError,
            "no model of `llvm.acme.frobnicate`",
        ),
        ("%x = va_arg ptr null, i32", simulator.UnsupportedError, "`va_arg`"),
        ("call void @llvm.trap()", simulator.SimulationError, "thread 0 trapped"),
    ],
)
def test_other_faults(body, error, message):
    with pytest.raises(error, match=message):
        run(body)


def test_a_kernel_sees_the_true_address_of_its_argument():
    data = run("%a = ptrtoint G* %data to i64; store i64 %a, G* %data", data=np.zeros(1, np.uint64))
    assert data[0] == data.ctypes.data


def test_too_much_shared_memory():
    with pytest.raises(OutOfResources, match="shared memory"):
        simulator.Kernel("define void @k() {\nret void\n}", simulator.Chip(32, MODELS), 1, shared=1 << 20)


@pytest.mark.parametrize(
    ("type", "stride", "sectors", "conflicts"),
    [
        ("i32", 0, 1, 0),
        ("i32", 4, 4, 0),
        ("i32", 8, 8, 1),
        ("i32", 128, 32, 31),
        ("i32", 132, 32, 0),
        ("i8", 1, 1, 0),
        ("i64", 8, 8, 0),
        ("<4 x i32>", 16, 16, 0),
        ("<4 x i32>", 32, 32, 4),
        ("<4 x i32>", 128, 32, 28),
    ],
)
def test_counts_of_two_warps(type, stride, sectors, conflicts):
    buffer = np.zeros(16384, np.uint8)
    body = f"""%at = mul i32 %t, {stride}; %g = getelementptr i8, G* %data, i32 %at; %x = load {type}, G* %g;
        %s = getelementptr i8, S* @shared, i32 %at; store {type} %x, S* %s;"""
    with simulator.count() as counts:
        run(body + BARRIER, data=buffer[-buffer.ctypes.data % 32 :])
    assert counts == simulator.Counts(2, 2 * sectors, 2, 2 * conflicts, barriers=1)
