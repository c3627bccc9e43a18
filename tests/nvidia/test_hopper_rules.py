"""Without any one of the compiler's waits, fences and mbarriers for Hopper, a generated kernel fails."""

import dataclasses
import functools
import itertools
import re
import tempfile

import pytest
from terrazzo import simulator
from terrazzo.codegen.simt import emitter
from terrazzo.codegen.simt.passes.pipelining import loops
from terrazzo.errors import TerrazzoError
from terrazzo.ir import ops
from terrazzo_nvidia import lowering, warp_specialization
from terrazzo_nvidia import producer_queues as producer
from terrazzo_nvidia.tma import fallback, mbarrier, ordering
from terrazzo_nvidia.tma import ops as tma
from terrazzo_nvidia.wgmma import waits
from terrazzo_nvidia.writer import PTXWriter

from .hopper_kernels import Generated

#: How many other kernels are tried if the compiler has changed, so that a rule's own no longer needs it.
TRIES = 200
TRY_WAIT = r"\bdone\b"


def without(instruction, kind=None):
    """Leaves an instruction out of the code for one kind of op, or for all."""

    def switch_off(patch):
        assemble, call_void, inside = PTXWriter.assemble, PTXWriter.call_void, [kind is None]

        def assemble_less(self, text, *rest):
            kept = [line for line in text.split("\n") if not (inside[-1] and re.search(instruction, line))]
            return assemble(self, "\n".join(kept), *rest)

        def call_less(self, name, *args):
            if not (inside[-1] and instruction in name):
                call_void(self, name, *args)

        def emit(emit_op, context, op):
            inside.append(op.kind is kind)
            results = emit_op(context, op)
            inside.pop()
            return results

        patch.setattr(PTXWriter, "assemble", assemble_less)
        patch.setattr(PTXWriter, "call_void", call_less)
        for table in (emitter._EMITTERS, PTXWriter.emitters) if kind else ():
            for each, emit_op in table.items():
                patch.setitem(table, each, functools.partial(emit, emit_op))

    return switch_off


def answering(owner, name, answer):
    return lambda patch: patch.setattr(owner, name, lambda *args, **options: answer)


def altering(owner, name, change):
    """`change` takes the function's result and its arguments."""

    def switch_off(patch):
        function = getattr(owner, name)
        patch.setattr(owner, name, lambda *args: change(function(*args), *args))

    return switch_off


def with_effect(kind, **changes):
    return lambda patch: patch.setattr(kind, "buffers", dataclasses.replace(kind.buffers, **changes))


def with_no_barrier(kind, starts="", ends=""):
    return with_effect(kind, starts=starts, ends=ends)


def with_no_fence(kind):
    return with_effect(kind, proxy="")


def unordered(conflicts, earlier=None, later=None):
    """Drops the conflicts whose `earlier` or `later` access is, or is not, a box."""

    def rest(pairs, body, chosen):
        def is_dropped(pair):
            return all(
                is_box in (None, op in chosen) for op, is_box in zip(pair, (earlier, later), strict=True)
            )

        return itertools.filterfalse(is_dropped, pairs)

    return altering(ordering, conflicts, rest)


def unless_control(needs, _, op, *rest):
    return needs and op.kind not in ops.CONTROL


def unless_box(tests, _, op):
    return [] if op.kind is tma.load else tests


def drop_hold(_, program):
    body = program.function.body
    body.ops = [op for op in body.ops if op.kind is not producer.hold]


def skip_meetings(patch):
    meet = PTXWriter.named_barrier
    patch.setattr(PTXWriter, "named_barrier", lambda w, name, threads: name == 2 or meet(w, name, threads))


def release_early(patch):
    emit = PTXWriter.emitters[producer.release]

    def emit_early(context, op):
        op.attrs = {"keep": 0}
        return emit(context, op)

    patch.setitem(PTXWriter.emitters, producer.release, emit_early)


