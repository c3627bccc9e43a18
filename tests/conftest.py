"""What every test shares: a cache folder of the run's own, and the two ways to run a kernel."""

import os
import tempfile

import pytest


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # an xdist worker inherits its controller's folder
        return
    folder = tempfile.TemporaryDirectory(prefix="terrazzo-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    # This is the weaker of the two spellings, so that a test can override it with either.
    os.environ["TRITON_CACHE_DIR"] = folder.name
    os.environ.pop("TERRAZZO_CACHE_DIR", None)


@pytest.fixture(params=["cpu", "interpreter"])
def mode(request, monkeypatch):
    """Runs the test twice: with kernels compiled for this machine, and with kernels interpreted."""
    monkeypatch.setenv("TERRAZZO_INTERPRET", "1" if request.param == "interpreter" else "0")
    return request.param
