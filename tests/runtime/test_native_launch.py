"""The native launcher must do just what the Python path does, and give way to it when anything changes."""

import copy
import sys

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import knobs
from terrazzo.runtime.replay import LAUNCHES_PER_RECORDING
from terrazzo.tools.tensor_descriptor import TensorDescriptor

OFFSET = tl.constexpr(0)


@pytest.fixture
def kernel():
    @terrazzo.jit
    def report(out, number, scale, flag=True, EXTRA: tl.constexpr = 2):
        at = out + 4 * tl.program_id(0) + OFFSET
        tl.store(at, number)
        tl.store(at + 1, scale)
        tl.store(at + 2, flag)
        tl.store(at + 3, EXTRA * tl.num_programs(1))
        tl.device_assert(number != 13, "unlucky")

    return report


def python_launches(kernel, launch):
    """How often `launch` goes through the Python path."""
    before = kernel._shortcut._launches
    launch()
    return kernel._shortcut._launches - before


def warm(kernel, launch):
    for _ in range(LAUNCHES_PER_RECORDING):
        launch()
    assert python_launches(kernel, launch) == 0


@pytest.fixture(params=["numpy", "torch"])
def zeros(request):
    library = pytest.importorskip(request.param)
    return lambda size, dtype="float64": library.zeros(size, dtype=getattr(library, dtype))


def test_other_arguments_get_the_kernel_that_python_gives_them(kernel, zeros):
    out = zeros(16)
    warm(kernel, lambda: kernel[(1,)](out, 32, 0.5, EXTRA=2))
    calls = [(out, number, 0.25, 2) for number in (48, 33, 1, 0, -16, 2**31, -(2**31) - 16, 2**63, True)]
    calls += [(out[1:], 32, 0.5, 2), (zeros(16, "float32"), 32, 0.5, 2)]
    calls += [(out, 32, -1e300, 2), (out, 32, 3, 2), (out, 32, 0.5, 2.0), (out, 32, 0.5, 3)]
    for target, number, scale, extra in calls:
        compiled = kernel[(1,)](target, number, scale, EXTRA=extra)
        assert target[:4].tolist() == [number, scale if scale > -1 else -np.inf, 1, extra]
        assert compiled is kernel.warmup(target, number, scale, EXTRA=extra, grid=(1,))


def test_a_tensor_that_an_annotation_makes_a_number_is_not_passed_by_address(zeros):
    @terrazzo.jit
    def put(out, scale: tl.float32, count: int):
        tl.store(out, scale + count)

    out, scale, count = zeros(1), zeros((), "float32"), zeros((), "int32")
    scale += 2.5
    count += 7
    for _ in range(LAUNCHES_PER_RECORDING + 1):
        put[(1,)](out, scale, count)
    assert out[0] == 9.5


def test_grids_of_every_form(kernel, zeros):
    out, seen = zeros(12), []
    warm(kernel, lambda: kernel[(1,)](out, 5, flag=False, scale=1.0, num_warps=2))

    def launch(grid):
        out[:] = 0
        assert not python_launches(kernel, lambda: kernel[grid](out, 5, flag=False, scale=1.0, num_warps=2))
        return out[3::4].tolist()

    assert launch((2, 3)) == launch([np.int64(2), 3, 1]) == [6, 6, 0]
    assert launch((3, 0)) == [0, 0, 0]
    assert launch(lambda named: seen.append(named) or (named["EXTRA"],)) == [2, 2, 0]
    assert seen == [{"out": out, "number": 5, "scale": 1.0, "flag": False, "EXTRA": 2}]
    for grid, error in [((-1,), ValueError), ((2**64,), ValueError), ((), TypeError), (4, TypeError)]:
        with pytest.raises(error, match="grid"):
            launch(grid)
    with pytest.raises(ZeroDivisionError):
        launch(lambda named: 1 // 0)


def test_changes_around_the_launch_are_noticed(kernel, monkeypatch):
    out, calls = np.zeros(4), []

    def launch():
        return kernel[(1,)](out, 13, 1.0)

    warm(kernel, launch)
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="unlucky"):
        patch.setenv("TRITON_DEBUG", "1")
        launch()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="OFFSET"):
        patch.setitem(globals(), "OFFSET", tl.constexpr(1))
        launch()
    with knobs.runtime.scope():
        knobs.runtime.launch_exit_hook.add(calls.append)
        launch()
    warm(kernel, launch)
    kernel.add_pre_run_hook(lambda *args: calls.append(args))
    old = launch()
    assert len(calls) == 2
    kernel.pre_run_hooks.clear()
    kernel.device_caches.clear()
    assert launch() is not old
    warm(kernel, launch)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        launch()


@pytest.fixture
def tuned(kernel):
    """The config that is tried last wins."""
    configs, times = [terrazzo.Config({"EXTRA": extra}) for extra in (3, 4)], iter(range(99, 0, -1))
    return terrazzo.autotune(configs, ["number"], do_bench=lambda launch, quantiles: [next(times)] * 3)(
        kernel
    )


def test_a_tuned_launch_follows_its_key(tuned, zeros):
    out = zeros(16)

    def launch(number):
        out[:] = 0
        tuned[lambda named: (named["EXTRA"],)](out, number, 0.5)
        return out[3::4].tolist(), tuned.best_config.kwargs["EXTRA"]

    warm(tuned, lambda: launch(5))
    launch(7)
    tuned.cache[next(key for key in tuned.cache if key[0] == 7)] = tuned.configs[0]
    warm(tuned, lambda: launch(7))
    assert not python_launches(tuned, lambda: (launch(5), launch(7)))
    assert [launch(5), launch(7)] == [([4, 4, 4, 4], 4), ([3, 3, 3, 0], 3)]


