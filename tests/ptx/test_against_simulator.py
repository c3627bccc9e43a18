"""Translated PTX against the simulator's NumPy models of the same text, which `ptxas` has accepted.

The interpreter runs every form. The CPU compiles every ninth, or all if `TERRAZZO_FUZZ_ROUNDS` is set.
"""

import functools
import itertools
import os
import re

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl

pytest.importorskip("terrazzo_nvidia")

SIZE = 512
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


def forms(pattern):
    """`a{,.x}.{p,q}` is `a.p`, `a.q`, `a.x.p` and `a.x.q`."""
    parts = [part.split(",") for part in re.split(r"[{}]", pattern)]
    return list(map("".join, itertools.product(*parts)))


def cases(*lines):
    """A line has instructions, and the types of the result and the sources. T and U are the name's own."""
    found = []
    for line in lines:
        pattern, *operands = line.split()
        for name in forms(pattern):
            own = re.findall(r"\.(pred|[bsuft]+\d+(?:x2)?)(?=\.|$)", name) or [""]
            known = {"T": own[-1], "U": own[0], "W": re.sub(r"\d+", lambda n: str(2 * int(n[0])), own[-1])}
            found.append((name, [known.get(each, each) for each in operands]))
    return found


INTEGER, WORD, ROUND = "{s16,u16,s32,u32,s64,u64}", "{s32,u32,s64,u64}", "{rn,rz,rm,rp}"
GROUPS = {
    "integers": cases(
        f"{{add,sub,mul.lo,mul.hi,min,max}}.{INTEGER} T T T",
        f"{{mad.lo,mad.hi,sad}}.{INTEGER} T T T T",
        f"{{div,rem}}.{INTEGER} T T -7",
        "{add,min,max}.{s16x2,u16x2} T T T",
        "{add.sat,sub.sat,min.relu,max.relu}.s32 T T T",
        "mul.wide.{s16,u16,s32,u32} W T T",
        "mad.wide.{s16,u16,s32,u32} W T T W",
        "mul24.{lo,hi}.{s32,u32} T T T",
        "mad24.{lo,hi}.{s32,u32} T T T T",
        "{mad,mad24}.hi.sat.s32 T T T T",
        "{abs,neg}.{s16,s32,s64} T T",
        "{dp4a,dp2a.lo,dp2a.hi}.{s32,u32}.{s32,u32} u32 u32 u32 u32",
    ),
    "bits": cases(
        "{and,or,xor}.{pred,b16,b32,b64} T T T",
        "not.{pred,b16,b32,b64} T T",
        "cnot.{b16,b32,b64} T T",
        "{shl,shr}.{b16,b32,b64} T T count",
        "shr.{s16,s32,s64} T T count",
        "shf.{l,r}.{clamp,wrap}.b32 T T T count",
        "prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16} T T T T",
        "prmt.b32 T T T 0xd9c8",
        "prmt.b32 T T 0 0x4140",
        *(f"lop3.b32 T T T T {table}" for table in (0, 0x1B, 0x6A, 0x80, 0x96, 0xE4, 0xEA, 0xF8, 0xFF)),
        "{popc,clz}.{b32,b64} u32 T",
        "brev.{b32,b64} T T",
        f"bfind{{,.shiftamt}}.{WORD} u32 T",
        f"bfe.{WORD} T T count count",
        "bfi.{b32,b64} T T T count count",
        "szext.{clamp,wrap}.{s32,u32} T T count",
        "bmsk.{clamp,wrap}.b32 T count count",
    ),
    "floats": cases(
        "{add,sub,mul}{,.rn.ftz,.rn.sat}.f32 T T T",
        "{add,sub,mul}.{f64,f32x2,f16,f16x2,bf16,bf16x2} T T T",
        "{add,mul}.{ftz,sat}.f16x2 T T T",
        "fma.rn{.f32,.ftz.sat.f32,.f64,.f32x2,.f16,.ftz.f16x2,.relu.f16x2,.bf16,.relu.bf16x2} T T T T",
        "div.{rn,rn.ftz,full}.f32 T T T",
        "{rcp,sqrt}.rn{.f32,.ftz.f32,.f64} T T",
        "{abs,neg}.{f32,ftz.f32,f64,f16x2,bf16} T T",
        "copysign.{f32,f64} T T T",
        "{min,max}{,.NaN,.xorsign.abs,.NaN.xorsign.abs}.{f32,f16x2,bf16} T T T",
        "{min,max}.{ftz.f32,f64} T T T",
        "{min,max}{,.NaN.abs}.f32 T T T T",
    ),
    "directed rounding": cases(
        "{add,sub,mul,div}.{rz,rm,rp}.f32 T T T",
        "{add.rm,mul.rp,div.rz}.{f64,ftz.f32} T T T",
        "{fma.rz.f32,fma.rm.f32,mad.rp.f32,fma.rp.f64} T T T T",
        "{rcp,sqrt}.{rz,rp}.f32 T T",
    ),
    "approximations": cases(
        "{ex2,lg2,sin,cos,rcp,sqrt,rsqrt}.approx{,.ftz}.f32 T T",
        "tanh.approx.{f32,f16,f16x2,bf16,bf16x2} T T",
        "ex2.approx.{f16,f16x2,ftz.bf16,ftz.bf16x2} T T",
        "div.approx{,.ftz}.f32 T T T",
        "rsqrt.approx.f64 T T",
    ),
    "comparisons": cases(
        "setp.{eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}.f32 pred T T",
        "setp.{eq,lt,ge}.{s16,u32,s64,f64,f16,bf16,ftz.f32} pred T T",
        "setp.{lo,ls,hi,hs}.u32 pred T T",
        "setp.ne.{and,or,xor}.b32 pred T T pred",
        "set.{lt,geu}.{u32.f32,f32.f32,s32.f64,f16.f32,f16x2.f16x2,u32.bf16x2,u16.f16} U T T",
        "selp.{b16,f32,s64} T T T pred",
        "slct.{b32.s32,f64.f32,ftz.u16.f32} U U U T",
        "testp.{finite,infinite,number,notanumber,normal,subnormal}.{f32,f64} pred T",
    ),
    "integer conversions": cases(
        "cvt.{s8,u8,s16,u32,s64}.{s8,u16,s32,u64} U T",
        "cvt.sat.{s8.u8,u8.s32,s16.u64,u32.s32,u64.s16,s32.s64} U T",
        "cvt.{rni,rzi,rmi,rpi}.{s32,u8,s64}.{f32,f16,f64} U T",
        "cvt.rpi.{ftz.s32.f32,sat.u16.f32,u64.f32,u32.bf16} U T",
        f"cvt.{ROUND}.{{f32.s32,f32.u64,f64.s64,f16.s32,bf16.u64}} U T",
        "cvt.rn.{sat.f32.s8,f64.u16} U T",
        "cvt.pack.sat.{u16,s16}.s32 u32 s32 s32",
        "cvt.pack.sat.{u8,s8,u4,s4,u2,s2}.s32.b32 u32 s32 s32 u32",
    ),
    "float conversions": cases(
        f"cvt.{ROUND}.{{f16.f32,bf16.f32,f32.f64,f16.f64,bf16.f64}} U T",
        "cvt.{f32.f16,f32.bf16,f64.f32,ftz.f64.f32,f64.f16,rn.bf16.f16,rz.f16.bf16,rp.ftz.f32.f64} U T",
        "cvt.{sat.f32.f32,ftz.f32.f32,rn.sat.f16.f32,rp.ftz.f16.f32} U T",
        "cvt.{rni,rzi,rmi,rpi}.{f32.f32,f16.f16,f64.f64} U T",
        "cvt.{rn,rz}{.relu,.satfinite}.{f16,bf16}.f32 U T",
        "cvt.{rn,rz}{,.relu.satfinite}.{f16x2,bf16x2}.f32 U T T",
        "cvt.rs{,.relu.satfinite}.{f16x2,bf16x2}.f32 U T T b32",
        "cvt.{rna,rna.satfinite,rn,rz,rn.relu}.tf32.f32 f32 f32",
    ),
    "minifloats": cases(
        "cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2,e2m3x2,e3m2x2}.f32 b16 f32 f32",
        "cvt.rn.satfinite{,.relu}.e2m1x2.f32 b8 f32 f32",
        "cvt.rn.satfinite.{e4m3x2,e5m2x2}.f16x2 b16 f16x2",
        "cvt.rn{,.relu}.f16x2.{e4m3x2,e5m2x2,e2m3x2,e3m2x2} f16x2 b16",
        "cvt.rn{,.relu}.f16x2.e2m1x2 f16x2 b8",
        "cvt.{rz,rp}{,.satfinite}.ue8m0x2.f32 b16 f32 f32",
        "cvt.{rz,rp}.satfinite.ue8m0x2.bf16x2 b16 bf16x2",
        "cvt.rn.bf16x2.ue8m0x2 bf16x2 b16",
    ),
}


