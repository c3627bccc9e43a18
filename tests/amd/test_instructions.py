"""What the plugin writes itself: shuffles, conversions, atomics, reports and `tl.extra.hip`."""

import re

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import DeviceAssertionError, TargetError
from terrazzo.plugin.gpu import report_writer
from terrazzo_amd.chips import CHIPS

both_kinds = pytest.mark.archs("gfx942", "gfx1100")


@terrazzo.jit
def sums(x, out, OUTER: tl.constexpr, INNER: tl.constexpr):
    outer, inner = tl.arange(0, OUTER), tl.arange(0, INNER)
    tile = tl.load(x + outer[:, None] * INNER + inner[None, :])
    tl.store(out + inner, tl.sum(tile, 0))
    tl.store(out + INNER + outer, tl.sum(tile, 1))


@both_kinds
@pytest.mark.parametrize("inner", [2, 8, 16])
def test_reductions_within_a_wave_touch_no_memory(mode, inner):
    outer = CHIPS[mode].warp_size // inner
    x = np.random.default_rng(0).integers(-(2**40), 2**40, (outer, inner))
    out = np.zeros(inner + outer, np.int64)
    kernel = sums[(1,)](x, out, outer, inner, num_warps=1)
    np.testing.assert_array_equal(out, [*x.sum(0), *x.sum(1)])
    assert "_dpp" in kernel.asm["amdgcn"]
    assert ("ds_swizzle" if mode == "gfx942" else "v_permlanex16") in kernel.asm["amdgcn"]


@terrazzo.jit
def cast(x, out, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty))


@pytest.mark.archs("gfx942", "gfx950", "gfx1201", "gfx1250")
@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_float8_conversions_are_the_chips_own_and_saturate(mode, format):
    type = np.dtype(f"float8_{format}" + ("fnuz" if mode == "gfx942" else "fn" * (format == "e4m3")))
    codes, wide = np.arange(256, dtype=np.uint8).view(type), np.zeros(256, np.float32)
    assert re.search(r"v_cvt_f32_[fb][pf]8", cast[(1,)](codes, wide, 256).asm["amdgcn"])
    np.testing.assert_array_equal(wide, codes.astype(np.float32))

    ordered = np.resize(np.unique(wide[np.isfinite(wide)]), 256)
    ties = (ordered + np.roll(ordered, 1)) / 2
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), ordered * 1.5])
    x[:2], out, largest = (np.inf, -np.inf), np.zeros(1024, type), float(ml_dtypes.finfo(type).max)
    assert re.search(r"v_cvt_pk_[fb][pf]8_f32", cast[(1,)](x, out, 1024).asm["amdgcn"])
    expected = np.clip(x, -largest, largest).astype(type)
    np.testing.assert_array_equal(out.astype(np.float32), expected.astype(np.float32))


@terrazzo.jit
def tally(x, out, SCOPE: tl.constexpr):
    i = tl.arange(0, 512)
    tl.atomic_add(out + i, tl.load(x + i), sem="relaxed", scope=SCOPE)


@pytest.mark.archs("gfx942")
@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        (np.float32, "add_f32"),
        (np.float64, "add_f64"),
        (np.float16, "pk_add_f16"),
        ("bfloat16", "pk_add_bf16"),
    ],
)
def test_float_atomics_need_no_loop(mode, dtype, instruction):
    x = (np.arange(512) % 50).astype(dtype)
    out = np.ones_like(x)
    assembly = tally[(1,)](x, out, "gpu").asm["amdgcn"]
    assert f"global_atomic_{instruction}" in assembly
    assert "cmpswap" not in assembly
    np.testing.assert_array_equal(out.astype(int), np.arange(512) % 50 + 1)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100"])
def test_an_instruction_that_fails_on_pinned_memory_is_used_only_on_request(compile_for, arch):
    x = np.zeros(512, np.float32)
    safe, unsafe = (compile_for(arch, tally, x, x, "gpu", **o) for o in ({}, {"unsafe_atomics": True}))
    assert set(re.findall(r"global_atomic_(add_f32|cmpswap)", safe.asm["amdgcn"])) == {"cmpswap"}
    assert set(re.findall(r"global_atomic_(add_f32|cmpswap)", unsafe.asm["amdgcn"])) == {"add_f32"}


@both_kinds
def test_exp2_keeps_denormals_unless_asked_not_to(mode):
    @terrazzo.jit
    def power(x, out):
        tl.store(out, tl.exp2(tl.load(x)))

    x, out = np.float32([-140]), np.ones(2, np.float32)
    power[(1,)](x, out)
    power[(1,)](x, out[1:], allow_flush_denorm=True)
    assert out.tolist() == [2.0**-140, 0]


@pytest.mark.archs("gfx942")
def test_exp2_of_pairs_keeps_denormals_too(mode):
    @terrazzo.jit
    def powers(x, out):
        tl.store(out + tl.arange(0, 512), tl.exp2(tl.load(x + tl.arange(0, 512))))

    edge = np.nextafter(np.float32(-126), np.float32([-200, 0]))
    x = np.float32([*edge, np.nan, np.inf, -np.inf, 3e38, -3e38, -0.0, *np.arange(-378, 126) / 2])
    out = np.ones_like(x)
    assert "v_cmp_gt_f32" not in powers[(1,)](x, out, num_warps=1).asm["amdgcn"]
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(out, np.exp2(x.astype(float)), rtol=2.0**-22, atol=2.0**-149)


@pytest.mark.parametrize(("scope", "suffix"), [("cta", "SE"), ("gpu", "DEV"), ("sys", "SYS")])
def test_atomics_have_their_scope(compile_for, scope, suffix):
    x = np.zeros(512, np.int32)
    assembly = compile_for("gfx1201", tally, x, x, scope).asm["amdgcn"]
    found = set(re.findall(r"global_atomic_add_u32 .*?( scope:\w+)?$", assembly, re.M))
    assert found == {f" scope:SCOPE_{suffix}"}