def test_changes_to_a_tuner_are_noticed(tuned):
    out, calls = np.zeros(4), []

    def launch(tuner=tuned):
        tuner[(1,)](out, 5, 0.5)
        return out[3]

    changes = {
        6: lambda: tuned.best_config.kwargs.update(EXTRA=6),
        7: lambda: tuned.cache.update(dict.fromkeys(tuned.cache, terrazzo.Config({"EXTRA": 7}))),
        3: tuned.configs.pop,
        8: lambda: tuned.configs.__setitem__(0, terrazzo.Config({"EXTRA": 8})),
    }
    for expected, change in changes.items():
        warm(tuned, launch)
        change()
        assert launch() == expected
    warm(tuned, launch)
    twin = copy.copy(tuned)
    twin.configs = [terrazzo.Config({"EXTRA": 9})]
    tuned.configs[0].pre_hook = calls.append
    assert (launch(twin), launch(), len(calls)) == (9, 8, 1)


def test_a_failed_assertion_raises(kernel):
    out = np.zeros(4)
    warm(kernel, lambda: kernel[(1,)](out, 5, 1.0, debug=True))
    with pytest.raises(AssertionError, match=r"\(0, 0, 0\): unlucky"):
        kernel[(1,)](out, 13, 1.0, debug=True)


def test_no_reference_is_leaked_or_lost(kernel, zeros):
    out, grid = zeros(4), [1]
    for each in (grid, (1,), lambda named: grid):
        warm(kernel, lambda each=each: kernel[each](out, 5, 1.0))
        watched = out, out.dtype, grid, each, kernel[each](out, 5, 1.0)
        before = list(map(sys.getrefcount, watched))
        for _ in range(100):
            kernel[each](out, 5, 1.0)
        assert list(map(sys.getrefcount, watched)) == before


def test_a_tensor_whose_memory_lacks_a_lazy_sign_is_refused(kernel):
    torch = pytest.importorskip("torch")
    numbers = torch.zeros(8, dtype=torch.complex128)
    warm(kernel, lambda: kernel[(1,)](numbers.imag, 5, 1.0))
    negated = numbers.conj().imag
    for lazy in (negated, torch.nn.Parameter(negated), terrazzo.reinterpret(numbers.conj(), tl.float64)):
        with pytest.raises(TypeError, match=r"'out'.*resolve_(neg|conj)"):
            kernel[(1,)](lazy, 5, 1.0)


def test_a_descriptor_is_read_at_each_launch(zeros):
    @terrazzo.jit
    def fill(target, number):
        target.store([0, 0], tl.full(target.block_shape, number, tl.float64))

    first, second = zeros((4, 8)), zeros((4, 8))
    descriptor = TensorDescriptor(first, [4, 8], [8, 1], [4, 4])
    warm(fill, lambda: fill[(1,)](descriptor, 5))
    descriptor.base, descriptor.shape[0], descriptor.strides[0] = second, 2, 16
    assert python_launches(fill, lambda: fill[(1,)](descriptor, 7)) == 0
    assert second.tolist() == [[7] * 4 + [0] * 4, [0] * 8] * 2
    descriptor.block_shape[1] = 8
    assert python_launches(fill, lambda: fill[(1,)](descriptor, 9)) == 1
    assert second.tolist() == [[9] * 8, [0] * 8] * 2


def fill(out, count, BLOCK: tl.constexpr, value):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, value, i < count)


@pytest.mark.parametrize("constants", [(), (32,)])
def test_a_compiled_kernel_is_replayed_only_for_what_fits_it(zeros, constants):
    compiled = terrazzo.jit(fill)[(1,)](out := zeros(40), 16, 32, 1.5)
    for _ in range(LAUNCHES_PER_RECORDING):
        compiled[(1,)](out, 16, *constants, 1.5)
    assert compiled[(1,)](other := zeros(40), 32, *constants, 2.5) is None
    assert other.tolist() == [2.5] * 32 + [0] * 8
    assert compiled.relauncher.shortcut._launches == LAUNCHES_PER_RECORDING
    misfits = [(out, 17, *constants), (out[1:], 16, *constants), (zeros(40, "float32"), 16, *constants)]
    for args in [*misfits, (out, 2**32, *constants), (out, 16, 64)]:
        with pytest.raises(ValueError, match="it was compiled as"):
            compiled[(1,)](*args, 1.5)


def test_the_launcher_for_pytorch_is_replayed_and_still_calls_its_hooks(zeros):
    compiled, heard = terrazzo.jit(fill)[(1,)](out := zeros(40), 16, 32, 1.5), []
    run = compiled.run
    for value in range(LAUNCHES_PER_RECORDING + 3):
        run(1, 1, 1, 0, None, None, None, None, None, out, 32, float(value))
    assert out[31] == value and compiled.relauncher.trusted_shortcut._launches == LAUNCHES_PER_RECORDING
    run(1, 1, 1, 0, None, None, "facts", heard.append, None, out, 16, 0.5)
    assert heard == ["facts"] and out[15:17].tolist() == [0.5, value]
