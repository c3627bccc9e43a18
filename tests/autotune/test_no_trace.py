"""A tuned launch leaves memory as one plain launch of the chosen config does."""

import collections
import gc
import mmap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import Config, autotune, heuristics
from terrazzo.runtime import Autotuner
from terrazzo.runtime.tuning import backups
from terrazzo.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.filterwarnings("error")

INT32 = tl.constexpr(tl.pointer_type(tl.int32))
Pair = collections.namedtuple("Pair", "source target")


@pytest.fixture(autouse=True)
def no_stored_results(monkeypatch):
    monkeypatch.setenv("TERRAZZO_CACHE_AUTOTUNING", "0")


@terrazzo.jit
def bump(source, target, n, step, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 64)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + i * step, tl.load(source + i * step, i < n) + BLOCK, i < n)


@terrazzo.jit
def partial_sums(source, target, n, step, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + tl.program_id(0) * step, tl.sum(tl.load(source + i, i < n)))


@terrazzo.jit
def append(source, target, n, step, BLOCK: tl.constexpr):
    """`source` is a counter, so trials that saw each other's counts would leave `target`."""
    tl.store(target + tl.atomic_add(source, 1), BLOCK)


@terrazzo.jit
def bump_pair(pair, unused, n, step, BLOCK: tl.constexpr):
    bump(pair[1][0], pair[1][1], n, step, BLOCK)


