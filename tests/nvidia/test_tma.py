"""Tensor descriptors on Hopper's copy engine, simulated against NumPy or the interpreter."""

import re

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import interpreter, ir
from terrazzo.codegen import simt
from terrazzo.tools.tensor_descriptor import TensorDescriptor
from terrazzo_nvidia.backend import CUDABackend

LOAD, STORE = "d.shared::cluster.global", "d.global.shared::cta"


@pytest.fixture(autouse=True)
def hopper(simulate, monkeypatch, capsys):
    simulate("sm90")
    monkeypatch.setenv("TERRAZZO_DUMP_PTXAS_LOG", "1")
    yield
    assert not re.search("serialized|ignored", capsys.readouterr().out)


def whole_numbers(shape, dtype=np.float16, seed=0, most=2):
    return np.random.default_rng([seed, *shape]).integers(-most, most + 1, shape).astype(dtype)


@terrazzo.jit
def shifted(source, target, flat, CORNER: tl.constexpr):
    tile = source.load(CORNER)
    tl.store(flat + tl.arange(0, tile.numel), tile.reshape(tile.numel))
    target.store([0] * len(CORNER), tile)


@pytest.mark.parametrize(
    ("dtype", "shape", "block", "corner", "padding"),
    [
        (np.float16, (20, 200), (32, 256), (-3, 8), "nan"),
        (np.float32, (300, 12), (512, 8), (1, 4), "zero"),
        (np.int8, (9, 48), (16, 64), (0, -16), "zero"),
        (np.float64, (1000,), (1024,), (6,), "nan"),
        (np.int16, (3, 296), (2, 512), (2, 0), "zero"),
        (ml_dtypes.bfloat16, (3, 2, 5, 3, 8), (2, 2, 4, 2, 8), (2, 0, 1, -1, 0), "zero"),
    ],
)
def test_boxes_of_every_rank_and_swizzle(dtype, shape, block, corner, padding):
    x, y, flat = whole_numbers(shape, dtype, most=100), np.ones(shape, dtype), np.ones(block, dtype)
    descriptors = TensorDescriptor.from_tensor(x, block, padding), TensorDescriptor.from_tensor(y, block)
    ptx = shifted[(1,)](*descriptors, flat, corner).asm["ptx"]
    assert LOAD in ptx and STORE in ptx and "tensormap" not in ptx
    fill = np.nan if padding == "nan" else 0
    around = np.pad(x.astype(np.float64), [(size, size) for size in block], constant_values=fill)
    expected = around[tuple(slice(size + at, 2 * size + at) for size, at in zip(block, corner, strict=True))]
    np.testing.assert_array_equal(flat.astype(np.float64), expected)
    common, stored = tuple(map(slice, np.minimum(shape, block))), np.ones(shape)
    stored[common] = expected[common]
    np.testing.assert_array_equal(y.astype(np.float64), stored)


def test_a_map_is_passed_as_triton_passes_it(compile_for):
    x = np.zeros((64, 128), np.float16)
    fits, odd = TensorDescriptor.from_tensor(x, (32, 128)), TensorDescriptor.from_tensor(x, (32, 128))
    kernel = compile_for("sm90", shifted, odd, fits, x, (0, 3))
    parameters = re.findall(r"\.param (?:\.align 64 )?\.(\w+) .*shifted_param", kernel.asm["ptx"])
    assert parameters[6:] == ["b8", "u32", "u32", "u64", "u64", "u64", "u64", "u64"]
    flat, mapped = kernel.metadata.tensordesc_meta
    assert flat is None and (mapped["swizzle"], mapped["elem_type"], mapped["block_size"]) == (3, 6, [32, 64])


@terrazzo.jit
def product(
    a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    TRANSPOSED: tl.constexpr = False, SPECIALIZE: tl.constexpr = False,
):  # fmt: skip
    if not isinstance(a, tl.tensor_descriptor):
        a = tl.make_tensor_descriptor(a, [M, K], [K, 1], [BM, BK])
        b = tl.make_tensor_descriptor(b, [K, N], [N, 1], [BK, BN])
        c = tl.make_tensor_descriptor(c, [M, N], [N, 1], [BM, BN])
    down = tl.cdiv(M, BM)
    for tile in tl.range(
        tl.program_id(0), down * tl.cdiv(N, BN), tl.num_programs(0), warp_specialize=SPECIALIZE
    ):
        row, column = tile % down * BM, tile // down * BN
        total = tl.zeros((BM, BN), tl.float32)
        for done in range(0, K, BK):
            right = b.load([column, done]).T if TRANSPOSED else b.load([done, column])
            total = tl.dot(a.load([row, done]), right, total)
        c.store([row, column], total.to(c.dtype))


