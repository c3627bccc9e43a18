"""Signs, overflows and overlaps that the copy engine cannot take, simulated against the interpreter."""

# ruff: noqa: B007, B023
import re

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from stand_ins import ADDRESS, Tensor
from terrazzo import simulator
from terrazzo.tools.tensor_descriptor import TensorDescriptor

LOAD, STORE = "d.shared::cluster.global", "d.global.shared::cta"


@pytest.fixture
def compare(simulate, monkeypatch, capsys):
    """`launch(*arrays)` must leave the same in both places. Returns the kernel that was simulated."""

    def run(launch, *arrays):
        simulated, interpreted = ([x.copy() for x in arrays] for _ in range(2))
        simulate("sm90")
        monkeypatch.setenv("TERRAZZO_DUMP_PTXAS_LOG", "1")
        kernel = launch(*simulated)
        assert not re.search("serialized|ignored", capsys.readouterr().out)
        monkeypatch.setenv("TERRAZZO_INTERPRET", "1")
        launch(*interpreted)
        monkeypatch.delenv("TERRAZZO_INTERPRET")
        assert any((x != y).any() for x, y in zip(arrays, interpreted, strict=True))
        for got, expected in zip(simulated, interpreted, strict=True):
            np.testing.assert_array_equal(got, expected)
        return kernel

    return run


def numbers(*shape, dtype=np.float32, most=2):
    return np.random.default_rng(shape).integers(-most, most + 1, shape).astype(dtype)


@terrazzo.jit
def stepping(x, step, HOW: tl.constexpr):
    target = x if HOW == "host" else tl.make_tensor_descriptor(x, [16, 64], [64, 1], [8, 64])
    program, row, column = tl.program_id(0), tl.program_id(0) * step, 0
    if HOW == "quotient":
        row = program * 9 // step
    elif HOW == "overflow":
        row = program * 0x7FFFFFFF
    elif HOW == "assumed":
        tl.assume(step > 0)
    elif HOW == "blocks":
        row *= 8
    elif HOW == "columns":
        row, column = 3, row * 4
    elif HOW == "wide":
        row = program.to(tl.int64) * step
    tile = tl.arange(0, 512).reshape(8, 64) + 1
    if program == 2:
        if HOW == "added":
            target.atomic_add([row, column], tile)
        else:
            target.store([row, column], tile)
    elif program == 0:
        target.store([8, 56], tile)


@pytest.mark.parametrize(
    ("how", "steps"),
    [
        *((how, (-5, -3, 3)) for how in ("product", "host", "added", "quotient", "columns")),
        ("overflow", (0,)),
        ("assumed", (3, 2**31 - 1)),
        ("blocks", (-1, 0)),
        ("wide", (2**31, 2**31 - 1, -(2**31) + 1)),
    ],
)
def test_a_store_may_start_before_its_tensor(how, steps, compare):
    def launch(x):
        return stepping[(3,)](TensorDescriptor.from_tensor(x, [8, 64]) if how == "host" else x, step, how)

    for step in steps:
        ptx = compare(launch, numbers(16, 64, dtype=np.int32)).asm["ptx"]
    assert STORE in ptx and ("tensormap" in ptx) == (how != "host")
    assert bool(re.search(r"(st|atom)\.global", ptx)) == (how != "blocks")


@terrazzo.jit
def strided(x, y, first, rows, stride, SPECIALIZE: tl.constexpr):
    shape, strides = [rows, 24], [stride, 1]
    source = tl.make_tensor_descriptor(x + first, shape, strides, [8, 32], "nan")
    target = tl.make_tensor_descriptor(y + first, shape, strides, [8, 32])
    for row in tl.range(0, 40, 8, num_stages=3, warp_specialize=SPECIALIZE):
        tile = source.load([row - 3, 0])
        target.atomic_add([row, 0], tl.where(tile != tile, 7, tile))
    tl.store(y + 39 * 32 + 31, 5)


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_strides_and_sizes_of_any_sign(dtype, specialize, compare):
    for sizes in (0, 37, 32), (39 * 32, 37, -32), (64, 37, 0), (64, -5, 32), (64, 0, -32):
        kernel = compare(
            lambda x, y: strided[(1,)](x, y, *sizes, specialize), *numbers(2, 40, 32, dtype=dtype)
        )
    assert LOAD in kernel.asm["ptx"] and kernel.metadata.num_warps == 4 + specialize


