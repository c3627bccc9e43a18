"""Fixtures for pytest. A `conftest.py` gets them with `pytest_plugins = ["terrazzo.testing.fixtures"]`."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType

import pytest

from terrazzo import knobs
from terrazzo.testing._knobs import default_knobs

__all__ = ["fresh_knobs", "fresh_knobs_including_libraries", "fresh_triton_cache"]


@pytest.fixture
def fresh_knobs() -> Iterator[ModuleType]:
    """`terrazzo.knobs` at its defaults, but for the groups that locate tools and libraries."""
    with default_knobs(keep={"build", "nvidia", "amd"}):
        yield knobs


@pytest.fixture
def fresh_knobs_including_libraries() -> Iterator[ModuleType]:
    """`terrazzo.knobs` with every group at its defaults."""
    with default_knobs():
        yield knobs


@pytest.fixture
def fresh_triton_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """An empty cache folder."""
    with knobs.cache.scope():
        knobs.cache.dir = str(tmp_path_factory.mktemp("cache"))
        yield knobs.cache.dir
