import collections
import ctypes
import math

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo.runtime.arguments.tensors import view_of
from terrazzo.runtime.jit import mangle_type
from terrazzo.tools.tensor_descriptor import TensorDescriptor


@terrazzo.jit
def put(out, value):
    tl.store(out, value)


class Exporter:
    """Has nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldExporter(Exporter):
    def __dlpack__(self):
        return self.array.__dlpack__()


class Pointer:
    dtype = tl.float32

    def __init__(self, array):
        self.data_ptr = lambda: array.ctypes.data


def as_torch(array):
    return pytest.importorskip("torch").from_numpy(array)


def as_wrapper(array):
    return terrazzo.reinterpret(array.view(np.int32), tl.float32)


@pytest.mark.parametrize("wrap", [np.asarray, as_torch, Exporter, OldExporter, Pointer, as_wrapper])
def test_every_kind_of_tensor_is_used_in_place(mode, add, wrap):
    x, out = np.arange(40, dtype=np.float32), np.zeros(40, np.float32)
    add[(3,)](wrap(x[3:]), wrap(out[1:]), 37)
    np.testing.assert_array_equal(out, [0, *(x[3:] + 1), 0, 0])


def test_dlpack_carries_types_that_numpy_lacks(mode, add):
    torch = pytest.importorskip("torch")
    x, out = torch.arange(9, dtype=torch.bfloat16), np.zeros(9, ml_dtypes.bfloat16)
    add[(1,)](Exporter(x), out, 9)
    assert out.tolist() == list(range(1, 10))


@pytest.mark.parametrize("wrap", [np.asarray, Exporter])
def test_an_extent_runs_from_the_lowest_byte_to_the_highest(wrap):
    whole = np.zeros((6, 10), np.int16)
    for part in (whole, whole[1:4, 2:5], whole[::-2, ::3], whole.T[3], whole[2, 3, ...]):
        assert view_of(wrap(part)).extent == np.lib.array_utils.byte_bounds(part)
        assert view_of(wrap(part)).address == part.ctypes.data


@pytest.mark.parametrize(
    ("value", "type"),
    [
        (True, "u1"),
        (np.True_, "u1"),
        (-(2**31), "i32"),
        (2**31, "i64"),
        (-(2**31) - 1, "i64"),
        (2**63, "u64"),
        (np.int64(7), "i32"),
        (np.float16(1), "fp32"),
        (None, "constexpr"),
        ((2, (1.5, np.zeros(1, bool))), ("i32", ("fp32", "*u1"))),
        (np.zeros(1, ml_dtypes.float8_e4m3fn), "*fp8e4nv"),
    ],
)
def test_types_of_arguments(value, type):
    assert mangle_type(value) == type


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (2**64 - 1, np.uint64, 2**64 - 1),
        (-(2**63), np.int64, -(2**63)),
        (1, np.int64, 1),
        (True, np.int32, 1),
        (0.1, np.float64, float(np.float32(0.1))),
        (-1e300, np.float32, -math.inf),
        (3.4028235e38, np.float32, float(np.finfo(np.float32).max)),
    ],
)
def test_scalars_arrive_with_their_values(mode, value, dtype, expected):
    out = np.zeros(1, dtype)
    put[(1,)](out, value)
    assert out.item() == expected


def test_annotations_decide_the_type(mode):
    @terrazzo.jit
    def kernel(out, a: tl.float64, b: tl.float16, c: "tl.uint32", d: int, e: float, f: bool, g: tl.int64):
        tl.static_assert(g.dtype == tl.int64)
        values = (a, b, c, d, e, f, g)
        for i in tl.static_range(7):
            tl.store(out + i, values[i].to(tl.float64))

    out = np.zeros(7)
    kernel[(1,)](out, 0.1, 0.1, -1, 2**40, 3, 5, 1)
    assert out.tolist() == [0.1, float(np.float16(0.1)), 2**32 - 1, 2**40, 3, 1, 1]
    with pytest.raises(OverflowError, match=r"argument 'c' of kernel.*u32"):
        kernel[(1,)](out, 0.1, 0.1, 2**32, 0, 3, 5, 1)
    with pytest.raises(TypeError, match="argument 'a' of kernel"):
        kernel[(1,)](out, "0.1", 0.1, 2, 0, 3, 5, 1)


def test_an_annotated_pointer_takes_an_address(mode):
    @terrazzo.jit
    def kernel(out: tl.pointer_type(tl.int32)):
        tl.store(out, 7)

    cell = ctypes.c_int32()
    kernel[(1,)](ctypes.addressof(cell))
    assert cell.value == 7


def test_tuples_flatten_around_their_constants(mode):
    Pair = collections.namedtuple("Pair", "array scale")

    @terrazzo.jit
    def kernel(first, rest, bias=None):
        total = tl.load(first.array) * first.scale + rest[0] + tl.load(rest[2][0]) * rest[2][1]
        tl.store(rest[3], total if bias is None else total + bias)

    a, b, out = np.array([2.0], np.float32), np.array([5], np.int32), np.zeros(1, np.float32)
    kernel[(1,)](Pair(a, 1.5), (1, None, (b, tl.constexpr(10)), out))
    assert out[0] == 54
    kernel[(1,)](rest=(2, None, (b, 100), out), bias=0.5, first=Pair(a, 1))
    assert out[0] == 504.5


def test_parameters_may_have_the_names_that_the_binder_uses(mode):
    @terrazzo.jit
    def kernel(type, int, _values, __key: tl.constexpr, *, options=4):
        tl.store(type, int + _values + __key + options)

    out = np.zeros(1, np.int32)
    kernel[(1,)](out, 10, 200, 3000)
    assert out[0] == 3214


def test_a_host_descriptor(mode):
    @terrazzo.jit
    def kernel(source, out):
        tl.store(out + tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8), source.load([1, 0]))

    x, out = np.arange(24, dtype=np.float32).reshape(3, 8), np.zeros((4, 8), np.float32)
    kernel[(1,)](TensorDescriptor.from_tensor(x[:, :5], [4, 8], "nan"), out)
    np.testing.assert_array_equal(out, np.pad(x[1:, :5], [(0, 2), (0, 3)], constant_values=np.nan))
    with pytest.raises(ValueError, match="contiguous"):
        TensorDescriptor.from_tensor(x.T, [4, 8])


@pytest.mark.parametrize(
    "value",
    ["text", [1, 2], {}, 1j, np.zeros(1, complex), np.zeros(1, ">f4"), (1, "text"), np.zeros(1, object)],
)
def test_a_wrong_argument_is_named(value):
    with pytest.raises(TypeError, match="argument 'value' of put"):
        put[(1,)](np.zeros(1), value)


def test_wrong_calls(add):
    x = np.zeros(4)
    with pytest.raises(TypeError, match=r"add\(\) missing 1 required positional argument: 'n'"):
        add[(1,)](x, x)
    with pytest.raises(KeyError, match="BLOCK_SIZE was specified but unrecognised"):
        add[(1,)](x, x, 4, BLOCK_SIZE=4)
    with pytest.raises(ValueError, match="num_warps must be a power of 2"):
        add[(1,)](x, x, 4, num_warps=3)
    with pytest.raises(ValueError, match="num_stages must be a whole number"):
        add[(1,)](x, x, 4, num_stages="2")
    with pytest.raises(OverflowError, match="argument 'n' of add"):
        add[(1,)](x, x, 2**64)
    with pytest.raises(TypeError, match=r"argument 'BLOCK' of add.*tensor"):
        add[(1,)](x, x, 4, x)
    with pytest.raises(ValueError, match="'out' of add has no memory"):
        add[(1,)](x, terrazzo.MockTensor(tl.float64), 4)


@pytest.mark.parametrize("grid", [4, (), (1, 1, 1, 2), (1.0,), None, (-1,), (1, 2**31), "1"])
def test_a_wrong_grid(add, grid):
    with pytest.raises((TypeError, ValueError), match="the grid"):
        add[grid](np.zeros(4), np.zeros(4), 4)


def test_grids(mode, add):
    x = np.zeros(40)
    for grid in (
        [3],
        (3, 1, 1, 1),
        (np.int64(3), 1),
        lambda meta: (terrazzo.cdiv(meta["n"], meta["BLOCK"]), 1, 1),
        (3, 0),
    ):
        add[grid](x, x, 40)
    assert x.tolist() == [4] * 40


@pytest.mark.parametrize("wrap", [np.asarray, Exporter, as_wrapper])
def test_a_read_only_array_may_be_read_but_not_written(mode, add, wrap):
    frozen, out = np.frombuffer(bytes(16), np.float32), np.zeros(4, np.float32)
    add[(1,)](wrap(frozen), out, 4)
    assert out.tolist() == [1] * 4
    with pytest.raises(ValueError, match="'out' of add is read-only"):
        add[(1,)](out, wrap(frozen), 4)
    assert not frozen.any()


@pytest.mark.parametrize("frozen", range(5))
def test_writes_are_followed_through_loops_branches_and_casts(frozen):
    @terrazzo.jit
    def kernel(a, b, c, d, index, n):
        source, p, q = index, a, b
        for _ in range(n):
            tl.store(p + tl.load(source), 1)
            p, q, source = q, p, source + 1
        if n > 2:
            p = c
        tl.atomic_add(p, 1)
        tl.store(d.to(tl.int64).to(d.dtype), 1)

    arrays = [np.zeros(4, np.int32) for _ in range(5)]
    arrays[frozen].flags.writeable = False
    if frozen == 4:
        kernel[(1,)](*arrays, 3)
        assert [array[0] for array in arrays] == [1, 1, 1, 1, 0]
    else:
        with pytest.raises(ValueError, match=f"'{'abcd'[frozen]}' of kernel is read-only"):
            kernel[(1,)](*arrays, 3)


def test_a_numpy_scalar_is_no_tensor_even_if_it_has_dlpack():
    class Exporting(np.int64):
        __dlpack__ = np.zeros(1).__dlpack__

    @terrazzo.jit
    def put(out, value):
        tl.store(out, value)

    out = np.zeros(1, np.int32)
    put[(1,)](out, 3)[(1,)](out, Exporting(7))
    assert out[0] == 7


def test_a_stand_in_whose_device_cannot_be_read_still_compiles():
    class StandIn:
        dtype = np.dtype(np.float32)

        def data_ptr(self):
            return 0

        @property
        def device(self):
            raise RuntimeError("no device has been chosen yet")

    compiled, out = put.warmup(StandIn(), 2.0, grid=(1,)), np.zeros(4, np.float32)
    assert put[(1,)](out, 2.0) is compiled and out[0] == 2


def test_a_cpu_takes_either_vendors_hints():
    nvidia = {"ptx_version": 80, "ptx_options": "-O1", "sched4reg": True, "clc": False, "min_shared_mem": 64}
    amd = {"schedule_hint": "attention", "wgp_cu_mode": "cu", "llvm_fn_attrs": (("a", "b"),)}
    put[(1,)](out := np.zeros(1, np.float32), 3.0, **nvidia, **amd)
    assert out[0] == 3
