"""Programs on clusters, simulated against NumPy and the interpreter. CLUSTER_SEEDS=N makes a longer run."""

import os
import random

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import interpreter, simulator
from terrazzo.codegen.simt.clusters import division
from terrazzo.compiler import ASTSource
from terrazzo.runtime.simulated import SimulatedLauncher

from ..differential import compare, kernels, oracle
from ..simt import chains, divisions, loops, orders, paper
from .chained_kernels import Chained
from .hopper_kernels import Generated

SEEDS = int(os.environ.get("CLUSTER_SEEDS", "0"))


@pytest.fixture(autouse=True)
def hopper(simulate, monkeypatch, capsys):
    simulate("sm90")
    monkeypatch.setenv("TERRAZZO_VERIFY_IR", "1")
    monkeypatch.setenv("TERRAZZO_DUMP_PTXAS_LOG", "1")
    yield
    assert "serialized" not in capsys.readouterr().out


def whole(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def some_options(seed):
    pick = random.Random(f"cluster {seed}").choice
    return {"num_ctas": pick([2, 2, 4]), "num_warps": pick([1, 2, 4])}


def run_generated(seed, code, arguments, stages=1, **names):
    """Returns the size of the cluster."""
    kernel = paper.kernel_of(code, arguments, **names)
    function = paper.build(code, arguments, **names)
    expected = paper._on_copies(lambda *rest: interpreter.run(function, (1, 1, 1), *rest), arguments)
    actual = paper.copies_of(arguments)
    compiled = kernel[(1,)](**actual, num_stages=stages, **some_options(seed))
    for name, array in actual.items():
        np.testing.assert_array_equal(array, expected[name], f"{name} in\n{code}")
    return compiled.metadata.num_ctas


@pytest.mark.parametrize("first", range(0, SEEDS or 10, 10))
def test_chains_of_moves(first):
    made = map(chains.Chain, range(first, first + 10))
    sizes = [run_generated(first + k, x.code, x.arguments, **chains.NAMES) for k, x in enumerate(made)]
    assert max(sizes) > 1


@pytest.mark.parametrize("generator", [orders, loops, divisions])
@pytest.mark.parametrize("first", range(0, SEEDS or 5, 5))
def test_loops_and_the_order_of_accesses(generator, first):
    assert max(run_generated(seed, *generator.generate(seed)) for seed in range(first, first + 5)) > 1


@pytest.mark.parametrize("seed", range(2000, 2000 + (SEEDS or 2)))
def test_products_and_descriptors(seed, tmp_path, monkeypatch):
    generated = Generated(seed)
    generated.options |= {"num_ctas": 2, "schedule": "multicast" * (seed % 2)}
    generated.check(tmp_path, monkeypatch, lengths=(3,))


@pytest.mark.parametrize("first", range(0, SEEDS or 5, 5))
def test_kernels_that_use_the_whole_language(first):
    for seed in range(first, first + 5):
        case = kernels.generate(seed, aliasing=seed % 2 == 0)
        function = compare._build(case)
        try:
            expected = compare._interpret(case, oracle.with_checks(function, on_gpu=True))
        except (oracle.Unspecified, interpreter.OutOfBoundsError):
            continue
        buffers, values, extents = case.memory()
        parameters = zip(case.arguments, function.body.args, strict=True)
        types, options = (
            {name: arg.dtype.name.replace("*f", "*fp") for name, arg in parameters},
            some_options(seed),
        )
        options["enable_fp_fusion"] = False
        kernel = terrazzo.compile(ASTSource(case.kernel(), types), options=options)
        SimulatedLauncher(kernel)((case.programs, 1, 1), 0, values, extents)
        assert compare._difference(buffers, expected) is None, case


@pytest.mark.parametrize("seed", range(SEEDS or 2))
def test_chained_dots_with_multicast(seed, tmp_path, monkeypatch):
    schedule = ["multicast", "multicast+overlap", "multicast+pingpong"][seed % 3]
    chained = Chained(seed, rows=128, k="host", obstacle=None, schedule=schedule, num_ctas=2)
    assert chained.check(tmp_path, monkeypatch).metadata.num_ctas == 2


@terrazzo.jit
def softmax(x, out, largest, where, n, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * n + columns, columns < n, -float("inf")).to(tl.float32)
    peak, position = tl.max(values, 0, return_indices=True)
    powers = tl.exp(values - peak)
    tl.store(out + row * n + columns, powers / tl.sum(powers), columns < n)
    tl.store(largest + row, peak)
    tl.store(where + row, position)


def run_softmax(n, block, **options):
    """In place, on a grid with two axes."""
    x = np.random.default_rng(n).standard_normal((4, n)).astype(np.float32)
    out, largest, where = x.copy(), np.zeros(4, np.float32), np.zeros(4, np.int32)
    kernel = softmax[2, 2](out, out, largest, where, n, block, **options)
    powers = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out, powers / powers.sum(1, keepdims=True), rtol=1e-5)
    assert (largest == x.max(1)).all() and (where == x.argmax(1)).all()
    return kernel


