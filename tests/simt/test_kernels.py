"""What the library makes of typical kernels: the right values, and no more work than they need."""

import dataclasses

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import frontend, simulator
from terrazzo.codegen.simt import ops as simt
from terrazzo.ir import ops
from terrazzo.plugin import Options

from . import paper

NARROW = paper.chip("narrow")
every_chip = pytest.mark.parametrize("hardware", paper.CHIPS.values(), ids=paper.CHIPS)


def data(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def grid_of(rows, columns):
    return f"(tl.arange(0, {rows})[:, None] * {columns} + tl.arange(0, {columns})[None, :])"


@pytest.mark.parametrize(
    ("offsets", "n", "width"),
    [
        ("i", 16, 16),
        ("n + i", 16, 16),
        ("n + i", 3, 4),
        ("2 + i", 16, 8),
        ("2 * i", 16, 4),
        ("i // 8 * n + i % 8", 16, 16),
        ("(tl.program_id(0) * 1024 + i) % n", 48, 16),
        ("(tl.program_id(0) * 1024 + i) % n", 50, 4),
        ("64 + (i - 32) % n", 16, 16),
        ("tl.multiple_of(n, 4) + i", 12, 16),
        ("tl.max_contiguous(tl.multiple_of(i % n, 4), 4)", 12, 16),
    ],
)
def test_a_load_is_as_wide_as_can_be_proven(offsets, n, width):
    code = f"i = tl.arange(0, 1024)\ntl.store(Y + i, tl.load(X + ({offsets})))"
    outcome = paper.check(NARROW, code, X=data(4096), Y=data(1024), n=n)
    assert outcome.access_bytes() == [width, 16]
    assert outcome.program.shared_bytes == 0


@pytest.mark.parametrize(
    ("offsets", "tested"),
    [
        ("j % n", True),
        ("i % 64", False),
        ("tl.multiple_of(j % n, 16)", True),
        ("tl.max_contiguous(tl.multiple_of(j % n, 16), 16)", False),
    ],
)
def test_a_division_is_tested_only_if_a_wide_access_needs_it(offsets, tested):
    code = f"i = tl.arange(0, 1024)\nj = n + i\ntl.store(Y + i, tl.load(X + ({offsets})))"
    outcome = paper.check(NARROW, code, X=data(4096), Y=data(1024), n=48)
    assert outcome.access_bytes() == [16, 16]
    assert bool(outcome.noted("speculative")) == tested


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("mask", ["i < n", "(i >= 3) & (i < n)", "i % 3 != 0"])
def test_a_mask_may_end_inside_a_vector(dtype, mask):
    code = f"""
        i = tl.arange(0, 2048)
        inside = ({mask}) & (i < n)
        x = tl.load(X + i, inside, 7)
        tl.store(Y + i, x)
        tl.store(Z + i, x, inside)
    """
    arrays = {name: data(size, dtype=dtype) + k for k, (name, size) in enumerate([("X", 1001), ("Z", 1001)])}
    outcome = paper.check(NARROW, code, Y=data(2048, dtype=dtype), n=1001, **arrays)
    assert outcome.access_bytes() == [16] * 3


def test_a_descriptor_made_on_the_host_is_aligned():
    @terrazzo.jit
    def copy(source, target):
        at = [tl.program_id(0) * 32, tl.program_id(1) * 64]
        target.store(at, source.load(at))

    types = [tl.str_to_ty("tensordesc<fp16[32,64]>")] * 2
    function = frontend.build_function(copy, types, name="copy", divisibility={}, options=Options())
    assert paper.Outcome(paper.lower(function, NARROW), None).access_bytes() == [16, 16]


def test_mixed_types_and_broadcasts_need_no_conversion():
    code = f"""
        at = {grid_of(32, 64)}
        scale = tl.load(S + tl.arange(0, 32))[:, None] * tl.load(S + tl.arange(0, 64))[None, :]
        tl.store(Y + at, tl.load(X + at) * scale + tl.load(Y + at))
    """
    outcome = paper.check(NARROW, code, X=data(32, 64, dtype=np.float16), Y=data(32, 64), S=data(64))
    assert not outcome.ops(simt.convert) and outcome.program.shared_bytes == 0


@every_chip
def test_a_transposition_is_wide_at_both_ends(hardware):
    code = f"tl.store(Y + {grid_of(128, 64)}, tl.load(X + {grid_of(64, 128)}).T)"
    outcome = paper.check(hardware, code, X=data(64, 128), Y=data(128, 64))
    assert outcome.access_bytes() == [16, 16]
    assert outcome.counts.bank_conflicts == 0


@every_chip
def test_each_reduction_takes_one_barrier(hardware):
    code = "i = tl.arange(0, 1024)\nx = tl.load(X + i)\nx -= tl.max(x)\ntl.store(Y + i, x * tl.sum(x))"
    assert paper.check(hardware, code, X=data(1024), Y=data(1024)).counts.barriers == 2


@pytest.mark.parametrize("name", paper.CHIPS)
@pytest.mark.parametrize("warps", [1, 4, 8])
@pytest.mark.parametrize(("m", "n", "k"), [(64, 64, 32), (16, 8, 16), (2, 4, 32), (24, 40, 20), (32, 32, 4)])
def test_a_product_in_a_loop(name, warps, m, n, k):
    code = f"""
        A += {grid_of(m, k)}
        B += {grid_of(n, k)}.T
        total = tl.zeros(({m}, {n}), tl.float32)
        for _ in range(trips):
            total += tl.dot(tl.load(A), tl.load(B))
            A += {m * k}
            B += {n * k}
        tl.store(C + {grid_of(m, n)}, total)
    """
    a, b = data(2, m, k, dtype=np.float16), data(2, n, k, dtype=np.float16)
    outcome = paper.check(paper.chip(name, warps), code, A=a, B=b, C=data(m, n), trips=2)
    assert bool(outcome.noted("plan")) == (k >= 16)
    assert outcome.counts.bank_conflicts == 0


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("narrow", "float16"), ("narrow", "float32"), ("wide", "float16"), ("copied", "float16")],
)
def test_one_product_feeds_the_next_in_registers(name, dtype):
    code = f"""
        at = {grid_of(64, 32)}
        q, peak, mix = tl.load(Q + at), tl.zeros((64,), tl.float32), tl.zeros((64, 32), tl.float32)
        for step in range(trips):
            scores = tl.dot(q, tl.load(K + step * 2048 + at).T, input_precision="tf32")
            peak = tl.maximum(peak, tl.max(scores, 1))
            weights = (scores - peak[:, None]).to(q.dtype)
            mix = tl.dot(weights, tl.load(V + step * 2048 + at), mix, input_precision="tf32")
        tl.store(Out + at, mix + peak[:, None])
    """
    q, k, v = (data(n, 64, 32, dtype=dtype) for n in (1, 2, 3))
    outcome = paper.check(paper.chip(name), code, Q=q, K=k, V=v, Out=data(64, 32), trips=2)
    (loop,) = outcome.ops(ops.for_)
    in_shared = [op for op in loop.regions[0].ops if "offset" in op.notes]
    assert len(in_shared) == 2 and outcome.counts.bank_conflicts == 0