@both_kinds
def test_the_builtins(mode):
    @terrazzo.jit
    def ask(out):
        before = tl.extra.hip.memrealtime()
        tl.store(out, tl.extra.hip.num_threads())
        tl.store(out + 1, tl.extra.hip.num_warps())
        tl.store(out + 2, tl.extra.hip.smid())
        tl.store(out + 3, tl.extra.hip.libdevice.popc(before * 0 + 7))
        tl.store(out + 4, tl.extra.hip.memrealtime() - before)

    out = np.full(5, -1)
    ask[(1,)](out, num_warps=2)
    assert out[[0, 1, 3]].tolist() == [2 * CHIPS[mode].warp_size, 2, 3]
    assert 0 <= out[2] < 1024
    assert 0 <= out[4] < 10**10


@both_kinds
def test_an_assertion_names_its_program_and_line(mode):
    @terrazzo.jit(debug=True)
    def check(x):
        tl.device_assert(tl.load(x + tl.program_id(1) * 256 + tl.arange(0, 256)) == 0, "100% zeros, é")

    x = np.zeros(1024, np.int32)
    check[(1, 4)](x)
    x[700] = 1
    with pytest.raises(
        DeviceAssertionError, match=r"(?s)program \(0, 2, 0\): 100% zeros, é.*tl\.device_assert"
    ):
        check[(1, 4)](x)


def test_lines_that_do_not_fit_are_an_error(simulate, monkeypatch, capsys):
    @terrazzo.jit
    def talk():
        tl.device_print("of which few fit", tl.arange(0, 64))

    simulate("gfx942")
    monkeypatch.setattr(report_writer, "LINE_WORDS", 64)
    with pytest.raises(TargetError, match=r"talk has run, but it printed 3072 bytes.* the first 512"):
        talk[(1,)]()
    lines = capsys.readouterr().out.splitlines()
    assert 0 < len(lines) < 64
    assert lines == [f"pid (0, 0, 0) idx ({i:2}) of which few fit: {i}" for i in range(len(lines))]


@pytest.mark.archs(*CHIPS)
@pytest.mark.parametrize("scope", ["gpu", "sys"])
def test_atomics_that_llvm_may_have_to_make_loops_of(mode, scope):
    @terrazzo.jit
    def update(arrays, SCOPE: tl.constexpr):
        i = tl.arange(0, 4)
        for k in tl.static_range(len(arrays)):
            value = (i - 1).to(arrays[k].dtype.element_ty)
            tl.atomic_add(arrays[k] + i, value, scope=SCOPE)
            if value.dtype.primitive_bitwidth >= 32:
                tl.atomic_max(arrays[k] + i + 4, value, scope=SCOPE)
                tl.atomic_min(arrays[k] + i + 8, value, scope=SCOPE)
                tl.atomic_xchg(arrays[k] + i + 12, value, scope=SCOPE)

    arrays = tuple(np.ones(16, dtype) for dtype in ("f2", "bfloat16", "f4", "f8", "i4", "i8"))
    update[(1,)](arrays, scope)
    for array in arrays:
        rest = [1, 1, 1, 2, -1, 0, 1, 1, -1, 0, 1, 2] if array.itemsize >= 4 else [1] * 12
        assert array.astype(int).tolist() == [0, 1, 2, 3, *rest], array.dtype


@terrazzo.jit
def count_programs(counts, AXIS: tl.constexpr):
    tl.atomic_add(counts + tl.program_id(AXIS), 1)
    tl.store(counts + 4, tl.num_programs(AXIS))


@pytest.mark.archs("gfx1100", "gfx1201", "gfx1250")
@pytest.mark.parametrize("axis", range(3))
def test_one_id_of_a_grid_with_three_axes(mode, axis):
    grid, counts = (2, 3, 4), np.zeros(5, np.int32)
    assembly = count_programs[grid](counts, axis).asm["amdgcn"]
    size = grid[axis]
    assert counts.tolist() == [24 // size] * size + [0] * (4 - size) + [size]
    if axis == 1 and mode != "gfx1100":  # LLVM has kept the mask
        assert re.search(r"s_and_b32 .*, 0xffff$", assembly, re.M)


@terrazzo.jit
def fused(x, y, z, out, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i, tl.fma(tl.load(x + i), tl.load(y + i), tl.load(z + i)))


@pytest.mark.archs("gfx950")
def test_fma_of_bf16_rounds_once_with_no_f64(mode):
    """Short factors make products that are ties, which an addend of any smallness must break."""
    rng, bf16, count = np.random.default_rng(0), ml_dtypes.bfloat16, 1 << 14
    x, y = np.ldexp(rng.integers(-31, 32, (2, count)), rng.integers(-75, 62, (2, count)))
    z = x * y * np.ldexp(rng.uniform(-1, 1, count), rng.integers(-40, 12, count))
    with np.errstate(all="ignore"):
        x, y, z = (each.astype(np.float32).astype(bf16) for each in (x, y, z))
        twice_rounded = (x.astype(np.float64) * y + z).astype(np.float32).astype(bf16)
    out, expected = np.zeros_like(x), np.zeros_like(x)
    assert "f64" not in fused[(8,)](x, y, z, out, count // 8).asm["amdgcn"]
    with terrazzo.knobs.runtime.scope():
        terrazzo.knobs.runtime.interpret = True
        fused[(1,)](x, y, z, expected, count)
    np.testing.assert_array_equal(out.view(np.uint16), expected.view(np.uint16))
    assert (twice_rounded != expected).sum() > 100