@pytest.mark.parametrize(("n", "block", "blocks"), [(1000, 1024, 2), (37, 2048, 8), (1500, 1536, 16)])
def test_a_row_is_reduced_across_the_cluster(n, block, blocks):
    kernel = run_softmax(n, block, num_ctas=blocks, num_warps=1)
    assert kernel.metadata.num_ctas == kernel.packed_metadata[1] == blocks
    assert ".explicitcluster" in kernel.asm["ptx"] and "ld.shared::cluster" in kernel.asm["ptx"]


@pytest.mark.parametrize("arch", ["sm100", "sm120"])
def test_later_chips_have_clusters_too(simulate, arch):
    simulate(arch)
    assert run_softmax(500, 512, num_ctas=2).metadata.num_ctas == 2


def test_the_schedule_divides_only_rows_that_would_spill():
    kernel = run_softmax(2000, 2048, num_warps=1, maxnreg=32, schedule="cluster")
    assert kernel.metadata.num_ctas > 2 and (kernel.metadata.applied_schedule, kernel.n_spills) == (
        "cluster",
        0,
    )
    kernel = run_softmax(2000, 2048, num_warps=1, schedule="cluster")
    assert (kernel.metadata.num_ctas, kernel.metadata.applied_schedule) == (1, "")


def test_a_long_row_does_not_spill():
    types = np.float32, np.float32, np.float32, np.int32
    kernel = softmax.warmup(*types, 1 << 17, 1 << 17, grid=(1,), num_warps=32, schedule="cluster")
    assert kernel.metadata.num_ctas in (4, 8) and kernel.n_spills == 0


@terrazzo.jit
def locked_sum(x, total, lock, tickets, counts):
    """Takes a lock, as a layer norm's backward pass does. The tickets are counted where they collide."""
    i = tl.arange(0, 256)
    mine = tl.load(x + tl.program_id(0) * 256 + i)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + i, tl.load(total + 255 - i) + mine)
    tl.atomic_xchg(lock, 0)
    drawn = tl.atomic_add(counts + i % 4, 1, scope="cta")
    tl.store(tickets + tl.program_id(0) * 256 + i, drawn + tl.sum(drawn))


def run_locked_sum():
    x, (total, lock, counts) = whole(3, 256, dtype=np.int32), (np.zeros(n, np.int32) for n in (256, 1, 4))
    tickets = np.zeros_like(x)
    kernel = locked_sum[(3,)](x, total, lock, tickets, counts, num_ctas=2)
    np.testing.assert_array_equal(total, x[0] + x[1, ::-1] + x[2])
    drawn = np.arange(192).repeat(4).reshape(3, 256)
    np.testing.assert_array_equal(np.sort(tickets), drawn + drawn.sum(1, keepdims=True))
    return kernel


def test_atomics_act_once_and_for_all_blocks():
    kernel = run_locked_sum()
    assert kernel.metadata.num_ctas == 2 and "atom.global.cta" not in kernel.asm["ptx"]


@terrazzo.jit
def add_small_box(x, out):
    tl.store(x + tl.arange(0, 4096), 1.0)
    tl.make_tensor_descriptor(out, [8, 8], [8, 1], [8, 8]).atomic_add([0, 0], tl.full((8, 8), 1, tl.float32))


def test_a_box_that_cannot_be_divided_is_added_once():
    x, out = np.zeros(4096, np.float32), np.zeros((8, 8), np.float32)
    assert add_small_box[(1,)](x, out, num_ctas=16, num_warps=1).metadata.num_ctas == 16
    assert (out == 1).all()


@terrazzo.jit
def aligned_run(x, out, start):
    i = tl.max_contiguous(tl.multiple_of(start + tl.arange(0, 4), 4), 4)
    tl.store(out + tl.arange(0, 4), tl.load(x + i))


