"""The autotuner's choices and side effects. Times come from scripts, not from a clock."""

import copy
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import Config, autotune, heuristics, knobs
from terrazzo.runtime import Autotuner
from terrazzo.runtime.autotuner import AutotunerError
from terrazzo.testing import fresh_triton_cache  # noqa: F401

pytestmark = pytest.mark.usefixtures("fresh_triton_cache")


@terrazzo.jit
def add_block(x, n, BLOCK: tl.constexpr):
    """The result shows which config ran, and how many times."""
    tl.static_assert(BLOCK <= 64, "the block is too large")
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n) + BLOCK, i < n)


def grid(meta):
    return (terrazzo.cdiv(meta["n"], meta["BLOCK"]),)


def blocks(*sizes, **options):
    return [Config({"BLOCK": size}, **options) for size in sizes]


class Script:
    """A `do_bench` that runs each trial twice, and reports the times that it was given."""

    def __init__(self, *times):
        self.times, self.calls = times, 0

    def __call__(self, launch, quantiles):
        launch()
        launch()
        self.calls += 1
        return [self.times[(self.calls - 1) % len(self.times)]] * len(quantiles)


def launch(tuner, n=20, dtype=np.int32, start=0):
    """The one value that the launch leaves in every element."""
    x = np.full(n, start, dtype)
    tuner[grid](x, n)
    (value,) = set(x.tolist())
    return value


def tuned(configs, *times, kernel=add_block, **settings):
    return autotune(configs, ["n"], restore_value=["x"], do_bench=Script(*times), **settings)(kernel)


def test_the_fastest_config_is_chosen_once_for_each_key_and_dtype(mode):
    tuner = tuned(blocks(4, 8, 16), 3, 1, 2)
    assert [launch(tuner), launch(tuner)] == [8, 8]
    assert tuner.do_bench.calls == 3
    assert tuner.best_config is tuner.configs[1]
    assert [times[0] for times in tuner.configs_timings.values()] == [3, 1, 2]
    launch(tuner, n=21), launch(tuner, dtype=np.float32)
    assert list(tuner.cache) == [(20, "int32"), (21, "int32"), (20, "float32")]


def test_the_default_measurement_leaves_no_trace(mode):
    tuner = autotune(blocks(4, 8, 16, 32, 128), ["n"], restore_value=["x"])(add_block)
    assert launch(tuner, start=100) == 100 + tuner.best_config.kwargs["BLOCK"]


def test_reset_to_zero_acts_the_same_whether_or_not_results_were_stored(mode):
    for trials in (2, 0):
        tuner = autotune(blocks(4, 8), ["n"], reset_to_zero=["x"], do_bench=Script(2, 1))(add_block)
        assert [launch(tuner, start=100), launch(tuner, start=100)] == [8, 108]
        assert tuner.do_bench.calls == trials


def test_restoring_is_invisible_to_autograd():
    torch = pytest.importorskip("torch")
    x = torch.ones(20, requires_grad=True)
    tuned(blocks(4, 8), 2, 1)[grid](terrazzo.reinterpret(x, tl.float32), 20)
    tuned(blocks(4, 16), 2, 1)[grid](x=x, n=20)
    assert x.tolist() == [25] * 20
    assert x._version == 0


def test_configs_that_do_not_fit_are_skipped(mode):
    seen = []
    tuner = autotune(
        blocks(128, 8),
        ["n"],
        do_bench=Script(5),
        pre_hook=lambda named, reset_only=False: named["x"].fill(0),
        post_hook=lambda named, exception: seen.append((named["BLOCK"], type(exception).__name__)),
    )(add_block)
    assert launch(tuner) == 8
    assert seen == [(128, "CompileTimeAssertionFailure"), (8, "NoneType"), (8, "NoneType")]
    assert tuner.configs_timings[tuner.configs[0]][0] == math.inf


def test_when_no_config_fits_the_launch_says_why(mode):
    tuner = autotune(blocks(128, 256), ["n"])(add_block)
    with pytest.raises(terrazzo.CompilationError, match="the block is too large"):
        launch(tuner)


def test_an_interrupted_trial_restores_its_arguments():
    class Interrupting(terrazzo.KernelInterface):
        fn, arg_names = add_block, add_block.arg_names

        def run(self, *args, **kwargs):
            add_block.run(*args, **kwargs)
            raise KeyboardInterrupt

    tuner, x = tuned(blocks(4, 8), 1, kernel=Interrupting()), np.zeros(20, np.int32)
    with pytest.raises(KeyboardInterrupt):
        tuner[grid](x, 20)
    assert not x.any() and not tuner.cache and tuner.nargs is None


