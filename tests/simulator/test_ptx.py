"""PTX that LLVM does not emit by itself, against results worked out from the PTX ISA."""

import ml_dtypes
import numpy as np
import pytest
from terrazzo import simulator
from terrazzo.plugin import Target

models = pytest.importorskip("terrazzo_nvidia.models")

LANE = np.arange(32)


def run(ptx, *inputs, outputs=1):
    """One warp runs `ptx`. Its outputs and then its inputs are 32-bit registers; shared memory is at 0."""
    data = np.zeros((32, 16), np.uint32)
    for column, value in enumerate(inputs):
        data[:, column] = (
            np.asarray(value, np.float32).view(np.uint32) if np.asarray(value).dtype.kind == "f" else value
        )
    results = "{" + ", ".join(["i32"] * outputs) + "}"
    loads = "\n".join(f"%in{i} = extractelement <16 x i32> %row, i32 {i}" for i in range(len(inputs)))
    constraints = ",".join(["=r"] * outputs + ["r"] * len(inputs) + ["l"])
    arguments = "".join(f"i32 %in{i}, " for i in range(len(inputs)))
    ptx = ptx.replace("@at", f"${outputs + len(inputs)}")
    text = f"""
define ptx_kernel void @kernel(ptr addrspace(1) %data) {{
  %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %at = getelementptr <16 x i32>, ptr addrspace(1) %data, i32 %t
  %row = load <16 x i32>, ptr addrspace(1) %at, align 4
  {loads}
  %out = call {results} asm "{ptx}", "{constraints}"({arguments}ptr addrspace(1) %at)
  store {results} %out, ptr addrspace(1) %at
  ret void
}}"""
    kernel = simulator.Kernel(text, models.simulated_chip(Target("cuda", 120, 32)), 1, shared=1024)
    kernel((1,), 0, [data.ctypes.data])
    return data[:, 0] if outputs == 1 else data[:, :outputs]


def bits(number):
    return int(np.float32(number).view(np.uint32))


NAN = float("nan")
SCALAR = [
    ("prmt.b32 $0, $1, $2, 0x7531;", (0x33221100, 0x77665544), 0x77553311),
    ("prmt.b32 $0, $1, $2, 0xc980;", (0x00007F80, 0x80), 0xFF00FF80),
    ("prmt.b32.b4e $0, $1, $2, 1;", (0x33221100, 0x77665544), 0x66770011),
    ("lop3.b32 $0, $1, $2, $3, 0xea;", (0xF0F0, 0xFF00, 0x3), 0xF003),
    ("shf.l.wrap.b32 $0, $1, $2, 36;", (0xF0000000, 0x1), 0x1F),
    ("shf.r.clamp.b32 $0, $1, $2, 99;", (5, 6), 6),
    ("shl.b32 $0, $1, 40;", (1,), 0),
    ("shr.s32 $0, $1, 40;", (0x80000000,), 0xFFFFFFFF),
    ("bfe.s32 $0, $1, 4, 4;", (0x1A5,), 0xFFFFFFFA),
    ("bfe.u32 $0, $1, 28, 8;", (0xF0000000,), 0xF),
    ("bfe.s32 $0, $1, 4, 0;", (0xFFFFFFFF,), 0),
    ("bfi.b32 $0, $1, $2, 8, 4;", (0xAB, 0xFFFF), 0xFBFF),
    ("bfind.s32 $0, $1;", (0xFFFFFF00,), 7),
    ("bfind.shiftamt.u32 $0, $1;", (0,), 0xFFFFFFFF),
    ("dp4a.s32.u32 $0, $1, $2, 10;", (0xFF020100, 0xFF030303), 2**32 - 236),
    ("dp2a.hi.u32.s32 $0, $1, $2, 0;", (0x00020003, 0x05FF0000), 7),
    ("mad24.lo.s32 $0, $1, $2, 1;", (0x7FFFFFFE, 3), 2**32 - 5),
    ("add.sat.s32 $0, $1, $1;", (0x7FFFFFF0,), 0x7FFFFFFF),
    ("{ .reg .b32 t; add.cc.u32 t, $1, $1; addc.u32 $0, 5, 0; }", (0x80000000,), 6),
    ("{ .reg .b32 t; sub.cc.u32 t, 0, $1; subc.u32 $0, 5, 0; }", (1,), 4),
    ("set.lt.u32.f32 $0, $1, $2;", (1.0, 2.0), 0xFFFFFFFF),
    ("{ .reg .pred p, q; setp.gt.s32 p|q, $1, 3; @q mov.u32 $0, 8; @!q mov.u32 $0, 9; }", (2,), 8),
    (
        "mov.b32 $0, 0; again: add.u32 $0, $0, 3; { .reg .pred p; setp.lt.u32 p, $0, $1; @p bra again; }",
        (10,),
        12,
    ),
    (
        "{ .reg .b8 t<4>; mov.b32 {t0, t1, t2, t3}, $1; cvt.s32.s8 $0, t2; } // a comment",
        (0x00FE0000,),
        2**32 - 2,
    ),
    ("cvt.sat.u8.s32 $0, $1;", (300,), 255),
    ("cvt.rni.s32.f32 $0, $1;", (2.5,), 2),
    ("cvt.rmi.s8.f32 $0, $1;", (-1000.0,), 2**32 - 128),
    ("cvt.rzi.u32.f32 $0, $1;", (NAN,), 0),
    ("cvt.rna.tf32.f32 $0, $1;", (1 + 2.0**-11,), bits(1 + 2.0**-10)),
    ("cvt.rz.bf16x2.f32 $0, $1, $2;", (1.99999, -2.0), 0x3FFFC000),
    ("cvt.rn.relu.f16x2.f32 $0, $1, $2;", (-1.0, 1e9), 0x00007C00),
    ("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2;", (-1e9, NAN), 0xFE7F),
    ("cvt.rn.satfinite.e5m2x2.f16x2 $0, $1;", (0x7C003C00,), 0x7B3C),
    ("cvt.rn.satfinite.e2m1x2.f32 $0, $1, $2;", (-100.0, 2.5), 0xF4),
    ("cvt.rn.f16x2.e2m1x2 $0, $1;", (0xF1,), 0xC6003800),
    ("cvt.rp.satfinite.ue8m0x2.f32 $0, $1, $2;", (3.0, 1.0), 0x817F),
    ("fma.rn.relu.f16x2 $0, $1, $1, $2;", (0x40004200, 0xC8003C00), 0x00004900),
    ("mul.bf16x2 $0, $1, $1;", (0x4000C040,), 0x40804110),
    ("add.rp.f32 $0, $1, 0f00800000;", (1.0,), bits(1.0) + 1),
    ("add.sat.f32 $0, $1, 0.75;", (0.5,), bits(1.0)),
    ("mul.ftz.f32 $0, $1, 0.5;", (-(2.0**-126),), bits(-0.0)),
    ("max.f32 $0, $1, $2;", (NAN, 3.0), bits(3.0)),
    ("min.xorsign.abs.f32 $0, $1, $2;", (-5.0, 3.0), bits(-3.0)),
    ("ex2.approx.f32 $0, $1;", (-130.0,), bits(2.0**-130)),
    ("ex2.approx.ftz.f32 $0, $1;", (-130.0,), 0),
    ("div.approx.f32 $0, $1, $1;", (2.0**127,), 0),
    ("div.full.f32 $0, $1, $1;", (2.0**127,), bits(1.0)),
    ("rcp.approx.ftz.f32 $0, $1;", (4.0,), bits(0.25)),
    ("rsqrt.approx.f32 $0, $1;", (4.0,), bits(0.5)),
    ("tanh.approx.f32 $0, $1;", (-20.0,), bits(-1.0)),
    ("ld.global.nc.L1::no_allocate.s8 $0, [@at + 1];", (0x8000,), 2**32 - 128),
]