@pytest.mark.parametrize(("precision", "products"), [("tf32x3", 3), ("ieee", 0), ("bf16x6", 0)])
def test_an_emulated_precision_is_split_if_there_is_an_instruction_for_its_parts(precision, products):
    code = f"x = tl.load(X + {grid_of(16, 16)})\n"
    code += f"tl.store(Y + {grid_of(16, 16)}, tl.dot(x, x, input_precision='{precision}'))"
    x = np.random.default_rng(0).random((16, 16), np.float32)
    x[3, 4] = np.inf
    assert len(paper.check(NARROW, code, tolerance=2e-6, X=x, Y=x).noted("plan")) == products


@every_chip
def test_copies_of_an_element_act_once_and_all_see_the_result(hardware):
    code = """
        ticket = tl.atomic_add(Count, 1)
        olds = tl.atomic_add(Count + 1 + tl.arange(0, 3), 2)
        tl.store(Out + ticket * 1024 + tl.arange(0, 1024), ticket + tl.sum(olds))
    """
    paper.check(hardware, code, programs=3, Count=np.zeros(4, np.int32), Out=np.zeros(3 * 1024, np.int32))


@pytest.mark.parametrize(
    ("code", "barriers"),
    [
        ("tl.store(X + i, tl.load(X + i) + 1)", 0),
        ("for k in range(n):\n    tl.store(Y + k * 512 + i, tl.load(X + k * 512 + i))", 0),
        ("x = tl.load(X)\ntl.store(X, x + 1)\ntl.store(Y + i, x)", 2),
        ("tl.store(X + i, 1.0)\ntl.store(Y + i, tl.load(X + 511 - i))", 2),
        ("tl.store(X + i, 1.0)\ntl.atomic_add(X + 511 - i, i, sem='relaxed')", 1),
        ("tl.store(X + i, 1.0)\ntl.store(X + 77, 2.0)", 1),
        ("tl.store(Y + i, 1.0)\ntl.atomic_xchg(X, 1.0, sem='release')", 1),
        ("tl.load(Y + i, volatile=True)\ntl.load(X + 511 - i, volatile=True)", 0),
        ("tl.store(Y, 1.0)\ntl.atomic_xchg(X, 1.0, sem='release')", 0),
        ("tl.atomic_xchg(X, 1.0, sem='acquire')\ntl.store(Y + i, 1.0)", 1),
        ("tl.store(X + i, 1.0)\nfor k in range(n):\n    tl.store(Y + i, tl.load(X + k + i))", 1),
        ("tl.store(tl.where(n > 5, X, Y) + i, 1.0)\ntl.store(X + i, tl.load(Y + 511 - i))", 2),
        ("for k in range(n):\n    tl.store(Y + i, tl.load(X + 511 - i))\n    X, Y = Y, X", 6),
        ("for k in range(n):\n    p = X + k * 128 + i\n    tl.store(p, tl.load(p) + 1)", 3),
        ("for k in range(n):\n    p = X + k * 512 + i\n    tl.store(p, tl.load(p) + 1)", 0),
        ("for k in range(n):\n    tl.store(X + i, tl.load(X + i) + 1)", 0),
        ("tl.store(X + (n + i), tl.load(X + (n + i)) + 1)", 0),
        ("p = X + i\nfor k in range(n):\n    tl.store(p, tl.load(p) + 1)", 0),
    ],
)
def test_global_accesses_get_a_barrier_only_if_threads_could_cross(code, barriers):
    outcome = paper.check(NARROW, f"i = tl.arange(0, 512)\n{code}", X=data(2048), Y=data(2048), n=3)
    assert outcome.counts.barriers == barriers


