"""The models of NVIDIA's instructions, held against code that another compiler wrote for the real chips."""

import re

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import simulator
from terrazzo.errors import DeviceAssertionError
from terrazzo.language.extra import libdevice

pytestmark = pytest.mark.peer
pytest.importorskip("terrazzo_nvidia")

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.fixture(autouse=True)
def on_ampere(simulate):
    simulate("sm80")


@terrazzo.jit
def reductions(x, sums, peaks, places, scans, M: tl.constexpr, N: tl.constexpr):
    rows, columns = tl.arange(0, M), tl.arange(0, N)
    at = rows[:, None] * N + columns[None, :]
    tile = tl.load(x + at)
    tl.store(sums + columns, tl.sum(tile, 0))
    tl.store(peaks, tl.max(tile))
    tl.store(places + rows, tl.argmin(tile, 1))
    tl.store(scans + at, tl.cumsum(tile, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.float64, np.int64])
def test_reductions_and_scans(peer, dtype):
    x = (normal((32, 64)) * 100).astype(np.int32).astype(dtype)
    sums, peak, places, scans = (
        np.zeros(64, dtype),
        np.zeros(1, dtype),
        np.zeros(32, np.int32),
        np.zeros_like(x),
    )
    with peer.compiling():
        reductions[(1,)](x, sums, peak, places, scans, 32, 64)
    np.testing.assert_array_equal(sums, x.sum(0))
    np.testing.assert_array_equal(peak, x.max())
    np.testing.assert_array_equal(places, x.argmin(1))
    np.testing.assert_array_equal(scans, x.cumsum(0))


@terrazzo.jit
def transpose(x, out, M: tl.constexpr, N: tl.constexpr):
    rows, columns = tl.arange(0, M), tl.arange(0, N)
    tile = tl.load(x + rows[:, None] * N + columns[None, :])
    tl.store(out + columns[:, None] * M + rows[None, :], tl.trans(tile))


@pytest.mark.parametrize("architecture", ["sm80", "sm90"])
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
@pytest.mark.parametrize(("shape", "num_warps"), [((64, 128), 4), ((32, 32), 1)])
def test_transpose(peer, simulate, architecture, dtype, shape, num_warps):
    simulate(architecture)
    x = (normal(shape) * 40).astype(np.int32).astype(dtype)
    out = np.zeros(shape[::-1], dtype)
    with peer.compiling():
        transpose[(1,)](x, out, *shape, num_warps=num_warps)
    np.testing.assert_array_equal(out, x.T)


def test_rows_of_the_examples(peer, example):
    x, weight, bias = normal((3, 781)), normal(781, seed=1), normal(781, seed=2)
    softmax, layer_norm = example("softmax"), example("layer_norm")
    with peer.compiling():
        soft = softmax.softmax(x, np.empty_like(x))
        normed = layer_norm.layer_norm(x, weight, bias, np.empty_like(x))
        added = example("vector_add").add(weight, bias, np.empty_like(bias), block=256)
    np.testing.assert_allclose(soft, softmax.numpy_softmax(x.astype(np.float64)), rtol=1e-5)
    np.testing.assert_allclose(
        normed, layer_norm.numpy_layer_norm(x.astype(np.float64), weight, bias), atol=1e-5
    )
    np.testing.assert_array_equal(added, weight + bias)


@pytest.mark.parametrize("b_order", ["C", "F"])
@pytest.mark.parametrize("shape", [(128, 128, 128), (70, 50, 90)])
def test_pipelined_matmul(peer, example, shape, b_order):
    m, n, k = shape
    a, b = normal((m, k), np.float16), np.asarray(normal((k, n), np.float16, 1), order=b_order)
    with peer.compiling() as launched:
        out = example("matmul").matmul(a, b, np.zeros((m, n), np.float32), tile=(64, 64, 32))
    assert "mma.sync" in launched[0].llir
    assert ("cp.async" in launched[0].llir) == (k % 16 == 0)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)


