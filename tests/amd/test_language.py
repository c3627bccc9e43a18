"""Enough of the language's tests to run every op. `tox -e gpus` runs them all, for every chip."""

import json
from pathlib import Path

import pytest

HERE = Path(__file__).parent

#: Passes make the first three, or they are the interpreter's. The last is refused: see test_compile.py.
NOT_RUN = ["guarded", "host_call", "patch", "inline_asm"]


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_a_sample_with_every_op_passes_in_the_simulator(python, tmp_path, arch):
    tests = HERE.parent / "language", HERE / "test_instructions.py"
    options = "--arch", arch, "--missed-ops", "missed.json", "--sample"
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, *options)
    assert json.loads((tmp_path / "missed.json").read_text()) == {arch: sorted(NOT_RUN)}
