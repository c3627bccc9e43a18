"""The models of AMD's intrinsics, held against code that another compiler wrote for the real chips."""

import base64
import io
import re

import microscaled
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from amd_products import BF8, F16, multiply, whole_numbers
from elftools.elf.elffile import ELFFile
from terrazzo import simulator
from terrazzo_amd.chips import CHIPS

pytestmark = pytest.mark.peer


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.fixture(params=CHIPS)
def arch(request, simulate):
    simulate(request.param)
    return request.param


@terrazzo.jit
def reductions(x, down, across, total, scans, M: tl.constexpr, N: tl.constexpr):
    rows, columns = tl.arange(0, M), tl.arange(0, N)
    at = rows[:, None] * N + columns[None, :]
    tile = tl.load(x + at)
    tl.store(down + columns, tl.sum(tile, 0))
    tl.store(across + rows, tl.max(tile, 1))
    tl.store(total, tl.sum(tl.load(x + tl.arange(0, M * N))) * tl.num_programs(1))
    tl.store(scans + at, tl.cumsum(tile, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_reductions_and_scans(peer, arch, dtype):
    x = (normal((32, 64)) * 100).astype(np.int32).astype(dtype)
    down, across, total, scans = (np.zeros(shape, dtype) for shape in (64, 32, 1, x.shape))
    with peer.compiling() as launched:
        reductions[(1, 3)](x, down, across, total, scans, 32, 64)
    assert "update.dpp" in launched[0].llir
    np.testing.assert_array_equal(down, x.sum(0))
    np.testing.assert_array_equal(across, x.max(1))
    np.testing.assert_array_equal(total, 3 * x.sum())
    np.testing.assert_array_equal(scans, x.cumsum(1))


@pytest.mark.parametrize("shape", [(128, 64, 128), (70, 50, 90)])
def test_matmul(peer, example, arch, shape):
    m, n, k = shape
    a, b = normal((m, k), np.float16), normal((k, n), np.float16, 1)
    with peer.compiling() as launched:
        out = example("matmul").matmul(a, b, np.zeros((m, n), np.float32), tile=(64, 64, 32))
    assert re.search(r"llvm\.amdgcn\.(mfma|wmma)", launched[0].llir)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)


def test_attention(peer, example, arch):
    attention = example("attention")
    q, k, v = inputs = normal((3, 2, 150, 64), np.float16)
    with peer.compiling():
        out = attention.attention(q, k, v, np.empty_like(q))
    np.testing.assert_allclose(out, attention.numpy_attention(*inputs.astype(np.float64)), atol=2e-3)


@terrazzo.jit
def cast(x, out):
    i = tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty))


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_float8_conversions(peer, simulate, name):
    simulate("gfx942")
    x = normal(1024) * 2.0 ** (np.arange(1024, dtype=np.float32) % 16 - 10)
    narrow, wide = np.zeros(1024, name), np.zeros_like(x)
    with peer.compiling() as launched:
        cast[(1,)](x, narrow)
        cast[(1,)](narrow, wide)
    assert all("llvm.amdgcn.cvt." in code.llir for code in launched)
    np.testing.assert_array_equal(wide, x.astype(name).astype(np.float32))


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"], indirect=True)
def test_without_its_barriers_the_code_has_a_race(peer, example, arch):
    a = normal((64, 64), np.float16)
    with (
        peer.compiling(without(r"s\.barrier(?:\.\w+)?")),
        pytest.raises((simulator.RaceError, simulator.UninitializedReadError)),
    ):
        example("matmul").matmul(a, a, a.copy(), tile=(64, 64, 32))


def without(intrinsic):
    return lambda llir: re.sub(rf"^.* call void @llvm\.amdgcn\.{intrinsic}\(.*\n", "", llir, flags=re.M)


@pytest.mark.parametrize(("dtype", "buffers"), [(F16, False), (F16, True), (BF8, True)])
def test_direct_copies_transposing_reads_and_buffers(peer, simulate, dtype, buffers):
    simulate("gfx950")
    with peer.compiling(buffers=buffers) as launched:
        multiply((48, 48, 400), (64, 64, 128), dtype, num_stages=3)
    names = ["buffer.load.async.lds", "buffer.store"] if buffers else ["global.load.async.lds"]
    assert all(
        name in launched[0].llir for name in (*names, "ds.read.tr8" if dtype is BF8 else "ds.read.tr16")
    )


@pytest.mark.parametrize(
    "edit",
    [
        without(r"wait\.asyncmark"),
        without("asyncmark"),
        without(r"s\.barrier"),
        lambda llir: re.sub(r"(?<=wait\.asyncmark\(i16 )\d+", lambda n: str(int(n[0]) + 1), llir),
    ],
    ids=["wait", "mark", "barrier", "count"],
)
def test_direct_copies_need_each_kind_of_wait(peer, simulate, edit):
    simulate("gfx950")
    with peer.compiling(edit, buffers=True), pytest.raises(simulator.RaceError):
        multiply((48, 48, 400), (64, 64, 128), num_stages=3)


@terrazzo.jit
def unmasked_product(a, b, out, K):
    rows, columns, depth = tl.arange(0, 256)[:, None], tl.arange(0, 128)[None, :], tl.arange(0, 64)
    a, b = a + rows * K + depth[None, :], b + columns * K + depth[:, None]
    total = tl.zeros((256, 128), tl.float32)
    for _ in range(0, K, 64):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a, b = a + 64, b + 64
    tl.store(out + rows * 128 + columns, total)


@pytest.mark.parametrize(("arch", "stages"), [("gfx942", 2), ("gfx950", 3)], indirect=["arch"])
def test_waves_that_take_turns(peer, arch, stages):
    a, b, out = whole_numbers((256, 320)), whole_numbers((128, 320)), np.zeros((256, 128), np.float32)
    with peer.compiling(buffers=True) as launched:
        unmasked_product[(1,)](a, b, out, 320, num_warps=8, num_stages=stages)
    assert re.search(r"preds = .*\n.*amdgcn\.s\.barrier.*\n +br ", launched[0].llir)  # of half the waves
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b.T.astype(np.float32))


@pytest.mark.parametrize("rows", [16, 32])
@pytest.mark.parametrize("kind", [kind for kind in microscaled.KINDS if kind[2] == 32], ids=str)
def test_scaled_products(peer, simulate, example, kind, rows):
    products = example("../benchmarks/gpu/products")
    simulate("gfx950")
    with peer.compiling(buffers=True) as launched:
        microscaled.check_product(
            products.scaled_matmul, (50, 64, 512), kind, (64, 64, 256), matrix_instr_nonkdim=rows
        )
    assert f"mfma.scale.f32.{rows}x{rows}" in launched[0].llir


def test_kernels_for_gfx1250_start_with_the_same_machine_code(peer, simulate, copy):
    simulate("gfx1250")
    x = np.zeros(1, np.float32)
    with peer.compiling() as launched:
        copy[(1,)](x, x)
    ours, theirs = (
        ELFFile(io.BytesIO(binary)).get_section_by_name(".text").data()
        for binary in (copy[(1,)](x, x).kernel, base64.b64decode(launched[0].binary))
    )
    assert re.search(r"v_nop\s+global_prefetch_b8", launched[0].amdgcn)
    assert ours[:28] == theirs[:28]
