"""The `terrazzo` command, run as a user runs it."""

import json
import re

import pytest

KERNELS = """
    import triton
    import triton.language as tl

    print("imported")

    def describe(grid, kernel, arguments):
        return {"flops32": arguments["n"], "bytes": 8 * arguments["n"]}

    @triton.heuristics({"BLOCK": lambda arguments: 64})
    @triton.jit(launch_metadata=describe)
    def scale(x, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr = 3.0):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + i, tl.load(x + i, i < n) * FACTOR, i < n)

    @triton.jit
    def broken(x):
        tl.store(x, missing)
"""


@pytest.fixture
def terrazzo(python, write, tmp_path):
    write("kernels.py", KERNELS)
    return lambda *args, **kwargs: python(
        "-m", "terrazzo", *args, TERRAZZO_CACHE_DIR=tmp_path / "cache", **kwargs
    )


def test_a_wrong_command_line_exits_with_2(terrazzo):
    assert "COMMAND" in terrazzo(status=2).stderr
    assert "name a script" in terrazzo("run", "--profile", status=2).stderr
    assert "terrazzo run -m pytest" in terrazzo("run", "--help").stdout


@pytest.mark.parametrize("program", [["tool.py"], ["-m", "tool"], ["--", "tool.py"]])
def test_run_behaves_as_python_does(terrazzo, write, program):
    write("tool.py", "import sys, triton; print(__name__, sys.argv[1:], triton.__version__); sys.exit(7)")
    done = terrazzo("run", *program, "--profile", "-h", "--", "a b", status=7)
    assert done.stdout == "__main__ ['--profile', '-h', '--', 'a b'] 3.9.0\n"


def test_the_profile_covers_child_processes_and_a_crash(terrazzo, write, tmp_path, mode):
    write(
        "main.py",
        """
        import os, subprocess, sys, numpy, kernels

        for _ in range(3):
            kernels.scale[(16,)](numpy.ones(1000, "float32"), 1000)
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, "main.py", "child"], check=True)
            os._exit(5)
        """,
    )
    report = terrazzo("run", "--trace", "t.json", "main.py", status=5).stderr
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    launches = [event for event in events if event["cat"] == "launch"]
    assert len(launches) == 6 and len({event["pid"] for event in launches}) == 2
    assert {(event["ph"], event["name"]) for event in launches} == {("X", "scale")}

    calls, total, mean, compiling, gflops, gbytes = re.search(r"^scale (.*)", report, re.MULTILINE)[1].split()
    microseconds = sum(event["dur"] for event in launches)
    expected = [6, microseconds / 1e3, microseconds / 6, 6 / microseconds, 48 / microseconds]
    assert [float(cell) for cell in (calls, total, mean, gflops, gbytes)] == pytest.approx(expected, rel=0.01)
    if mode == "cpu":
        compiles = [event for event in events if event["cat"] == "compile"]
        assert sorted(event["name"] for event in compiles) == ["compile scale", "load scale"]
        assert float(compiling) == pytest.approx(sum(event["dur"] for event in compiles) / 1e3, rel=0.01)


def test_targets(terrazzo):
    plugins = {plugin["name"]: plugin for plugin in json.loads(terrazzo("targets", "--json").stdout)}
    assert plugins["cpu"]["status"] == "ready" and plugins["cpu"]["device"]["backend"] == "cpu"
    assert "x86-64-v3" in plugins["cpu"]["architectures"]
    listing = terrazzo("targets", TERRAZZO_DISABLE_PLUGINS="cpu").stdout
    assert "cpu: disabled" in listing
    assert ("nvidia" in plugins) != ("nvidia: not installed" in listing)


def test_targets_says_what_is_wrong_and_how_to_fix_it(terrazzo, write, tmp_path):
    write("site/acme_chips-2.5.dist-info/METADATA", "Metadata-Version: 2.1\nName: acme-chips\nVersion: 2.5\n")
    write("site/acme_chips-2.5.dist-info/entry_points.txt", "[terrazzo]\nacme = acme_chips\n")
    write("site/acme_chips.py", "import acme_runtime")
    faults = {
        "PYTHONPATH": tmp_path / "site",
        "TERRAZZO_PTXAS_PATH": "absent",
        "TERRAZZO_LIBCUDA_PATH": "absent",
    }
    listing = terrazzo("targets", "--check", status=1, **faults).stdout
    assert "acme: broken (ModuleNotFoundError" in listing and "from: acme-chips 2.5" in listing
    assert "reinstall acme-chips" in listing and "cpu: ready" in listing
    if "nvidia: not installed" not in listing:
        assert re.search("device: none; NVIDIA's driver cannot be loaded .*install it", listing)
        assert re.search("cannot compile for sm80, .*no usable ptxas was found; ", listing)


def test_every_command_has_help(capsys):
    from terrazzo.cli._main import COMMANDS, main

    for name, command in COMMANDS.items():
        with pytest.raises(SystemExit, match="0"):
            main([name, "--help"])
        assert command.__doc__.splitlines()[0] in capsys.readouterr().out


