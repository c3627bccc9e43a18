"""Kernels get the chip's own instructions, and the right values from them."""

import re

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.language.extra import libdevice

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
RNG = np.random.default_rng


@terrazzo.jit
def product(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    at = c + m[:, None] * N + n
    tl.store(at, tl.dot(tl.load(a + m[:, None] * K + k), tl.load(b + k[:, None] * N + n), tl.load(at)))


@pytest.mark.archs("sm90")
@pytest.mark.parametrize(
    ("left", "right", "result", "instruction"),
    [
        (np.float16, np.float16, np.float32, "m16n8k16.row.col.f32.f16.f16"),
        (np.float16, np.float16, np.float16, "m16n8k16.row.col.f16.f16.f16"),
        (BF16, BF16, np.float32, "m16n8k16.row.col.f32.bf16.bf16"),
        (np.float32, np.float32, np.float32, "m16n8k8.row.col.f32.tf32.tf32"),
        (np.float64, np.float64, np.float64, "m8n8k4.row.col.f64"),
        (np.int8, np.int8, np.int32, "m16n8k32.row.col.s32.s8.s8"),
        (np.uint8, np.uint8, np.int32, "m16n8k32.row.col.s32.u8.u8"),
        (E4M3, E5M2, np.float32, "m16n8k16.row.col.f32.f16.f16"),
        (E5M2, E4M3, np.float32, "m16n8k16.row.col.f32.f16.f16"),
    ],
)
def test_dot_runs_on_tensor_cores(mode, left, right, result, instruction):
    a, b, c = (RNG(k).integers(-4, 5, shape) for k, shape in enumerate([(32, 64), (64, 16), (32, 16)]))
    a, b, out = a.astype(left), b.astype(right), c.astype(result)
    compiled = product[(1,)](a, b, out, 32, 16, 64)
    np.testing.assert_array_equal(out, a.astype(np.float64) @ b.astype(np.float64) + c)
    assert f"mma.sync.aligned.{instruction}" in compiled.asm["ptx"]
    assert "ldmatrix" in compiled.asm["ptx"] or left is np.float64


@pytest.mark.archs("sm89")
def test_ada_multiplies_fp8_as_it_is(mode):
    test_dot_runs_on_tensor_cores(mode, E4M3, E5M2, np.float32, "m16n8k32.row.col.f32.e4m3.e5m2")


@terrazzo.jit
def mapped(x, out, FUNCTION: tl.constexpr, BLOCK: tl.constexpr, ARGUMENT: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, FUNCTION(tl.load(x + i), out.dtype.element_ty, ARGUMENT))


def apply(function, x, dtype, argument=None, block=1024, **options):
    out = np.zeros(x.shape, dtype)
    return out, mapped[(x.size // block,)](x, out, function, block, argument, **options).asm["ptx"]


@terrazzo.jit
def convert(x, dtype: tl.constexpr, rounding: tl.constexpr):
    return x.to(dtype, fp_downcast_rounding=rounding)


def awkward_floats():
    """Ties and their neighbours for every narrow format, at every exponent, and the special values."""
    bits = RNG(0).integers(0, 1 << 32, 2048, np.uint32)
    bits = (bits & RNG(1).choice(np.uint32([0xFFF80000, 0xFFFF8000, 0xFFFFF000]), bits.size)) + bits % 3 - 1
    x = bits.view(np.float32)
    with np.errstate(invalid="ignore"):
        x[1024:] = np.ldexp(np.frexp(x[1024:])[0], RNG(2).integers(-26, 34, 1024))
    x[:6] = np.inf, -np.inf, np.nan, 0.0, -0.0, 2.0**31
    return x


@pytest.mark.archs("sm89")
@pytest.mark.parametrize("block", [128, 1024], ids=["one", "pairs"])
@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        (np.float16, "cvt.rn.f16"),
        (BF16, "cvt.rn.bf16"),
        (E4M3, "satfinite.e4m3x2"),
        (E5M2, "satfinite.e5m2x2"),
    ],
)
def test_narrowing_rounds_to_nearest(mode, dtype, instruction, block):
    x, largest = awkward_floats(), float(ml_dtypes.finfo(dtype).max)
    out, ptx = apply(convert, x, dtype, block=block)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = (np.clip(x, -largest, largest) if out.itemsize == 1 else x).astype(dtype)
    np.testing.assert_array_equal(out.astype(np.float32), expected.astype(np.float32))
    assert instruction in ptx


@pytest.mark.archs("sm89")
@pytest.mark.parametrize("block", [128, 256], ids=["one", "pairs"])
def test_every_e4m3_widens(mode, block):
    x = np.arange(256, dtype=np.uint8).view(E4M3)
    out, ptx = apply(convert, x, np.float32, block=block)
    np.testing.assert_array_equal(out, x.astype(np.float32))
    assert "cvt.rn.f16x2.e4m3x2" in ptx


@pytest.mark.archs("sm80")
@pytest.mark.parametrize(
    ("dtype", "rounding"), [(np.float16, "rtz"), (BF16, "rtz"), (np.int32, None), (np.uint32, None)]
)
def test_truncation_agrees_with_the_interpreter(mode, monkeypatch, dtype, rounding):
    out, ptx = apply(convert, awkward_floats(), dtype, rounding)
    monkeypatch.undo()
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    mapped[(2,)](awkward_floats(), expected := np.zeros_like(out), convert, 1024, rounding)
    np.testing.assert_array_equal(out.astype(np.float64), expected.astype(np.float64))
    assert "cvt.rz" in ptx


@terrazzo.jit
def polynomial(x, dtype, _):
    return tl.fma(x, x, x * 3 - x) + x


@pytest.mark.archs("sm90")
@pytest.mark.parametrize(("dtype", "name"), [(np.float16, "f16"), (BF16, "bf16")])
def test_halves_are_computed_in_pairs_and_rounded_at_each_step(mode, dtype, name):
    x = RNG(0).standard_normal(1024).astype(dtype)
    out, ptx = apply(polynomial, x, dtype)
    fused = (x.astype(np.float64) ** 2 + (x * dtype(3) - x).astype(np.float64)).astype(dtype)
    np.testing.assert_array_equal(out.astype(np.float32), (fused + x).astype(np.float32))
    assert f"fma.rn.{name}x2" in ptx


@terrazzo.jit
def fast(x, dtype, NAME: tl.constexpr):
    if NAME == "div":
        return 3 / x
    if NAME == "accurate exp":
        return libdevice.exp(x)
    return getattr(tl, NAME)(x)


@pytest.mark.archs("sm80")
@pytest.mark.parametrize(
    ("name", "reference", "instruction", "ulp"),
    [
        ("exp", np.exp, "ex2.approx", 66),
        ("accurate exp", np.exp, "fma.rn.f32", 2),
        ("exp2", np.exp2, "ex2.approx", 2),
        ("sqrt", np.sqrt, "sqrt.approx", 2),
        ("sqrt_rn", np.sqrt, "sqrt.rn", 0),
        ("rsqrt", lambda x: x**-0.5, "rsqrt.approx", 2),
        ("div", lambda x: 3 / x, "div.full", 2),
    ],
)
def test_fast_maths(mode, name, reference, instruction, ulp):
    x = RNG(0).uniform(0.01, 64, 1024).astype(np.float32)
    out, ptx = apply(fast, x, np.float32, name)
    np.testing.assert_array_max_ulp(out, reference(x.astype(np.float64)).astype(np.float32), ulp)
    assert instruction in ptx


@pytest.mark.archs("sm80")
def test_exp_and_exp2_keep_denormals_unless_asked_not_to(mode):
    x = np.full(1024, -100, np.float32)
    np.testing.assert_allclose(apply(fast, x, np.float32, "exp")[0], np.exp(-100), rtol=0.1)
    assert (apply(fast, x - 40, np.float32, "exp2")[0] == 2.0**-140).all()
    assert (apply(fast, x - 40, np.float32, "exp2", enable_reflect_ftz=True)[0] == 0).all()


@terrazzo.jit
def update(x, y, old, NAME: tl.constexpr, SEM: tl.constexpr, SCOPE: tl.constexpr):
    i = tl.arange(0, 512)
    tl.store(old + i, getattr(tl, NAME)(x + i, tl.load(y + i), i < 496, sem=SEM, scope=SCOPE))


@pytest.mark.archs("sm80", "sm90")
@pytest.mark.parametrize(
    ("name", "reference", "dtype", "sem", "scope", "pattern"),
    [
        ("add", np.add, np.float32, "relaxed", "gpu", r"gpu\.relaxed\.add(\.v4)?\.f32"),
        ("add", np.add, np.float16, "acquire", "cta", r"cta\.acquire\.add\.noftz\.f16x2"),
        ("add", np.add, BF16, "release", "sys", r"sys\.release\.add\.noftz\.bf16x2|release\.sys\.cas\.b16"),
        ("max", np.fmax, np.float32, "acq_rel", "gpu", r"gpu\.acq_rel\.max\.s32"),
        ("min", np.fmin, np.float64, "relaxed", "sys", r"sys\.relaxed\.max\.u64"),
        ("xchg", lambda x, y: y, np.int64, "relaxed", "gpu", r"exch\.b64"),
    ],
)
def test_atomics(mode, name, reference, dtype, sem, scope, pattern):
    before, y = RNG(0).integers(-9, 10, (2, 512)).astype(dtype)
    if name in ("max", "min"):
        y[:3] = np.nan, -np.inf, np.inf
    # An instruction has its own ordering only where a thread has just one, as in the second launch.
    width = 1 if name != "add" or (mode, dtype) == ("sm80", BF16) else 4 if dtype is np.float32 else 2
    for num_warps in (4, 16 // width):
        x, old, live = before.copy(), np.ones_like(y), np.arange(512) < 496
        compiled = update[(1,)](x, y, old, f"atomic_{name}", sem, scope, num_warps=num_warps)
        assert (x == np.where(live, reference(before, y), before)).all() and (old == before * live).all()
    assert re.search(rf"atom\.global\S*({pattern})", compiled.asm["ptx"])
    assert (".v4.f32" in compiled.asm["ptx"]) == ((mode, name, dtype) == ("sm90", "add", np.float32))


@pytest.mark.archs("sm90")
@pytest.mark.parametrize("scope", ["cta", "gpu", "sys"])
@pytest.mark.parametrize("sem", ["relaxed", "acquire", "release", "acq_rel"])
def test_the_atomics_of_a_thread_share_their_fences(mode, sem, scope):
    def ordering(num_warps):
        x, y, old = np.ones((3, 512), np.int32)
        ptx = update[(1,)](x, y, old, "atomic_add", sem, scope, num_warps=num_warps).asm["ptx"]
        assert (x[:496] == 2).all()
        return re.findall(r"fence\.\w+\.\w+|atom\.global\.\w+\.\w+", ptx)

    before, after = ([f"fence.acq_rel.{scope}"] * (sem in (x, "acq_rel")) for x in ("release", "acquire"))
    assert ordering(4) == [*before, *[f"atom.global.{scope}.relaxed"] * 4, *after]
    assert ordering(16) == [f"atom.global.{scope}.{sem}"]


@pytest.mark.archs("sm80", "gfx942", "gfx1100")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "reference"), [("max", np.fmax), ("min", np.fmin)])
def test_atomic_extrema_skip_a_nan_on_either_side(mode, name, reference, dtype):
    specials = np.array([np.nan, -np.nan, np.inf, -np.inf, 2, -2, 1e-40, 0], dtype)
    before, y = (np.resize(each, 512) for each in np.meshgrid(specials, specials))
    x, old, live = before.copy(), np.ones_like(y), np.arange(512) < 496
    update[(1,)](x, y, old, f"atomic_{name}", "acq_rel", "gpu")
    np.testing.assert_array_equal(x, np.where(live, reference(before, y), before))
    np.testing.assert_array_equal(old, np.where(live, before, 0))