def width(type):
    """Of the register that holds the type."""
    if type in ("pred", "count"):
        return {"pred": 1, "count": 32}[type]
    return int(re.search(r"\d+", type)[0]) * (2 if type.endswith("x2") else 1)


def is_literal(operand):
    return not operand[0].isalpha()


def samples(rng, type):
    """Edge values in random company, numbers with few digits, which tie in rounding, and random bits."""
    if type == "count":
        return np.where(rng.random(SIZE) < 0.9, rng.integers(0, 70, SIZE), rng.integers(0, 1 << 32, SIZE))
    element = type.removesuffix("x2")
    bits = max(width(element), 8)
    if element != type:
        return samples(rng, element) | samples(rng, element) << np.uint64(bits)
    noise = rng.integers(0, 1 << bits, SIZE, np.uint64)
    if element in FLOATS:
        info = ml_dtypes.finfo(FLOATS[element])
        edges = [0, 1, 0.5, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, info.tiny / 2]
        edges = np.array([*map(float, edges), 448, 464, 65504, 65520, 2.0**31, 2.0**63, 2.0**127])
        short = rng.integers(0, 64, SIZE) * 2.0 ** rng.integers(-12, 4, SIZE)
        near = rng.random(SIZE) * 2.0 ** rng.integers(-26, 18, SIZE)
        with np.errstate(over="ignore"):
            pools = [rng.choice(edges, SIZE), short, near]
            pools = [
                (x * rng.choice([-1, 1], SIZE)).astype(FLOATS[element]).view(f"u{bits // 8}") for x in pools
            ]
    else:
        top = 1 << bits - 1
        edges = np.array([0, 1, 2, top - 1, top, top + 1, 2 * top - 2, 2 * top - 1], np.uint64)
        pools = [rng.choice(edges, SIZE), noise >> rng.integers(0, bits, SIZE, np.uint64)]
    return np.choose(rng.integers(0, len(pools) + 1, SIZE), [x.astype(np.uint64) for x in (*pools, noise)])