#: Each with the seed of a kernel that needs it.
RULES = {
    # Products
    "wgmma.fence": (3, without("wgmma.fence")),
    "commit products": (3, without("wgmma.commit_group")),
    "await products": (3, without("wgmma.wait_group", waits.wait_group)),
    "await imprecise sums": (11, without("wgmma.wait_group", waits.mma_async)),
    "await a sum before its use": (3, answering(waits._Waits, "_takes_sum", False)),
    "await before control flow": (49, altering(waits._Waits, "_needs", unless_control)),
    "await before a slot is refilled": (7, answering(waits._Waits, "_refills_buffer", False)),
    "await before a buffer is rewritten": (32, answering(waits.simt, "has_spare_slots", True)),
    "await before a left operand is remade": (509, answering(waits, "_follows_product", True)),
    "await before a sum is restarted": (26, answering(waits, "_starts_from", True)),
    "barrier before a product": (5, with_no_barrier(waits.mma_async)),
    "barrier after a wait": (3, with_no_barrier(waits.wait_group)),
    # Shared memory that the hardware touches
    "fence before a product": (7, with_no_fence(waits.mma_async)),
    "fence before a load": (3, with_no_fence(tma.start_loads)),
    "fence before a store": (4, with_no_fence(tma.store)),
    "barrier before a load": (3, with_no_barrier(tma.start_loads)),
    "barrier before a store": (4, with_no_barrier(tma.store, ends="read")),
    "barrier after a store": (6, with_no_barrier(tma.store, starts="read")),
    # mbarriers
    "open mbarriers": (3, without("mbarrier.init")),
    "close mbarriers": (3, without("mbarrier.inval")),
    "barrier before opening": (15, with_no_barrier(mbarrier.init, ends="write")),
    "barrier after opening": (3, with_no_barrier(mbarrier.init, starts="write")),
    "barrier before closing": (3, with_no_barrier(mbarrier.invalidate, ends="write")),
    "barrier after closing": (44, with_no_barrier(mbarrier.invalidate, starts="write")),
    "expect bytes": (3, without("expect_tx")),
    "await a load": (3, without(TRY_WAIT, mbarrier.wait)),
    "commit a store": (4, without("bulk.commit_group", tma.store)),
    "await a store's reads": (5, without("bulk.wait_group", tma.store)),
    # Maps
    "barrier before a map": (35, with_no_barrier(tma.build_tensor_map, ends="write")),
    "barrier after a map": (4, with_no_barrier(tma.build_tensor_map, starts="write")),
    "join lanes over a map": (3, without("bar.warp.sync", tma.build_tensor_map)),
    "acquire a map": (3, without("tensormap::generic.acquire")),
    # Global memory
    "order a store after stores": (4, unordered("around_stores", earlier=True, later=True)),
    "order a store after threads": (75, unordered("around_stores", earlier=False)),
    "order threads after a store": (75, unordered("around_stores", later=False)),
    "order a load after stores": (50, unordered("before_loads", earlier=True)),
    "order a load after threads": (33, unordered("before_loads", earlier=False)),
    "compare extents": (713, altering(ordering, "may_overlap", lambda it, *_: it & False)),
    "wait of an order": (4, without("bulk.wait_group", tma.order)),
    "fence of an order": (33, without("fence.proxy.async", tma.order)),
    "barrier of an order": (75, without("barrier.cta", tma.order)),
    "no pipeline over a store": (33, altering(loops.Loop, "_overlap_tests", unless_box)),
    "flush at a barrier": (35, without("bulk.wait_group", tma.flush)),
    "fences of a fallback": (4, answering(fallback, "_fence", None)),
    # The producer
    "barrier before the fork": (5, without("barrier.cta", producer.fork)),
    "give up registers": (5, without("setmaxnreg.dec")),
    "await an empty slot": (5, without(TRY_WAIT, producer.send)),
    "await a full slot": (5, without(TRY_WAIT, producer.receive)),
    "release a slot": (5, without("mbarrier.arrive", producer.release)),
    "join lanes before a release": (6, without("bar.warp.sync", producer.release)),
    "keep a slot for a running product": (10, release_early),
    "fence before a release": (6, with_no_fence(producer.release)),
    "drain before a new map": (17, without(TRY_WAIT, producer.drain)),
    "hold the producer's memory": (5, altering(lowering, "release_slots", drop_hold)),
    "meet at a write": (147, skip_meetings),
    "meet around a lookup": (180, answering(warp_specialization, "_meetings", set())),
    "no producer over a barrier": (103, answering(warp_specialization, "_orders_loads", False)),
}


@pytest.fixture
def chip():
    return "sm90"


@pytest.fixture
def fails(tmp_path, simulate, monkeypatch, chip):
    simulate(chip)

    def fails(seed, switch_off=lambda patch: None):
        with monkeypatch.context() as patch:
            patch.setenv("TERRAZZO_CACHE_DIR", tempfile.mkdtemp(dir=tmp_path))
            switch_off(patch)
            try:
                Generated(seed).check(tmp_path, patch, lengths=[4])
            except TerrazzoError as error:
                is_unsupported = isinstance(error, simulator.UnsupportedError)
                return isinstance(error, simulator.SimulationError) and not is_unsupported
            except AssertionError as error:
                return "Arrays are not equal" in str(error)
        return False

    return fails


@pytest.mark.parametrize("rule", RULES)
def test_a_generated_kernel_needs_the_rule(rule, fails):
    known, switch_off = RULES[rule]
    if not fails(known, switch_off):
        assert any(fails(seed, switch_off) and not fails(seed) for seed in range(TRIES))


@pytest.mark.parametrize("seed", sorted({seed for seed, _ in RULES.values()}))
def test_those_kernels_are_right_with_every_rule(seed, tmp_path, simulate, monkeypatch):
    simulate("sm90")
    Generated(seed).check(tmp_path, monkeypatch)