@terrazzo.jit
def bump_described(source, target, n, step, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK
    tl.make_tensor_descriptor(target, [n], [1], [BLOCK]).store([at], source.load([at]) + BLOCK)


@terrazzo.jit
def bump_listed(table, unused, n, step, BLOCK: tl.constexpr):
    bump(tl.load(table).to(INT32), tl.load(table + 1).to(INT32), n, step, BLOCK)


@terrazzo.jit
def append_listed(table, unused, n, step, BLOCK: tl.constexpr):
    append(tl.load(table).to(INT32), tl.load(table + 1).to(INT32), n, step, BLOCK)


def grid(meta):
    return (terrazzo.cdiv(meta["n"], meta["BLOCK"]),)


def blocks(*sizes, **options):
    return [Config({"BLOCK": size}, **options) for size in sizes or (4, 16)]


class LastWins:
    """A `do_bench` that runs each config twice."""

    def __init__(self, between=lambda: None):
        self.calls, self.between = 0, between

    def __call__(self, launch, quantiles):
        launch()
        self.between()
        launch()
        self.calls += 1
        return [1 / self.calls] * len(quantiles)


def fresh():
    return np.arange(128, dtype=np.int32)


def check(kernel, arguments, configs=None, wrap=lambda kernel: kernel, **settings):
    """`arguments(memory)` gives the launch's. The last config must be measured, and be all that shows."""
    configs, tuned, plain = configs or blocks(), fresh(), fresh()
    tuner = autotune(configs, ["n"], do_bench=LastWins(), **settings)(wrap(kernel))
    tuner[grid](*arguments(tuned))
    assert tuner.best_config is configs[-1] and len(tuner.configs_timings) == len(configs)
    given = arguments(plain)
    if hook := configs[-1].pre_hook:
        hook(dict(zip(kernel.arg_names, given, strict=False)) | configs[-1].kwargs)
    kernel[grid](*given, **configs[-1].kwargs)
    assert (plain != fresh()).any()
    np.testing.assert_array_equal(tuned, plain)


class Labelled(np.ndarray):
    pass


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_stand_in_has_the_attributes_of_its_tensor(library):
    def arguments(memory):
        part = memory[8:40]
        part = (
            part.view(Labelled)
            if library == "numpy"
            else pytest.importorskip("torch").from_numpy(memory)[8:40]
        )
        part.step = 2
        return part, part, 32

    tuned, plain = fresh(), fresh()
    stepped = heuristics({"step": lambda named: named["target"].step})(bump)
    autotune(blocks(), ["n"], do_bench=LastWins())(stepped)[grid](*arguments(tuned))
    stepped[grid](*arguments(plain), BLOCK=16)
    np.testing.assert_array_equal(tuned, plain)


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OnlyAddress:
    def __init__(self, array):
        self.array, self.dtype = array, array.dtype

    def data_ptr(self):
        return self.array.ctypes.data


strided = np.lib.stride_tricks.as_strided

VIEWS = {
    "in place": lambda x: (x, x, 128, 1),
    "two views": lambda x: (x[:], x.reshape(8, 16), 128, 1),
    "half": lambda x: (x[64:], x[64:], 64, 1),
    "beyond a view": lambda x: (x[8:9], x[8:10], 100, 1),
    "before a view": lambda x: (x[100:], x[100:], 50, -2),
    "an empty view": lambda x: (x, x[:0], 20, 1),
    "reversed": lambda x: (x[::-1], x[::-1], 128, -1),
    "expanded": lambda x: (x[4:], strided(x[4:], (8, 16), (0, 4)), 16, 1),
    "overlapping": lambda x: (x, strided(x, (8, 16), (4, 4)), 23, 1),
    "a memoryview": lambda x: (*[np.frombuffer(memoryview(x)[4:8], np.int32)] * 2, 100, 1),
    "reinterpreted": lambda x: (x, terrazzo.reinterpret(x.view(np.float32), tl.int32), 128, 1),
    "DLPack": lambda x: (OnlyDLPack(x[:4]), OnlyDLPack(x[:4]), 128, 1),
    "DLPack and NumPy": lambda x: (OnlyDLPack(x), x, 128, 1),
    "through DLPack": lambda x: (x[:0], np.from_dlpack(x[:4]), 128, 1),
    "data_ptr": lambda x: (OnlyAddress(x), OnlyAddress(x), 128, 1),
}


@pytest.mark.parametrize("views", VIEWS)
def test_views(views, company):
    if views == "through DLPack" and not np.from_dlpack(np.zeros(1)).flags.writeable:
        pytest.skip("needs a NumPy whose from_dlpack gives a writable array")
    check(bump, VIEWS[views])


def test_in_every_mode(mode, company):
    check(bump, VIEWS["in place"])
    check(bump, VIEWS["half"])


@pytest.mark.parametrize("start", [np.zeros, np.ones, np.arange])
def test_the_losers_stores_to_an_output_are_undone(start, company, monkeypatch):
    monkeypatch.setattr(backups, "_HOST_CHUNK", 24)
    monkeypatch.setattr(backups, "_SPOOLED", 48)
    sums, expected = start(40, dtype=np.int32), start(40, dtype=np.int32)
    autotune(blocks(), ["n"], do_bench=LastWins())(partial_sums)[grid](fresh(), sums, 128, 1)
    expected[:8] = fresh().reshape(8, 16).sum(1)
    np.testing.assert_array_equal(sums, expected)


def test_each_trial_sees_the_launchs_inputs(company):
    seen = []
    settings = {"post_hook": lambda named, exception: seen.append(int(named["source"][0]))}
    check(append, lambda x: (x[:1], x[1:], 128, 1), **settings)
    assert seen == [32, 32, 8, 8]


def test_tuples_and_descriptors(company):
    check(bump_pair, lambda x: ((1, Pair(x[8:], x[8:16])), None, 100, 1))

    def set_block(named):
        named["source"].block_shape = [named["BLOCK"]]

    def arguments(x):
        x = x[-x.ctypes.data % 16 // 4 :]
        return TensorDescriptor.from_tensor(x, [1]), x, 100, 1

    check(bump_described, arguments, blocks(pre_hook=set_block))


def test_the_default_measurement_cold_and_warm(company, tmp_path, monkeypatch):
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    for is_cold in (True, False):
        tuner, x = autotune(blocks(128, 4, 16), ["n"], cache_results=True)(bump), fresh()
        tuner[grid](x, x, 128, 1)
        assert hasattr(tuner, "bench_time") == is_cold
        np.testing.assert_array_equal(x, fresh() + tuner.best_config.kwargs["BLOCK"])


@pytest.mark.parametrize("kind", ["leaf", "inference", "slice", "expanded", "shared", "beside NumPy"])
@pytest.mark.parametrize("restored", [[], ["target"]])
def test_torch(kind, restored, company):
    torch = pytest.importorskip("torch")
    with torch.inference_mode(kind == "inference"):
        x = torch.arange(128.0, requires_grad=kind == "leaf")
    views = {"slice": lambda: x[:3], "expanded": lambda: x[:64].expand(5, 64), "shared": x.share_memory_}
    target = views.get(kind, lambda: x)()
    source = x.numpy()[:5] if kind == "beside NumPy" else x
    tuner = autotune(blocks(), ["n"], do_bench=LastWins(), restore_value=restored)(bump)
    tuner[grid](source, target, 128, 1)
    assert x.tolist() == [*range(16, 144)] and len(tuner.configs_timings) == 2
    assert kind == "inference" or x._version == 0


@pytest.mark.needs("linux")
def test_a_mapping_is_not_read_beyond_what_the_kernel_reads(company):
    memory = mmap.mmap(-1, 1 << 36, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    x = np.frombuffer(memory, np.int32)[:8]
    autotune(blocks(), ["n"], do_bench=LastWins())(bump)[grid](x, x, 16, 1)
    assert np.frombuffer(memory, np.int32, 17).tolist() == [16] * 16 + [0]


def test_hooks_of_configs(company):
    def clear(named):
        named["target"][:] = 0

    def count(named):
        named["source"][:4] += 1

    for loser in (4, 128):
        configs = [*blocks(loser, pre_hook=clear), *blocks(8, pre_hook=count), *blocks(16, pre_hook=count)]
        check(bump, lambda x: (x, x, 50, 1), configs)
        check(bump, lambda x: (x, np.zeros(50, np.int32), 50, 1), configs)


def test_the_users_settings_leave_other_arguments_guarded(company):
    spare = np.ones(4, np.int32)
    for settings in (
        {"restore_value": ["unused"]},
        {"reset_to_zero": ["unused"]},
        {"pre_hook": lambda named, reset_only=False: None, "post_hook": lambda named, exception: None},
    ):
        check(bump_pair, lambda x: ((1, (x, x)), spare, 128, 1), **settings)
    assert not spare.any()
    check(bump, VIEWS["beyond a view"], restore_value=["target"])


def test_layers(company):
    def inner(kernel):
        return autotune([Config({"step": 1}, None, None, None)], [])(heuristics({"n": lambda _: 100})(kernel))

    x = fresh()
    autotune(blocks(), [], do_bench=LastWins())(inner(bump))[grid](x, x)
    np.testing.assert_array_equal(x, fresh() + 16 * (fresh() < 100))

    x = fresh()  # the launch's arguments do not show what the kernel writes
    hidden = heuristics({"target": lambda _: x, "n": lambda _: 128, "step": lambda _: 1})(bump)
    autotune(blocks(), [], do_bench=LastWins())(hidden)[grid](x)
    np.testing.assert_array_equal(x, fresh() + 16)


@pytest.mark.parametrize("zeroed", [[], ["target"]])
def test_nested_autotuners(zeroed, company):
    inner = autotune(blocks(), [], reset_to_zero=zeroed, do_bench=LastWins())(bump)
    outer = autotune([Config({"step": k}, None, None, None) for k in (2, 1)], [], do_bench=LastWins())(inner)
    x, expected = fresh(), fresh() * (not zeroed)
    for _ in range(2):
        outer[grid](x, x, 64)
        expected[:64] += 16
        np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("shows_kernel", [True, False])
def test_a_wrapper_that_always_launches(shows_kernel, company):
    class Eager(terrazzo.KernelInterface):
        fn, arg_names = bump if shows_kernel else None, bump.arg_names

        def run(self, *args, grid, warmup, **kwargs):
            return bump[grid](*args, **kwargs)

    check(bump, VIEWS["in place"], wrap=lambda _: Eager())


def test_subclasses(company):
    class OwnBench(Autotuner):
        def _bench(self, *args, config, **meta):
            self.fn.run(*args, **meta, **config.all_kwargs())
            return -config.kwargs["BLOCK"]

    class OwnSearch(Autotuner):
        def run(self, *args, **kwargs):
            best = min(self.configs, key=lambda config: self._bench(*args, config=config, **kwargs))
            return self.fn.run(*args, **kwargs, **best.all_kwargs())

    for kind in (OwnBench, OwnSearch):
        x = fresh()
        kind(bump, bump.arg_names, blocks(), ["n"], None, None, do_bench=LastWins())[grid](x, x, 128, 1)
        np.testing.assert_array_equal(x, fresh() + 16)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_tuning_that_ends_early(error, company):
    def fail():
        raise error

    x = fresh()
    with pytest.raises(error):
        autotune(blocks(), ["n"], do_bench=LastWins(fail))(bump)[grid](x, x, 128, 1)
    np.testing.assert_array_equal(x, fresh())


@pytest.mark.parametrize("stop", [64, 128])
@pytest.mark.parametrize("in_place", [True, False])
def test_another_thread_keeps_what_it_writes_meanwhile(stop, in_place):
    x, expected = fresh(), fresh()

    def write():
        x[64:] += 1

    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()
        tuner = autotune(blocks(), ["n"], do_bench=LastWins(lambda: other.submit(write).result()))(bump)
        tuner[grid](x[:stop] if in_place else fresh(), x[:stop], 64, 1)
    expected[:64] += 16
    expected[64:] += 2
    np.testing.assert_array_equal(x, expected)


def test_threads_tune_on_parts_of_one_array():
    x, together = fresh(), threading.Barrier(2, timeout=60)

    def tune(part):
        autotune(blocks(), [], do_bench=LastWins(together.wait))(bump)[grid](part, part, 64, 1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(tune, x.reshape(2, 64)))
    np.testing.assert_array_equal(x, fresh() + 16)


def table_of(*arrays):
    return np.array([array.ctypes.data for array in arrays], np.int64)


@pytest.mark.parametrize("architecture", [None, "sm80", "gfx942"])
def test_a_kernel_with_a_pointer_table_is_timed_in_a_dry_run(architecture, simulate):
    if architecture:
        pytest.importorskip("terrazzo_nvidia" if architecture == "sm80" else "terrazzo_amd")
        simulate(architecture)
    check(bump_listed, lambda x: (table_of(x, x), x if architecture else None, 128, 1))
    assert not any("dry_run" in key for key in bump_listed.device_caches[0][0])


def test_a_kernel_that_follows_its_untraced_writes_is_not_tried(tmp_path, monkeypatch):
    monkeypatch.setenv("TERRAZZO_CACHE_DIR", str(tmp_path))
    tuner, x = autotune(blocks(128, 16), ["n"], cache_results=True)(append_listed), np.zeros(4, np.int32)
    with pytest.warns(RuntimeWarning, match="first config that fits, untimed: .* cannot be traced"):
        tuner[grid](table_of(x, x[1:]), None, 128, 1)
    assert x.tolist() == [1, 128, 0, 0]
    assert not list(tmp_path.rglob("timings.json"))


@pytest.mark.parametrize("steered", ["address", "mask", "branch", "loop"])
def test_what_a_dry_run_would_misread_rules_it_out(steered):
    @terrazzo.jit
    def follow(table, x, n, STEERED: tl.constexpr, BLOCK: tl.constexpr):
        listed = tl.load(table).to(INT32)
        tl.store(listed, 1)
        seen = tl.load(listed)
        if STEERED == "address":
            tl.store(x + seen, 1)
        elif STEERED == "mask":
            tl.store(x, 1, seen < 5)
        elif STEERED == "branch":
            if seen < 5:
                tl.store(x, 1)
        else:
            for i in range(seen):
                tl.store(x + i, 1)

    index, x = np.int32([1 << 30]), np.zeros(2, np.int32)
    with pytest.warns(RuntimeWarning, match="untimed"):
        autotune(blocks(), [])(follow)[(1,)](table_of(index), x, 1, steered)
    assert x.sum() == index[0] == 1


def test_with_no_memory_for_a_copy(company, monkeypatch):
    monkeypatch.setattr(backups.system, "free_memory", lambda: 0)
    check(bump, VIEWS["in place"])
    x = fresh()
    with pytest.warns(RuntimeWarning, match="lack of memory"):
        autotune(blocks(64, 4), ["n"])(append)[grid](x, x[1:], 128, 1)
    assert x.tolist() == [2, 64, 64, *range(3, 128)]


@pytest.mark.needs("linux")
def test_large_inputs_and_outputs_cost_no_memory(python, write):
    program = """
        import resource, threading, numpy as np, terrazzo, terrazzo.language as tl

        @terrazzo.jit
        def copy(x, y, BLOCK: tl.constexpr):
            i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(y + i, tl.load(x + i))

        def tune(x, y):
            configs = [terrazzo.Config({"BLOCK": size}) for size in (256, 512)]
            tuner = terrazzo.autotune(configs, [], do_bench=lambda launch, quantiles: launch() or 1)(copy)
            tuner[lambda meta: (y.size // meta["BLOCK"],)](x, y)
            assert len(tuner.configs_timings) == 2 and y[-1] == y.size - 1
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

        x, y = np.arange(1 << 24, dtype=np.int32), np.full(1 << 24, 7, np.int32)
        before = tune(x, y[:1024])
        y[:] = 7
        tune(x, y), tune(x, y), tune(x, y[:-512])
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        print(tune(x, y) - before)
    """
    assert int(python(write("large.py", program)).stdout) < 32  # MiB, of 64 in each array


def test_trials_print_nothing(capfd):
    @terrazzo.jit
    def report(x, BLOCK: tl.constexpr):
        tl.device_print("block", BLOCK)

    tuner = autotune(blocks(), [], do_bench=LastWins())(report)
    tuner[(1,)](fresh())
    assert capfd.readouterr().out.split() == ["pid", "(0,", "0,", "0)", "idx", "()", "block:", "16"]


def test_an_empty_grid_chooses_nothing():
    tuner, x = autotune(blocks(), [], do_bench=LastWins())(bump), fresh()
    tuner[grid](x, x, 0, 1)
    tuner[(3, 0)](x, x, 128, 1)
    assert not tuner.cache and not tuner.do_bench.calls
    tuner[lambda meta: (8 // meta["BLOCK"],)](x, x, 8, 1)  # a config that runs nothing would be the fastest
    assert tuner.best_config.kwargs["BLOCK"] == 4 and tuner.do_bench.calls == 1


@pytest.mark.parametrize("sizes", [(4, 16), (4, 8, 16, 128), (128, 256, 512, 1024)])
@pytest.mark.parametrize("settings", [{}, {"restore_value": ["target"]}, {"key": ["source"]}], ids=str)
def test_arguments_are_freed_without_the_collector(sizes, settings, company):
    tuner, x = autotune(blocks(*sizes), **{"key": []} | settings, do_bench=LastWins())(bump), fresh()
    alive = weakref.ref(x)
    gc.disable()
    try:
        try:
            tuner[grid](terrazzo.reinterpret(x, tl.int32), x, 128, 1)
        except terrazzo.CompilationError:
            assert sizes[0] > 64
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_a_future_that_failed_keeps_no_argument():
    x = fresh()
    alive = weakref.ref(x)
    gc.disable()
    try:
        with ThreadPoolExecutor(1) as pool, terrazzo.AsyncCompileMode(pool, ignore_errors=True):
            future = bump.warmup(x, x, 128, 1, 128, grid=(1,))

        def use(argument):
            with pytest.raises(terrazzo.CompilationError):
                future.result()

        use(x)
        del x
        assert alive() is None
    finally:
        gc.enable()
