import importlib

import pytest
from terrazzo import knobs

from .levels import LEVELS, LIKE_V4, add_like_v4


@pytest.fixture(params=LEVELS)
def level(request, monkeypatch):
    """Runs a test for each instruction set that this machine has."""
    if request.param == LIKE_V4:
        add_like_v4(monkeypatch)
    with knobs.runtime.scope():
        knobs.runtime.override_arch = request.param
        yield request.param


@pytest.fixture
def example(request, monkeypatch):
    """Imports a module of `examples/` by name."""
    monkeypatch.syspath_prepend(request.config.rootpath / "examples")
    return importlib.import_module
