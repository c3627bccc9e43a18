"""`terrazzo run --compile-for`, run as a user runs it."""

import importlib.util
import json
import re
import shutil

import pytest

KERNELS = """
    import numpy as np
    import triton
    import triton.language as tl

    def backend():
        return triton.runtime.driver.active.get_current_target().backend

    def prune(configs, arguments, **_):
        return [config for config in configs if backend() != "cuda" or config.num_warps > 1]

    # Only AMD knows one option, only NVIDIA another, and 32 waves of 64 lanes are too many.
    @triton.autotune(
        [
            triton.Config({"N": 32, "schedule_hint": "none", "ptx_options": ""}, num_warps=1),
            triton.Config({"N": 32, "schedule_hint": "none", "ptx_options": ""}, num_warps=32),
            triton.Config({"N": 64}, num_warps=4),
        ],
        key=[],
        prune_configs_by={"early_config_prune": prune},
        do_bench=lambda launch, quantiles: [1.0] * 3,
    )
    @triton.heuristics({"EVEN": lambda arguments: arguments["rows"] % arguments["N"] == 0})
    @triton.jit
    def square(a, out, rows, N: tl.constexpr, EVEN: tl.constexpr):
        i, k = tl.arange(0, N)[:, None], tl.arange(0, 32)[None, :]
        x = tl.load(a + i * 32 + k, EVEN | (i < rows), 0.0)
        tl.store(out + i * 32 + i.T, tl.dot(x, x.T), (i < rows) & (i.T < rows))

    @triton.jit
    def fill(x, value, STEP: tl.constexpr = 1):
        tl.static_assert(STEP > 0)
        tl.store(x + STEP * tl.arange(0, 4), value)

    def filled(value, **options):
        fill[(1,)](x := np.zeros(4, np.float32), value, **options)
        assert (x == value).all()
"""


@pytest.fixture
def run(python, write, tmp_path):
    write("kernels.py", KERNELS)

    def run(*words, **variables):
        variables = {"TERRAZZO_CACHE_DIR": tmp_path / "cache", "TERRAZZO_INTERPRET": 0} | variables
        return python("-m", "terrazzo", "run", *words, **variables)

    return run


@pytest.fixture
def _plugins():
    pytest.importorskip("terrazzo_amd")
    pytest.importorskip("terrazzo_nvidia")


def launches(path):
    return json.loads(path.read_text())["launches"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--compile-for", "sm91"], 1, "unknown architecture 'sm91'"),
        (["--compile-for=gfx942"], 1, "the plugin 'amd' is"),
        (["--compile-for", "x86-64-v3@few"], 1, "a number of multiprocessors"),
        (["--compile-for", "x86-64-v3", "--report", "absent/fit.json"], 1, "absent"),
        (["--save-cache", "warm"], 2, "--save-cache needs --compile-for"),
    ],
)
def test_a_mistake_is_found_before_the_program_starts(run, words, status, message):
    done = run(*words, "-c", "print('started')", status=status, TERRAZZO_DISABLE_PLUGINS="amd")
    assert message in done.stderr
    assert not done.stdout


@pytest.mark.usefixtures("_plugins")
@pytest.mark.needs("ptxas")
def test_a_grid_that_is_too_large_does_not_fit(run):
    code = """if True:
        from kernels import fill, np
        for grid in [(1, 65535), lambda _: (1, 65536), (0, 1 << 20)]:
            fill[grid](np.zeros(4, np.float32), 1.0)
    """
    done = run("--compile-for", "sm90,gfx942", "-c", code, status=1)
    assert "the grid (1, 65536, 1) of fill is too large" in done.stderr
    assert done.stderr.count("is too large") == 1
    assert done.stderr.endswith("Does not fit on sm90: fill\n")


