"""The models of clusters, held against code that another compiler wrote for the real chip."""

import re
import types

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import simulator
from terrazzo.plugin import Target
from terrazzo.runtime.driver import simulated_chip
from upstream_products import E4M3, removing, replacing

pytestmark = pytest.mark.peer
pytest.importorskip("terrazzo_nvidia")


def whole(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


@pytest.fixture(autouse=True)
def on_hopper(simulate):
    simulate("sm90")


@terrazzo.jit
def ticketed_rows(x, out, counter):
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    row = tl.load(x + at)
    ticket = tl.atomic_add(counter, 1)
    tl.store(out + at, row - tl.sum(row) + ticket * tl.num_programs(0))


def run_rows(peer, blocks, edit=None):
    x, out, counter = whole(3, 2048, dtype=np.int32), np.zeros((3, 2048), np.int32), np.zeros(1, np.int32)
    with peer.compiling(edit) as launched:
        ticketed_rows[(3,)](x, out, counter, num_ctas=blocks)
    assert "mapa" in launched[0].llir and counter == 3
    np.testing.assert_array_equal(out, x - x.sum(1, keepdims=True) + 3 * np.arange(3)[:, None])


@pytest.mark.parametrize("blocks", [2, 4, 16])
def test_a_reduction_and_an_atomic_across_blocks(peer, blocks):
    run_rows(peer, blocks)


def without_barrier(number):
    """An edit that makes one of the cluster barriers a barrier of each block alone."""

    def edit(llir):
        calls = list(re.finditer(r"^.*call .*cluster\.arrive.*\n.*cluster\.wait.*\n", llir, re.M))
        local = "  call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)\n"
        return llir[: calls[number].start()] + local + llir[calls[number].end() :]

    return edit


@pytest.mark.parametrize(("number", "message"), [(-2, "race in shared memory"), (-1, "block 0 may exit")])
def test_a_reduction_needs_its_cluster_barriers(peer, number, message):
    with pytest.raises(simulator.RaceError, match=message):
        run_rows(peer, 2, without_barrier(number))


@terrazzo.jit
def symmetrise(x, out):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tile = tl.load(x + at)
    tl.store(out + at, tile + tile.T)


def test_a_transposition_across_blocks(peer):
    x, out = whole(64, 64, dtype=np.float32), np.zeros((64, 64), np.float32)
    with peer.compiling():
        symmetrise[(1,)](x, out, num_ctas=4)
    np.testing.assert_array_equal(out, x + x.T)
    with peer.compiling(without_barrier(0)), pytest.raises(simulator.RaceError, match="has started"):
        symmetrise[(1,)](x, out, num_ctas=4)


@pytest.mark.parametrize(
    ("maker", "options"), [("descriptor_matmul", {}), ("persistent_matmul", {"programs": 2})]
)
def test_products_through_tensor_maps(peer, example, maker, options):
    a, b, out = whole(200, 136), whole(136, 136), np.zeros((200, 136), np.float16)
    with peer.compiling() as launched:
        getattr(example("../benchmarks/gpu/products"), maker)(
            a, b, out, (128, 128, 32), num_ctas=2, **options
        )
    assert "wgmma" in launched[0].llir and "cluster.ctarank" in launched[0].llir
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float).T)