@terrazzo.jit
def looked_up(table, K, SPECIALIZE: tl.constexpr):
    """The table has the address, the stride and the first column of each of three matrices."""
    a, b, c = [
        tl.make_tensor_descriptor(
            tl.load(table + 3 * k).to(tl.pointer_type(tl.float16)),
            [60, K if k < 2 else 60],
            [tl.load(table + 3 * k + 1), 1],
            [64, 32 if k < 2 else 64],
        )
        for k in (0, 1, 2)
    ]
    a_first, b_first, c_first = [tl.load(table + 3 * k + 2).to(tl.int32) for k in (0, 1, 2)]
    total = tl.zeros((64, 64), tl.float32)
    for k in tl.range(0, K, 32, warp_specialize=SPECIALIZE):
        total = tl.dot(a.load([0, a_first + k]), b.load([0, b_first + k]).T, total)
    c.store([0, c_first], total.to(tl.float16))


@pytest.mark.parametrize(("stages", "specialize"), [(1, False), (4, False), (3, True)])
def test_alignment_that_is_known_only_at_run_time(stages, specialize, compare):
    def launch(memory):
        table = np.int64([[each.ctypes.data, 136, 0] for each in memory])
        table[place] += change
        return looked_up[(1,)](table, depth, specialize, num_stages=stages)

    cases = [(130, (0, 0), 0), (40, (0, 0), 2), (72, (1, 1), -3), (8, (1, 2), 5), (8, (2, 0), 6)]
    for depth, place, change in [*cases, (8, (2, 1), 1), (8, (2, 2), 3)]:
        ptx = compare(launch, numbers(3, 64 * 136, dtype=np.float16)).asm["ptx"]
    # The first trips share one fallback for each operand, however many they are.
    assert STORE in ptx and ptx.count(LOAD) == (4 if stages > 1 and not specialize else 2)


def test_a_stride_that_is_too_long_for_a_map(compare):
    @terrazzo.jit
    def far(x, y, stride):
        source = tl.make_tensor_descriptor(x, [2, 32], [stride, 1], [2, 32])
        tl.store(y + tl.arange(0, 64), source.load([0, 0]).reshape(64))

    # In bytes, the stride wraps round to 128.
    assert LOAD in compare(lambda x, y: far[(1,)](x, y, 2**62 + 32), *numbers(2, 64)).asm["ptx"]


def test_a_wide_coordinate_is_not_moved_into_a_long_tensor(compare):
    @terrazzo.jit
    def last(x, y, row):
        source = tl.make_tensor_descriptor(x, [2**31 - 1, 32], [0, 1], [8, 32])
        tl.store(y + tl.arange(0, 256), source.load([row.to(tl.int64) * 2, 0]).reshape(256))

    for row in 2**30 - 2, 2**30 + 5:
        assert LOAD in compare(lambda x, y: last[(1,)](x, y, row), *numbers(2, 256)).asm["ptx"]


@terrazzo.jit
def walking(a, b, c, first, a_row, b_row, K, start, HOW: tl.constexpr):
    m, k = tl.arange(0, 64), tl.arange(0, 32)
    right = tl.make_block_ptr(b, (128, 64), (64, 1), (start if HOW == "block" else 0, 0), (32, 64), (1, 0))
    total = tl.zeros((64, 64), tl.float32)
    for step in tl.range(4, warp_specialize=True):
        depth = step * 32 + k
        bounded = start + depth < K if HOW == "mask" else depth < K
        x = tl.load(a + first + (m[:, None] * a_row + depth[None, :]), bounded[None, :])
        if HOW == "block":
            y = tl.load(right.advance((step * 32, 0)), boundary_check=(0,))
        else:
            y = tl.load(b + (depth[:, None] * b_row + m[None, :]))
        total = tl.dot(x, y, total)
    tl.store(c + m[:, None] * 64 + m[None, :], total)