def test_every_barrier_in_a_loop_is_needed():
    code = f"""
        for step in range(n):
            x = tl.load(X + step * 1024 + {grid_of(32, 32)})
            tl.store(Y + step * 1024 + {grid_of(32, 32)}, x.T)
    """
    arguments = {"X": data(2, 32, 32), "Y": data(2, 32, 32), "n": 2}
    program = paper.check(NARROW, code, **arguments).program
    (body,) = (op.regions[0] for op in program.function.body.walk() if op.kind is ops.for_)
    (barrier,) = (op for op in body.ops if op.kind is ops.barrier)
    body.ops.remove(barrier)
    with pytest.raises(simulator.RaceError):
        paper.launcher(program)((1, 1, 1), 0, [arguments["X"].ctypes.data, arguments["Y"].ctypes.data, 2])


def test_a_large_tile_is_converted_in_rounds():
    code = f"tl.store(Y + {grid_of(128, 256)}, tl.load(X + {grid_of(256, 128)}).T)"
    outcome = paper.check(paper.chip("narrow", 8), code, X=data(256, 128), Y=data(128, 256))
    assert outcome.program.shared_bytes <= 32 * 1024


@pytest.mark.parametrize(
    ("start", "stop", "step"), [(2**31 - 9, 2**31 - 1, 5), (5, -6, -4), (0, 9, 0), (3, 3, 1)]
)
def test_a_loop_ends_even_if_its_index_would_wrap(start, stop, step):
    code = "count = 0\nfor _ in range(start, stop, step):\n    count += 1\ntl.store(Out, count)"
    paper.check(NARROW, code, Out=np.ones(1, np.int32), start=start, stop=stop, step=step)


def test_only_some_elements_take_a_long_path():
    x = np.where(np.arange(1000) % 7 == 0, 1e20, 0.5).astype(np.float32) * data(1000)
    code = "i = tl.arange(0, 1000)\ntl.store(Y + i, tl.sin(tl.load(X + i)))"
    assert paper.check(NARROW, code, tolerance=1e-6, X=x, Y=x).ops(ops.patch)


def test_padding_is_neither_printed_nor_asserted(capsys):
    code = f"x = tl.load(X + {grid_of(3, 5)})\ntl.device_assert(x > 0)\ntl.device_print('x', x)"
    paper.check(NARROW, code, X=np.arange(1, 16, dtype=np.int32))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 45 and lines[:15] == lines[15:30] == sorted(lines[30:])


@pytest.mark.parametrize("scope", ["if True:", "if n > 0:", "for _ in range(n // 4):"])
def test_a_hint_holds_even_if_its_result_is_dropped(scope):
    code = f"""
        i = tl.arange(0, 1024)
        {scope}
            tl.multiple_of(n, 4)
            tl.store(Y + i, tl.load(X + n + i))
        tl.store(Y + 1024 + i, n)
    """
    outcome = paper.check(NARROW, code, X=data(2048), Y=data(2048), n=12)
    assert outcome.access_bytes() == [16, 16, 16]