@pytest.mark.parametrize(("ptx", "inputs", "expected"), SCALAR)
def test_one_thread(ptx, inputs, expected):
    assert hex(run(ptx, *inputs)[0]) == hex(expected)


ZERO_SHARED = "mov.u32 z, 0; st.shared.b32 [z], 0; bar.sync 0;"
COPY = "shl.b32 s, $1, 2; cp.async.ca.shared.global [s], [@at], {}; cp.async.wait_all; ld.shared.b32 $0, [s];"
COLLECTIVE = [
    ("shfl.sync.up.b32 $0, $1, 3, 0, -1;", np.where(LANE < 3, LANE, LANE - 3)),
    ("shfl.sync.down.b32 $0, $1, 2, 0x181f, -1;", np.where(LANE % 8 < 6, LANE + 2, LANE)),
    ("shfl.sync.idx.b32 $0, $1, 5, 0x1c1f, -1;", LANE // 4 * 4 + 1),
    ("shfl.sync.bfly.b32 t|p, $1, 8, 15, -1; selp.b32 $0, t, 99, p;", np.where(LANE < 16, LANE ^ 8, 99)),
    ("setp.lt.u32 p, $1, 5; vote.sync.ballot.b32 $0, !p, -1;", 0xFFFFFFE0),
    ("setp.lt.u32 p, $1, 5; mov.u32 $0, 0; @p activemask.b32 $0;", np.where(LANE < 5, 31, 0)),
    (
        "setp.lt.u32 p, $1, 4; selp.b32 m, 15, -16, p; redux.sync.add.u32 $0, $1, m;",
        np.where(LANE < 4, 6, 490),
    ),
    ("neg.s32 t, $1; redux.sync.min.s32 $0, t, -1;", 2**32 - 31),
    ("shr.u32 t, $1, 4; match.any.sync.b32 $0, t, -1;", np.where(LANE < 16, 0xFFFF, 0xFFFF0000)),
    ("elect.sync _|p, -1; selp.b32 $0, 1, 0, p;", LANE == 0),
    ("mov.u32 $0, %lanemask_le;", (2 << LANE) - 1),
    (ZERO_SHARED + "atom.shared.inc.u32 $0, [z], 4;", LANE % 5),
    (ZERO_SHARED + "red.shared.max.s32 [z], $1; bar.sync 0; ld.shared.b32 $0, [z];", 31),
    (
        COPY.format("4, 0"),
        0,
    ),
    (
        COPY.format("4"),
        LANE,
    ),
]


@pytest.mark.parametrize(("ptx", "expected"), COLLECTIVE)
def test_a_warp(ptx, expected):
    np.testing.assert_array_equal(run(ptx, LANE), expected)


def test_stmatrix_stores_rows_and_movmatrix_transposes():
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    words, turned = matrix.view(np.uint32).ravel(), matrix.T.copy().view(np.uint32).ravel()
    store = """shl.b32 s, $2, 4; stmatrix.sync.aligned.m8n8.x1{}.shared.b16 [s], {{$1}}; bar.warp.sync -1; \
        shl.b32 s, $2, 2; ld.shared.b32 $0, [s];"""
    np.testing.assert_array_equal(run(store.format(""), words, LANE), words)
    np.testing.assert_array_equal(run(store.format(".trans"), words, LANE), turned)
    np.testing.assert_array_equal(run("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", words), turned)


def pack(numbers, type):
    """A register for each lane, from a row of numbers for each."""
    if type in ("s4", "u4"):
        return ((numbers & 15) << 4 * np.arange(8)).sum(axis=1)
    if type == "e2m1":
        return (numbers.astype(ml_dtypes.float4_e2m1fn).view(np.uint8) << 2).view(np.uint32)[:, 0]
    dtypes = {"f16": "f2", "tf32": "f4", "s8": "i1", "u8": "u1", "e4m3": ml_dtypes.float8_e4m3fn}
    return numbers.astype(dtypes[type]).view(np.uint32)[:, 0]


@pytest.mark.parametrize(
    ("m", "k", "type", "width"),
    [(16, 8, "f16", 2), (16, 4, "tf32", 1), (8, 16, "s8", 4), (16, 16, "u8", 4), (16, 16, "e4m3", 4),
     (8, 32, "s4", 8), (16, 64, "u4", 8), (16, 32, "e2m1", 4)],
)  # fmt: skip
def test_the_shapes_of_mma_that_upstream_does_not_use(m, k, type, width):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0 if type[0] == "u" else -4, 5, shape) for shape in ((m, k), (k, 8)))
    group, column = (LANE >> 2)[:, None], (LANE % 4)[:, None] * width + np.arange(width)
    depths, halves = range(0, k, 4 * width), range(0, m, 8)
    a_registers = [pack(a[group + half, column + depth], type) for depth in depths for half in halves]
    b_registers = [pack(b[column + depth, group], type) for depth in depths]
    names = (f"${i}" for i in range(99))
    d, x, y = (
        "{" + ",".join(next(names) for _ in range(n)) + "}"
        for n in (m // 4, len(a_registers), len(b_registers))
    )
    total, kind = "s32" if type[0] in "su" else "f32", ".kind::f8f6f4" * (type == "e2m1")
    c = "{" + ",".join("0" * (m // 4)) + "}"
    ptx = f"mma.sync.aligned.m{m}n8k{k}.row.col{kind}.{total}.{type}.{type}.{total} {d}, {x}, {y}, {c};"
    result = run(ptx, *a_registers, *b_registers, outputs=m // 4).view(
        np.int32 if total == "s32" else np.float32
    )
    i = np.arange(m // 4)
    np.testing.assert_array_equal(result, (a @ b)[group + 8 * (i // 2), (LANE % 4)[:, None] * 2 + i % 2])


@pytest.mark.parametrize(
    ("ptx", "error", "message"),
    [
        (
            "vmad.u32.u32.u32 $0, $1, $1, $1;",
            simulator.UnsupportedError,
            r"no model of the PTX instruction `vmad\.u32",
        ),
        ("add.sideways.f32 $0, $1, $1;", simulator.UnsupportedError, r"add\.sideways"),
        ("add.f32 $0, $1;", simulator.UnsupportedError, r"add\.f32"),
        ("mov.u32 $0, %envreg3;", simulator.UnsupportedError, "%envreg3"),
        (
            "setp.lt.u32 p, $1, 8; @p shfl.sync.idx.b32 $0, $1, 0, 31, -1;",
            simulator.DivergenceError,
            "are 0xff",
        ),
        (
            "setp.lt.u32 p, $1, 8; @p ldmatrix.sync.aligned.m8n8.x1.shared.b16 {$0}, [0];",
            simulator.DivergenceError,
            "only 8",
        ),
        ("ld.global.v2.b32 {$0, t}, [@at+4];", simulator.MisalignedAccessError, "multiple of 8"),
    ],
)
def test_what_is_refused(ptx, error, message):
    with pytest.raises(error, match=message):
        run(ptx, LANE)
