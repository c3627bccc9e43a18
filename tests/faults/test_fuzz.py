"""Each parser is given damaged copies of good input, and must take them or raise its own kind of error.

The IR's text has its test in tests/ir. `TERRAZZO_FUZZ_ROUNDS=50` makes a long run.
"""

import os
import random
import re
from argparse import ArgumentTypeError

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import knobs, simulator
from terrazzo.cli._source import specialize
from terrazzo.codegen.llvm import quoted
from terrazzo.errors import TargetError, TerrazzoError
from terrazzo.plugin.registry import registry
from terrazzo.runtime import cache
from terrazzo.runtime.driver import make_backend, simulated_chip

ROUNDS = int(os.environ.get("TERRAZZO_FUZZ_ROUNDS", 1))
ODDITIES = [
    *"\"'\\%*:,=.-+()[]{}<>@! \n²٣é\udc80",
    "",
    "0",
    "-1",
    "1e999",
    "9" * 5000,
    "(" * 3000,
    "[" * 3000,
]
ODDITIES += ["null", "true", "nan", "[]", "{}", "*" * 3000, "4096"]


def damaged(samples, count):
    rng, split = random.Random(0), re.compile(r"[A-Za-z_]+|\d+|.", re.S).findall
    pieces = [split(sample) for sample in samples]
    for _ in range(count * ROUNDS):
        copy = list(rng.choice(pieces))
        for _ in range(rng.choice([1, 1, 2])):
            at, source = rng.randrange(len(copy) + 1), rng.choice([ODDITIES, rng.choice(pieces)])
            copy[at : at + rng.choice([0, 1, 1, 1, 2, 10**6])] = rng.choices(source, k=rng.randrange(2))
        yield "".join(copy)


def fuzz(parse, samples, count, errors, words=""):
    """`words` must be in the message, which tells an error that was meant from one that escaped."""
    escaped, refused = {}, 0
    for sample in samples:
        parse(sample)
    for text in damaged(samples, count):
        try:
            parse(text)
        except Exception as error:
            refused += 1
            if not (isinstance(error, errors) and re.search(words, str(error))):
                escaped.setdefault(repr(error)[:70], text[:200])
    assert not escaped, "\n".join(map(ascii, escaped.items()))
    assert refused


@terrazzo.jit
def sample(x, n, FORM: tl.constexpr = 1):
    i = tl.arange(0, 32)
    tl.store(x + i, tl.sum(tl.exp(tl.load(x + i, i < n))), i < n)


@terrazzo.jit
def idle(a, b, C: tl.constexpr):
    pass


def front_end(source):
    backend = make_backend(registry().parse_architecture("x86-64-v2"))
    source.hash()
    return source.build(backend.parse_options({}), backend)


def test_types_in_a_signature():
    def parse(text):
        front_end(terrazzo.ASTSource(idle, {"a": text, "b": "i32"}, {"C": 1}))

    samples = ["*fp32", "*kbf16", "u64", "tensordesc<fp16[16, 32]>"]
    fuzz(parse, samples, 600, (ValueError, TerrazzoError), "parameter 'a'|argument a")


def test_signatures_on_the_command_line():
    samples = [
        "*fp32:16, i32, C=128",
        "tensordesc<fp16[16,32]>, 1, 'relu'",
        "*i8, b=None, C=(2, -1.5)",
    ]
    errors = ArgumentTypeError, TerrazzoError, ValueError
    fuzz(
        lambda text: front_end(specialize(idle, text)), samples, 600, errors, "idle|signature|argument|entry"
    )


def test_inline_ptx():
    @terrazzo.jit
    def assembled(x, TEXT: tl.constexpr):
        tl.store(x, tl.inline_asm_elementwise(TEXT, "=r,r,l", [tl.load(x), x], tl.int32, True, 1))

    samples = [
        "{ .reg .v2 .b16 v; .reg .b8 b<4>; mov.b32 {b0, _, b2, b3}, $1; cvt.u16.u8 v.x, b2; mov.b32 $0, v; }",
        "{ .reg .pred p, q; setp.lt.f32 p|q, $1, 0f3F800000; @!p bra end; fma.rn.f32 $0, $1, 1.5, $1; end: }",
        "ld.global.b32 $0, [$2 + 4]; lop3.b32 $0, $0, ${1}, ~0x3, (0xf0 & 0xcc) | 1 << 2; st.b8 [$2], $0;",
        "{ .reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, $1, -2.0; cvt.rn.f16x2.e4m3x2 $0, h; membar.gl; }",
    ]

    def parse(text):
        front_end(terrazzo.ASTSource(assembled, {"x": "*i32"}, {"TEXT": text}))

    fuzz(parse, samples, 400, TerrazzoError, "PTX|the assembly uses")


