"""A call that has been made often takes a shortcut, which must notice all that the long way would."""

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo._ufunc import launch
from terrazzo._ufunc.shortcut import CALLS_PER_RECORDING

OFFSET = tl.constexpr(0)


@pytest.fixture
def axpy():
    @terrazzo.ufunc
    def axpy(a, x, y, negate: tl.constexpr = False):
        return (-a if negate else a) * x + y + OFFSET

    return axpy


@pytest.fixture
def warm(monkeypatch):
    """`warm(call)` repeats it until it takes the shortcut, and gives what that returns."""
    runs, run = [], launch.run
    monkeypatch.setenv("TERRAZZO_INTERPRET", "0")
    monkeypatch.setattr(launch, "run", lambda *args: runs.append(args) or run(*args))

    def warm(call):
        for _ in range(CALLS_PER_RECORDING):
            call()
        runs.clear()
        result = call()
        assert not runs
        return result

    return warm


@pytest.fixture(params=["numpy", "torch"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.mark.parametrize(
    ("dtype", "first", "second"),
    [
        ("float32", 0.5, 1e39),
        ("float32", 2, -(2**70)),
        ("float64", 0.5, 0.1),
        ("int32", 2, -7),
        ("int64", 2, 2**40),
    ],
)
def test_numbers_are_read_each_time(axpy, warm, dtype, first, second):
    x = np.arange(1, 5, dtype=dtype)
    np.testing.assert_array_equal(warm(lambda: axpy(first, x, x)), first * x + x, strict=True)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(axpy(second, x, x), second * x + x, strict=True)
    np.testing.assert_array_equal(axpy(first, x, x, negate=True), x - first * x)
    if dtype == "int32":
        with pytest.raises(OverflowError):
            axpy(2**31, x, x)


def test_layouts_and_several_results(warm, library):
    @terrazzo.ufunc
    def both(a, b):
        return a - b, a < b

    x = library.arange(6.0).reshape(2, 3)
    for a, b in ((x, x[0]), (x.T, x[:, 1]), (x, 2.0)):
        difference, less = warm(lambda a=a, b=b: both(a, b))
        assert (difference == a - b).all() and (less == (a < b)).all() and less.dtype == (a < b).dtype
    assert warm(lambda: (both(x, x[0]), both(x.T, x[:, 1])))[0][0].tolist() == [[0] * 3, [3] * 3]
    outs = library.empty_like(x), x > 0
    assert warm(lambda: both(x, 2.0, out=outs))[1] is outs[1]
    assert outs[0].tolist() == (x - 2).tolist()


def test_scalars_of_the_libraries(axpy, warm, library):
    x = library.ones(2)
    for box in (library.asarray, np.float32):
        warm(lambda box=box: axpy(box(2.0), x, x))
        assert axpy(box(4.0), x, x).tolist() == [5, 5]
        assert axpy(library.asarray([1.0, 2.0]), x, x).tolist() == [2, 3]


def test_out_is_still_checked(axpy, warm, library):
    memory = library.ones(12)
    x, y = memory[:4], memory[8:]
    assert warm(lambda: axpy(1.0, x, y, out=x)) is x
    assert x.tolist() == [CALLS_PER_RECORDING + 2] * 4
    with pytest.raises(ValueError, match="overlaps"):
        axpy(1.0, x, y, out=memory[3:7])
    with pytest.raises(TypeError, match="cannot call"):
        axpy(1.0, x, out=(y, x))
    if library is np:
        x.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            axpy(1.0, x, y, out=x)
    else:
        version = x._version
        axpy(1.0, x, y, out=x)
        assert x._version == version + 1


def test_tensors_that_only_look_the_same(axpy, warm):
    torch = pytest.importorskip("torch")
    z, integers = torch.tensor([1 + 2j, 3 - 1j]), torch.arange(2)
    warm(lambda: axpy(z, z, z))
    torch.testing.assert_close(axpy(z.conj(), z, z), z.conj() * z + z)
    warm(lambda: axpy(2.0, z.imag, z.real))
    assert axpy(2.0, z.conj().imag, z.real).tolist() == [-3, 5]
    weight = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        warm(lambda: axpy(2.0, weight, weight))
    assert axpy(2.0, weight, weight).requires_grad
    warm(lambda: axpy(0.5, integers, integers))
    assert axpy(0.5, integers.to("meta"), integers.to("meta")).is_meta
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.vmap(lambda row: axpy(0.5, row, row))(integers[None])
    with pytest.raises(TypeError, match="sparse"):
        axpy(0.5, integers.to_sparse(), integers)
    torch.set_default_dtype(torch.float64)
    try:
        assert axpy(0.5, integers, integers).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_training_takes_shortcuts(axpy, warm):
    torch = pytest.importorskip("torch")
    a, x = torch.tensor(3.0, requires_grad=True), torch.ones(2, 2, requires_grad=True)
    by_a, by_x = warm(lambda: torch.autograd.grad(axpy(a, x, x[0]).sum(), (a, x)))
    assert by_a == 4 and by_x.tolist() == [[5, 5], [3, 3]]


def test_changes_around_the_call(axpy, warm, monkeypatch, simulate):
    x, launched = np.ones(2), []
    axpy.register(device="gpu")(seven)
    assert warm(lambda: axpy(x, x, x))[0] == 2
    with monkeypatch.context() as patch:
        patch.setattr(terrazzo.knobs.runtime.launch_enter_hook, "calls", [launched.append])
        axpy(x, x, x)
    assert len(launched) == 1
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="OFFSET has changed"):
        patch.setitem(globals(), "OFFSET", tl.constexpr(1))
        axpy(x, x, x)
    simulate("gfx942")
    assert axpy(x, x, x)[0] == 7


def test_a_new_body_replaces_the_shortcut(axpy, warm):
    x = np.ones(2)
    warm(lambda: axpy(x, x, x))
    assert axpy.register("floating")(seven)(x, x, x)[0] == 7


def seven(a, x, y, negate):
    return 7
