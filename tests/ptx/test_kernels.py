"""Inline PTX in kernels: how operands reach registers, control, memory, and what is refused."""

import time

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import CompilationError, DeviceAssertionError
from terrazzo.ir import types
from terrazzo.plugin import Capabilities, Options, Target
from terrazzo.runtime.compile.footprint import Footprint
from terrazzo.runtime.driver import make_backend
from terrazzo.runtime.sources import ASTSource

RNG = np.random.default_rng(0)
X = RNG.integers(0, 1 << 32, 64, np.uint32)


@terrazzo.jit
def unary(x, out, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr, SHAPE: tl.constexpr):
    i = tl.arange(0, SHAPE[0])[:, None] * SHAPE[1] + tl.arange(0, SHAPE[1])
    result = tl.inline_asm_elementwise(TEXT, CONSTRAINTS, [tl.load(x + i)], out.dtype.element_ty, True, PACK)
    tl.store(out + i, result)


def apply(text, x, dtype=None, constraints="=r,r", pack=1):
    out = np.zeros(x.shape, dtype or x.dtype)
    unary[(1,)](x, out, text, constraints, pack, np.atleast_2d(x).shape)
    return out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("add.u32 $0, ${1}, 010; /* octal */ xor.b32 $0, $0, 0b11U; // a comment", (X + 8) ^ 3),
        ("lop3.b32 $0, $1, 0xff00, 1 << 2 + 1, (0xf0 & 0xcc) | 0xaa;", X & 0xFF00 | 8),
        ("add.s32 $0, WARP_SZ, -7 / 2;", 29),
        ("mov.b32 $0, 0f7F800123;", 0x7F800123),
        ("{ .reg .f32 t; mov.f32 t, 0d3FF8000000000000; add.f32 $0, t, -.25e1; }", 0xBF800000),
        ("{ .reg .b32 t; mov.b32 t, $1; { .reg .b32 t; mov.b32 t, 5; } not.b32 $0, t; }", ~X),
        ("{ .reg .b8 %b<4>; mov.b32 {%b0, _, %b2, %b3}, $1; mov.b32 $0, {%b3, %b2, 0, %b0}; }",
         X.byteswap() & 0xFF00FFFF),
        ("{ .reg .v2 .b16 v, w; mov.b32 v, $1; mov.v2.b16 w, {v.y, v.r}; mov.b32 $0, w; }",
         X >> 16 | X << 16),
        ("{ .reg .pred p, q; setp.lt.s32 p|q, $1, 0; @q mov.u32 $0, 8; @!q selp.u32 $0, 9, 7, p; }",
         8 + (X >> 31)),
        (
            "{ .reg .pred p; setp.lt.s32 p, $1, 0; mov.u32 $0, 1; @p bra other; "
            "add.u32 $0, $0, 2; bra.uni end;"
            "other: add.u32 $0, $0, 4; end: } { bra end; mov.u32 $0, 0; end: } add.u32 $0, $0, 16;",
            np.where(X >> 31, 21, 19),
        ),
        ("{ .reg .b32 t; add.cc.u32 t, $1, $1; addc.cc.u32 t, -1, 0; addc.u32 $0, 5, 0; }", 5 + (X >> 31)),
        ("{ .reg .b32 t; sub.cc.u32 t, $1, 1 << 31; subc.cc.u32 t, 0, 0; subc.u32 $0, 5, 0; }",
         4 + (X >> 31)),
        ("{ .reg .b32 t; mad.lo.cc.u32 t, $1, 77, -9; madc.hi.u32 $0, $1, 77, 0; }",
         X.astype(np.uint64) * 77 + 2**32 - 9 >> 32),
        ("{ .reg .pred p; lop3.or.b32 _|p, $1, 1, 0, 0xc0, 0; selp.u32 $0, 3, 4, p; }", 4 - (X & 1)),
        ("griddepcontrol.wait; nanosleep.u32 100; fence.proxy.async; mov.u32 $0, %nctaid.y;", 1),
    ],
)  # fmt: skip
def test_syntax_and_control(mode, text, expected):
    np.testing.assert_array_equal(apply(text, X), expected)


@pytest.mark.parametrize("shape", [(4, 16), (16, 2), (1, 64)])
def test_groups_are_neighbours_in_a_row(mode, shape):
    if mode.startswith("sm"):
        pytest.skip("on NVIDIA's GPUs the layout decides which elements form a group")
    x = X.view(np.uint8)[: shape[0] * shape[1]].reshape(shape)
    reversed_groups = x.reshape(-1, 4)[:, ::-1].reshape(shape)
    np.testing.assert_array_equal(apply("prmt.b32 $0, $1, 0, 0x0123;", x, pack=4), reversed_groups)