def multiply(tile, k, dtype=np.float16, on_host=True, transposed=False, specialize=False, **options):
    (bm, bn, bk), m, n = tile, tile[0] + 16, tile[1] + 16
    a, b, c = whole_numbers((m, k), dtype), whole_numbers((k, n), dtype, 1), np.ones((m, n), np.float32)
    tensors = a, b.T.copy() if transposed else b, c
    if on_host:
        blocks = (bm, bk), (bn, bk) if transposed else (bk, bn), (bm, bn)
        tensors = map(TensorDescriptor.from_tensor, tensors, blocks)
    kernel = product[(2,)](*tensors, m, n, k, *tile, transposed, specialize, **options)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))
    assert LOAD in kernel.asm["ptx"] and STORE in kernel.asm["ptx"] and "ld.global" not in kernel.asm["ptx"]
    return kernel


@pytest.mark.parametrize(
    ("stages", "warps", "on_host", "specialize"),
    [
        (1, 4, True, False),
        (2, 8, False, False),
        (4, 4, True, False),
        (1, 4, False, True),
        (3, 8, True, True),
    ],
)
def test_loops_of_any_length(stages, warps, on_host, specialize):
    for k in (16, 176):
        kernel = multiply(
            (128, 64, 32), k, np.float16, on_host, False, specialize, num_stages=stages, num_warps=warps
        )
    assert "wgmma.mma" in kernel.asm["ptx"] and ("tensormap" in kernel.asm["ptx"]) != on_host
    assert kernel.metadata.num_warps == (12 if specialize else warps)
    assert ("setmaxnreg" in kernel.asm["ptx"]) == specialize


@pytest.mark.parametrize(
    ("tile", "dtype", "transposed", "specialize"),
    [
        ((64, 128, 128), ml_dtypes.float8_e4m3fn, True, False),
        ((64, 32, 32), np.float32, False, False),
        ((64, 64, 64), ml_dtypes.float8_e5m2, False, True),
        ((32, 32, 64), np.float16, True, False),
        ((16, 32, 16), np.float16, False, True),
    ],
)
def test_operands_that_are_turned_or_fetched(tile, dtype, transposed, specialize):
    multiply(tile, 272, dtype, True, transposed, specialize)


def test_a_tensor_with_no_columns_reads_as_padding():
    multiply((64, 64, 32), 0, on_host=False)


@terrazzo.jit
def strided(x, flat, stride, ASSUMED: tl.constexpr):
    if ASSUMED:
        tl.assume(stride > 0)
    source = tl.make_tensor_descriptor(x, [5, 32], [stride, 1], [8, 32])
    tl.store(flat + tl.arange(0, 256), source.load([0, 0]).reshape(256))


@pytest.mark.parametrize(
    ("width", "step", "assumed"), [(48, 1, True), (40, 1, True), (36, 1, True), (48, -1, False)]
)
def test_only_strides_that_are_not_proven_to_suit_a_map_are_tested(width, step, assumed):
    x, flat = whole_numbers((5, width), most=99)[::step], np.ones((8, 32), np.float16)
    kernel = strided[(1,)](x, flat, width * step, assumed)
    np.testing.assert_array_equal(flat, np.pad(x[:, :32], [(0, 3), (0, 0)]))
    assert LOAD in kernel.asm["ptx"]
    assert ("ld.global" in kernel.asm["ptx"]) == (width * step != 48)


@pytest.mark.parametrize(
    ("dtype", "step", "padding"), [(ml_dtypes.float8_e4m3fn, 1, "nan"), (np.float16, -1, "zero")]
)
def test_a_descriptor_that_has_no_map_keeps_ordinary_loads(dtype, step, padding):
    x, y, flat = whole_numbers((5, 32), dtype)[::step], np.ones((8, 32), dtype), np.ones((8, 32), dtype)
    descriptors = TensorDescriptor.from_tensor(x, (8, 32), padding), TensorDescriptor.from_tensor(y, (8, 32))
    assert LOAD not in shifted[(1,)](*descriptors, flat, (0, 0)).asm["ptx"]
    expected = np.pad(x.astype(float), [(0, 3), (0, 0)], constant_values=np.nan if padding == "nan" else 0)
    np.testing.assert_array_equal(y.astype(float), expected)


@terrazzo.jit
def attend(q, k, v, out, length, SPECIALIZE: tl.constexpr):
    query, mix = q.load([tl.program_id(0) * 64, 0]), tl.zeros((64, 32), tl.float32)
    for start in tl.range(0, length, 32, warp_specialize=SPECIALIZE):
        scores = tl.dot(query, k.load([start, 0]).T)
        weights = tl.maximum(scores - tl.max(scores, 1)[:, None] + 8, 0)
        mix = tl.dot(weights.to(tl.float16), v.load([start, 0]), -mix)
    out.atomic_add([tl.program_id(0) * 64, 0], mix)


