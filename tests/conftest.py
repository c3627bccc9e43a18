"""What tests share: a cache folder of the run's own, the ways to run a kernel, and new processes."""

import contextlib
import functools
import inspect
import os
import pathlib
import runpy
import subprocess
import sys
import tempfile
import textwrap
import types

import pytest

pytest_plugins = ["modes", "needs"]


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # an xdist worker inherits its controller's folder
        return
    folder = tempfile.TemporaryDirectory(prefix="terrazzo-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    # This is the weaker of the two spellings, so that a test can override it with either.
    os.environ["TRITON_CACHE_DIR"] = folder.name
    os.environ.pop("TERRAZZO_CACHE_DIR", None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`-m torch` selects the tests that name torch, and those in a module that imports it."""
    for item in items if "torch" in config.option.markexpr else ():
        if hasattr(item.module, "torch") or "torch" in item.path.parent.name + item.name + inspect.getsource(
            item.function
        ):
            item.add_marker("torch")


@pytest.fixture
def write(tmp_path):
    """`write(name, text)` makes a file in the test's folder, and returns its path."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    return write


@pytest.fixture
def python(tmp_path):
    """`python(*args, status=0, **variables)` runs Python in the test's folder, and checks how it exits."""

    def python(*args, status=0, **variables):
        command = [sys.executable, *map(str, args)]
        env = os.environ | {name: str(value) for name, value in variables.items()}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=500)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return python


@pytest.fixture
def simulate(monkeypatch):
    """After `simulate("sm80")`, the test's kernels are compiled for that GPU and run in the simulator."""

    def simulate(architecture):
        monkeypatch.setenv("TERRAZZO_INTERPRET", "0")
        monkeypatch.setenv("TERRAZZO_SIMULATE", "1")
        monkeypatch.setenv("TERRAZZO_OVERRIDE_ARCH", architecture)

    return simulate


@pytest.fixture(scope="session")
def peer(tmp_path_factory):
    """Upstream Triton's compiler: see tests/support/peer.py. Tests that use it have the mark `peer`."""
    python = os.environ.get("TERRAZZO_PEER_PYTHON")
    if not python:
        pytest.skip("TERRAZZO_PEER_PYTHON does not name a Python that has Triton; `tox -e peer` makes one")
    from peer import Peer

    with contextlib.closing(Peer(python, tmp_path_factory.mktemp("peer"))) as started:
        yield started


@pytest.fixture(scope="session")
def example():
    """`example("matmul")` has the names that examples/matmul.py defines, as attributes."""
    folder = pathlib.Path(__file__).parents[1] / "examples"
    return functools.cache(lambda name: types.SimpleNamespace(**runpy.run_path(str(folder / f"{name}.py"))))
