"""Each test of the runtime has an empty cache, and leaves the knobs as it found them."""

import contextlib
import os
import subprocess
import sys
import textwrap

import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import knobs

PRELUDE = """
import os, sys
import numpy as np
import terrazzo
import terrazzo.language as tl
from terrazzo import knobs

@terrazzo.jit
def fill(out, VALUE: tl.constexpr):
    tl.store(out + tl.arange(0, 8), VALUE)

def filled(value):
    out = np.zeros(8, np.int32)
    fill[(1,)](out, value)
    return out.tolist() == [value] * 8

def count_compilations():
    misses = []
    knobs.compilation.listener.add(lambda cache_hit, **_: cache_hit or misses.append(1))
    return misses
"""


@pytest.fixture(autouse=True)
def cache_dir(tmp_path):
    with contextlib.ExitStack() as stack:
        for group in knobs.groups().values():
            stack.enter_context(group.scope())
        knobs.cache.dir = tmp_path / "cache"
        knobs.runtime.interpret = False
        del vars(knobs.runtime)["interpret"]  # the fixture `mode` speaks through the environment
        yield tmp_path / "cache"


@pytest.fixture
def compiled():
    """The name of each kernel that is compiled, as opposed to found in a cache."""
    names = []
    knobs.compilation.listener.add(
        lambda metadata, cache_hit, **_: cache_hit or names.append(metadata["name"])
    )
    return names


@pytest.fixture
def add():
    """A kernel that has never been launched."""

    @terrazzo.jit
    def add(x, out, n, BLOCK: tl.constexpr = 16):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(x + i, i < n) + 1, i < n)

    return add


@pytest.fixture
def start_python(tmp_path):
    """Starts a script, after `PRELUDE`, in a new process."""
    started = []

    def start(code, **variables):
        script = tmp_path / f"script{len(started)}.py"
        script.write_text(PRELUDE + textwrap.dedent(code))
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, script], env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def python(start_python):
    """Runs a script to a good end, and returns what it printed."""

    def run(code, **variables):
        process = start_python(code, **variables)
        output, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
        return output.strip()

    return run


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs a plugin for child processes."""
    site = tmp_path / "site"
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def install(name, code):
        record = site / f"plugin_{name}-1.0.dist-info"
        record.mkdir(parents=True, exist_ok=True)
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin_{name}\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text(f"[other]\na = b\n\n[terrazzo]\n{name} = plugin_{name}\n")
        (site / f"plugin_{name}.py").write_text("from terrazzo.plugin import *\n" + textwrap.dedent(code))

    return install