def test_gpu_options_do_not_multiply_the_work_on_a_cpu():
    configs = [c for warps in (2, 4, 8) for c in blocks(4, 8, num_warps=warps, num_stages=warps)]
    tuner = tuned(configs, 2, 1)
    assert launch(tuner) == 8
    assert list(tuner.configs_timings) == configs[:2]
    tuner = tuned(configs[::2], 1)
    assert (launch(tuner), tuner.do_bench.calls) == (4, 0)


def test_an_option_that_the_kernel_reads_counts():
    @terrazzo.jit
    def kernel(x, n, BLOCK: tl.constexpr, num_warps: tl.constexpr):
        add_block(x, n, BLOCK)

    tuner = tuned(blocks(4, num_warps=2) + blocks(4, num_warps=8), 2, 1, kernel=kernel)
    launch(tuner)
    assert tuner.best_config.num_warps == 8


def test_the_budget_ends_tuning_once_a_config_has_run(monkeypatch):
    monkeypatch.setenv("TERRAZZO_AUTOTUNE_BUDGET", "0")
    tuner = tuned(blocks(128, 4, 8), 2, 1)
    assert (launch(tuner), tuner.do_bench.calls) == (4, 1)


def test_a_budget_of_zero_compiles_one_config(monkeypatch):
    monkeypatch.setenv("TERRAZZO_AUTOTUNE_BUDGET", "0")
    compiled = []
    with knobs.compilation.scope():
        knobs.compilation.listener = lambda src, **_: compiled.append(src.constants[2,])
        assert launch(autotune(blocks(4, 8, 16), ["n"])(terrazzo.jit(add_block.fn))) == 4
    assert compiled == [4]


def test_short_tunings_share_workers_once_they_add_up(monkeypatch):
    class Workers(ThreadPoolExecutor):
        max_workers, jobs = 2, 0

        def submit(self, *call):
            self.jobs += 1
            return super().submit(*call)

    with Workers(1) as workers:
        monkeypatch.setattr("terrazzo.host.workers.compile_workers", lambda: workers)
        monkeypatch.setattr("terrazzo.runtime.tuning.choice.Choice._configs_so_far", 0)
        for sizes, jobs in ((4, 8), 0), ((16, 32), 2):
            assert launch(tuned(blocks(*sizes), 2, 1, kernel=terrazzo.jit(add_block.fn))) == sizes[1]
            assert workers.jobs == jobs


def test_pruning():
    def small_enough(configs, named, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] <= named["n"]]

    pruning = {"early_config_prune": small_enough, "perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 2}
    tuner = tuned(blocks(2, 4, 8, 16, 32), 2, 1, prune_configs_by=pruning)
    assert launch(tuner) == 8
    assert [config.kwargs["BLOCK"] for config in tuner.configs_timings] == [16, 8]
    assert (launch(tuner, n=3), tuner.do_bench.calls) == (2, 2)
    with pytest.raises(AutotunerError, match="after pruning"):
        launch(tuner, n=1)


def test_warmup_compiles_and_neither_runs_nor_chooses(mode):
    tuner = tuned(blocks(4, 8), 2, 1)
    kernels = tuner.warmup(np.int32, 20, grid=grid)
    assert [kernel.src.constants[2,] for kernel in kernels] == [4, 8]
    heuristics({})(tuner).warmup(np.int32, 20, grid=grid)
    assert not tuner.cache and not tuner.do_bench.calls


def test_heuristics_see_the_config_and_each_other(mode):
    rules = {"n": lambda named: named["x"].size, "BLOCK": lambda named: named["BLOCK"] * named["n"] // 10}
    tuner, x = tuned(blocks(4, 8), 2, 1, kernel=heuristics(rules)(add_block)), np.zeros(20, np.int32)
    tuner[grid](x)
    assert x.tolist() == [16] * 20


def test_a_configs_hook_precedes_each_of_its_launches():
    configs = [Config({"BLOCK": size}, pre_hook=lambda named: named["x"].fill(50)) for size in (4, 8)]
    for trials in (2, 0):
        tuner = tuned(configs, 2, 1)
        assert [launch(tuner), launch(tuner), tuner.do_bench.calls] == [58, 58, trials]


def test_the_listener_and_the_printed_report(capsys):
    events = []
    with knobs.autotuning.scope():
        knobs.autotuning.listener = lambda **event: events.append(event)
        knobs.autotuning.print = True
        for _ in range(2):
            launch(tuned(blocks(4, 8), 2, 1))
    assert [(event["cache_hit"], event["duration"] is None) for event in events] == [
        (False, False),
        (True, True),
    ]
    assert {(event["fn"], event["key"], event["best_config"]) for event in events} == {
        (add_block, (20, "int32"), Config({"BLOCK": 8}))
    }
    assert capsys.readouterr().out.count("best config selected: BLOCK: 8,") == 1


def test_stored_results_serve_only_the_same_question(monkeypatch):
    def trials(configs, **settings):
        tuner = tuned(configs, 2, 1, **settings)
        launch(tuner)
        return tuner.do_bench.calls

    assert [trials(blocks(4, 8)), trials(blocks(4, 8)), trials(blocks(8, 4))] == [2, 0, 2]
    monkeypatch.setenv("TERRAZZO_CACHE_AUTOTUNING", "0")
    assert [trials(blocks(4, 8)), trials(blocks(4, 8), cache_results=True)] == [2, 0]
    monkeypatch.setenv("TERRAZZO_NUM_THREADS", "13")
    assert trials(blocks(4, 8), cache_results=True) == 2


def test_the_next_process_tunes_nothing_until_the_kernel_changes(python, write):
    program = """
        import numpy as np, terrazzo, terrazzo.language as tl

        @terrazzo.autotune([terrazzo.Config({"N": 2**i}) for i in range(5)], key=[])
        @terrazzo.jit
        def fill(x, N: tl.constexpr):
            tl.store(x + tl.arange(0, N), VALUE)

        terrazzo.knobs.autotuning.listener = lambda cache_hit, **_: print(cache_hit)
        fill[(1,)](np.zeros(16))
        print(fill.best_config)
    """
    first, second, third = (python(write("tune.py", program.replace("VALUE", v))).stdout for v in "112")
    assert first.startswith("False") and third.startswith("False")
    assert second == first.replace("False", "True")


def test_threads_tune_different_keys_at_once_and_each_key_once():
    together, trials = threading.Barrier(2, timeout=60), []

    def do_bench(trial, quantiles):
        together.wait()
        trial()
        trials.append(tuner.nargs["n"])
        return [1, 1, 1]

    tuner = autotune(blocks(4, 8), ["n"], restore_value=["x"], do_bench=do_bench)(add_block)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda n: launch(tuner, n, start=n), [20, 30] * 3)) == [24, 34] * 3
    assert sorted(trials) == [20, 20, 30, 30]