@pytest.mark.parametrize(
    ("how", "cases"),
    [
        ("plain", [(0, 128, 64, 112, 0), (63 * 128, -128, 0, 112, 0), (0, 128, 64, -16, 0)]),
        ("mask", [(0, 128, 64, 112, 16), (0, 128, 64, 112, 2**31 - 48)]),
        ("block", [(0, 128, 64, 112, 16), (0, 128, 64, 112, -48)]),
    ],
)
def test_pointers_that_do_not_walk_as_foreseen(how, cases, compare):
    a, b, c = numbers(64, 128, dtype=np.float16), numbers(128, 64, dtype=np.float16), numbers(64, 64)
    for case in cases:
        kernel = compare(lambda *arrays: walking[(1,)](*arrays, *case, how), a, b, c)
    assert (kernel.metadata.global_scratch_size, kernel.metadata.num_warps) == (256, 5)


def test_offsets_that_wrap_round_from_trip_to_trip(compare):
    @terrazzo.jit
    def wrapping(x, y, stride):
        m, k, total = tl.arange(0, 32), tl.arange(0, 2), tl.zeros((2, 32), tl.float32)
        pointers = x + m[None, :]
        for step in tl.range(3, warp_specialize=True):
            total += tl.load(pointers + (step * 1024 + k[:, None]) * stride)
        tl.store(y + k[:, None] * 32 + m[None, :], total)

    # Each trip moves the offsets by 2**32 + 2**14.
    x, stride = numbers(2**22 + 2**16, dtype=np.int8).astype(np.float32), 2**22 + 16
    assert LOAD in compare(lambda x, y: wrapping[(1,)](x, y, stride), x, numbers(64)).asm["ptx"]


@terrazzo.jit
def relay(x, y, table, HOW: tl.constexpr, SPECIALIZE: tl.constexpr):
    """Each trip reads through `x` what the one before wrote through `y`."""
    square = tl.arange(0, 8)[:, None] * 32 + tl.arange(0, 32)[None, :]
    if HOW == "loaded":
        x, y = (tl.multiple_of(tl.load(table + k).to(x.dtype), 16) for k in (0, 1))
    source = x if HOW == "host" else tl.make_tensor_descriptor(x, [48, 32], [32, 1], [8, 32])
    target = y if HOW == "host" else tl.make_tensor_descriptor(y, [48, 32], [32, 1], [8, 32])
    for row in tl.range(0, 40, 8, num_stages=3, warp_specialize=SPECIALIZE):
        if HOW == "threads load":
            tile = tl.load(x + row * 32 + square)
        elif HOW == "inner loop":
            tile = tl.zeros((8, 32), tl.float32)
            for earlier in range(0, row + 8, 8):
                tile += source.load([earlier, 0])
        else:
            tile = source.load([row, 0])
        if HOW == "threads store" or HOW == "inner loop":
            tl.store(y + (row + 8) * 32 + square, tile + 1)
        else:
            target.store([row + 8, 0], tile + 1)


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("how", ["boxes", "host", "loaded", "threads load", "threads store", "inner loop"])
def test_arguments_that_overlap(how, specialize, compare):
    def launch(*arrays):
        x, y = arrays[0], arrays[-1]
        table = np.int64([x.ctypes.data, y.ctypes.data])
        tensors = (TensorDescriptor.from_tensor(each, [8, 32]) if how == "host" else each for each in (x, y))
        return relay[(1,)](*tensors, table, how, specialize)

    for count in 1, 2:
        assert "cp.async.bulk.tensor" in compare(launch, *numbers(count, 48, 32)).asm["ptx"]