def test_architecture_names():
    samples = [name for family in registry().families for name in family.architectures]
    fuzz(lambda name: make_backend(registry().parse_architecture(name)).target, samples, 1000, TargetError)


def test_knobs(monkeypatch):
    samples = ["1", "yes", "250", "1.5", "64K", "2 GiB", "ieee", "json:JSONDecoder"]
    kinds = {
        (type(k), k.accepts): (group, k)
        for group in knobs.groups().values()
        for k in group.knob_descriptors.values()
    }
    for group, knob in kinds.values():
        variable = knob.variables[0]
        for text in damaged(samples, 200):
            monkeypatch.setenv(variable, text)
            try:
                getattr(group, knob.name)
            except ValueError as error:
                assert str(error).startswith(f"{variable} cannot be")
        monkeypatch.delenv(variable)


def test_specialization_data(monkeypatch):
    recorded = []
    with knobs.runtime.scope():
        knobs.runtime.jit_cache_hook.add(
            lambda compile, **_: recorded.append(compile["specialization_data"]) or True
        )
        for form in [(1, tl.float16), "relu", idle]:
            sample.warmup(np.float32, 16, form, grid=(1,), num_warps=2)
    monkeypatch.setattr(sample, "_kernel_for", lambda variant, warmup: variant.key and front_end(variant.src))
    errors = RuntimeError, TerrazzoError, ValueError, KeyError
    fuzz(sample.preload, recorded, 1500, errors, "Specialization data|sample|num_warps|Keyword")


def test_the_files_of_a_cache_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    cache.put_bytes("key", b"value")
    for path in tmp_path.glob("*/*/*"):
        good = path.read_text()
        for text in damaged([good], 150):
            path.write_text(text, errors="surrogateescape")
            assert cache.get_bytes("key") in (None, b"value")
        path.write_text(good)
    assert cache.get_bytes("key") == b"value"


@pytest.mark.parametrize("arch", ["sm80", "gfx942"])
def test_the_simulators_llvm(arch):
    pytest.importorskip("terrazzo_nvidia" if arch == "sm80" else "terrazzo_amd")
    kernel = sample.warmup(np.float32, 5, grid=(1,), arch=arch, num_warps=1)
    chip, x = simulated_chip(kernel.metadata.target), np.zeros(32, np.float32)

    def run(text):
        extents = [(x.ctypes.data, x.ctypes.data + x.nbytes)]
        simulator.Kernel(text, chip, 1, kernel.metadata.shared)((1,), 0, [x.ctypes.data, 5], extents)

    fuzz(run, [kernel.asm["llir"]], 150, TerrazzoError)


def test_the_simulators_ptx():
    pytest.importorskip("terrazzo_nvidia")
    chip, x = simulated_chip(registry().parse_architecture("sm80")), np.zeros(32, np.int32)

    def run(ptx):
        text = f"""define ptx_kernel void @k(ptr addrspace(1) %x) {{
            %r = call i32 asm sideeffect {quoted(ptx)}, "=r,l,r"(ptr addrspace(1) %x, i32 3)
            ret void\n}}"""
        simulator.Kernel(text, chip, 1)((1,), 0, [x.ctypes.data], [(x.ctypes.data, x.ctypes.data + x.nbytes)])

    samples = [
        "{ .reg .pred p; setp.ne.s32 p, $2, 0x0; mov.u32 $0, %laneid; @p ld.global.b32 { $0 }, [ $1 + 4 ]; }",
        "{ .reg .f32 t<2>; mov.f32 t0, 0f3F800000; cvt.rni.s32.f32 $0, t0; }",
        "shfl.sync.bfly.b32 $0, $2, 1, 31, -1;",
    ]
    fuzz(run, samples, 600, TerrazzoError)