def test_a_subclass_can_replace_the_measurement():
    class PreferLarge(Autotuner):
        def _bench(self, *args, config, **meta):
            return self.nargs["n"] / config.kwargs["BLOCK"]

    assert launch(PreferLarge(add_block, add_block.arg_names, blocks(4, 16, 8), ["n"], None, None)) == 16


def test_a_subclass_can_replace_the_search():
    class Own(Autotuner):
        def run(self, *args, **kwargs):
            self.nargs = dict(zip(self.arg_names, args, strict=False))
            self.times = [self._bench(*args, config=c, **kwargs)[0] for c in self.prune_configs(kwargs)]

    tuner = Own(add_block, add_block.arg_names, blocks(4, 128), ["n"], None, ["x"])
    assert launch(tuner) == 0
    assert 0 < tuner.times[0] < tuner.times[1] == math.inf
    assert tuner.base_fn is add_block.fn


def test_configs_are_values():
    config = Config({"A": 2, "B": [1, 2]}, num_warps=8, maxnreg=64)
    assert config.all_kwargs() == {
        "A": 2,
        "B": [1, 2],
        "num_warps": 8,
        "num_ctas": 1,
        "num_stages": 3,
        "maxnreg": 64,
    }
    assert len({config, copy.deepcopy(config), Config({"B": [1, 2], "A": 2}, 8, maxnreg=64)}) == 1
    assert Config({"A": 2}) != Config({"A": 2.0})


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="put @jit below it"):
        autotune(blocks(4), ["n"])(add_block.fn)
    with pytest.raises(AutotunerError, match="no parameter 'y'"):
        launch(autotune(blocks(4, 8), ["n"], reset_to_zero=["y"])(add_block))
    with pytest.raises(AutotunerError, match="the argument `n`, of type int"):
        launch(autotune(blocks(4, 8), ["n"], restore_value=["n"])(add_block))
    with pytest.raises(ValueError, match="BLOCK must come either from the launch or from a config"):
        tuned(blocks(4, 8), 1)[grid](np.zeros(4), 4, BLOCK=4)
    with pytest.raises(TypeError, match="num_warps must come either from the launch or from a config"):
        tuned(blocks(4), 1)[grid](np.zeros(4), 4, num_warps=2)


def test_a_config_may_hold_what_cannot_be_hashed():
    @terrazzo.jit
    def put(x, SIZES: tl.constexpr):
        tl.store(x, SIZES["block"])

    configs = [Config({"SIZES": {"block": size}}) for size in (4, 8)]
    tuned(configs, 2, 1, kernel=put)[(1,)](x := np.zeros(1))
    assert x[0] == 8


def test_a_hot_kernel_keeps_following_its_key():
    tuner = tuned(blocks(4, 8), 2, 1, 1, 2)
    assert [(launch(tuner, n=20), launch(tuner, n=30)) for _ in range(200)] == [(8, 4)] * 200