def test_a_hint_is_cut_down_with_its_tile():
    x, out = np.arange(16, dtype=np.int32), np.zeros(4, np.int32)
    assert aligned_run[(1,)](x, out, 4, num_ctas=2).metadata.num_ctas == 2
    np.testing.assert_array_equal(out, x[4:8])


@terrazzo.jit
def undivided(out, WHY: tl.constexpr):
    i = tl.arange(0, 1 if WHY == "one element" else 256)
    if WHY == "print":
        tl.device_print("once")
    if WHY == "special register":
        out += tl.extra.cuda.smid()
    tl.store(out + i, i + 1)


@pytest.mark.parametrize(
    ("why", "options"),
    [
        ("one element", {}),
        ("print", {}),
        ("special register", {}),
        ("", {"launch_cooperative_grid": True}),
        ("", {"arch": "sm80"}),
    ],
)
def test_the_metadata_says_when_a_program_stays_on_one_block(why, options):
    out = np.zeros(256, np.int32)
    kernel = undivided[(1,)](out, why, num_ctas=2, **options)
    assert kernel.metadata.cluster_size == 1 and "cluster" not in kernel.asm["ptx"].split(".file")[0]
    assert kernel.metadata.num_ctas == (2 if "arch" in options else 1) and out[0] == 1


def test_what_the_chip_refuses():
    with pytest.raises(terrazzo.OutOfResources, match="blocks in a cluster"):
        undivided.warmup(np.int32, "", grid=(1,), num_ctas=16, arch="sm120")
    with pytest.raises(ValueError, match="at most 1073741823 programs"):
        undivided[(1 << 30,)](np.zeros(256, np.int32), "", num_ctas=2)


def test_blocks_that_might_take_different_ways_give_way_to_one(monkeypatch):
    copy = division._Divider._control

    def versioned(self, op):
        self._parts[op.operands[1], None] = (self._rank.minimum(0) + self._parts[op.operands[1], None]).value
        copy(self, op)

    @terrazzo.jit
    def count(out, n):
        for k in range(n):
            tl.store(out + tl.arange(0, 256), k)

    monkeypatch.setenv("TERRAZZO_ALWAYS_COMPILE", "1")
    monkeypatch.setattr(division._Divider, "_control", versioned)
    out = np.zeros(256, np.int32)
    assert count[(1,)](out, 3, num_ctas=2).metadata.num_ctas == 1 and (out == 2).all()


@pytest.fixture
def products(example):
    return example("../benchmarks/gpu/products")


def multiply(products, tile, k, **options):
    """Returns the kernel, and its requests to global memory. Every size is ragged."""
    a, b, out = (
        whole(tile[0] - 16, k),
        whole(tile[1] + 16, k),
        np.zeros((tile[0] - 16, tile[1] + 16), np.float16),
    )
    with simulator.count() as counts:
        kernel = products.persistent_matmul_kernel[(1,)](a, b, out, *out.shape, k, *tile, False, **options)
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float).T)
    return kernel, counts.global_requests


@pytest.mark.parametrize(
    ("tile", "blocks", "instruction"),
    [((128, 32, 32), 2, "m64n32k16"), ((64, 128, 32), 4, "m64n32k16"), ((32, 32, 32), 2, "mma.sync")],
)
def test_a_dot_is_divided_by_rows_or_by_columns(products, tile, blocks, instruction):
    kernel, _ = multiply(products, tile, 80, num_ctas=blocks)
    assert kernel.metadata.num_ctas == blocks and instruction in kernel.asm["ptx"]
    assert "multicast::" not in kernel.asm["ptx"]


@pytest.mark.parametrize("stages", [2, 3, 5])
def test_multicast_reads_a_common_box_once(products, stages):
    for k in (16, 176):
        kernel, requests = multiply(
            products, (128, 32, 32), k, num_ctas=2, num_stages=stages, schedule="multicast"
        )
    assert kernel.metadata.applied_schedule == "multicast"
    assert multiply(products, (128, 32, 32), k, num_ctas=2)[1] - requests == 2 * 6  # tiles times trips


def test_attention(example):
    attention = example("attention")
    q, k, v = inputs = np.random.default_rng(0).standard_normal((3, 1, 200, 32)).astype(np.float16)
    out = np.zeros_like(q)
    kernel = attention.attention_kernel[2, 1](q, k, v, out, 200, 32**-0.5, 32, True, 128, 64, num_ctas=2)
    assert kernel.metadata.num_ctas == 2 and "mapa" not in kernel.asm["ptx"]
    np.testing.assert_allclose(out, attention.numpy_attention(*inputs.astype(float)), atol=2e-3)