@terrazzo.jit
def product(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    rows, columns, depth = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    x = tl.load(a + rows[:, None] * K + depth[None, :])
    y = tl.load(b + depth[:, None] * N + columns[None, :])
    result = tl.dot(x, y, input_precision=PRECISION, out_dtype=out.dtype.element_ty)
    tl.store(out + rows[:, None] * N + columns[None, :], result)


PRODUCTS = [
    ("sm80", np.float16, np.float16, np.float32, None, "f32.f16.f16.f32"),
    ("sm80", np.float16, np.float16, np.float16, None, "f16.f16.f16.f16"),
    ("sm80", BF16, BF16, np.float32, None, "f32.bf16.bf16.f32"),
    ("sm80", np.float32, np.float32, np.float32, "tf32", "f32.tf32.tf32.f32"),
    ("sm80", np.float32, np.float32, np.float32, "tf32x3", "f32.tf32.tf32.f32"),
    ("sm80", np.float32, np.float32, np.float32, "ieee", "llvm.fmuladd"),
    ("sm80", np.float64, np.float64, np.float64, None, "f64.f64.f64.f64"),
    ("sm80", np.int8, np.int8, np.int32, None, "s32.s8.s8.s32"),
    ("sm80", E5M2, E5M2, np.float32, None, "f32.f16.f16.f32"),
    ("sm89", E4M3, E4M3, np.float32, None, "f32.e4m3.e4m3.f32"),
    ("sm89", E5M2, E4M3, np.float16, None, "f16.e5m2.e4m3.f16"),
    ("sm120", E4M3, E5M2, np.float32, None, "f32.e4m3.e5m2.f32"),
    ("sm120", BF16, BF16, np.float32, None, "f32.bf16.bf16.f32"),
    ("sm120", np.int8, np.int8, np.int32, None, "s32.s8.s8.s32"),
]


@pytest.mark.parametrize(
    ("architecture", "a_type", "b_type", "out_type", "precision", "instruction"), PRODUCTS
)
def test_products_of_every_type(
    peer, simulate, architecture, a_type, b_type, out_type, precision, instruction
):
    simulate(architecture)
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 64, 64))  # every type holds these and their sums
    out = np.zeros((32, 64), out_type)
    with peer.compiling() as launched:
        product[(1,)](a[:32].astype(a_type), b.astype(b_type), out, 32, 64, 64, precision)
    assert instruction in launched[0].llir
    np.testing.assert_array_equal(out, a[:32] @ b)


@terrazzo.jit
def scaled_product(a, a_scale, b, b_scale, out, FORMAT: tl.constexpr, BYTES: tl.constexpr):
    rows, depth, groups = tl.arange(0, 128), tl.arange(0, BYTES), tl.arange(0, 4)
    x = tl.load(a + rows[:, None] * BYTES + depth[None, :])
    y = tl.load(b + rows[None, :] * BYTES + depth[:, None])
    scales = rows[:, None] * 4 + groups[None, :]
    result = tl.dot_scaled(x, tl.load(a_scale + scales), FORMAT, y, tl.load(b_scale + scales), FORMAT)
    tl.store(out + rows[:, None] * 128 + rows[None, :], result)


@pytest.mark.parametrize("architecture", ["sm89", "sm120"])
@pytest.mark.parametrize("format", ["e4m3", "e2m1"])
def test_scaled_products(peer, simulate, architecture, format):
    simulate(architecture)
    rng = np.random.default_rng(0)
    numbers, scales = rng.integers(-4, 5, (2, 128, 128)), rng.integers(125, 130, (2, 128, 4), np.uint8)
    codes = numbers.astype(E4M3 if format == "e4m3" else ml_dtypes.float4_e2m1fn).view(np.uint8)
    codes = codes if format == "e4m3" else codes[..., ::2] | codes[..., 1::2] << 4
    out = np.zeros((128, 128), np.float32)
    with peer.compiling() as launched:
        scaled_product[(1,)](codes[0], scales[0], codes[1], scales[1], out, format, codes.shape[2])
    assert ("block_scale" in launched[0].llir) == (architecture == "sm120")
    a, b = numbers * 2.0 ** (scales.repeat(32, axis=2) - 127.0)
    np.testing.assert_array_equal(out, a @ b.T)


@pytest.mark.parametrize(("architecture", "causal"), [("sm80", True), ("sm80", False), ("sm120", True)])
def test_attention(peer, example, simulate, architecture, causal):
    simulate(architecture)
    attention = example("attention")
    q, k, v = inputs = normal((3, 2, 150, 64), np.float16)
    with peer.compiling():
        out = attention.attention(q, k, v, np.empty_like(q), causal)
    np.testing.assert_allclose(out, attention.numpy_attention(*inputs.astype(np.float64), causal), atol=2e-3)


@terrazzo.jit
def cast(x, out):
    i = tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty))


@pytest.mark.parametrize("architecture", ["sm89", "sm120"])
@pytest.mark.parametrize(
    ("source", "target"),
    [(np.float32, E4M3), (np.float16, E5M2), (BF16, E4M3), (E4M3, BF16), (E5M2, np.float32),
     (np.float32, BF16), (np.int8, BF16), (np.float64, np.int16)],
)  # fmt: skip
def test_casts(peer, simulate, architecture, source, target):
    simulate(architecture)
    x = (normal(1024) * 2.0 ** (np.arange(1024) % 16 - 10)).astype(source)
    out = np.zeros(1024, target)
    with peer.compiling():
        cast[(1,)](x, out)
    np.testing.assert_array_equal(
        out.astype(np.float64), x.astype(np.float32).astype(target).astype(np.float64)
    )


