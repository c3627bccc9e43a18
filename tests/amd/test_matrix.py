"""Every matrix instruction of every chip, simulated: in our code, and in upstream Triton's."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo_amd.chips import CHIPS
from terrazzo_amd.matrix import matrix_instructions

F16, BF16, F32, F64, I8, U8 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int8, np.uint8
FP8, BF8 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FP8_FNUZ, BF8_FNUZ = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz


@terrazzo.jit
def product(a, b, c, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    rows, columns, depth = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    x = tl.load(a + rows[:, None] * K + depth[None, :])
    y = tl.load(b + depth[None, :] + columns[:, None] * K).T
    at = rows[:, None] * N + columns[None, :]
    tl.store(out + at, tl.dot(x, y, tl.load(c + at), input_precision=PRECISION, out_dtype=c.dtype.element_ty))


def multiply(a_type, b_type, size, depth, precision=None, **options):
    """Checks the product of numbers that every type holds exactly, and returns the kernel."""
    rng = np.random.default_rng(0)
    a, b = (
        rng.integers(*{I8: (-128, 128), U8: (0, 256)}.get(type, (-4, 5)), (size, depth))
        for type in (a_type, b_type)
    )
    c = rng.integers(-9, 9, (size, size))
    out = np.zeros(c.shape, {I8: np.int32, U8: np.int32, F64: F64}.get(a_type, F32))
    operands = a.astype(a_type), b.astype(b_type), c.astype(out.dtype)
    kernel = product[(1,)](*operands, out, size, size, depth, precision, **options)
    np.testing.assert_array_equal(out, a @ b.T + c)
    return kernel


def on_cdna(arch, a_type, b_type, name, depth, precision=None):
    """The instruction of 32 rows and that depth, and the one of 16 rows and twice that."""
    return [
        (
            arch,
            a_type,
            b_type,
            precision,
            size,
            depth * 32 // size,
            name.format(f"{size}x{size}x{depth * 32 // size}"),
        )
        for size in (32, 16)
    ]


def on_rdna(arch, a_type, b_type, name, depth):
    return [(arch, a_type, b_type, None, 16, depth, name.format(f"16x16x{depth}"))]


CASES = [
    *on_cdna("gfx90a", F16, F16, "f32_{}f16", 8),
    *on_cdna("gfx90a", BF16, BF16, "f32_{}bf16_1k", 8),
    *on_cdna("gfx90a", F32, F32, "f32_{}f32", 2),
    *on_cdna("gfx90a", I8, I8, "i32_{}i8", 8),
    ("gfx90a", F64, F64, None, 16, 4, "f64_16x16x4f64"),
    *on_cdna("gfx942", F16, F16, "f32_{}_f16", 8),
    *on_cdna("gfx942", BF16, BF16, "f32_{}_bf16", 8),
    *on_cdna("gfx942", F32, F32, "f32_{}_f32", 2),
    *on_cdna("gfx942", F32, F32, "f32_{}_xf32", 4, "tf32"),
    *on_cdna("gfx942", I8, I8, "i32_{}_i8", 16),
    *on_cdna("gfx942", FP8_FNUZ, FP8_FNUZ, "f32_{}_fp8_fp8", 16),
    *on_cdna("gfx942", FP8_FNUZ, BF8_FNUZ, "f32_{}_(fp8_bf8|bf8_fp8)", 16),
    ("gfx942", F64, F64, None, 16, 4, "f64_16x16x4_f64"),
    *on_cdna("gfx950", F16, F16, "f32_{}_f16", 16),
    *on_cdna("gfx950", BF16, BF16, "f32_{}_bf16", 16),
    *on_cdna("gfx950", I8, I8, "i32_{}_i8", 32),
    *on_cdna("gfx950", BF8, FP8, "f32_{}_(fp8_bf8|bf8_fp8)", 16),
    *on_cdna("gfx950", FP8, BF8, "f32_{}_f8f6f4", 64),
    *itertools.chain.from_iterable(
        on_rdna(arch, F16, F16, "f32_{}_f16", depth)
        + on_rdna(arch, BF16, BF16, "f32_{}_bf16", depth)
        + on_rdna(arch, I8, I8, "i32_{}_iu8", 64 if arch == "gfx1250" else 16)
        for arch, depth in {"gfx1100": 16, "gfx1201": 16, "gfx1250": 32}.items()
    ),
    *on_rdna("gfx1201", FP8, BF8, "f32_{}_(fp8_bf8|bf8_fp8)", 16),
    *on_rdna("gfx1250", BF8, FP8, "f32_{}_(fp8_bf8|bf8_fp8)", 64),
    *on_rdna("gfx1250", F32, F32, "f32_{}_f32", 4),
]
every_case = pytest.mark.parametrize(
    ("arch", "a_type", "b_type", "precision", "size", "depth", "name"),
    CASES,
    ids=[f"{case[0]}-{case[-1]}" for case in CASES],
)


@every_case
def test_our_code_uses_the_instruction(simulate, arch, a_type, b_type, precision, size, depth, name):
    simulate(arch)
    kernel = multiply(a_type, b_type, size, max(depth, 16), precision, num_warps=1)
    assert re.search(rf"v_(mfma|wmma)_{name}\b", kernel.asm["amdgcn"])


@pytest.mark.peer
@every_case
def test_the_model_is_right_for_upstream(simulate, peer, arch, a_type, b_type, precision, size, depth, name):
    simulate(arch)
    with peer.compiling():
        code = multiply(a_type, b_type, size, max(depth, 16), precision, num_warps=1)
    assert re.search(rf"call .*@llvm\.amdgcn\.(mfma|wmma)\..*{size}x{size}x{depth}\D", code.llir)


@pytest.mark.parametrize("arch", CHIPS)
def test_the_tables_tile_their_matrices(arch):
    for instruction in matrix_instructions(CHIPS[arch]):
        m, n, k = instruction.m, instruction.n, instruction.k
        for fragment, shape in ((instruction.a, (m, k)), (instruction.b, (k, n)), (instruction.c, (m, n))):
            steps = np.array([step for step in (*fragment.elements, *fragment.lanes) if any(step)])
            places = np.array(list(itertools.product((0, 1), repeat=len(steps)))) @ steps
            assert sorted(map(tuple, places)) == list(np.ndindex(shape)), instruction.name
            assert 1 << len(fragment.lanes) == CHIPS[arch].warp_size


@pytest.mark.parametrize(
    ("arch", "a_type", "b_type"),
    [("gfx90a", FP8, BF8), ("gfx942", FP8, FP8), ("gfx950", FP8_FNUZ, BF8_FNUZ), ("gfx1100", BF8, BF8),
     ("gfx1100", F32, F32), ("gfx1201", F64, F64), ("gfx942", U8, U8), ("gfx1201", U8, U8)],
)  # fmt: skip
def test_types_that_may_have_no_instruction(simulate, arch, a_type, b_type):
    simulate(arch)
    multiply(a_type, b_type, 32, 32)


@pytest.mark.parametrize("num_warps", [1, 2, 8, 16])
@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_any_number_of_waves(simulate, arch, num_warps):
    simulate(arch)
    multiply(F16, F16, 64, 32, num_warps=num_warps)


@pytest.mark.parametrize("rows", [16, 32])
def test_the_size_can_be_chosen(simulate, rows):
    simulate("gfx942")
    kernel = multiply(F16, F16, 64, 32, matrix_instr_nonkdim=rows, kpack=2, num_warps=8)
    assert set(re.findall(r"v_mfma_f32_(\d+)x", kernel.asm["amdgcn"])) == {str(rows)}
    multiply(F16, F16, 16, 16, matrix_instr_nonkdim=rows)
    multiply(F64, F64, 16, 16, matrix_instr_nonkdim=rows)