def test_a_producer_looks_up_what_the_others_wrote(compare):
    @terrazzo.jit
    def chase(x, y, table, same_table):
        source, total = (
            tl.make_tensor_descriptor(x, [48, 32], [32, 1], [8, 32]),
            tl.zeros((8, 32), tl.float32),
        )
        for outer in tl.range(3, warp_specialize=True):
            for step in range(tl.load(table)):
                total += source.load([outer + step, 0])
            tl.store(same_table, outer * 2)
        tl.store(y + tl.arange(0, 256), total.reshape(256))

    kernel = compare(lambda x, y, n: chase[(1,)](x, y, n, n), *numbers(2, 48, 32), np.int32([4]))
    assert kernel.metadata.num_warps == 5


@pytest.mark.parametrize("change", [{"shape": (0, 64)}, {"strides": (66, 1)}])
def test_the_simulator_refuses_a_map_that_the_driver_would(change, simulate):
    simulate("sm90")
    descriptor = TensorDescriptor.from_tensor(np.zeros((16, 64), np.int32), [8, 64])
    vars(descriptor).update(change)
    with pytest.raises(simulator.SimulationError, match="a tensor map needs"):
        stepping[(1,)](descriptor, 0, "host")


def test_the_driver_is_given_the_address_in_place_of_the_last_stride(cuda):
    tensor, cuda.widths = Tensor(address=ADDRESS), [128, 4, 4, 8, 8, 4, 8, 8]
    tensor.dtype = np.dtype(np.int32)
    stepping[(1,)](TensorDescriptor(tensor, [16, 64], [64, 1], [8, 64]), 3, "host")
    numbers = [int.from_bytes(x, "little") for x in cuda.launches[0].parameters[1:6]]
    assert numbers == [16, 64, 64, ADDRESS, 3]


def test_a_kernel_does_without_a_producer_that_it_has_no_room_for(compile_for):
    @terrazzo.jit
    def persistent(a, b, c, n, stride):
        left = tl.make_tensor_descriptor(a, [n, n], [stride, 1], [128, 64])
        right = tl.make_tensor_descriptor(b, [n, n], [stride, 1], [64, 256])
        result = tl.make_tensor_descriptor(c, [n, n], [stride, 1], [128, 256])
        for row in tl.range(0, n, 128, warp_specialize=True):
            total = tl.zeros((128, 256), tl.float32)
            for k in range(0, n, 64):
                total = tl.dot(left.load([row, k]), right.load([k, 0]), total)
            result.store([row, 0], total.to(tl.float16))

    kernel = compile_for(
        "sm90", persistent, *numbers(3, 8, dtype=np.float16), 512, 512, num_warps=8, num_stages=4
    )
    assert LOAD in kernel.asm["ptx"] and kernel.metadata.num_warps == 8


def test_a_block_that_outgrows_shared_memory_is_stored_by_threads(compile_for):
    @terrazzo.jit
    def clear(x, row):
        tl.make_tensor_descriptor(x, [300, 256], [256, 1], [256, 256]).store(
            [row, 0], tl.zeros((256, 256), tl.float32)
        )

    assert STORE not in compile_for("sm90", clear, numbers(4), 3, num_warps=16).asm["ptx"]


def test_a_mapped_function_loads_what_a_box_stored(compare):
    @terrazzo.jit
    def twice(pointer):
        return 2 * tl.load(pointer)

    @terrazzo.jit
    def kernel(x, y):
        i = tl.arange(0, 128)
        tl.make_tensor_descriptor(x, [128], [1], [128]).store([0], i.to(tl.float32))
        tl.store(y + i, tl.map_elementwise(twice, x + 127 - i))

    assert STORE in compare(lambda x, y: kernel[(1,)](x, y), *numbers(2, 128)).asm["ptx"]
