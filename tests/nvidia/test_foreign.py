"""Inline PTX, external functions and `tl.extra.cuda`."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.errors import CompilationError

pytestmark = pytest.mark.archs("sm80", "sm90")


@terrazzo.jit
def assembled(x, out, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    result = tl.inline_asm_elementwise(TEXT, CONSTRAINTS, [tl.load(x + i)], out.dtype.element_ty, True, PACK)
    tl.store(out + i, result)


@pytest.mark.parametrize(
    ("text", "constraints", "pack", "dtype", "size", "reference"),
    [
        ("shl.b32 $0, $1, 2;", "=r, r", 1, np.int32, 128, lambda x: x << 2),
        ("xor.b32 $0, $1, 0x03030303;", "=r,r", 4, np.uint8, 512, lambda x: x ^ 3),
        ("xor.b32 $0, $1, 0x03030303;", "=r,r", 4, np.uint8, 8, lambda x: x ^ 3),
        ("add.f16x2 $0, $1, $1;", "=r,r", 2, np.float16, 256, lambda x: x + x),
        ("neg.f64 $0, $2; neg.f64 $1, $3;", "=d,=d,d,d", 2, np.float64, 256, np.negative),
    ],
)
def test_inline_assembly(mode, text, constraints, pack, dtype, size, reference):
    x = (np.arange(size) % 200).astype(dtype)
    assembled[(1,)](x, out := np.zeros_like(x), text, constraints, pack, size)
    np.testing.assert_array_equal(out, reference(x))


def test_inline_assembly_with_pointers_and_several_results(mode):
    @terrazzo.jit
    def halves(x, low, high):
        i = tl.arange(0, 128)
        text: tl.constexpr = "{ .reg .b32 word; ld.global.b32 word, [$2]; mov.b32 {$0, $1}, word; }"
        a, b = tl.inline_asm_elementwise(text, "=h,=h,l", [x + i], (tl.uint16, tl.uint16), False, 1)
        tl.store(low + i, a)
        tl.store(high + i, b)

    x, out = np.random.default_rng(0).integers(0, 1 << 32, 128, np.uint32), np.zeros((2, 128), np.uint16)
    halves[(1,)](x, *out)
    np.testing.assert_array_equal(out, [x & 0xFFFF, x >> 16])


@pytest.mark.parametrize(
    ("text", "constraints", "message"),
    [
        ("mov.b32 $0, $1;", "=r", "1 result and 1 operand registers"),
        ("mov.b32 $0, $1;", "=r,v", "'v' is not a constraint"),
        ("mov.b32 $0, $2;", "=r,r", r"uses \$2"),
        ("frobnicate.b32 $0, $1;", "=r,r", r"(?s)ptxas exited.*version 1\d.*Line \d+ is: frobnicate"),
    ],
)
def test_bad_assembly_is_reported_at_its_line(mode, text, constraints, message):
    with pytest.raises(CompilationError, match=message) as caught:
        assembled.warmup(np.int32, np.int32, text, constraints, 1, 128, grid=(1,))
    assert "result = tl.inline_asm_elementwise(" in str(caught.value)


def test_what_ends_llvm_does_not_end_this_process(mode):
    with pytest.raises(CompilationError, match="a compile worker"):
        assembled.warmup(np.int32, np.int32, "mov.b32 $0, $x;", "=r,r", 1, 128, grid=(1,))


@tl.core.extern
def external(x, symbol, _semantic=None):
    types = {(tl.float32,): (symbol.value, tl.float32)}
    return tl.core.extern_elementwise("", "", [x], types, is_pure=True, _semantic=_semantic)


@terrazzo.jit
def calling(x, SYMBOL: tl.constexpr):
    i = x + tl.arange(0, 128)
    tl.store(i, external(tl.load(i), SYMBOL))


def test_nvidias_libdevice_is_linked_on_demand(mode):
    x = np.linspace(-3, 3, 128, dtype=np.float32)
    calling[(1,)](out := x.copy(), "__nv_atanf")
    np.testing.assert_allclose(out, np.arctan(x), rtol=1e-6)


def test_a_users_library(mode, write):
    library = write("own.ll", "define float @twice(float %x) {\n %y = fadd float %x, %x\n ret float %y\n}")
    calling[(1,)](x := np.ones(128, np.float32), "twice", extern_libs={"own": library})
    assert (x == 2).all()
    with pytest.raises(CompilationError, match="no library defines 'thrice'"):
        calling[(1,)](x, "thrice", extern_libs={"own": library})


@terrazzo.jit
def about(out):
    start = tl.extra.cuda.globaltimer()
    tl.extra.cuda.gdc_wait()
    tl.store(out + tl.arange(0, tl.extra.cuda.num_warps()), tl.extra.cuda.num_threads())
    tl.extra.cuda.gdc_launch_dependents()
    tl.store(out + 2, tl.extra.cuda.smid())
    tl.store(out + 3, tl.extra.cuda.globaltimer() - start)


def test_extras(mode):
    ptx = about[(1,)](out := np.full(4, -1), num_warps=2, launch_pdl=True).asm["ptx"]
    multiprocessors = terrazzo.driver.active.get_device_properties(0)["multiprocessor_count"]
    assert out[0] == out[1] == 64 and 0 <= out[2] < 2 * multiprocessors and 0 <= out[3] < 10**9
    assert ptx.count("%globaltimer") == 2 and ptx.count("griddepcontrol") == (2 if mode == "sm90" else 0)


def test_libdevice_is_the_cores(mode):
    from terrazzo.language.extra.cuda.libdevice import tanh

    assert tanh is tl.extra.cuda.libdevice.tanh is tl.extra.libdevice.tanh