def wrapped(name, types):
    """The instruction between moves from and to 64-bit operands."""
    lines, operands = [], []
    for k, type in enumerate(types):
        operands.append(type if is_literal(type) else f"r{k}")
        if is_literal(type):
            continue
        lines.append(f".reg .{'pred' if type == 'pred' else f'b{width(type)}'} r{k};")
        if k:
            move = "setp.lt.u64 {}, ${}, 128;" if type == "pred" else f"cvt.u{width(type)}.u64 {{}}, ${{}};"
            lines.append(move.format(f"r{k}", k))
    result = "selp.u64 $0, 1, 0, r0;" if types[0] == "pred" else f"cvt.u64.u{width(types[0])} $0, r0;"
    return f"{{ {' '.join(lines)} {name} {', '.join(operands)}; {result} }}"


@terrazzo.jit
def run_each(inputs, results, TEXTS: tl.constexpr, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    for k in tl.static_range(len(TEXTS)):
        row = inputs + 4 * k * SIZE + i
        args = [tl.load(row), tl.load(row + SIZE), tl.load(row + 2 * SIZE), tl.load(row + 3 * SIZE)]
        result = tl.inline_asm_elementwise(TEXTS[k], "=l,l,l,l,l", args, tl.uint64, True, 1)
        tl.store(results + k * SIZE + i, result)


@functools.cache
def inputs_of(group):
    rng, inputs = np.random.default_rng(0), np.zeros((len(GROUPS[group]), 4, SIZE), np.uint64)
    for rows, (_, (_, *sources)) in zip(inputs, GROUPS[group], strict=True):
        for row, type in zip(rows, sources, strict=False):
            row[:] = 0 if is_literal(type) else samples(rng, type)
    return inputs


def run(group, chosen=slice(None)):
    texts = tuple(itertools.starmap(wrapped, GROUPS[group][chosen]))
    results = np.zeros((len(texts), SIZE), np.uint64)
    run_each[(1,)](inputs_of(group)[chosen].copy(), results, texts, SIZE, num_warps=SIZE // 32)
    return results


@functools.cache
def simulated(group):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERRAZZO_INTERPRET", "0")
        patch.setenv("TERRAZZO_SIMULATE", "1")
        patch.setenv("TERRAZZO_OVERRIDE_ARCH", "sm100")
        return run(group)


def agree(ours, theirs, type, ulps):
    """Which results have the same bits, or are both NaN, or are floats that differ by at most `ulps`."""
    element = type.removesuffix("x2")
    if element not in FLOATS:
        return ours == theirs
    size, count = width(element) // 8, width(type) // width(element)
    ours, theirs = (x.view(f"u{size}").reshape(SIZE, -1)[:, :count] for x in (ours, theirs))
    with np.errstate(invalid="ignore"):
        both_nan = np.isnan(ours.view(FLOATS[element])) & np.isnan(theirs.view(FLOATS[element]))
    return (both_nan | (np.maximum(ours, theirs) - np.minimum(ours, theirs) <= ulps)).all(axis=1)


@pytest.mark.parametrize("group", GROUPS)
def test_instructions(mode, group):
    wrong, ulps = [], 2 if group == "approximations" else 0
    chosen = slice(None, None, 1 if mode != "cpu" or "TERRAZZO_FUZZ_ROUNDS" in os.environ else 9)
    expected = zip(GROUPS[group][chosen], inputs_of(group)[chosen], simulated(group)[chosen], strict=True)
    for ((name, types), inputs, theirs), ours in zip(expected, run(group, chosen), strict=True):
        for k in np.flatnonzero(~agree(ours, theirs, types[0], ulps))[:1]:
            given = " ".join(f"{x:#x}" for x in inputs[: len(types) - 1, k])
            wrong.append(f"{name} of {given} is {ours[k]:#x}, not {theirs[k]:#x}")
    assert not wrong, "\n".join(wrong)
