import pytest
from terrazzo import knobs
from terrazzo_cpu.chips import CHIPS, runs_here


@pytest.fixture(params=[name for name, chip in CHIPS.items() if runs_here(chip)])
def level(request):
    """Runs a test for each instruction set that this machine has."""
    with knobs.runtime.scope():
        knobs.runtime.override_arch = request.param
        yield request.param
