"""Tensor maps and scratch memory on their way to the stand-in driver. Kernels are compiled for real."""

import ctypes
import re
import struct

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from stand_ins import ADDRESS, STREAM, NativeLaunches, Tensor, pretend_torch
from terrazzo.errors import TargetError
from terrazzo.plugin import allocator
from terrazzo.runtime.replay import LAUNCHES_PER_RECORDING
from terrazzo.tools.tensor_descriptor import TensorDescriptor

#: The stand-in sets this bit of every map, and it must be cleared for a tensor of under 128 KiB.
IS_LARGE = 1 << 21


@pytest.fixture
def move():
    @terrazzo.jit
    def move(source, row, target):
        target.store([0, 0], source.load([row, 0]))

    return move


@pytest.fixture
def torch(monkeypatch):
    return pretend_torch(monkeypatch, cuda="13.0")


def described(dtype, address=ADDRESS, strides=(256, 1), padding="zero"):
    tensor = Tensor(address=address)
    tensor.dtype = np.dtype(dtype)
    return TensorDescriptor(tensor, [100, 200], list(strides), [32, 128 // tensor.dtype.itemsize], padding)


@pytest.mark.parametrize(("dtype", "code"), [(np.float16, 6), (np.float64, 8), (ml_dtypes.bfloat16, 9)])
def test_descriptors_reach_the_driver_as_the_ptx_declares_them(cuda, move, dtype, code):
    cuda.widths, size = [128, 4, 4, 8, 8, 4, 128, 4, 4, 8, 8, 8, 8], np.dtype(dtype).itemsize
    compiled = move[(1,)](described(dtype, padding="nan"), 7, described(dtype, 0x4400, (512, 1)))
    declared = re.findall(
        r"\.param .*?\.[a-z](\d+) .*move_param_\d+(?:\[(\d+)\])?,?$", compiled.asm["ptx"], re.M
    )
    assert [int(bits) // 8 * int(count or 1) for bits, count in declared] == cuda.widths
    first, *sizes, second = cuda.launches[0].parameters[:7]
    assert b"".join(sizes) == struct.pack("=iiqqi", 100, 200, 256, 1, 7)
    for map, (address, stride, fill) in {first: (ADDRESS, 256, 1), second: (0x4400, 512, 0)}.items():
        expected = (
            address,
            code | IS_LARGE * ((99 * stride + 200) * size >= 1 << 17),
            3,
            fill,
            200,
            0,
            128 // size,
            100,
            stride * size,
            32,
        )
        assert struct.unpack_from("10Q", map) == expected


def test_a_map_is_encoded_once_for_each_tensor(cuda, move):
    cuda.widths, addresses = [8], [0x1000, 0x2000, 0x1000]
    for address in addresses:
        move[(1,)](described(np.float16, address), 7, described(np.float16))
    assert [each.parameters for each in cuda.launches] == [[struct.pack("Q", x)] for x in addresses]
    assert cuda["encodings"] == 3


def test_a_compiled_kernel_is_given_a_descriptor_that_has_no_map(cuda, move):
    halves, eighths = (move[(1,)](described(x), 7, described(x)) for x in (np.float16, ml_dtypes.float8_e5m2))
    with pytest.raises(TargetError, match=rf"move with .* shape \[100, 200\] and strides \[{2**40}, 1\]"):
        unchecked = described(np.float16, strides=(2**40, 1)), 7, described(np.float16)
        halves.run(1, 1, 1, 0, *[None] * 5, *unchecked)
    with pytest.raises(ValueError, match="suit the copy engine"):
        halves[(1,)](described(np.float16, strides=(-256, 1)), 7, described(np.float16))
    with pytest.raises(ValueError, match="suit the copy engine"):
        eighths[(1,)](described(ml_dtypes.float8_e5m2, padding="nan"), 7, described(ml_dtypes.float8_e5m2))


def both_ways(cuda, kernel, *args, **options):
    """Launch by native code and by Python, which must tell the driver the same. Returns the parameters."""
    before = kernel._shortcut._launches
    kernel[2, 3](*args, **options)
    assert kernel._shortcut._launches == before
    kernel.run(*args, grid=(2, 3), warmup=False, **options)
    assert cuda.launches[-2] == cuda.launches[-1]
    return cuda.launches[-1].parameters


def test_native_code_reads_descriptors_and_encodes_their_maps(cuda, move, torch):
    cuda.widths = [128, 4, 4, 8, 8, 4, 128, 4, 4, 8, 8, 8, 8]
    source, target = described(np.float16, padding="nan"), described(np.float16)
    NativeLaunches.warm(move, source, 7, target)
    for source.base.address, source.shape[0], source.strides[0] in (0x4400, 100, 256), (0x8800, 9000, 512):
        words = struct.unpack_from("10Q", both_ways(cuda, move, source, -3, target)[0])
        assert (words[0], words[7], words[8]) == (source.base.address, source.shape[0], 2 * source.strides[0])


@pytest.mark.parametrize(
    "change",
    [
        {"padding": "nan"},
        {"block_shape": [32, 64, 1]},
        {"strides": [-256, 1]},
        {"shape": [np.int32(9), 200]},
        {"shape": (100, 200)},
        {"strides": [2**39, 1]},
        {"base": Tensor()},
        {"base": Tensor("cuda:1")},
    ],
)
def test_a_descriptor_that_has_changed_is_left_to_python(change, cuda, move, torch, monkeypatch):
    NativeLaunches.warm(move, source := described(np.float16), 7, target := described(np.float16))
    calls = []
    monkeypatch.setattr(move, "run", lambda *args, **options: calls.append(args), raising=False)
    vars(source).update(change)
    move._shortcut.launch((1,), source, 7, target)
    assert len(calls) == 1


@terrazzo.jit
def widen(x, rows, heads, width):
    source = tl.make_tensor_descriptor(x, [rows * 2, width], [heads * width, 1], [32, 64], "nan")
    tl.store(x, tl.sum(source.load([0, 0])))


def test_the_launch_derives_maps_from_the_arguments(cuda, torch):
    kernel, cuda.widths = terrazzo.jit(widen.fn), [8, 4, 4, 4, 128, 8, 8]
    NativeLaunches.warm(kernel, Tensor(), 3, 3, 3, schedule="tma", launch_pdl=True)
    cases = {
        (50, 4, 200): (200, 100, 3200),
        (-5, 4, -200): (1, 1, 2**40 - 3200),
        (2**30 + 1, 2**28 + 1, 40): (40, 1, 4 * (2**31 + 40 - 2**32) % 2**40),
        (2**30 - 1, 3, 3): (3, 2**31 - 2, 32),
    }
    for numbers, (columns, rows, stride) in cases.items():
        *_, map, scratch, _ = both_ways(cuda, kernel, Tensor(), *numbers, schedule="tma", launch_pdl=True)
        address, _, *fields = struct.unpack_from("10Q", map)
        assert (address, fields, scratch) == (ADDRESS, [3, 1, columns, 0, 32, rows, stride, 32], bytes(8))


@pytest.fixture(params=["python", "native"])
def launch_with_scratch(cuda, monkeypatch, request):
    """Returns the scratch memory's address, and the bytes that the kernel needs."""

    @terrazzo.jit
    def clear(x, rows):
        tl.make_tensor_descriptor(x, [rows, 64], [64, 1], [32, 32]).store(
            [0, 0], tl.zeros((32, 32), tl.float32)
        )

    def launch():
        size = 6 * clear[2, 3](Tensor(), 100).metadata.global_scratch_size
        assert size and (request.param == "python" or clear._shortcut._launches == LAUNCHES_PER_RECORDING)
        return int.from_bytes(cuda.launches[-1].parameters[2], "little"), size

    cuda.widths = [8, 4, 8]
    monkeypatch.setattr(allocator, "_allocator", allocator.NullAllocator())
    if request.param == "native":
        torch = request.getfixturevalue("torch")
        torch.cuda.caching_allocator_alloc = lambda *request: 0x100
        torch.cuda.caching_allocator_delete = lambda address: None
        NativeLaunches.warm(clear, Tensor(), 100)
    return launch


@pytest.mark.parametrize("launch_with_scratch", ["python"], indirect=True)
def test_scratch_comes_from_the_driver(cuda, launch_with_scratch):
    cuda.run = lambda launch: setattr(launch, "allocations", cuda["live_allocations"])
    assert launch_with_scratch() == (1 << 40, cuda.variable("scratch_bytes", ctypes.c_size_t).value)
    assert (cuda.launches[0].allocations, cuda["live_allocations"]) == (1, 0)


def test_scratch_comes_from_torch(torch, launch_with_scratch):
    calls = []
    torch.cuda.caching_allocator_alloc = lambda *request: calls.append(request) or 0x8000
    torch.cuda.caching_allocator_delete = calls.append
    address, size = launch_with_scratch()
    assert address == 0x8000 and calls == [(size, 0, STREAM), 0x8000]


def test_scratch_comes_from_the_users_allocator(cuda, launch_with_scratch):
    calls = []
    terrazzo.set_allocator(lambda *request: calls.append(request) or Tensor(address=0x8000))
    address, size = launch_with_scratch()
    assert address == 0x8000 and calls == [(size, 128, cuda.launches[-1].stream)]
    terrazzo.set_allocator(lambda *request: Tensor("cpu"))
    with pytest.raises(ValueError, match="must return memory on the device"):
        launch_with_scratch()