@pytest.mark.parametrize(
    ("text", "constraints", "pack", "size", "source", "result"),
    [
        ("add.u32 $0, $1, 0x01010101;", "=r,r", 4, 2, np.uint8, np.uint8),
        ("add.u32 $0, $1, 0x01010101;", "=r,r", 3, 16, np.uint8, np.uint8),
        ("add.u16 $0, $1, 0x0101;", "=h,h", 2, 16, np.int8, np.int8),
        ("add.u32 $0, $1, 1;", "=r,r", 1, 16, np.uint8, np.int16),
        ("add.u32 $0, $2, 1; add.u32 $1, $3, 1;", "=&r,=r,r,r,~{memory}", 2, 16, np.int32, np.int32),
        ("add.u64 $0, $1, 1;", "=l,0", 1, 16, np.int64, np.int64),
        ("prmt.b32 $0, $2, 0, 0x4140; prmt.b32 $1, $2, 0, 0x4342;"
         "add.u32 $0, $0, 65537; add.u32 $1, $1, 65537;",
         "=r,=r,r", 4, 16, np.uint8, np.uint16),
    ],
)  # fmt: skip
def test_registers_of_each_size(mode, text, constraints, pack, size, source, result):
    x = np.arange(size, dtype=source)
    np.testing.assert_array_equal(apply(text, x, result, constraints, pack), x + 1)


def test_scalars_immediates_predicates_and_several_results(mode):
    @terrazzo.jit
    def kernel(out, n):
        text: tl.constexpr = "selp.u32 $0, $3, $4, $2; setp.gt.s32 $1, $3, $4;"
        i = tl.arange(0, 4)
        chosen, greater = tl.inline_asm_elementwise(
            text, "=r,=b,b,r,n", [i < 2, n, 7], (tl.int32, tl.int1), True, 1
        )
        tl.store(out + i, chosen + 100 * greater)
        tl.store(out + 4, tl.inline_asm_elementwise("", "=r,0", [n], tl.int32, False, 1))

    kernel[(1,)](out := np.zeros(5, np.int32), 9)
    assert out.tolist() == [109, 109, 107, 107, 9]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("e4m3", ml_dtypes.float8_e4m3fn),
        ("e5m2", ml_dtypes.float8_e5m2),
        ("e2m3", ml_dtypes.float6_e2m3fn),
        ("e3m2", ml_dtypes.float6_e3m2fn),
        ("e2m1", ml_dtypes.float4_e2m1fn),
    ],
)
def test_every_f16_rounds_to_a_minifloat_and_back(mode, name, dtype):
    if mode.startswith("sm"):
        pytest.skip("most of these formats need sm100")
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = np.where(np.isnan(x), np.float16(0), x)[:: 1 if mode in ("cpu", "interpreter") else 64]
    text = f"""{{
        .reg .b16 l, h; .reg .f32 low, high; .reg .b{8 if name == "e2m1" else 16} pair;
        mov.b32 {{l, h}}, $1; cvt.f32.f16 low, l; cvt.f32.f16 high, h;
        cvt.rn.satfinite.{name}x2.f32 pair, high, low; cvt.rn.f16x2.{name}x2 $0, pair;
    }}"""
    largest = float(ml_dtypes.finfo(dtype).max)
    expected = np.clip(x, -largest, largest).astype(np.float32).astype(dtype).astype(np.float16)
    np.testing.assert_array_equal(apply(text, x.copy(), pack=2).view(np.uint16), expected.view(np.uint16))


def test_a_conversion_with_scales(mode):
    if mode.startswith("sm"):
        pytest.skip("it needs sm100")
    text = "{ .reg .b16 q, s; mov.b32 {q, s}, $1; cvt.rn.scaled::n2::ue8m0.bf16x2.e4m3x2 $0, q, s; }"
    codes, scales = X.view(np.uint8).reshape(-1, 2, 2).transpose(1, 0, 2)
    exact = codes.view(ml_dtypes.float8_e4m3fn).astype(float) * scales.view(ml_dtypes.float8_e8m0fnu).astype(
        float
    )
    with np.errstate(over="ignore"):
        expected = exact.astype(ml_dtypes.bfloat16).astype(float).ravel()
    np.testing.assert_array_equal(apply(text, X).view(ml_dtypes.bfloat16).astype(float), expected)


