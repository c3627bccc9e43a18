import dataclasses
import importlib

import pytest
from terrazzo import knobs
from terrazzo_cpu.chips import CHIPS, host_chip, runs_here

#: AVX-512's vector width, register count and masks on the host's instructions, for hosts that lack it.
LIKE_V4 = "like-v4"
LEVELS = [name for name, chip in CHIPS.items() if runs_here(chip)]


@pytest.fixture(params=LEVELS + [LIKE_V4] * ("x86-64-v4" not in LEVELS))
def level(request, monkeypatch):
    """Runs a test for each instruction set that this machine has."""
    if request.param == LIKE_V4:
        host, shape = host_chip(), {"vector_bytes": 64, "vector_registers": 32, "masked_bits": 8}
        shape["multiplies_pairs"] = False  # that instruction cannot be split into the host's
        monkeypatch.setitem(
            CHIPS, LIKE_V4, dataclasses.replace(host, name=LIKE_V4, cpu=host.for_llvm.cpu, **shape)
        )
    with knobs.runtime.scope():
        knobs.runtime.override_arch = request.param
        yield request.param


@pytest.fixture
def example(request, monkeypatch):
    """Imports a module of `examples/` by name."""
    monkeypatch.syspath_prepend(request.config.rootpath / "examples")
    return importlib.import_module