#: Each block gets every box, and keeps half of its columns.
MULTICAST = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@gluon.jit
def kernel(source, out):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], cga_layout=[[0, 1]])
    rows, columns = gl.arange(0, 32, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    box, full = gl.allocate_shared_memory(gl.float16, [32, 64], source.layout), mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    for trip in range(3):
        mbarrier.expect(full, 32 * 64 * 2)
        tma.async_load(source, [trip * 32, 0], full, box, multicast=True)
        mbarrier.wait(full, trip & 1)
        gl.store(out + (trip * 32 + rows[:, None]) * 64 + columns[None, :], box.load(layout))
    mbarrier.invalidate(full)
"""


def run_multicast(peer, folder, edit=str):
    (file := folder / "multicast.py").write_text(MULTICAST)
    shared = "NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2, cga_layout=[[0, 0]])"
    code = peer.answer(
        {
            "file": str(file),
            "name": "kernel",
            "signature": repr({"source": f"tensordesc<fp16[32, 64],{shared}>", "out": "*fp16"}),
            "constants": "{}",
            "attrs": "{}",
            "options": {"num_ctas": 2},
            "target": ["cuda", 90, 32],
        }
    )
    assert "multicast::cluster" in code.llir
    x, out, chip = whole(96, 64), np.zeros((96, 64), np.float16), simulated_chip(Target("cuda", 90, 32))
    metadata = types.SimpleNamespace(tensordesc_meta=[code.tensor_maps[0] | {"parameter": 0}])
    arguments = chip.arguments(metadata, (1,), [x.ctypes.data, 96, 64, 64, 1, 0, out.ctypes.data])
    simulator.Kernel(edit(code.llir), chip, 4, code.shared, blocks=2)((1,), 0, arguments)
    np.testing.assert_array_equal(out, x)


def test_multicast(peer, tmp_path):
    run_multicast(peer, tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without_barrier(0), "has started"),
        (lambda llir: re.sub(r".*fence\.mbarrier_init.*\n", "", llir), "race in shared memory"),
        (
            lambda llir: re.sub(r"(multicast::cluster.*)i32 3\)", r"\1i32 1)", llir),
            "for ever at the mbarrier",
        ),
        (lambda llir: re.sub(r"(multicast::cluster.*)i32 3\)", r"\1i32 7)", llir), "cannot multicast"),
    ],
)
def test_multicast_needs_its_barriers_and_its_mask(peer, tmp_path, edit, message):
    with pytest.raises(simulator.SimulationError, match=message):
        run_multicast(peer, tmp_path, edit)


#: Each block has 128 rows, and half the columns of `b`.
PAIR = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell as bw


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return rows[:, None] * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def in_shared(x, ROWS: gl.constexpr, COLUMNS: gl.constexpr, split: gl.constexpr, FLIPPED: gl.constexpr):
    tile = gl.load(x + indices(ROWS, COLUMNS, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], split)))
    bits: gl.constexpr = tile.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMASharedLayout(32, bits, transposed=FLIPPED, cga_layout=split)
    return gl.allocate_shared_memory(tile.dtype, [ROWS, COLUMNS], layout, tile)


@gluon.jit
def in_tensor_memory(dtype: gl.constexpr, COLUMNS: gl.constexpr):
    layout: gl.constexpr = bw.TensorMemoryLayout([128, COLUMNS], 1, [[1, 0]], two_ctas=True)
    return bw.allocate_tensor_memory(dtype, [256, COLUMNS], layout)


@gluon.jit
def kernel(a, b, out, N: gl.constexpr, HELD: gl.constexpr, FLIPPED: gl.constexpr):
    if HELD:
        left = in_tensor_memory(a.dtype.element_ty, 64)
        left.store(gl.load(a + indices(256, 64, left.get_reg_layout())))
    else:
        left = in_shared(a, 256, 64, [[1, 0]], False)
    right, sums = in_shared(b, 64, N, [[0, 1]], FLIPPED), in_tensor_memory(out.dtype.element_ty, N)
    done = bw.mbarrier.allocate_mbarrier()
    bw.mbarrier.init(done, count=1)
    bw.fence_async_shared(cluster=True)
    gl.barrier(cluster=True)
    bw.tcgen05_mma(left, right, sums, use_acc=False, mbarriers=[done])
    bw.mbarrier.wait(done, 0)
    gl.store(out + indices(256, N, sums.get_reg_layout()), sums.load())
"""
TYPES = {"fp16": np.float16, "fp32": np.float32, "fp8e4nv": E4M3, "i8": np.int8, "i32": np.int32}


def run_pair(peer, folder, factors="fp16", n=32, held=False, flipped=False, edit=str):
    (file := folder / "pair.py").write_text(PAIR)
    sums, constants = "i32" if factors == "i8" else "fp32", {"N": n, "HELD": held, "FLIPPED": flipped}
    pointers = {"a": f"*{factors}", "b": f"*{factors}", "out": f"*{sums}"}
    code = peer.answer(
        {
            "file": str(file),
            "name": "kernel",
            "signature": repr(pointers | dict.fromkeys(constants, "constexpr")),
            "constants": repr(constants),
            "attrs": repr({(k,): [["tt.divisibility", 16]] for k in range(3)}),
            "options": {"num_ctas": 2},
            "target": ["cuda", 100, 32],
        }
    )
    assert "tcgen05.mma.cta_group::2" in code.llir
    a, b = whole(256, 64, dtype=TYPES[factors]), whole(64, n, dtype=TYPES[factors])
    out, chip = np.zeros((256, n), TYPES[sums]), simulated_chip(Target("cuda", 100, 32))
    arguments = chip.arguments(types.SimpleNamespace(), (1,), [x.ctypes.data for x in (a, b, out)])
    simulator.Kernel(edit(code.llir), chip, 4, code.shared, blocks=2)((1,), 0, arguments)
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(
    ("factors", "n", "held", "flipped"),
    [
        ("fp16", 32, False, False),
        ("fp16", 256, True, False),
        ("fp32", 32, False, True),
        ("fp8e4nv", 64, False, False),
        ("i8", 32, False, True),
    ],
)
def test_a_block_pair(peer, tmp_path, factors, n, held, flipped):
    run_pair(peer, tmp_path, factors, n, held, flipped)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without_barrier(0), "has started"),
        (without_barrier(1), "race in shared memory"),
        (without_barrier(-1), "frees column"),
        (removing("try_wait"), "before the commit and the wait for the product"),
        (removing("fence.proxy.async"), "no proxy fence"),
        (replacing(r"(tcgen05.commit.*)i32 3\)", r"\1i32 1)"), "for ever at the mbarrier"),
    ],
)
def test_a_block_pair_needs_its_barriers_and_its_mask(peer, tmp_path, edit, message):
    with pytest.raises(simulator.SimulationError, match=message):
        run_pair(peer, tmp_path, edit=edit)
