"""Whatever a kernel has read, a launch after it changes gives what a cold compilation would."""

import importlib
import os
import random
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import knobs
from terrazzo.dependencies import Record
from terrazzo.runtime.replay import LAUNCHES_PER_RECORDING

from .routes import PLAIN, ROUTES, change, write_program

GAIN = tl.constexpr(2)


@pytest.fixture
def program(tmp_path, monkeypatch):
    """`program(values)` imports a module whose kernel reads those routes."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)

    def program(values):
        write_program(tmp_path, values)
        return importlib.import_module("program")

    with mock.patch.dict(os.environ), mock.patch.dict(vars(tl)):
        yield program
    del sys.modules["program"], sys.modules["settings"]


@pytest.fixture
def front_end_runs():
    with mock.patch.object(
        terrazzo.ASTSource, "build", autospec=True, side_effect=terrazzo.ASTSource.build
    ) as spy:
        yield lambda: spy.call_count


@pytest.mark.parametrize("route", ROUTES)
def test_a_launch_follows_a_change(route, mode, program, front_end_runs):
    module = program({route: 2})
    for value in (2, 3, 2):
        if value == 3 or front_end_runs():
            exec(change(route, value), vars(module))
        assert module.launch(1) == [value]
        runs = front_end_runs()
        # These are enough for the launch to become native, and none of them is dear.
        for _ in range(LAUNCHES_PER_RECORDING + 1 if mode == "cpu" else 1):
            assert module.launch(1) == [value]
        assert front_end_runs() == runs


PROCESS = """
import sys
import program
for statement, size, count, expected in eval(sys.argv[1]):
    exec(statement, vars(program))
    for _ in range(count):
        assert program.launch(size) == expected, (statement, program.launch(size), expected)