def test_knobs_shows_values_and_origins_but_no_password(terrazzo):
    done = terrazzo("knobs", TRITON_DEBUG="yes", TERRAZZO_REDIS_URL="redis://me:secret@localhost")
    rows = {line.split()[0]: line.split()[1:] for line in done.stdout.splitlines() if line}
    assert rows["runtime.debug"] == ["TERRAZZO_DEBUG", "TRITON_DEBUG", "True"]
    assert rows["redis.port"] == ["TERRAZZO_REDIS_PORT", "default", "6379"]
    assert rows["redis.url"][-1] == "redis://me:***@localhost"
    done = terrazzo("knobs", "--json", status=1, TERRAZZO_NUM_THREADS="many")
    assert "TERRAZZO_NUM_THREADS cannot be 'many'" in done.stderr
    assert [knob["name"] for knob in json.loads(done.stdout) if knob["error"]] == ["runtime.num_threads"]


def test_clearing_the_cache_spares_what_shares_its_folder(terrazzo, write):
    neighbour = write("cache/ABCDEF/kernel.cubin", "")
    terrazzo("compile", "kernels.py:scale", "-s", "*fp32, i32, 64")
    assert (
        json.loads(terrazzo("cache", "info", "--json").stdout)["entries"] == 2
    )  # its code, and what it read
    assert "removed 2 entries" in terrazzo("cache", "clear").stdout
    assert "entries: 0" in terrazzo("cache", "info").stdout
    assert neighbour.exists()


def test_compile_writes_any_stage_for_any_architecture(terrazzo, tmp_path):
    scale = ["compile", "kernels.py:scale", "--signature", "*fp32:16, i32, BLOCK=256"]
    assert "zmm" in terrazzo(*scale, "--arch", "x86-64-v4", "--emit", "asm").stdout
    (tmp_path / "scale.ttir").write_text(terrazzo(*scale).stdout)
    terrazzo("compile", "scale.ttir", "--arch", "x86-64-v2", "--emit", "obj", "-o", "scale.o")
    assert (tmp_path / "scale.o").read_bytes().startswith(b"\x7fELF")


@pytest.mark.needs("linux")
def test_compile_for_several_targets(terrazzo, tmp_path):
    both = [
        "compile",
        "kernels.py:scale",
        "-s",
        "*fp32:16, i32, 256",
        "--arch",
        "x86-64-v2",
        "--arch",
        "armv8-a",
    ]
    header, *rows = [line.split(maxsplit=7) for line in terrazzo(*both).stdout.splitlines()]
    assert [row[0] for row in rows] == ["x86-64-v2", "armv8-a"]
    assert rows[0][-1] == "scale(x=*fp32:16, n=i32, BLOCK=256, FACTOR=3.0)"

    done = terrazzo(*both, "--emit", "obj", "--emit", "structure", "--emit", "header", "-o", "out")
    assert not done.stdout and "armv8-a" in done.stderr
    assert (tmp_path / "out/scale.armv8-a.obj").stat().st_size == int(rows[1][header.index("binary")])
    assert "strided" in (tmp_path / "out/scale.x86-64-v2.structure").read_text()
    assert "scale_x86_64_v2_launch(" in (tmp_path / "out/scale_x86_64_v2.h").read_text()


def test_a_bundle_is_built_up_and_checked(terrazzo, tmp_path):
    import numpy as np
    from terrazzo import aot

    scale = ["compile", "kernels.py:scale", "-o", "all.tzb"]
    terrazzo(*scale, "-s", "*fp32, i32, 8", "-s", "*fp64, i32, 8")
    assert not terrazzo(*scale, "-s", "*fp32, i32, 8, 5.0", "--append", "--quiet").stderr.count("arch")
    assert len(terrazzo("bundle", "all.tzb").stdout.splitlines()) == 4
    kernel, x, y = aot.load(tmp_path / "all.tzb")["scale"][(1,)], np.ones(3), np.ones(3, np.float32)
    kernel(x, 2), kernel(y, 2, FACTOR=5.0)
    assert (x.tolist(), y.tolist()) == ([3, 3, 1], [5, 5, 1])
    assert "not a terrazzo bundle" in terrazzo("bundle", "kernels.py", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("kernels.py", 2, "expected FILE:KERNEL"),
        ("absent.py:scale", 1, "there is no file absent.py"),
        ("kernels.py:sclae", 1, "it has scale, broken"),
        ("kernels.py:scale -s *fp32", 2, "does not fit scale(x, n, BLOCK, FACTOR)"),
        ("kernels.py:scale -s *fp33,i32,8", 1, "'x' of scale has no type '*fp33'"),
        ("kernels.py:scale -s *fp32,i32,i32", 2, "'i32' is not a type or a constant that fits BLOCK"),
        ("kernels.py:scale -s *fp32,i32,8 --arch z80", 1, "x86-64-v3"),
        ("kernels.py:scale -s *fp32,i32,8 --emit ptx", 2, "it has ttir"),
        ("kernels.py:scale -s *fp32,i32,8 --option fast=1", 2, "enable_fp_fusion"),
        ("kernels.py:scale -s *fp32,i32,8 --emit bundle", 2, "name the file to write"),
        ("kernels.py:scale -s *fp32,i32,8 -s *fp16,i32,8 -o a.h", 2, "must name a folder"),
        ("kernels.py:broken -s *fp32", 1, "tl.store(x, missing)"),
    ],
)
def test_compile_explains_mistakes(terrazzo, arguments, status, message):
    errors = terrazzo("compile", *arguments.split(), status=status).stderr
    assert message in errors and "Traceback" not in errors