def test_products_of_minifloats(mode):
    if mode.startswith("sm"):
        pytest.skip("it needs a later ptxas")
    text = "{ .reg .b16 q; cvt.u16.u32 q, $1; mul.rn.satfinite.e4m3x4.e2m1x4.e4m3x4 $0, q, $1; }"
    left = (X[:, None] >> np.arange(0, 16, 4) & 15).astype(np.uint8).view(ml_dtypes.float4_e2m1fn).ravel()
    exact = left.astype(float) * X.view(ml_dtypes.float8_e4m3fn).astype(float)
    expected = np.clip(exact, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(float)
    np.testing.assert_array_equal(apply(text, X).view(ml_dtypes.float8_e4m3fn).astype(float), expected)


def test_mixed_precision(mode):
    if mode.startswith("sm"):
        pytest.skip("it needs sm100")
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $1; fma.rn.f32.f16 $0, a, b, 1. / 4; sub.f32.f16 $0, a, $0; }"
    pairs = RNG.normal(size=(64, 2)).astype(np.float16)
    a, b = pairs.astype(np.float32).T
    np.testing.assert_array_equal(apply(text, pairs.view(np.uint32).ravel(), np.float32), a - (a * b + 0.25))


def test_rounded_steps_are_not_fused_with_their_neighbours(mode):
    @terrazzo.jit
    def kernel(x, out):
        i = tl.arange(0, 64)
        a = tl.load(x + i)
        square = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $1;", "=f,f", [a], tl.float32, True, 1)
        tl.store(out + i, square - 1)
        rest = tl.inline_asm_elementwise(
            "sub.rn.f32 $0, $1, 1.0;", "=f,f", [a * (a + 0.25)], tl.float32, True, 1
        )
        tl.store(out + 64 + i, rest)

    x = 1 + RNG.random(64, np.float32) / 8
    kernel[(1,)](x, out := np.zeros((2, 64), np.float32))
    np.testing.assert_array_equal(out, [x * x - 1, x * (x + 0.25) - 1])


@terrazzo.jit
def swap_pairs(x, out, n, LOAD: tl.constexpr, STORE: tl.constexpr):
    text: tl.constexpr = f"""{{
        .reg .pred p; .reg .f32 a, b;
        setp.ne.b32 p, $3, 0;
        @p prefetch.global.L2 [$1];
        @p ld{LOAD}.v2.f32 {{a, b}}, [$1 + 8];
        bar.sync 0; fence.sc.gpu;
        @p st{STORE}.v2.f32 [$2], {{b, a}};
    }}"""
    i = tl.arange(0, 16)
    tl.inline_asm_elementwise(
        text, "=r,l,l,r", [x + 2 * i, out + 2 * i, (i < n).to(tl.int32)], tl.int32, False, 1
    )


@pytest.mark.parametrize(
    ("load", "store"), [(".global.nc.L1::no_allocate", ".global.cs"), (".acquire.gpu", ".release.sys.global")]
)
def test_guarded_loads_and_stores(mode, load, store):
    x, out = np.arange(12, dtype=np.float32), np.zeros(12, np.float32)
    swap_pairs[(1,)](x, out, 5, load, store)
    assert out.tolist() == [3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 0, 0]


def test_ordered_accesses_of_bytes(mode):
    @terrazzo.jit
    def kernel(x):
        text: tl.constexpr = "ld.acquire.gpu.s8 $0, [$1]; shr.s32 $0, $0, 1; st.relaxed.gpu.b8 [$1 + 4], $0;"
        tl.inline_asm_elementwise(text, "=r,l", [x + tl.arange(0, 4)], tl.int32, False, 1)

    kernel[(1,)](x := np.array([-8, 7, -1, 2, 0, 0, 0, 0], np.int8))
    assert x[4:].tolist() == [-4, 3, -1, 1]


def test_the_footprint_is_that_of_the_accesses():
    signature = {"x": "*fp32", "out": "*fp32", "n": "i32", "LOAD": "constexpr", "STORE": "constexpr"}
    function = ASTSource(swap_pairs, signature, {"LOAD": "", "STORE": ""}).build(Options(), None)

    @terrazzo.jit
    def plain(x, out, n):
        tl.store(out, tl.load(x))

    expected = ASTSource(plain, {"x": "*fp32", "out": "*fp32", "n": "i32"}).build(Options(), None)
    assert Footprint.of(function) == Footprint.of(expected)


@pytest.mark.fails_an_assertion
def test_trap_ends_the_launch(mode):
    if mode.startswith("sm"):
        pytest.skip("there it is the device's own trap")
    text = "{ .reg .pred p; setp.eq.u32 p, $1, 3; @p trap; mov.u32 $0, $1; }"
    np.testing.assert_array_equal(apply(text, X), X)
    with pytest.raises(DeviceAssertionError, match="trap"):
        apply(text, np.arange(64, dtype=np.uint32))
        terrazzo.driver.active.synchronize()


