"""What tests share: a cache folder of the run's own, the ways to run a kernel, and new processes."""

import os
import subprocess
import sys
import tempfile
import textwrap

import pytest

pytest_plugins = ["modes"]


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # an xdist worker inherits its controller's folder
        return
    folder = tempfile.TemporaryDirectory(prefix="terrazzo-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    # This is the weaker of the two spellings, so that a test can override it with either.
    os.environ["TRITON_CACHE_DIR"] = folder.name
    os.environ.pop("TERRAZZO_CACHE_DIR", None)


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