@terrazzo.jit
def functions(x, out):
    i = tl.arange(0, 128)
    value = tl.load(x + i)
    tl.store(out + i, tl.sin(value * 1048576))
    tl.store(out + i + 128, tl.log(value))
    tl.store(out + i + 256, libdevice.tanh(value))
    tl.store(out + i + 384, libdevice.pow(value, value))
    tl.store(out + i + 512, libdevice.atan(value))
    tl.store(out + i + 640, libdevice.expm1(value) / tl.sqrt(value))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 2e-15)])
def test_libdevice(peer, dtype, tolerance):
    """NVIDIA's own code, with divergent loops, tables, local memory and directed rounding."""
    x, out = np.abs(normal(128, dtype)) * 2, np.zeros((6, 128), dtype)
    with peer.compiling():
        functions[(1,)](x, out)
    x = x.astype(np.float64)
    expected = [np.sin(x * 2**20), np.log(x), np.tanh(x), x**x, np.arctan(x), np.expm1(x) / np.sqrt(x)]
    np.testing.assert_allclose(out, expected, rtol=tolerance)


@terrazzo.jit
def tally(x, totals, peaks, counts, lock):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    value = tl.load(x + i)
    tl.atomic_add(totals + i % 16, value.to(totals.dtype.element_ty))
    tl.atomic_max(peaks + i % 4, value)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    bins = counts + tl.arange(0, 8)
    tl.store(bins, tl.load(bins) + tl.histogram(value, 8))
    tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("architecture", ["sm80", "sm90"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int64])
def test_atomics(peer, simulate, architecture, dtype):
    simulate(architecture)
    x = np.random.default_rng(0).integers(0, 8, 768, np.int32)
    totals, peaks, counts = np.zeros(16, dtype), np.zeros(4, np.int32), np.zeros(8, np.int32)
    with peer.compiling():
        tally[(3,)](x, totals, peaks, counts, np.zeros(1, np.int32))
    np.testing.assert_array_equal(totals, x.reshape(-1, 16).sum(0))
    np.testing.assert_array_equal(peaks, x.reshape(-1, 4).max(0))
    np.testing.assert_array_equal(counts, np.bincount(x))


@terrazzo.jit
def talk(x):
    value = tl.load(x + tl.arange(0, 32))
    tl.device_print("value", value)
    tl.device_assert(value < 15, "too large")


def test_print_and_assert(peer, capsys):
    with peer.compiling(), pytest.raises(DeviceAssertionError, match="too large"):
        talk[(1,)](np.arange(32, dtype=np.float32) / 2, num_warps=1, debug=True)
    assert capsys.readouterr().out.splitlines() == [
        f"pid (0, 0, 0) idx ({i:2}) value: {i / 2:f}" for i in range(32)
    ]


def without(pattern, occurrence):
    """An edit that deletes one of the lines that match."""

    def edit(llir):
        found = list(re.finditer(rf"^.* call void .*{pattern}.*\n", llir, re.M))[occurrence]
        return llir[: found.start()] + llir[found.end() :]

    return edit


def test_a_removed_barrier_is_a_race_with_its_line(peer):
    x = normal((64, 128))
    with (
        peer.compiling(without("barrier.cta.sync", 0)),
        pytest.raises(simulator.RaceError, match=r"tl\.trans|tl\.load"),
    ):
        transpose[(1,)](x, x.copy(), 64, 128)


@pytest.mark.parametrize(
    ("removed", "message"), [("barrier.cta.sync", "no barrier"), ("wait.group", "before the wait")]
)
def test_a_pipeline_needs_its_barrier_and_its_wait(peer, example, removed, message):
    a = normal((128, 128), np.float16)

    def edit(llir):
        return re.sub(rf"^.* call void .*{removed}.*\n", "", llir, flags=re.M)

    with peer.compiling(edit), pytest.raises(simulator.RaceError, match=message):
        example("matmul").matmul(a, a, a.copy(), tile=(64, 64, 32))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("{ $8, $9, $10, $11 }", "{ $8, $10, $9, $11 }"), ("{ $12, $13 }", "{ $13, $12 }"), (".trans.", ".")],
)
def test_a_wrong_fragment_layout_gives_a_wrong_product(peer, right, wrong):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 64, 64)).astype(np.float16)
    out = np.zeros((32, 64), np.float32)
    with peer.compiling(lambda llir: llir.replace(right, wrong)):
        product[(1,)](a, b, out, 32, 64, 64, None)
    assert np.mean(out == a[:32] @ b) < 0.1