@pytest.mark.parametrize("specialize", [False, True])
def test_chained_products_and_a_reduction(specialize, monkeypatch):
    def run():
        tensors = [*whole_numbers((3, 100, 32)), np.ones((100, 32), np.float32)]
        blocks = (64, 32), (32, 32), (32, 32), (64, 32)
        return attend[(2,)](*map(TensorDescriptor.from_tensor, tensors, blocks), 100, specialize), tensors[-1]

    kernel, simulated = run()
    assert "cp.reduce.async.bulk.tensor" in kernel.asm["ptx"] and kernel.metadata.num_warps == 4 + specialize
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    np.testing.assert_array_equal(simulated, run()[1])


@terrazzo.jit
def awkward(x, y, table, n, offset, HOW: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [n, 32], [32, 1], [8, 32])
    target = tl.make_tensor_descriptor(y, [n, 32], [32, 1], [8, 32])
    for k in tl.range(0, n, 8, num_stages=3, warp_specialize=True):
        if HOW == "in place":
            source.store([k + 8, 0], source.load([k, 0]) + 1)
        elif HOW == "mixed":
            tl.store(x + k * 32 + tl.arange(0, 32), 5.0)
            target.store([k, 0], source.load([k, 0]))
        elif HOW == "unaligned":
            target.store([k + offset, 0], source.load([k, offset]))
        elif HOW == "looked up":
            target.store([k, 0], source.load([tl.load(table + k // 8), 0]))
        elif HOW == "found in a tile":
            target.store([k, 0], source.load([tl.max(tl.load(table + tl.arange(0, 2))) + k, 0]))
        elif HOW == "chosen":
            target.store([k, 0], (source if offset < 0 else target).load([k, 0]) * 2)
        elif HOW == "sometimes":
            if k != 16:
                target.store([k, 0], source.load([k, 0]))
        elif HOW == "ordered":
            target.store([k, 0], source.load([k, 0]))
            tl.atomic_add(table, 1)
        else:
            for step in range(2):
                rows = tl.make_tensor_descriptor(x + k * 32, [k % 16 // 2, 32], [32, 1], [8, 32], "nan")
                target.store([k, 0], rows.load([step, 0]))


@pytest.mark.parametrize(
    ("how", "loads", "stores", "warps"),
    [
        ("in place", True, True, 4),
        ("mixed", True, True, 4),
        ("unaligned", True, True, 5),
        ("looked up", True, True, 4),
        ("found in a tile", True, True, 4),
        ("chosen", True, True, 5),
        ("sometimes", True, True, 5),
        ("ordered", True, True, 4),
        ("remade", True, True, 5),
    ],
)
def test_the_engine_and_the_producer_take_only_what_they_get_right(how, loads, stores, warps, monkeypatch):
    def run():
        tensors, table = whole_numbers((2, 44, 32), np.float32, most=99), np.int32([7, 3, -2, 40, 0, 9])
        return awkward[(1,)](*tensors, table, 44, -3, how), tensors

    kernel, simulated = run()
    ptx = kernel.asm["ptx"]
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    np.testing.assert_array_equal(simulated, run()[1])
    assert (LOAD in ptx, STORE in ptx, kernel.metadata.num_warps) == (loads, stores, warps)


def test_a_long_box_is_not_stored_to_an_empty_tensor():
    @terrazzo.jit
    def fill(x, n):
        tl.make_tensor_descriptor(x, [n], [1], [2048]).store([0], tl.arange(0, 2048))

    assert STORE in fill[(1,)](x := np.zeros(2048, np.int32), 0).asm["ptx"] and not x.any()


@terrazzo.jit
def walking(a, b, c, M, N, K, a_row, a_column, b_row, HOW: tl.constexpr):
    rows, columns, depth = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64), tl.arange(0, 32)
    left = a + (rows % M if HOW == "wrapped" else rows)[:, None] * a_row + depth[None, :] * a_column
    right = tl.make_block_ptr(b, (K, N), (b_row, 1), (0, 0), (32, 64), (1, 0))
    tl.assume((a_row > 0) & (a_column > 0) & (b_row > 0))
    total = tl.zeros((64, 64), tl.float32)
    for step in tl.range(tl.cdiv(K, 32), warp_specialize=True):
        inside = depth < K - step * (48 if HOW == "shrinking" else 32)
        mask = inside[None, :] if HOW == "wrapped" else (rows < M)[:, None] & inside[None, :]
        x = tl.load(left, mask, 1.0 if HOW == "ones" else 0.0)
        total = tl.dot(x, tl.load(right, boundary_check=(0, 1)), total)
        left += (step % 2 if HOW == "halting" else 1) * 32 * a_column
        right = right.advance((32, 0))
    tl.store(c + rows[:, None] * 64 + columns[None, :], total)


@pytest.mark.parametrize(
    ("how", "order", "maps"),
    [("plain", "C", 2), ("plain", "F", 2), ("plain", "odd", 1)]
    + [(how, "C", 1) for how in ("wrapped", "shrinking", "ones", "halting")],
)
def test_a_producer_loads_through_pointers_that_walk_a_tensor(how, order, maps, monkeypatch):
    a, b = whole_numbers((80, 161 if order == "odd" else 160)), whole_numbers((160, 48))
    a = np.asfortranarray(a) if order == "F" else a
    simulated, interpreted = np.ones((2, 128, 64), np.float32)
    sizes = 75, 41, 150, *(stride // 2 for stride in a.strides), 48
    kernel = walking[(2,)](a, b, simulated, *sizes, how)
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
    walking[(2,)](a, b, interpreted, *sizes, how)
    np.testing.assert_array_equal(simulated, interpreted)
    assert (kernel.metadata.global_scratch_size, kernel.metadata.num_warps) == (128 * maps, 5)


def lowered(kernel, stages):
    backend = CUDABackend(kernel.metadata.target)
    options = backend.parse_options({"num_stages": stages})
    program = simt.Program(ir.parse(kernel.asm["ttir"]), backend.hardware(options), stages)
    return simt.pipeline.run_passes(program, backend.passes(options))


def test_a_lowered_fallback_means_what_its_access_does():
    x, flat = whole_numbers((5, 48), most=99)[::-1], np.ones((8, 32), np.float16)
    program = lowered(strided.warmup(x, flat, -48, False, grid=(1,)), 1)
    interpreter.run(program.function, (1,), [x.ctypes.data, flat.ctypes.data, -48])
    np.testing.assert_array_equal(flat, np.pad(x[:, :32], [(0, 3), (0, 0)]))


@pytest.mark.parametrize(("stages", "specialize"), [(1, False), (3, False), (2, True)])
def test_the_lowered_ops_mean_what_the_kernel_does(stages, specialize):
    a, b, c = whole_numbers((70, 80)), whole_numbers((80, 48)), np.ones((70, 48), np.float32)
    sizes = 70, 48, 80
    kernel = product.warmup(a, b, c, *sizes, 64, 32, 32, False, specialize, grid=(1,), num_stages=stages)
    program = lowered(kernel, stages)
    assert (program.function.attrs["built_maps"], program.extra_warps) == (3, specialize)
    interpreter.run(program.function, (1,), [*(x.ctypes.data for x in (a, b, c)), *sizes])
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b)


@terrazzo.jit
def grouped(addresses, sizes, groups, SPECIALIZE: tl.constexpr):
    """Each group has its own tensors, and a left operand that is widened on its way."""
    for group in tl.range(groups, warp_specialize=SPECIALIZE):
        k = tl.multiple_of(tl.load(sizes + group), 16)
        a = tl.load(addresses + 3 * group).to(tl.pointer_type(tl.int8))
        b = tl.load(addresses + 3 * group + 1).to(tl.pointer_type(tl.float16))
        c = tl.load(addresses + 3 * group + 2).to(tl.pointer_type(tl.float32))
        left = tl.make_tensor_descriptor(tl.multiple_of(a, 16), [64, k], [k, 1], [64, 32])
        right = tl.make_tensor_descriptor(tl.multiple_of(b, 16), [k, 32], [32, 1], [32, 32])
        total = tl.zeros((64, 32), tl.float32)
        for done in range(0, k, 32):
            total = tl.dot(left.load([0, done]).to(tl.float16), right.load([done, 0]), total)
        tl.store(c + tl.arange(0, 2048).reshape(64, 32), total)


@pytest.mark.parametrize("specialize", [False, True])
def test_maps_are_rebuilt_only_when_their_loads_are_over(specialize):
    sizes = np.int32([144, 16, 0, 80])
    groups = [
        (whole_numbers((64, k), np.int8), whole_numbers((k, 32)), np.ones((64, 32), "f4")) for k in sizes
    ]
    addresses = np.int64([x.ctypes.data for group in groups for x in group])
    kernel = grouped[(1,)](addresses, sizes, 4, specialize, num_ctas=1 if specialize else 2)
    assert (kernel.metadata.global_scratch_size, kernel.metadata.num_warps) == (256, 4 + specialize)
    for a, b, c in groups:
        np.testing.assert_array_equal(c, a.astype(np.float64) @ b)