@pytest.mark.parametrize(
    "bounds",
    [
        (0, 0, 1),
        (0, 2, 1),
        (0, 6, 1),
        (1, 16, 2),
        (9, 2, 1),
        (9, -8, -2),
        (0, 5, 0),
        ((1 << 31) - 12, (1 << 31) - 1, 2),
        (1 - (1 << 31), (1 << 31) - 1, 1 << 30),
        ((1 << 31) - 1, 1 - (1 << 31), -(1 << 29)),
    ],
    ids=str,
)
def test_an_unrolled_loop_runs_the_same_trips(bounds):
    code = """
        for k in tl.range(start, stop, step, loop_unroll_factor=3):
            tl.store(Y, k)
            Y += 1
    """
    start, stop, step = bounds
    outcome = paper.check(NARROW, code, Y=data(16, dtype=np.int32), start=start, stop=stop, step=step)
    assert len(outcome.ops(ops.store)) == 4


@every_chip
@pytest.mark.parametrize(("rows", "columns"), [(8, 1024), (64, 32), (128, 128)])
def test_lanes_divide_the_results_of_a_reduction(hardware, rows, columns):
    code = f"""
        x = tl.load(X + {grid_of(rows, columns)})
        tl.store(Y + tl.arange(0, {rows}), tl.sum(x, 1) + 100 * tl.argmax(x, 1))
        tl.store(Y + 128 + tl.arange(0, {columns}), tl.min(x, 0))
    """
    paper.check(hardware, code, X=data(rows, columns), Y=data(1152))


def test_narrow_factors_are_shared_before_they_are_widened():
    code = f"""
        g = {grid_of(64, 64)}
        a, b = tl.load(A + g).to(tl.float32), tl.trans(tl.load(B + g)).to(tl.float32)
        tl.store(C + g, tl.dot(a, b, input_precision="tf32"))
    """
    a, b = data(2, 64, 64, dtype=np.int8)
    outcome = paper.check(NARROW, code, A=a, B=b, C=data(64, 64))
    assert [op.result.dtype.bytes for op in outcome.ops(simt.share)] == [1, 1]


def test_a_function_with_a_slow_path_takes_a_broadcast():
    code = f"""
        x = tl.load(X + tl.arange(0, 32))[:, None] + tl.zeros((32, 32), tl.float32)
        tl.store(Y + {grid_of(32, 32)}, tl.sin(x * 1e9))
    """
    paper.check(NARROW, code, tolerance=1e-6, X=data(32), Y=data(1024))


@terrazzo.jit
def compose(a, b, c, d):
    """Of `x -> a x + b` and then `x -> c x + d`, whose order matters."""
    return a * c, b * c + d


@every_chip
@pytest.mark.parametrize(
    ("rows", "columns", "axis", "warps"),
    [
        (1, 512, 1, 16),
        (1, 8192, 1, 8),
        (2, 4096, 1, 8),
        (4, 32, 1, 4),
        (256, 4, 0, 8),
        (64, 64, 0, 2),
        (1, 1024, 1, 1),
    ],
)
def test_a_scan_keeps_the_order_of_its_elements(hardware, rows, columns, axis, warps):
    code = f"""
        i = {grid_of(rows, columns)}
        a, b = tl.associative_scan((tl.load(X + i) | 1, tl.load(Y + i)), {axis}, compose)
        tl.store(Y + i, a + b)"""
    x, y = data(2, rows * columns, dtype=np.int32)
    outcome = paper.check(
        dataclasses.replace(hardware, num_warps=warps), code, names={"compose": compose}, X=x, Y=y
    )
    assert outcome.counts.bank_conflicts == 0


def test_a_state_that_is_made_of_vectors_is_held_in_blocks():
    code = """
        i, state = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        for t in range(n):
            k, v, q = tl.load(X + t * 192 + i), tl.load(X + t * 192 + 64 + i), tl.load(X + t * 192 + 128 + i)
            state += k[:, None] * v[None, :]
            tl.store(Y + t * 64 + i, tl.sum(state * q[:, None], 0))"""
    outcome = paper.check(paper.chip("narrow", 2), code, X=data(576), Y=data(192), n=3)
    assert max(len(outcome.program.layout(op.result).offsets) for op in outcome.ops(ops.load)) <= 16
    assert outcome.program.shared_bytes == 0