@pytest.mark.archs("sm80")
def test_of_many_lanes_only_one_finds_the_nan_in_memory(mode):
    @terrazzo.jit
    def raise_to(x, old):
        i = tl.arange(0, 128)
        tl.store(old + i, tl.atomic_max(x + i * 0, (i * 37 % 128 - 64).to(tl.float32)))

    x, old = np.float32([np.nan]), np.zeros(128, np.float32)
    raise_to[(1,)](x, old)
    assert x[0] == 63 and np.isnan(old).sum() == 1


@pytest.mark.archs("sm80", "sm90", "gfx942")
def test_atomic_add_is_exact_around_the_denormals(mode):
    sizes = 2.0 ** np.array([-np.inf, -149, -127, -126, -125, -103, -102, -101, -100, 0, np.inf])
    specials = RNG(0).permutation(np.float32([*sizes, *-sizes]))
    for nudged in (specials, np.nextafter(specials, np.float32(0))):
        before, y = (np.resize(each, 512) for each in np.meshgrid(nudged, specials))
        x, old, live = before.copy(), np.ones_like(y), np.arange(512) < 496
        update[(1,)](x, y, old, "atomic_add", "acq_rel", "gpu")
        with np.errstate(invalid="ignore"):
            expected = np.where(live, before + y, before)
        np.testing.assert_array_equal(x, expected)
        assert (np.signbit(x) == np.signbit(expected))[~np.isnan(x)].all()
        np.testing.assert_array_equal(old, np.where(live, before, 0))