print("terrazzo.frontend" in sys.modules)
"""


@pytest.mark.parametrize("seed", range(4))
def test_processes_that_edit_rebind_and_patch_share_a_cache(seed, tmp_path, python):
    """There are only two numbers, so a process often meets a state that another has left in the cache."""
    rng = random.Random(seed)
    names = rng.sample(list(ROUTES if seed % 2 else PLAIN), 3)
    on_disk = dict.fromkeys(names, 2)
    for _ in range(5):
        on_disk[rng.choice(names)] = rng.choice((2, 3))
        write_program(tmp_path, on_disk)
        now, statement, steps = dict(on_disk), "", []
        for _ in range(6):
            count = rng.choice((1, 1, LAUNCHES_PER_RECORDING + 1))
            steps.append((statement, rng.choice((1, 2)), count, list(now.values())))
            name = rng.choice(names)
            now[name] = rng.choice((2, 3))
            statement = change(name, now[name])
        python("-B", "-c", PROCESS, steps, TERRAZZO_CACHE_DIR=tmp_path / "cache")


def test_another_process_needs_no_front_end(tmp_path, python):
    write_program(tmp_path, dict.fromkeys(PLAIN, 2))
    steps = [("", 1, 1, [2] * len(PLAIN))]
    runs = [python("-c", PROCESS, steps, TERRAZZO_CACHE_DIR=tmp_path / "cache").stdout for _ in range(2)]
    assert runs == ["True\n", "False\n"]


def test_no_function_of_the_language_needs_the_front_end():
    assert [name for name in tl.__all__ if not Record([getattr(tl, name)]).steps] == []


def test_no_method_of_tensors_needs_the_front_end():
    record = Record()
    for name in dir(tl.tensor):
        if name[0] != "_":
            record.member(name)
    assert record.steps


@pytest.mark.parametrize("read", [lambda path: path.read_text(), lambda path: np.loadtxt(str(path))])
def test_a_launch_follows_a_file_that_a_builtin_reads(read, mode, tmp_path):
    @tl.core.builtin
    def scaled(x, _semantic=None):
        return x * int(read(tmp_path / "gain"))

    @terrazzo.jit
    def kernel(out):
        tl.store(out, scaled(tl.program_id(0) + 1))

    for gain in (2, 3, 2):
        (tmp_path / "gain").write_text(str(gain))
        kernel[(1,)](out := np.zeros(1))
        assert out[0] == gain


def test_a_change_that_leaves_the_code_alone_keeps_the_kernel(monkeypatch):
    @terrazzo.jit
    def kernel(out):
        tl.store(out, GAIN)

    first = kernel[(1,)](out := np.zeros(1))
    monkeypatch.setitem(globals(), "GAIN", tl.constexpr(2))
    assert kernel[(1,)](out) is first


def test_a_global_constant_that_is_assigned_to_is_an_error(monkeypatch):
    @terrazzo.jit
    def kernel(out):
        tl.store(out, GAIN)

    for _ in range(LAUNCHES_PER_RECORDING + 1):
        kernel[(1,)](out := np.zeros(1))
    monkeypatch.setattr(GAIN, "value", 5)
    with pytest.raises(RuntimeError, match="GAIN has changed"):
        kernel[(1,)](out)
    terrazzo.jit(kernel.fn)[(1,)](out)
    assert out[0] == 5


def test_a_closures_constant_that_is_assigned_to_is_an_error():
    gain = tl.constexpr(2)

    @terrazzo.jit
    def kernel(out):
        tl.store(out, gain)

    kernel[(1,)](np.zeros(1))
    gain.value = 5
    with pytest.raises(RuntimeError, match="gain has changed"):
        kernel[(1,)](np.zeros(1))


def test_plain_python_runs_again_only_if_guards_cannot_stand_for_it():
    calls = []

    @terrazzo.constexpr_function
    def double(n):
        calls.append(n)
        return 2 * n

    @terrazzo.jit
    def kernel(out):
        tl.store(out, double(4))

    for _ in range(3):
        kernel[(1,)](out := np.zeros(1))
    assert calls == [4] and out[0] == 8


@pytest.mark.parametrize("decorate", [terrazzo.constexpr_function, tl.core.builtin])
def test_what_a_helper_only_adds_to_does_not_set_other_variants_off(decorate):
    count, log, tally, lock = 0, [], {"calls": 0}, threading.Lock()

    @decorate
    def noted(n, _semantic=None):
        nonlocal count
        with lock:
            count += 1
        log.append(getattr(n, "value", n))
        tally["calls"] = tally.get("calls", 0) + 1
        print("compiling", n, file=sys.stderr)
        return n

    @terrazzo.jit
    def kernel(out, N: tl.constexpr):
        tl.store(out, noted(N))

    for n in (2, 3) * 3:
        kernel[(1,)](out := np.zeros(1), n)
        assert out[0] == n
    assert log == [2, 3] and count == tally["calls"] == 2


def test_a_change_beside_what_a_function_reads_needs_no_front_end(front_end_runs):
    state = {"block": 4, "step": 0}

    @terrazzo.constexpr_function
    def block():
        return state["block"]

    @terrazzo.jit
    def kernel(out):
        tl.store(out, block())

    for step in range(40):
        state.update(step=step, block=4 if step < 21 else 8)
        kernel[(1,)](out := np.zeros(1))
        assert out[0] == state["block"]
        assert step >= 21 or front_end_runs() == 1


@terrazzo.jit
def twice(x):
    return 2 * x


@terrazzo.jit
def square(x):
    return x * x


def test_helpers_that_take_turns_are_compiled_once():
    helper = twice

    @terrazzo.jit
    def kernel(out):
        tl.store(out, helper(3.0))

    first = {}
    for expected in (6, 9) * 3:
        helper = twice if expected == 6 else square
        compiled = kernel[(1,)](out := np.zeros(1))
        assert out[0] == expected and first.setdefault(expected, compiled) is compiled


def test_reading_a_class_guards_none_of_its_methods(front_end_runs):
    losses = []

    class Model:
        BLOCK = 4

        def __call__(self):
            kernel[(1,)](out := np.zeros(1))
            losses.append(out[0])
            return losses

    @terrazzo.jit
    def kernel(out):
        tl.store(out, Model.BLOCK)

    assert [Model()() for _ in range(3)][-1] == [4, 4, 4] and front_end_runs() == 1


def test_a_large_tensor_that_a_builtin_reads_is_guarded_without_being_read():
    torch = pytest.importorskip("torch")
    table = torch.zeros(5000)

    @tl.core.builtin
    def first(_semantic=None):
        return table[0].item()

    @terrazzo.jit
    def kernel(out):
        tl.store(out, first())

    with mock.patch.object(torch.Tensor, "tolist", autospec=True, side_effect=torch.Tensor.tolist) as reads:
        for table[0] in (2, 3):
            kernel[(1,)](out := np.zeros(1))
            assert out[0] == table[0]
    assert not reads.called


def test_a_replaced_method_of_tensors_is_followed(monkeypatch):
    @terrazzo.jit
    def kernel(out):
        tl.store(out, tl.load(out).abs())

    kernel[(1,)](np.zeros(1))
    monkeypatch.setattr(tl.tensor, "abs", tl.core.builtin(lambda _, _semantic=None: 7))
    for launched in (kernel, terrazzo.jit(kernel.fn)):  # the second finds the first one's reads on disk
        launched[(1,)](out := np.zeros(1))
        assert out[0] == 7


def test_a_ufunc_follows_its_helper_and_its_gradient_keeps_the_one_that_ran():
    torch = pytest.importorskip("torch")
    helper = twice

    @terrazzo.ufunc
    def apply(x):
        return helper(x)

    x = torch.full((4,), 3.0, requires_grad=True)
    for _ in range(40):
        before, plain = apply(x), apply(np.full(4, 3.0))
    helper = square
    assert plain.tolist() == [6] * 4 and apply(np.full(4, 3.0)).tolist() == apply(x).tolist() == [9] * 4
    assert torch.autograd.grad(before.sum(), x)[0].tolist() == [2] * 4
    assert torch.autograd.grad(apply(x).sum(), x)[0].tolist() == [6] * 4


@pytest.mark.parametrize("launches", [1, LAUNCHES_PER_RECORDING + 1])
def test_a_launch_follows_every_variable_that_affects_code(launches, monkeypatch):
    @terrazzo.jit
    def kernel(out):
        tl.store(out, 1)

    def fuses():
        return [kernel[(1,)](np.zeros(1)) for _ in range(launches)][-1].metadata.enable_fp_fusion

    assert fuses()
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert not fuses()
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    assert fuses()
    monkeypatch.setenv("TERRAZZO_DEFAULT_FP_FUSION", "0")
    assert not fuses()
    monkeypatch.delenv("TERRAZZO_DEFAULT_FP_FUSION")
    assert fuses()


def test_folding_ignores_the_threads_floating_point_mode(mode, tmp_path):
    torch = pytest.importorskip("torch")

    @terrazzo.jit
    def kernel(narrow, wide):
        tl.store(narrow, tl.full((), 1e-20, tl.float32) * 1e-20)
        tl.store(wide, tl.full((), 1e-310, tl.float64))

    narrow, wide = np.zeros(1, np.float32), np.zeros(1)
    with knobs.cache.scope():
        knobs.cache.dir = tmp_path
        torch.set_flush_denormal(True)
        try:
            kernel.warmup(narrow, wide, grid=(1,))
            assert np.float32(1e-20) * np.float32(1e-20) == 0, "the thread's own mode was not put back"
        finally:
            torch.set_flush_denormal(False)
    kernel[(1,)](narrow, wide)
    assert narrow[0] == np.float32(1e-20) * np.float32(1e-20) != 0 and wide[0] == 1e-310