def test_the_functions_of_tl_extra_cuda(mode):
    @terrazzo.jit
    def kernel(out):
        tl.extra.cuda.gdc_wait()
        tl.store(out, tl.extra.cuda.num_threads() // tl.extra.cuda.num_warps())
        tl.store(out + 1, tl.extra.cuda.smid())
        tl.extra.cuda.gdc_launch_dependents()

    kernel[(1,)](out := np.full(2, -1))
    assert out[0] in (32, 64) and out[1] >= 0


@pytest.mark.archs("cpu", "interpreter")
def test_the_global_timer_counts_nanoseconds(mode):
    @terrazzo.jit
    def kernel(out):
        tl.store(out, tl.extra.cuda.globaltimer())

    before = time.monotonic_ns()
    kernel[(1,)](out := np.zeros(1, np.int64))
    assert before <= out[0] <= time.monotonic_ns()


def test_no_plugin_for_nvidia_is_needed(python, write):
    program = """
        import sys, numpy as np, terrazzo, terrazzo.language as tl
        from terrazzo.language.extra.cuda.gdc import gdc_wait

        @terrazzo.jit
        def kernel(x):
            gdc_wait()
            word = tl.load(x)
            tl.store(x, tl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [word], tl.uint32, True, 1))

        kernel[(1,)](x := np.ones(1, np.uint32))
        assert x == 1 << 31 and not any(name.startswith("terrazzo_nvidia.") for name in sys.modules)
    """
    python(write("program.py", program), TERRAZZO_DISABLE_PLUGINS="nvidia")


@pytest.mark.parametrize(
    ("text", "constraints", "message"),
    [
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=r,r", r"`shfl.sync.bfly.b32 \$0.*laid out.*is_cuda"),
        ("mov.u32 $0, %tid.x;", "=r,r", "`%tid.x` depends on how"),
        ("bar.sync 1, 64;", "=r,r", "a barrier for some"),
        ("atom.global.add.u32 $0, [$1], 1;", "=r,l", "tl.atomic_"),
        ("ld.shared.b32 $0, [$1];", "=r,r", "shared memory"),
        ("again: add.u32 $0, $0, 1; bra again;", "=r,r", "branches backwards"),
        ("frobnicate.b32 $0, $1;", "=r,r", "`frobnicate` is not among"),
        ("add.b32 $0, $1, $1;", "=r,r", "no form with the type .b32"),
        ("add.fast.f32 $0, $1, $1;", "=r,r", "modifier .fast"),
        ("mul.u32 $0, $1, $1;", "=r,r", r"needs one of the modifiers .lo, .hi, .wide"),
        ("add.u32 $0, $1;", "=r,r", "takes 3 operands, not 2"),
        ("add.u64 $0, $1, 1;", "=r,r", r"`\$1` has 32 bits, but 64"),
        ("{ .reg .b32 r<2>; mov.b32 $0, r2; }", "=r,r", "`r2` is not declared"),
        ("mov.b32 1, $1;", "=r,r", "a register is needed"),
        ("mov.b32 $0, $1", "=r,n", "must be a constant"),
        ("mov.b32 $0, $1", "=r,1", "ties an operand"),
        ("mov.b32 $0, $2;", "=r,r", r"uses \$2"),
        ("mov.b32 $0, $1;", "=r", "1 result and 1 operand registers"),
        ("{ mov.b32 $0, $1;", "=r,r", "expected `}`, but found the end"),
        ("mov.b32 $0, $1 not.b32 $0, $0;", "=r,r", "expected `;`, but found `not.b32`"),
        ("mov.b32 $0, 0f123;", "=r,r", "found `0f123`"),
        ("{ bra nowhere; }", "=r,r", "no such label"),
        ("v_mov_b32 $0, $1", "=v,v", "not PTX"),
        ("fadd.s $0, $1, $1", "=f,f", "not PTX"),
        ("cvt.rs.satfinite.e2m1x4.f32 $0, {$1, $1, $1, $1}, $1;", "=h,r", "shares the random bits"),
        ("# a comment", "=r,r", "not PTX"),
        ("s_trap 2", "=r,r", "not PTX"),
    ],
)
def test_what_cannot_be_translated_is_reported_at_its_line(text, constraints, message):
    with pytest.raises(CompilationError, match=message) as caught:
        unary.warmup(np.int32, np.int32, text, constraints, 1, (1, 4), grid=(1,), arch="x86-64-v3")
    assert "result = tl.inline_asm_elementwise(" in str(caught.value)


def test_a_type_that_the_target_lacks_is_refused(monkeypatch):
    backend = make_backend(Target("cpu", "x86-64-v3", 1))
    monkeypatch.setattr(backend, "capabilities", Capabilities(missing_dtypes=frozenset([types.f64])))
    text = "{ .reg .f64 d; cvt.f64.f32 d, $1; cvt.rzi.s32.f64 $0, d; }"
    constants = {"TEXT": text, "CONSTRAINTS": "=r,r", "PACK": 1, "SHAPE": (1, 4)}
    source = ASTSource(
        unary, {"x": "*fp32", "out": "*i32"} | dict.fromkeys(constants, "constexpr"), constants
    )
    with pytest.raises(CompilationError, match="fp64"):
        source.build(Options(), backend)