@pytest.mark.archs("sm80", "sm90")
def test_lanes_that_add_denormals_to_one_place_take_turns(mode):
    @terrazzo.jit
    def count(x, y, old):
        i = tl.arange(0, 128)
        tl.store(old + i, tl.atomic_add(x + i * 0, tl.load(y + i)))

    x, y, old = np.zeros(1, np.float32), np.full(128, 2.0**-149, np.float32), np.zeros(128, np.float32)
    count[(1,)](x, y, old)
    assert x[0] == 2.0**-142 and sorted(old.view(np.int32)) == list(range(128))
    count[(1,)](x, y, old, enable_reflect_ftz=True)
    assert x[0] == 0


@pytest.mark.peer
def test_atomic_add_keeps_denormals_with_an_assembler_that_can(peer, simulate, monkeypatch):
    simulate("sm90")
    monkeypatch.setenv("TERRAZZO_PTXAS_PATH", str(peer.package / "backends/nvidia/bin/ptxas-blackwell"))
    x, y, old = np.full((3, 512), 2.0**-140, np.float32)
    compiled = update[(1,)](x, y, old, "atomic_add", "relaxed", "gpu")
    assert (x[:496] == 2.0**-139).all() and ".cas." not in compiled.asm["ptx"]


@terrazzo.jit
def fold(x, out):
    tile = tl.load(x + tl.arange(0, 128))
    tl.store(out, tl.sum(tile))
    tl.store(out + 1, tl.max(tile))
    tl.store(out + 2, tl.min(tile))
    tl.store(out + 3, tl.xor_sum(tile))


