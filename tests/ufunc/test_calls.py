"""Bodies, dispatch, `out=` and errors."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import CompilationError
from terrazzo.language.extra import libdevice


@terrazzo.ufunc
def lerp(a, b, w=0.5):
    return a + w * (b - a)


@terrazzo.jit
def halve_or_triple(n):
    return n // 2 if n % 2 == 0 else 3 * n + 1


@terrazzo.ufunc(dtypes="integral")
def collatz(n):
    steps, peak = 0, n
    while n != 1:
        n = halve_or_triple(n)
        steps, peak = steps + 1, max(peak, n)
    return steps, peak


@pytest.fixture(params=["cpu", "interpreter", "sm90", "gfx942"])
def target(request, monkeypatch, simulate):
    monkeypatch.setenv("TERRAZZO_INTERPRET", str(int(request.param == "interpreter")))
    if request.param not in ("cpu", "interpreter"):
        simulate(request.param)
    return request.param


@pytest.fixture
def compiled(monkeypatch):
    sources = []
    monkeypatch.setattr(terrazzo.knobs.compilation, "listener", lambda src, **_: sources.append(src))
    return sources


def test_each_element_loops_on_its_own(target):
    steps, peak = collatz(np.array([1, 2, 3, 6, 7]))
    assert (steps.tolist(), peak.tolist()) == ([0, 1, 7, 8, 16], [1, 2, 16, 16, 52])
    assert steps.dtype == peak.dtype == np.int64


def test_bodies_by_dtype_and_device(target):
    @terrazzo.ufunc(dtypes=["floating", np.int8])
    def which(x):
        return 0

    @which.register(device="gpu")
    def _(x):
        return 1

    @which.register("bool")
    def _(x):
        return not x

    @which.register(tl.float64, device="hip")
    def _(x):
        return 2

    on_gpu = target in ("sm90", "gfx942")
    assert which(np.ones(1, np.int8)) == on_gpu
    assert which(np.ones(1)) == (2 if target == "gfx942" else on_gpu)
    assert which(np.array([True, False])).tolist() == [False, True]
    supported = "bool, int8, float16, bfloat16, float32, float64"
    with pytest.raises(TypeError, match=f"which does not support int32; it supports {supported}$"):
        which(np.ones(1, np.int32))


def test_called_from_a_kernel(target):
    @terrazzo.jit
    def kernel(halves, integers):
        at = tl.arange(0, 4)
        x = tl.load(halves + at)
        mixed = lerp(x[:, None], 2048, w=x[None, :] / 8)
        tl.static_assert(mixed.dtype == tl.float32 and lerp(x, x).dtype == tl.float16)
        tl.store(halves + at, tl.sum(mixed, 1))
        tl.store(integers + at, collatz(tl.load(integers + at))[0] + collatz(3)[1])

    x, integers = np.arange(4, dtype=np.float16), np.array([1, 2, 3, 6], np.int32)
    wide = x.astype(np.float64)
    kernel[(1,)](x, integers)
    np.testing.assert_array_equal(
        x, (wide[:, None] + wide / 8 * (2048 - wide[:, None])).sum(1).astype(x.dtype)
    )
    assert integers.tolist() == [16, 17, 23, 24]


def test_a_kernels_key_covers_every_body():
    def key(value):
        @terrazzo.ufunc
        def inner(x):
            return x

        @inner.register("bool")
        def _(x):
            return value

        @terrazzo.jit
        def kernel(pointer):
            tl.store(pointer, inner(tl.load(pointer)))

        return kernel.cache_key

    assert key(tl.constexpr(True)) == key(tl.constexpr(True)) != key(tl.constexpr(False))


def test_precision(mode):
    @terrazzo.ufunc
    def cancel(x, big):
        tenth = 0.1
        return (x + big) - big, x * tenth, x / 3

    for dtype in (np.float16, ml_dtypes.bfloat16):
        kept = cancel(np.ones(2, dtype), 1e6 if dtype is np.float16 else dtype(1e6))[0]
        assert kept.dtype == dtype and kept.tolist() == [1, 1]
    for ones in (np.ones(1), np.ones(1, np.int16)):
        assert [each.item() for each in cancel(ones, 0)] == [1, 0.1, 1 / 3]


def test_libdevice_is_given_literals_as_wide_as_the_operands(mode):
    @terrazzo.ufunc
    def scaled(x):
        return x * libdevice.exp(1), x * libdevice.atan(0.3)

    np.testing.assert_allclose(scaled(np.ones(1)), [[np.e], [np.arctan(0.3)]], rtol=1e-15)


def test_complex_arithmetic(mode):
    @terrazzo.ufunc(dtypes="complex")
    def forms(z, w):
        picked = tl.where(z.real > w.imag, -z, 1j)
        joined = complex(0, 3) if z == w else z.imag + 1j / w.imag
        return 2 / z - w.conj() * 1j, z / w, 1 - picked, tl.abs(z), joined, z != w

    z, w = (
        np.array([3 + 4j, 1e30 - 2e30j, -1j], np.complex64),
        np.array([3 + 4j, 3e30j, 2 + 1j], np.complex64),
    )
    picked = np.where(z.real > w.imag, -z, 1j)
    joined = np.where(z == w, 3j, z.imag + 1j / w.imag)
    references = 2 / z - w.conj() * 1j, z / w, 1 - picked, abs(z), joined, z != w
    for actual, expected in zip(forms(z, w), references, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("target", ["cpu", "sm90"], indirect=True)
def test_a_new_size_or_number_does_not_recompile(target, compiled):
    @terrazzo.ufunc
    def scale(x, factor):
        return x * factor

    for size, factor in ((5, 2.0), (1, 1), (16, np.float32(3)), (0, 0.5), (5000, True)):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(scale(x, factor), x * factor)
        np.testing.assert_array_equal(scale(np.stack([x, x], 1), factor)[:, 1], x * factor)
    assert len(compiled) == 1
    for rows, columns in ((2, 3), (16, 16), (3, 1500)):
        x = np.ones((rows, columns), np.float32)
        np.testing.assert_array_equal(scale(x, x[0] * 2), x * 2)
    assert len(compiled) == 2


def test_cpu_kernels_have_vector_loops_and_gpu_kernels_vector_loads(simulate, monkeypatch):
    kernels, x = [], np.ones((70, 70), np.float32)
    launch = terrazzo.CompiledKernel.launch
    monkeypatch.setattr(
        terrazzo.CompiledKernel, "launch", lambda k, *args: kernels.append(k) or launch(k, *args)
    )
    for other in (x, x[0], x[:, :1], x.T):
        lerp(x, other)
        assert "masked.gather" not in kernels[-1].asm["llir"]
        assert "masked.scatter" not in kernels[-1].asm["llir"]
    simulate("sm90")
    lerp(x, x)
    assert "ld.global.v4" in kernels[-1].asm["ptx"]


def test_offsets_beyond_32_bits(target):
    """Only the pages that are touched take memory."""

    @terrazzo.ufunc
    def successor(x):
        return x + 1

    memory = np.zeros((3, 2**31 + 64), np.uint8)
    memory[:, :3] = np.arange(9).reshape(3, 3)
    successor(memory[:, :3], out=memory[:, -3:])
    np.testing.assert_array_equal(
        successor(memory[:, -3:].T, out=np.empty((3, 3), np.uint8)), memory[:, :3].T + 2
    )
    assert successor(memory[:, 0]).tolist() == [1, 4, 7]


def test_more_elements_than_an_int32_counts(monkeypatch):
    monkeypatch.setenv("TERRAZZO_INTERPRET", "0")
    rows, columns = np.arange(2**15 + 1).astype(np.uint8)[:, None], np.arange(2**16 + 1).astype(np.uint8)
    sums = lerp(rows, columns, 2)
    lerp(sums, 0, 3, out=sums)
    for row in (0, 2**14 + 3, -2, -1):
        np.testing.assert_array_equal(sums[row], (rows[row] - 2 * columns) * 2)


def test_awkward_arrays():
    records = np.zeros(3, [("flag", "u1"), ("value", "<f8")])
    records["value"] = 1, 2, 3
    lerp(records["value"], np.array([3, 4, 5], ">f4"), out=records["value"])
    assert records.tolist() == [(0, 2), (0, 3), (0, 4)]
    assert all(lerp([0, 2], (2, 4)).tolist() == [1, 3] for _ in range(40))
    assert type(lerp(1, 2)) is np.float64 and type(lerp(np.ones((), np.float32), 2)) is np.float32


def test_out(mode):
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    expected = x.copy()
    assert lerp(x, 0, out=x) is x
    lerp(x[:, :3], x[:, :3], out=x[:, 3:])
    lerp(x[:, ::2], x[:, ::2], out=x[:, 1::2])
    np.testing.assert_array_equal(x, expected[:, [0, 0, 2, 2, 1, 1]] / 2)
    wide = np.empty((6, 4), np.complex128).T
    np.testing.assert_array_equal(lerp(x, x, out=wide), x)
    peak = np.empty(2, np.float32)
    assert collatz(np.array([3, 7]), out=(None, peak))[1] is peak and peak.tolist() == [16, 52]


def test_bad_outs():
    x, n = np.ones((4, 4)), np.ones(4, int)
    frozen = np.broadcast_to(x, x.shape)
    repeating = np.lib.stride_tricks.as_strided(np.ones(8), (4, 4), (8, 8))
    for error, message, operand, out in [
        (ValueError, r"has the shape \(4,\), not \(4, 4\)", x, np.ones(4)),
        (TypeError, "float64 result of lerp cannot be cast to the int64 of out", x[0], n),
        (ValueError, "overlaps argument 'a' in part", x[0, :-1], x[0, 1:]),
        (ValueError, "overlaps argument 'a' in part", x.T, x),
        (ValueError, "overlaps argument 'a' in part", x[0].view(np.float32)[:4], x[0]),
        (ValueError, "share their memory", x, repeating),
        (ValueError, "argument 'out' of lerp: the array is read-only", x, frozen),
        (TypeError, "argument 'out' of lerp: expected a NumPy array", x, [1]),
        (ValueError, "a tensor for each result of lerp: 1, not 2", x, (x, x)),
    ]:
        with pytest.raises(error, match=message):
            lerp(operand, 1, out=out)
    with pytest.raises(ValueError, match="overlaps argument 'b' in part"):
        lerp(x, x[0], out=x)
    with pytest.raises(ValueError, match="overlaps another out"):
        collatz(n.copy(), out=(n, n))


def test_bad_calls():
    x = np.ones(3, np.int8)
    for error, message, call in [
        (TypeError, "cannot call lerp: missing a required argument: 'b'", lambda: lerp(x)),
        (TypeError, "cannot call lerp: .*'weight'", lambda: lerp(x, x, weight=1)),
        (TypeError, "argument 'b' of lerp: .* not str", lambda: lerp(x, "1")),
        (TypeError, "not MaskedArray", lambda: lerp(x, np.ma.array(x))),
        (TypeError, "does not support object", lambda: lerp(x, [None])),
        (ValueError, r"cannot broadcast the shapes \(3,\) and \(2,\)", lambda: lerp(x, x[:2])),
        (OverflowError, "argument 'b' of lerp: 300 does not fit in int8", lambda: lerp(x, 300, 1)),
        (ValueError, "dtypes takes the classes", lambda: lerp.register("floats")),
        (ValueError, "device must be one of", lambda: lerp.register(device="cude")),
        (TypeError, r"must take \(a, b, w\)", lambda: lerp.register("bool")(halve_or_triple)),
        (TypeError, "Its options are keywords", lambda: terrazzo.ufunc("floating")),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_annotated_and_positional_only_parameters():
    @terrazzo.ufunc
    def repeat(x, /, times: tl.int32):
        return x * times

    assert repeat(np.ones(1), times=2.9).tolist() == [2]
    with pytest.raises(ValueError, match="argument 'times' of repeat: nan does not fit in int32"):
        repeat(1.0, np.nan)
    for times in (1j, np.array(None), np.array("3")):
        with pytest.raises(TypeError, match=r"cannot convert an operand of \w+ to int32"):
            repeat(1.0, times)


def test_a_complex_difference_keeps_numpys_side_of_the_branch_cut():
    @terrazzo.ufunc
    def complement(z):
        return 1 - z

    assert np.angle(complement(np.array([2 + 0j]))).tolist() == [np.pi]


def test_errors_point_at_the_body():
    @terrazzo.ufunc
    def wrong(x):
        return tl.exp(x)

    @terrazzo.ufunc
    def silent(x):
        x + 1

    with pytest.raises(CompilationError, match=r"(?s)return tl.exp\(x\).*exp needs floats"):
        wrong(np.ones(2, int))
    with pytest.raises(CompilationError, match=r"(?s)return tl.exp\(x\).*complex numbers have"):
        wrong(np.ones(2, complex))
    with pytest.raises(CompilationError, match=r"(?s)def silent.*must return a scalar"):
        silent(1.0)


def test_tensors():
    torch = pytest.importorskip("torch")
    z = torch.tensor([1 + 2j, 3 - 1j])
    torch.testing.assert_close(lerp(z.conj(), z.conj().imag), (z.conj() - z.imag) / 2)
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert lerp(image, torch.ones(3, 1, 1)).stride() == image.stride()
    assert lerp(torch.zeros(1, dtype=torch.half), torch.tensor(1e5), np.float64(0.25)).item() == 24992
    with pytest.raises(TypeError, match=r"argument 'b' of lerp: .*torch\.as_tensor"):
        lerp(z, np.ones(2))
    with pytest.raises(RuntimeError, match="must be on one device, but are on cpu and meta"):
        lerp(z, torch.ones(2, device="meta"))


def test_pickles_by_name(monkeypatch):
    import sys
    import types

    monkeypatch.setitem(sys.modules, lerp.__module__, types.SimpleNamespace(lerp=lerp))
    assert pickle.loads(pickle.dumps(lerp)) is lerp


def test_needs_no_torch_and_is_imported_on_first_use(write, python):
    script = """
        import sys, numpy as np, terrazzo
        assert "terrazzo._ufunc" not in sys.modules

        @terrazzo.ufunc
        def double(x):
            return x + x

        assert all(double(np.arange(3)).tolist() == [0, 2, 4] for _ in range(40))
        assert "torch" not in sys.modules
    """
    python(write("script.py", script))