@pytest.mark.usefixtures("_plugins")
@pytest.mark.needs("ptxas")
def test_every_config_is_reported_and_saved(run, write, tmp_path):
    write(
        "main.py",
        """
        import terrazzo
        from kernels import np, square

        def listen(metadata, cache_hit, **_):
            if not cache_hit and terrazzo.knobs.runtime.simulate:
                print("compiled", metadata["name"])

        terrazzo.knobs.compilation.listener.add(listen)
        a, out = np.ones((32, 32), np.float16), np.zeros((32, 32), np.float32)
        square[(1,)](a, out, 32)
        print(out.min(), out.max())
        """,
    )
    saving = "--report", "fit.json", "--save-cache", "warm", "--save-bundle", "all.tzb"
    done = run("--compile-for", "sm90,gfx942", *saving, "main.py")
    assert done.stdout == "32.0 32.0\n"
    assert re.search(r"square +sm90 +2/2 .* wgmma\.m64n\d+k16\.f32\.f16\.f16\n", done.stderr)
    assert re.search(r"square +gfx942 +2/3 .* mfma\.f32\.32x32x8f16\n", done.stderr)
    assert re.search(r"loses configs on gfx942:\n .*num_warps=32.*2048", done.stderr)
    nvidia, amd = launches(tmp_path / "fit.json")
    assert [(x["threads"], x["arguments"]["EVEN"]) for x in nvidia["configs"]] == [
        (1024, "True"),
        (128, "False"),
    ]
    assert [(x["threads"], bool(x["refused"])) for x in amd["configs"]] == [
        (64, False),
        (None, True),
        (256, False),
    ]

    shutil.move(tmp_path / "warm", tmp_path / "moved")
    for arch in ("sm90", "gfx942"):
        simulated = {"TERRAZZO_SIMULATE": 1, "TERRAZZO_OVERRIDE_ARCH": arch, "TERRAZZO_CACHE_DIR": "moved"}
        assert run("main.py", **simulated).stdout == "32.0 32.0\n"
    code = """if True:
        import numpy as np, terrazzo
        a, out = np.ones((32, 32), np.float16), np.zeros((32, 32), np.float32)
        terrazzo.aot.load("all.tzb")["square"][(1,)](a, out, 32, N=64)
        assert (out == 32).all()
    """
    run("-c", code, **simulated)


@pytest.mark.usefixtures("_plugins")
def test_a_misfit_in_a_child_fails_a_run_of_pytest(run, write, tmp_path):
    write(
        "test_it.py",
        """
        import subprocess, sys, pytest, triton
        from kernels import filled

        def test_an_error_that_is_expected():
            with pytest.raises(triton.CompilationError):
                filled(2.0, STEP=0)

        def test_a_child_that_ends_abruptly():
            code = "import kernels, os; kernels.filled(3.0, num_warps=32); os._exit(0)"
            subprocess.run([sys.executable, "-c", code], check=True)
        """,
    )
    words = "--compile-for", "gfx1100", "--compile-for", "gfx942", "--report", "fit.json", "-m", "pytest"
    done = run(*words, status=1, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    assert "2 passed" in done.stdout
    assert done.stderr.endswith("\nDoes not fit on gfx942: fill\n")
    assert [(x["arch"], x["fits"]) for x in launches(tmp_path / "fit.json")] == [
        ("gfx1100", True),
        ("gfx942", False),
    ]


@pytest.mark.usefixtures("_plugins")
def test_the_programs_status_survives_and_namesakes_share_a_bundle(run, write):
    write("twin.py", KERNELS.replace("4), value)", "4), value + 0 * value)"))
    code = (
        "import kernels, twin; kernels.filled(2.0); twin.filled(2.0); twin.filled(2.0, num_warps=32); exit(7)"
    )
    done = run("--compile-for", "gfx942", "--save-bundle", "all.tzb", "--profile", "-c", code, status=7)
    assert "Does not fit on gfx942: fill" in done.stderr
    assert "all.tzb also has fill.2" in done.stderr
    assert "Perfetto" in done.stderr


@pytest.mark.usefixtures("_plugins")
@pytest.mark.needs("ptxas")
def test_hooks_shape_a_descriptor_for_each_config(run, write):
    """It is also the first job of a compile worker, which has yet to import the ops of descriptors."""
    write(
        "main.py",
        """
        import numpy as np, triton
        from triton.tools.tensor_descriptor import TensorDescriptor

        def shape(arguments):
            arguments["d"].block_shape = [arguments["ROWS"], 16]

        @triton.autotune([triton.Config({"ROWS": rows}, pre_hook=shape) for rows in (8, 16)], key=[])
        @triton.jit
        def increment(d, ROWS: triton.language.constexpr):
            d.store([0, 0], d.load([0, 0]) + 1)

        increment[(1,)](TensorDescriptor.from_tensor(x := np.zeros((8, 16), np.float32), [1, 16]))
        assert (x == 1).all()
        """,
    )
    assert re.search(r"increment +sm90 +2/2", run("--compile-for", "sm90", "main.py").stderr)


@pytest.mark.usefixtures("_plugins")
@pytest.mark.needs("ptxas")
def test_a_torch_program_is_shown_each_chip(run, write):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    write(
        "main.py",
        """
        import torch
        from kernels import backend, fill

        gpu = torch.cuda.get_device_properties(0)
        print(backend(), torch.cuda.get_device_capability(), gpu.multi_processor_count, gpu.warp_size)
        fill[(1,)](torch.zeros(4, device="cuda"), 2.0, num_warps=16 if torch.version.hip else 32)
        """,
    )
    done = run("--cuda-as-cpu", "--compile-for", "sm120@170,gfx942", "--per-chip", "main.py")
    assert done.stdout == "cuda (12, 0) 170 32\nhip (9, 4) 4 64\n"
    assert done.stderr.endswith("Every launch fits on sm120, gfx942.\n")