@pytest.mark.archs("sm80")
@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_a_warp_folds_integers_in_one_instruction(mode, dtype):
    x, out = RNG(0).integers(0, 1 << 32, 128, np.uint32).view(dtype), np.zeros(4, dtype)
    assert "redux.sync" in fold[(1,)](x, out).asm["ptx"]
    assert out.tolist() == [x.sum(dtype=dtype), x.max(), x.min(), np.bitwise_xor.reduce(x)]


@pytest.mark.archs("sm80")
def test_cache_hints(mode):
    @terrazzo.jit
    def hinted(x, out):
        i = tl.arange(0, 512)
        a, b = tl.load(x + i, cache_modifier=".cg"), tl.load(x + 512 + i, eviction_policy="evict_last")
        c = tl.load(x + 1024 + i, volatile=True)
        d = tl.load(x + 1536 + i, cache_modifier=".cv", eviction_policy="evict_first")
        tl.store(out + i, a + b, cache_modifier=".wt")
        tl.store(out + 512 + i, c + d, eviction_policy="evict_first")

    x, out = np.arange(2048, dtype=np.int32), np.zeros((2, 512), np.int32)
    ptx = hinted[(1,)](x, out).asm["ptx"]
    np.testing.assert_array_equal(out, x.reshape(2, 2, 512).sum(1))
    expected = {"ld.global.cg", "ld.global.L1::evict_last", "ld.volatile.global", "ld.global.cv"}
    assert set(re.findall(r"(\S+)\.v4\.b32", ptx)) == expected | {"st.global.wt", "st.global.L1::evict_first"}
